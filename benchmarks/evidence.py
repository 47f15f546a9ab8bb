"""`wrap` against its baselines on four real models: clean, shifted, and fitted on one place.

    pip install --no-deps --target runs/peers -r benchmarks/peers.txt
    python benchmarks/evidence.py DATA

Every method is fitted on the same frames and scored on the same random pixels of other places, at
the classifier's resolution. The first run also trains six ResNets and caches the models' passes.
"""

import argparse
import random
from collections import defaultdict
from pathlib import Path
from statistics import stdev

import evidence_cases as cases
import evidence_methods as methods
import real
import torch

from gmm_nig.metrics import Reliability, auroc

FOLDS = 3
MOST_FRAMES = 60  # to fit on


class Scores:
    """One method's results on one set of frames, pooled over the folds."""

    def __init__(self):
        self.rows = defaultdict(list)

    def add(self, method, frames, fold=0):
        self.rows[fold] += [(*method(f), f.labels, f.ordinary, f.odd) for f in frames]
        return self

    def columns(self, folds=None):
        rows = [row for fold in folds or self.rows for row in self.rows[fold]]
        return map(torch.cat, zip(*rows, strict=True))

    def compute(self, case, folds=None):
        probs, predicted, novelty, labels, ordinary, odd = self.columns(folds)
        confidence = probs.gather(1, predicted[:, None])[:, 0]
        metric = Reliability(probs.shape[1], case.ignore_index)
        metric.update(probs, labels.where(ordinary, case.ignore_index), -confidence, predicted)
        result = {key: value.tolist() for key, value in metric.compute().items()}
        present = [c for c in case.common if (labels == c).any()]
        result["miou"] = sum(result["iou"][c] for c in present) / len(present)
        result["expected"] = confidence[ordinary].mean().item() - result["accuracy"]
        known = ordinary & (labels != case.ignore_index)
        result["novelty"] = auroc(novelty[odd & ~ordinary], novelty[known]).item()
        return result


def print_table(title, rows):
    columns = list(next(iter(rows.values())))
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(row.values())} |", flush=True)


def percent(result, key):
    return f"{100 * result[key]:.{2 if key == 'aurc' else 1}f}"


def shifted_cell(result):
    return f"{result['nll']:.2f} / {percent(result, 'ace')} / {percent(result, 'miou')}"


def rows_for(case, kinds, ensemble=True):
    rows = methods.BASELINES | (methods.ENSEMBLES if ensemble and "ResNet" in case.name else {})
    if "peers" in kinds:
        rows |= methods.PEERS | (methods.DETECTORS if case.lidar else {})
    rows |= methods.OURS
    if "ablations" in kinds:
        rows |= methods.ABLATIONS | (methods.WITHOUT_GEOMETRY if case.lidar else {})
    return rows


