"""The guarantees, learning without gradients, the meter, and what the tools cost.

    python benchmarks/tools.py DATA [--model squeezeseg] [--only validity units learning cost]

The model's passes are cached under runs/. Times are CPU seconds.
"""

import argparse
import contextlib
import copy
import time
from collections import defaultdict
from pathlib import Path

import real
import torch
from evidence_cases import case
from sklearn.linear_model import LogisticRegression

import gmm_nig
from gmm_nig import Abstention, GMMNIGHead, LabelSets, NoveltyMeter
from gmm_nig.lidar.datasets import FALLING_SNOW
from gmm_nig.tools.abstention import certify, shares

RISK, PROBABILITY, DRAWS = 0.05, 0.95, 300
FREQUENCIES = torch.tensor([60.0, 25, 10, 4, 1])
MEANS = torch.randn(5, 8, generator=torch.Generator().manual_seed(0))


def show(title, rows):
    columns = list(dict.fromkeys(key for row in rows.values() for key in row))
    print(f"\n| {title} | {' | '.join(map(str, columns))} |\n|---{'|---:' * len(columns)}|")
    for name, row in rows.items():
        cells = (f"{float(row[key]):.3g}" if key in row else "" for key in columns)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def means(results):
    return {
        name: {key: torch.tensor(values).mean() for key, values in row.items()}
        for name, row in results.items()
    }


def batches(frames):
    return [(frame.input[None], frame.labels[None]) for frame in frames]


def places(count, points=300):
    """Simulated scans, (B, D, S), whose points all share an offset, as those of one place do."""
    labels = FREQUENCIES.multinomial(count * points, True).view(count, -1)
    return (
        MEANS[labels] + torch.randn(count, points, 8) + 0.7 * torch.randn(count, 1, 8)
    ).mT, labels


def calibrations(table, units, rising=False):
    """From a fixed population, so each one's true risk is known. A refusal accepts nothing."""
    accepted, wrong, kept, _ = table
    risk, chosen, plain = wrong.mean(0) / accepted.mean(0), [], []
    for draw in torch.randint(len(wrong), (DRAWS, units)):
        plain += (wrong[draw] - RISK * accepted[draw]).sum(0).le(0).nonzero()[-1].tolist()
        with contextlib.suppress(ValueError):
            chosen.append(certify(accepted[draw], wrong[draw], RISK, PROBABILITY, rising))
    return {
        "violated %": 100 * (risk[chosen] > RISK).sum() / DRAWS,
        "refused %": 100 - 100 * len(chosen) / DRAWS,
        "accepted, % of oracle": 100 * kept[chosen].sum() / DRAWS / kept[risk <= RISK].max(),
        "unguaranteed threshold violated %": 100 * (risk[plain] > RISK).float().mean(),
    }


def validity(uq, frames, _):
    head, population = GMMNIGHead(8, 5).fit(*places(200)), [places(3000)]
    overall, rare = (shares(head, population, RISK, classes) for classes in (None, [3]))
    rows = {f"simulated, {n} units": calibrations(overall, n) for n in (100, 200, 500)}
    rows["simulated, misses of the 4% class, 200 units"] = calibrations(rare, 200, True)
    others = batches(frames[1::3] + frames[2::3])
    names = iter(range(1, 1 + len(others)))
    table = shares(uq, others, RISK, groups=lambda _: next(names))
    rows[f"{len(others)} real scans as the population, 500 draws"] = calibrations(table, 500)
    show(f"{DRAWS} calibrations at {RISK} and {PROBABILITY}", rows)

    x, labels = population[0]
    out, member = head.predict(x), torch.nn.functional.one_hot(labels).mT.bool()

    def covered(inside):
        classes = ((inside & member).sum(2) / member.sum(2)).nanmean(0)
        return torch.cat([100 * classes, inside.sum(1).float().mean()[None]])

    sets = [covered(LabelSets(head).fit([places(100)]).contain(out)) for _ in range(30)]
    rows = {"LabelSets, 90%": sum(sets) / len(sets)}
    rows["the top label"] = covered(out.probs == out.probs.amax(1, keepdim=True))
    names = [f"{share:.0f}% class" for share in FREQUENCIES] + ["set size"]
    rows = {name: dict(zip(names, row, strict=True)) for name, row in rows.items()}
    show("Coverage %, 30 calibrations on 100 simulated scans", rows)


