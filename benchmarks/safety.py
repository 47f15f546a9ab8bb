"""Whether `wrap` does harm: with poor labels, on few places, on rare classes; and what it claims.

python benchmarks/safety.py DATA
"""

import random
from collections import defaultdict
from functools import partial

import evidence_cases as cases
import evidence_methods as methods
import real
import torch
import torch.nn.functional as F
from common import print_table
from evidence_scores import FREQUENT, Scores, cells

import gmm_nig
from gmm_nig.formulas import doubt

FALSE_ALARMS = 0.05
HARM = 0.1  # of accuracy


def three_classes(case):
    common = torch.cat([f.labels[f.labels != case.ignore_index] for f in case.clean]).bincount()
    return lambda labels: labels.where(
        torch.isin(labels, common.topk(3).indices), case.ignore_index
    )


def ten_dabs(case):
    def relabel(labels):
        flat, kept = labels.flatten(), torch.full_like(labels, case.ignore_index)
        for label in flat.unique():
            own = (flat == label).nonzero()[:, 0]
            kept.view(-1)[own[torch.randperm(len(own), generator=torch.Generator())[:10]]] = label
        return kept

    return relabel


def away_from_borders(case):
    """As coarse polygons are. A list of points has no borders, and loses half at random."""

    def relabel(labels):
        if case.kind == "points":
            kept = torch.rand(len(labels), generator=torch.Generator()) < 0.5
            return labels.where(kept, case.ignore_index)
        known = labels != case.ignore_index
        high, low = (
            sign * F.max_pool2d((sign * labels.float()).where(known, -torch.inf), 7, 1, 3)
            for sign in (1, -1)
        )
        return labels.where(high == low, case.ignore_index)

    return relabel


def over_folds(case, fit, places=None):
    scores = Scores(case)
    for held, frames in case.folds(places):
        scores.add(fit(case, frames), [f for f in case.clean if f.frame.place in held])
    return scores


def labels(case, _):
    kinds = {"Three classes only": three_classes, "Ten points a class": ten_dabs}
    kinds |= {"Coarse": away_from_borders, "None": lambda _: lambda _: None}
    rows = {
        name: cells(over_folds(case, partial(methods.ours, relabel=kind(case))).compute())
        for name, kind in kinds.items()
    }
    print_table(f"{case.name}, fitted on poor labels", rows)


def few_places(case, _):
    """Fits on each place in turn, and on random fours, scored on all the others: the worst."""
    by_place, rows = defaultdict(list), {}
    for frame in case.clean:
        by_place[frame.frame.place].append(frame)
    places, scored = sorted(by_place), case.clean[:: 4 if case.kind == "image" else 1]
    fours = [random.Random(seed).sample(places, 4) for seed in range(5)]
    for name, draws in ("One place", [[place] for place in places]), ("Four places", fours):
        results = [
            Scores(case)
            .add(
                methods.ours(case, cases.thinned([f for place in own for f in by_place[place]])),
                [f for f in scored if f.frame.place not in own],
            )
            .compute()
            for own in draws
        ]
        changes, worst = (
            100 * torch.tensor([r[key] for r in results]) for key in ("change", "worst")
        )
        rows[name] = {"Fits": len(draws), "Mean change, %": f"{changes.mean():+.1f}"}
        rows[name] |= {"Worst fit": f"{changes.max():+.1f}", "Worst place": f"{worst.max():+.1f}"}
    print_table(f"{case.name}, fitted on few places", rows)


def units(case, _):
    """The head gets the coordinates in another unit, and the model as before."""
    if case.kind != "image":
        metres = real.coords if case.kind == "range" else lambda scan: scan["coord"]
        rows = {
            name: cells(
                over_folds(
                    case, partial(methods.ours, coords=lambda x, u=unit: metres(x) / u)
                ).compute()
            )
            for name, unit in {"Metres": 1, "Feet": 0.3048, "Millimetres": 0.001}.items()
        }
        print_table(f"{case.name}, units", rows)


