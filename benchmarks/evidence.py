"""`wrap` against its baselines on six real models, clean and under shift.

    pip install --no-deps --target runs/peers -r benchmarks/peers.txt
    python benchmarks/evidence.py DATA

Every method is fitted on the same frames and scored on the same random points of other places, at
the size of the labels. The first run also trains seven small nets and caches the models' passes.
"""

from collections import defaultdict

import evidence_cases as cases
import evidence_methods as methods
import real
from common import print_table
from evidence_scores import Scores, cells


def rows_for(case, kinds, ensemble=True):
    rows = methods.BASELINES | (methods.ENSEMBLES if ensemble and "ResNet" in case.name else {})
    if "peers" in kinds:
        rows |= methods.PEERS | (methods.DETECTORS if case.kind == "range" else {})
    return (
        rows
        | methods.OURS
        | (methods.VARIANTS | methods.ABLATIONS if "ablations" in kinds else {})
    )


def held_out(case, fit):
    """Clean frames and simulated shifts of each third of the places, fitted on the others."""
    scores = defaultdict(lambda: Scores(case))
    for held, frames in case.folds():
        method = fit(case, frames)
        for key, each in ({"clean": case.clean} | case.simulated).items():
            scores[key].add(method, [f for f in each if f.frame.place in held])
    return {key: each.compute() for key, each in scores.items()}


def shifted_cell(result):
    return f"{result['nll']:.2f} / {100 * result['ace']:.1f}"


def folds(case, kinds):
    clean, shifted = {}, {}
    for name, fit in rows_for(case, kinds).items():
        results = held_out(case, fit)
        clean[name] = cells(own := results.pop("clean"))
        if case.kind == "range":
            clean[name]["Unknown objects"] = f"{100 * own['novelty']:.1f}"
        shifted[name] = {key: shifted_cell(result) for key, result in results.items()}
        shifted[name]["Mean NLL"] = f"{sum(r['nll'] for r in results.values()) / len(results):.3f}"
    print_table(f"{case.name}, clean", clean)
    print_table(f"{case.name}, simulated shifts: NLL / ACE", shifted)


def real_shifts(case, kinds):
    """Fitted on every clean place. The ResNet is trained and fitted by day, and scored at dusk."""
    frames = case.clean
    if case.kind == "range":
        sets = {"WADS": real.wads(case.data), "nuScenes": real.nuscenes(case.data)}
    elif case.name == "PointNet++":
        sets = {name: real.front_of(case.data, name.lower()) for name in ("WADS", "nuScenes")}
    elif "ResNet" in case.name:
        case = cases.resnet(case.data, day_only=True)
        frames = [f for f in case.clean if not f.frame.place.startswith(real.DUSK)]
        sets = {"Dusk": [f.frame for f in case.clean if f.frame.place.startswith(real.DUSK)]}
    else:
        return
    sets = {key: case.points(each) for key, each in sets.items()}
    for key in sets:
        table = {}
        for name, fit in rows_for(case, kinds, ensemble=False).items():
            result = (
                Scores(case).add(case.once(name, fit, cases.thinned(frames)), sets[key]).compute()
            )
            table[name] = cells(result)
            if key == "WADS" and case.kind == "range":
                table[name]["Falling snow"] = f"{100 * result['novelty']:.1f}"
        print_table(f"{case.name} on {key}", table)


if __name__ == "__main__":
    cases.main(__doc__, {"folds": folds, "real-shifts": real_shifts})