def units(uq, frames, data):
    uq = copy.deepcopy(uq)
    uq.head.witnesses.zero_()  # or the scans of the fit would be refused

    def resamples(some):
        """Random tenths of the frames' labelled pixels."""
        for x, labels in batches(some) * 10:
            yield x, labels * (torch.rand(labels.shape) < 0.1)

    loaders = {
        "SemanticKITTI: 33 scans of 11 places": batches(frames),
        "11 scans of 11 places": batches(frames[::3]),
        "3 scans of one place": batches(frames[:3]),
        "30 resamples of 3 scans of one place": resamples(frames[:3]),
        "nuScenes: 10 scans of one drive": batches(real.nuscenes(data)),
    }
    fitted = {name: LabelSets(uq).fit(loader, 0.5) for name, loader in loaders.items()}
    show("Real scans", {name: {"units": sets.units} for name, sets in fitted.items()})

    meter, x = NoveltyMeter(uq).fit([f.input[None] for f in frames[1::3]]), frames[26].input
    blocked = x * (torch.arange(x.shape[2]).sub(x.shape[2] / 2).abs() > x.shape[2] / 4)
    scans = {"clear": x, "front half blocked": blocked, "dead": 0 * x}
    scans["WADS: snow, and another sensor"] = real.wads(data)[0].input
    show("Meter", {name: {"drift": meter.read(x[None]).drift} for name, x in scans.items()})


def draw(mask, count):
    index = mask.flatten().nonzero()[:, 0]
    chosen = index[torch.randperm(len(index))[:count]]
    return torch.zeros(mask.numel(), dtype=torch.bool).index_fill(0, chosen, True).view_as(mask)


def whitened(uq, frame, mask):
    return uq.head.mixture.whiten(uq.observe(frame.input[None]).features[0][:, mask].T)