def recall(case, _):
    """With the head's own labels; also after a fit on the frames that have least of each class."""
    free, known = partial(methods.ours, keep_labels=False), [f.labels for f in case.clean]
    shares = torch.cat([labels[labels != case.ignore_index] for labels in known]).bincount()
    rare = [c for c in shares.argsort().tolist() if shares[c] > FREQUENT * shares.sum()][:2]
    rows = {"The model's labels": cells(over_folds(case, methods.scaled).compute())}
    rows["Ours"] = cells(over_folds(case, free).compute())
    for label in rare:

        def scarce(case, frames, label=label):
            frames = sorted(frames, key=lambda f: int((f.frame.labels == label).sum()))
            return free(case, frames[: len(frames) // 2])

        rows[f"… with little of class {label}"] = cells(over_folds(case, scarce).compute())
    print_table(f"{case.name}, `keep_labels=False`", rows)


def summaries(case, _):
    """Ten fits on two thirds of the places, drawn at random, against the rest."""
    places, rows = sorted({f.frame.place for f in case.clean}), {}
    for seed in range(10):
        held, frames = next(case.folds(random.Random(seed).sample(places, len(places))))
        method = methods.ours(case, frames)
        true = Scores(case).add(method, [f for f in case.clean if f.frame.place in held]).compute()
        claimed, low, high = method.summary.change()
        rows[f"Fit {seed}"] = {
            "Verdict": method.summary.verdict.split(",")[0],
            "Claimed, %": f"{100 * claimed:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})",
            "True, %": f"{100 * true['change']:+.1f}",
            "Worst place": f"{100 * true['worst']:+.1f}",
            "Inside": "yes" if low <= true["change"] <= high else "no",
        }
    print_table(f"{case.name}, the summary's interval", rows)


def alarm(case, kinds):
    """Beside the same rule on the softmax's mean confidence, and beside `drift > 3`."""
    unseen = (
        [*real.UNSEEN_SHIFTS, "range noise"] if case.load.func in (real.kitti, real.front) else []
    )
    shifts = [
        s for s in dict.fromkeys([*case.shifts, *unseen]) if "all" in kinds or s not in unseen
    ]
    sets, rang = (
        {shift: case.shifted(shift, cases.ALARM_STRENGTHS) for shift in shifts},
        defaultdict(list),
    )

    def accuracy(f):
        known = f.ordinary & (f.labels != case.ignore_index)
        return (methods.own_logits(case, f).argmax(1) == f.labels)[known].float().mean()

    def doubted(f):
        return doubt(methods.own_logits(case, f).softmax(1).amax(1)[f.ordinary].mean())

    usual = {f.frame.name: accuracy(f) for f in case.clean}
    for held, frames in case.folds():
        uq = methods.ours(case, frames).handle
        places = sorted({f.frame.place for f in frames})
        units = torch.tensor([places.index(f.frame.place) for f in frames])
        values = torch.stack([doubted(f) for f in frames])[:, None]
        middle, scale = gmm_nig.fitting.places.next_scan(values, units, torch.tensor([0.2]))
        limit = middle + scale * gmm_nig.bayes.student_t.student_t_quantile(
            1 - FALSE_ALARMS, len(places)
        )
        for key, each in ({"clean": case.clean} | sets).items():
            for f in each:
                if f.frame.place in held and (
                    key == "clean" or usual[f.frame.name] - accuracy(f) >= HARM
                ):
                    uq.predict(case.batch(f.frame)[0])
                    health = uq.health(FALSE_ALARMS)
                    row = [bool(health.alarm), bool(doubted(f) > limit), bool(health.drift > 3)]
                    for name in key, *["All that lose 10 points"] * (key != "clean"):
                        rang[name].append(row)
    titles = "Alarm, %", "The softmax's", "`drift > 3`"
    rows = {
        key: {"Scans": len(each)}
        | {
            t: f"{100 * share:.0f}"
            for t, share in zip(titles, torch.tensor(each).float().mean(0), strict=True)
        }
        for key, each in rang.items()
    }
    print_table(f"{case.name}, scans on which it rings", rows)


def blocks(case, _):
    """Blocks of 4,096 neighbouring points of a scan, after a fit on whole scans."""
    if case.kind == "image":
        return
    losses, rang = torch.zeros(2), []
    for held, frames in case.folds():
        head = (uq := methods.ours(case, frames).handle).head
        for f in [f for f in case.clean if f.frame.place in held]:
            features, logits, layout = uq._observe(case.batch(f.frame)[0])
            features, logits = (t.movedim(1, -1).flatten(0, -2) for t in (features, logits))
            for center in f.index[:3]:
                apart = (layout.coords - layout.coords[center])[:, :2].norm(dim=1)
                apart = apart if layout.mask is None else apart.where(layout.mask, torch.inf)
                index = apart.topk(min(4096, len(apart)), largest=False).indices
                mask = layout.mask if layout.mask is None else layout.mask[index]
                given = features[index], logits[index]
                where = {"coords": layout.coords[index], "mask": mask}
                own = given[1].masked_fill(~head.readout.valid, -1e4).log_softmax(1)
                ours = head.predict(*given, **where).probs.clamp_min(1e-30).log()
                truth = f.frame.labels.flatten()[index]
                for column, each in enumerate((own, ours)):
                    losses[column] += F.nll_loss(
                        each, truth, ignore_index=case.ignore_index
                    ).nan_to_num()
                rang.append(head.health(*given, **where))
    _, drift, coverage, alarms = (torch.cat(column).float() for column in zip(*rang, strict=True))
    row = {"NLL change, %": f"{100 * (losses[1] / losses[0] - 1):+.1f}"}
    row |= {
        "Alarm, %": f"{100 * alarms.mean():.0f}",
        "Drift > 3, %": f"{100 * (drift > 3).float().mean():.0f}",
    }
    print_table("Clean blocks", {case.name: row | {"Coverage": f"{coverage.median():.2f}"}})


if __name__ == "__main__":
    parts = labels, few_places, units, recall, summaries, alarm, blocks
    cases.main(__doc__, {part.__name__.replace("_", "-"): part for part in parts})
