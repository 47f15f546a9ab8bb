"""The guarantees, and learning without gradients, beside MiniNet.

    python benchmarks/tools.py DATA

The model's passes are cached under runs/.
"""

import contextlib
from collections import defaultdict

import real
import torch
from common import print_table, run_parts
from evidence_cases import case
from sklearn.linear_model import LogisticRegression

import gmm_nig
from gmm_nig import GMMNIGHead, LabelSets
from gmm_nig.lidar.datasets import FALLING_SNOW
from gmm_nig.tools.abstention import certify, shares

RISK, PROBABILITY, DRAWS = 0.05, 0.95, 300
FREQUENCIES = torch.tensor([60.0, 25, 10, 4, 1])
MEANS = torch.randn(5, 8, generator=torch.Generator().manual_seed(0))


def show(title, rows):
    print_table(
        title, {k: {c: f"{float(v):.3g}" for c, v in row.items()} for k, row in rows.items()}
    )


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
    accepted, wrong, kept = table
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


def fitted(data):
    """On one scan of each place but 08."""
    frames, uq = real.kitti(data), case("mininet", data).wrap()
    uq.fit(batches(f for f in frames[::3] if f.place != frames[26].place), progress=False)
    return uq, frames


def validity(data):
    uq, frames = fitted(data)
    head, population = GMMNIGHead(8, 5).fit(*places(200)), [places(3000)]
    overall, rare = (
        shares(head, population, RISK, classes, groups="scan") for classes in (None, [3])
    )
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

    sets = [
        covered(LabelSets(head).fit([places(100)], groups="scan").contain(out)) for _ in range(30)
    ]
    rows = {"LabelSets, 90%": sum(sets) / len(sets)}
    rows["the top label"] = covered(out.probs == out.probs.amax(1, keepdim=True))
    names = [f"{share:.0f}% class" for share in FREQUENCIES] + ["set size"]
    rows = {name: dict(zip(names, row, strict=True)) for name, row in rows.items()}
    show("Coverage %, 30 calibrations on 100 simulated scans", rows)


def draw(mask, count):
    index = mask.flatten().nonzero()[:, 0]
    chosen = index[torch.randperm(len(index))[:count]]
    return torch.zeros(mask.numel(), dtype=torch.bool).index_fill(0, chosen, True).view_as(mask)


def whitened(uq, frame, mask):
    return uq.head.mixture.whiten(uq._observe(frame.input[None]).features[0][:, mask].T)


def learning(data):
    """Points come from one scan and are scored on another of the same place, both ways round."""
    uq, frames = fitted(data)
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


if __name__ == "__main__":
    run_parts(__doc__, [validity, learning])