def learning(uq, frames, data):
    """Points come from one scan and are scored on another of the same place, both ways round."""
    clear, snowy, original = frames[26], real.wads(data), uq.state_dict()
    known = torch.cat([whitened(uq, f, draw(f.labels > 0, 1000)) for f in frames[::3]])
    found, adapted = (defaultdict(lambda: defaultdict(list)) for _ in range(2))
    for source, target in snowy, snowy[::-1]:
        scored = (target.labels > 0) | (target.raw == FALLING_SNOW)
        truth = target.raw[scored] == FALLING_SNOW
        z = [whitened(uq, target, scored), whitened(uq, clear, clear.labels > 0)]
        for size in 5, 20, 200, 5000:
            mask = draw(source.raw == FALLING_SNOW, size)
            x = torch.cat([whitened(uq, source, mask), known])
            label = gmm_nig.add_class(uq, [(source.input[None], mask[None])])
            new = [uq.predict(f.input[None]).labels[0] == label for f in (target, clear)]
            rows = {"add_class": (new[0][scored], new[1][clear.labels > 0])}
            uq.load_state_dict(original)
            peer = LogisticRegression(class_weight={True: 200 / size, False: 1}, max_iter=300)
            peer.fit(x, torch.arange(len(x)) < len(x) - len(known))
            scores = [torch.from_numpy(peer.decision_function(part)) for part in z]
            # It may take as many points of the clear scan as the head does.
            bar = scores[1].topk(int(rows["add_class"][1].sum()) + 1).values[-1]
            rows["logistic regression"] = [score > bar for score in scores]
            for name, (snow, _) in rows.items():
                found[name][size].append(100 * (snow & truth).sum() / (snow | truth).sum())
            found["% of a clear scan taken"][size].append(
                100 * rows["add_class"][1].float().mean()
            )
    show("IoU of falling snow, by points given", means(found))

    drive = real.nuscenes(data)
    for place, pair in ("WADS", snowy), ("nuScenes", [drive[0], drive[-1]]):
        for source, target in pair, pair[::-1]:
            scored = target.labels > 0
            labels = target.labels[scored]

            def note(name, predicted, probs, place=place, labels=labels):
                own = probs.gather(1, labels[:, None]).clamp_min(1e-6)
                adapted[name][f"{place} accuracy"].append(
                    100 * (predicted == labels).float().mean()
                )
                adapted[name][f"{place} NLL"].append(-own.log().mean())

            for size in 0, 200, 5000:
                mask = draw(source.labels > 0, size)
                if size:
                    peer = LogisticRegression(C=0.1, max_iter=400)
                    peer.fit(whitened(uq, source, mask), source.labels[mask])
                    probs = torch.zeros(len(labels), uq.head.num_classes)
                    part = peer.predict_proba(whitened(uq, target, scored))
                    probs[:, peer.classes_] = torch.from_numpy(part).float()
                    note(f"logistic regression, {size} points", probs.argmax(1), probs)
                    gmm_nig.adapt(uq, [(source.input[None], (source.labels * mask)[None])])
                name = f"adapt, {size} points" if size else "before"
                out, old = (
                    uq.predict(f.input[None]).take(f.labels[None] > 0) for f in (target, clear)
                )
                note(name, out.labels, out.probs)
                adapted[name][f"{place} drift"].append(out.drift[0])
                right = old.labels == clear.labels[clear.labels > 0]
                adapted[name]["old place accuracy"].append(100 * right.float().mean())
                uq.load_state_dict(original)
    show("A new place", means(adapted))


def cost(*_):
    rows = {}
    for classes, scans, size in (
        (2, 20, 50),  # warms up, and is then overwritten
        (2, 20, 50),
        (2, 100, 50_000),
        (20, 100, 5000),
        (20, 20_000, 50),
        (1000, 100, 200),
    ):
        centres = 2 * torch.randn(classes, 16)
        fit, labels = torch.arange(40 * classes) % classes, torch.randint(classes, (scans, size))
        head = GMMNIGHead(16, classes).eval()
        head.update(centres[fit] + torch.randn(len(fit), 16), fit)
        x, step = torch.randn(scans, 16, size).add_(centres[labels].mT), max(1, 100_000 // size)
        loader = list(zip(x.split(step), labels.split(step), strict=True))
        head.predict(x[:1])
        calls = {
            "predict": lambda h, loader: [h.predict(x).labels for x, _ in loader],
            "decompose": lambda h, loader: [gmm_nig.decompose(h, x) for x, _ in loader],
            "Abstention.fit": lambda h, loader: Abstention(h).fit(loader, 0.4, 0.5),
            "LabelSets.fit": lambda h, loader: LabelSets(h).fit(loader, 0.5),
            "adapt": gmm_nig.adapt,
            "add_class": lambda h, loader: gmm_nig.add_class(h, [(x, y < 1) for x, y in loader]),
        }
        row = rows[f"{classes} classes, {scans:,} scans of {size:,} points"] = {}
        for name, call in calls.items():
            start = time.process_time()
            call(head, loader)
            row[name] = time.process_time() - start
    show("Seconds, on 16 simulated features", rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (validity, units, learning, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", choices=["mininet", "squeezeseg"], default="mininet")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    uq = frames = None
    if args.only != ["cost"]:
        frames, uq = real.kitti(args.data), case(args.model, args.data).wrap()
        uq.fit(batches(f for f in frames[::3] if f.place != frames[26].place), progress=False)
    for name in args.only:
        torch.manual_seed(0)
        parts[name](uq, frames, args.data)
    print(f"\n{time.process_time():.0f} CPU seconds in all")
