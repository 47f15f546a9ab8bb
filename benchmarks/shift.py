"""Calibration and novelty under shift, beside installed peers, on the same cached features.

    pip install --no-deps --target runs/peers -r benchmarks/peers.txt
    python benchmarks/shift.py ../shared/data ../shared/data/squeezeseg

All are fitted on the training sequences, and scored on the same random pixels of other scans.
"""

import torch
from cached import arguments, pixels, print_table, replay, wrapped
from shift_contestants import contestants

import gmm_nig
from gmm_nig.lidar.datasets import FALLING_SNOW, NUSCENES, SEMANTICKITTI, find_scans
from gmm_nig.lidar.shifts import SHIFTS
from gmm_nig.metrics import Reliability, auroc

STRENGTHS = 0.15, 0.4, 1.0
CAR, UNKNOWN = 1, torch.tensor([52, 99])
REFERENCE = "02", "05", "09"
# The nuScenes classes that have one counterpart. The others are not scored.
RENAMED = {"driveable_surface": "road", "pedestrian": "person"}
SHARED = torch.tensor(
    [
        SEMANTICKITTI.names.index(name) if name in SEMANTICKITTI.names else 0
        for name in (RENAMED.get(name, name) for name in NUSCENES.names)
    ]
)


def labelled(scan):
    return scan.labels > 0


def pick(scans, mask=labelled, count=8000):
    """Each scan with up to `count` random pixels of its mask."""
    return [(scan, scan.choose(count, mask(scan))) for scan in scans]


@torch.no_grad()
def run(method, case):
    """NLL and ACE, if the method and the pixels allow, and the novelty of every pixel."""
    results = [method(scan, index) for scan, index in case if len(index)]
    labels = torch.cat([scan.labels[index] for scan, index in case])
    scores = {"novelty": torch.cat([novelty for _, novelty in results])}
    if results[0][0] is not None and labels.any():
        metric = Reliability(20, ignore_index=0)
        metric.update(torch.cat([probs for probs, _ in results]), labels)
        scores |= metric.compute()
    return scores


def without_cars(scan):
    """As if neither the labels nor the classifier had the class. The backbone still knows it."""
    logits = scan.logits.index_fill(1, torch.tensor(CAR), -1e4)
    return scan._replace(logits=logits, labels=scan.labels.where(scan.labels != CAR, 0))


def compare(training, clean, snow, sweeps, shifted):
    cases = {
        "clean": pick(clean),
        "snow": pick(snow),
        "nuScenes": pick(sweeps, count=1000),
        "falling snow": pick(snow, lambda scan: scan.raw_labels == FALLING_SNOW, 3000),
        "unknown objects": pick(clean, lambda scan: torch.isin(scan.raw_labels, UNKNOWN), 3000),
        "stray returns": pick(
            shifted["stray returns", 0.4], lambda scan: scan.raw_labels == FALLING_SNOW, 1000
        ),
    } | {key: pick(scans, count=1500) for key, scans in shifted.items()}
    calibration, simulated, novelty = {}, {}, {}
    for name, method in contestants(training).items():
        scores = {key: run(method, case) for key, case in cases.items()}
        novelty[name] = {
            key: 100 * auroc(scores[key]["novelty"], scores["clean"]["novelty"])
            for key in ("falling snow", "unknown objects", "nuScenes", "stray returns")
        }
        if "ace" in scores["clean"]:
            calibration[name] = {}
            for key in "clean", "snow", "nuScenes":
                calibration[name][f"{key} NLL"] = f"{scores[key]['nll']:.3f}"
                calibration[name][f"{key} ACE"] = 100 * scores[key]["ace"]
            simulated[name] = {
                shift: " / ".join(f"{100 * scores[shift, s]['ace']:.1f}" for s in STRENGTHS)
                for shift in SHIFTS
            }
    cars = [(without_cars(s), i) for s, i in pick(clean, lambda scan: scan.labels == CAR, 1000)]
    others = pick(map(without_cars, clean), count=3000)
    for name, method in contestants([without_cars(scan) for scan in training]).items():
        sides = (run(method, case)["novelty"] for case in (cars, others))
        novelty[name]["cars left out"] = 100 * auroc(*sides)
    print_table("Calibration on real scans", calibration)
    print_table(f"ACE under simulated shifts of strength {STRENGTHS}", simulated)
    print_table("Novelty AUROC against labelled pixels of sequence 08", novelty)


def drift(fitting, reference, cases):
    meter = gmm_nig.NoveltyMeter(wrapped(fitting)).fit(reference, step=replay)
    table = {}
    for name, scans in cases.items():
        figures = torch.cat([meter.read(scan.features, scan.logits).drift for scan in scans])
        table[name] = {"lowest": figures.min(), "highest": figures.max()}
    print_table(f"Drift of each scan, against sequences {REFERENCE}", table)


if __name__ == "__main__":
    args = arguments(__doc__).parse_args()

    def load(scans, *shift, whole=False):
        return [pixels(args.checkpoint, scan, *shift, whole=whole) for scan in scans]

    train, val = (find_scans(args.data / "semantickitti", split) for split in ("train", "val"))
    clean = load(val, whole=True)
    snow = load(find_scans(args.data / "wads", intensity_scale=255), whole=True)
    sweeps = load(find_scans(args.data / "nuscenes"))
    sweeps = [sweep._replace(labels=SHARED[sweep.labels]) for sweep in sweeps]
    shifted = {(name, s): load(val, name, s) for name in SHIFTS for s in STRENGTHS}
    compare(load(train), clean, snow, sweeps, shifted)
    drift(
        load(scan for scan in train if scan.group not in REFERENCE),
        load(scan for scan in train if scan.group in REFERENCE),
        {"sequence 08": clean, "snow": snow, "nuScenes": sweeps}
        | {f"{name}, {s}": scans for (name, s), scans in shifted.items()},
    )