def thinned(frames):
    return frames[:: -(-len(frames) // MOST_FRAMES)]


def held_out(case, fit):
    """Clean frames and simulated shifts of each third of the places, fitted on the others."""
    places, scores = sorted({f.frame.place for f in case.clean}), defaultdict(Scores)
    for fold in range(FOLDS):
        held = places[fold::FOLDS]
        method = fit(case, thinned([f for f in case.clean if f.frame.place not in held]))
        for key, frames in ({"clean": case.clean} | case.simulated).items():
            scores[key].add(method, [f for f in frames if f.frame.place in held], fold)
    return scores


def folds(case, kinds):
    clean, shifted, others, softmax = {}, {}, {}, []
    for name, fit in rows_for(case, kinds).items():
        scores = held_out(case, fit)
        results = {key: each.compute(case) for key, each in scores.items()}
        by_fold = [scores["clean"].compute(case, [fold])["nll"] for fold in range(FOLDS)]
        softmax, own = softmax or by_fold, results.pop("clean")
        ratios = [100 * (a / b - 1) for a, b in zip(by_fold, softmax, strict=True)]
        if name not in methods.DETECTORS:
            clean[name] = {"mIoU": percent(own, "miou"), "NLL": f"{own['nll']:.3f}"}
            clean[name] |= {
                "NLL, % over softmax": f"{sum(ratios) / FOLDS:+.1f} ± {stdev(ratios):.1f}"
            }
            clean[name] |= {
                key.upper(): percent(own, key) for key in ("ace", "aurc", "auroc", "aupr")
            }
            shifted[name] = {key: shifted_cell(result) for key, result in results.items()}
        if name in ("Softmax", *methods.DETECTORS, *methods.OURS):
            others[name] = {
                key: percent(r, "expected") for key, r in ({"clean": own} | results).items()
            }
            if case.lidar:
                others[name]["Unknown objects"] = percent(own, "novelty")
                others[name]["Stray returns"] = percent(results["stray returns"], "novelty")
    print_table(f"{case.name}, clean", clean)
    print_table(f"{case.name}, simulated shifts: NLL / ACE / mIoU", shifted)
    print_table(f"{case.name}: expected less true accuracy; novelty AUROC", others)


def real_shifts(case, kinds):
    """Fitted on every clean place. The ResNet is trained and fitted by day, and scored at dusk."""
    if case.lidar:
        frames = case.clean
        sets = {"WADS": case.pixels(real.wads(case.data))}
        sets["nuScenes"] = case.pixels(real.nuscenes(case.data))
    elif "ResNet" in case.name:
        case = cases.resnet(case.data, day_only=True)
        frames = [f for f in case.clean if not f.frame.place.startswith(real.DUSK)]
        sets = {"Dusk": [f for f in case.clean if f.frame.place.startswith(real.DUSK)]}
    else:
        return
    table = {}
    for name, fit in rows_for(case, kinds, ensemble=False).items():
        method = fit(case, thinned(frames))
        results = {key: Scores().add(method, each).compute(case) for key, each in sets.items()}
        table[name] = {key: shifted_cell(result) for key, result in results.items()}
        table[name] |= {f"{k}, expected": percent(r, "expected") for k, r in results.items()}
        if "WADS" in results:
            table[name]["Falling snow"] = percent(results["WADS"], "novelty")
    print_table(
        f"{case.name}, real shifts: NLL / ACE / mIoU; novelty AUROC within the scans", table
    )


def one_place(case, _):
    """The worst and the mean over the places, of a fit on one place scored on all the others."""
    by_place, table = defaultdict(list), {}
    for frame in case.clean:
        by_place[frame.frame.place].append(frame)
    trials = {
        f"{count} of one place": [(place, frames[:count]) for place, frames in by_place.items()]
        for count in ((1, 3) if case.lidar else (1, 3, 6))
    }
    if not case.lidar:
        validation = case.pixels(case.camvid("val"))
        shuffled = random.Random(0).sample(validation, len(validation))
        trials["Validation set, in order and shuffled"] = [(None, validation), (None, shuffled)]
    scored = case.clean[1 :: 3 if case.lidar else 4]
    for name, fits in trials.items():
        changes = []
        for place, frames in fits:
            elsewhere, fitted = (
                [f for f in scored if f.frame.place != place],
                methods.ours(case, frames),
            )
            before, after = (
                Scores().add(method, elsewhere).compute(case)
                for method in (methods.scaled(case, frames), fitted)
            )
            changes.append((after["nll"] / before["nll"] - 1, after["miou"] - before["miou"]))
        nll, miou = 100 * torch.tensor(changes).T
        table[name] = {
            "NLL %, mean": f"{nll.mean():+.1f}",
            "NLL %, worst": f"{nll.max():+.1f}",
            "mIoU, mean": f"{miou.mean():+.1f}",
            "mIoU, worst": f"{miou.min():+.1f}",
        }
    print_table(f"{case.name}, fitted on one place: the change elsewhere", table)


PARTS = {"folds": folds, "one-place": one_place, "real-shifts": real_shifts}
MODELS = "mininet", "squeezeseg", "cgnet", "resnet"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="holds the data sets and the models' weights")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    kinds = "peers", "ablations"
    parser.add_argument("--rows", nargs="*", choices=kinds, default=kinds, help="further rows")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_flush_denormal(True)
    for model in args.models:
        case = cases.case(model, args.data)
        for part in args.parts:
            PARTS[part](case, args.rows)
