"""The table that the defaults were chosen on: training sequences and simulated shifts only.

    python benchmarks/defaults.py ../shared/data ../shared/data/squeezeseg

Each of three folds fits on about seven sequences and is scored on the others, clean and shifted.
"""

from collections import defaultdict
from dataclasses import replace

import torch
from cached import arguments, pixels, wrapped

import gmm_nig
from gmm_nig import PUBLISHED, HeadConfig
from gmm_nig.lidar.datasets import COMMON_CLASSES, find_scans
from gmm_nig.lidar.shifts import SHIFTS
from gmm_nig.metrics import Reliability

FOLDS = [("00", "03", "06", "10"), ("01", "04", "07"), ("02", "05", "09")]
STRENGTHS = 0.15, 0.4, 1.0
BARE = {"host_logits": False, "scan_doubt": False}
VARIANTS = {
    "wrap": {},
    "  no scan doubt": {"scan_doubt": False},
    "  no doubt": {"config": HeadConfig(doubt=False)},
    "  no density": {"config": HeadConfig(density=False)},
    "density alone": BARE,
    "  no whitening": {**BARE, "config": HeadConfig(whiten=False)},
    "  weak variance prior": {**BARE, "config": HeadConfig(prior_strength=0.1, saturation=4.9)},
    "  raw counts": {**BARE, "config": HeadConfig(saturation=None, scan_correlation=0)},
    "  no weights or biases": {**BARE, "config": HeadConfig(scaling=False)},
    "as published": {**BARE, "config": PUBLISHED},
    "  prior scale 1": {**BARE, "config": replace(PUBLISHED, prior_scale=1)},
}


def evaluate(predictor, scans, checkpoint):
    """A row of the table, for `predictor(fitting pixels)`, which gives a function of pixels."""
    metrics = defaultdict(lambda: Reliability(20, ignore_index=0))
    for fold in FOLDS:
        predict = predictor([pixels(checkpoint, s) for s in scans if s.group not in fold])
        held = [scan for scan in scans if scan.group in fold]
        cases = [(scan, None, 0.0) for scan in held]
        cases += [(scan, name, s) for scan in held[::3] for name in SHIFTS for s in STRENGTHS]
        for scan, *shift in cases:
            sample = pixels(checkpoint, scan, *shift)
            every = 4 if shift[0] else 1
            metrics[tuple(shift)].update(predict(sample)[::every], sample.labels[::every])
    clean = metrics.pop((None, 0.0)).compute()
    shifted = [metric.compute() for metric in metrics.values()]
    nll, ace = (torch.stack([row[key] for row in shifted]).mean() for key in ("nll", "ace"))
    return (
        f"{100 * clean['iou'][list(COMMON_CLASSES)].nanmean():7.1f}{clean['nll']:7.3f}"
        f"{100 * clean['ace']:7.1f}{100 * clean['auroc']:7.1f}{nll:13.3f}{100 * ace:13.1f}"
    )


def variant(options):
    def predictor(fitting):
        uq = wrapped(fitting, **options)
        return lambda sample: uq.predict(sample.features, sample.logits).probs

    return predictor


def softmax(_):
    return lambda sample: sample.logits.index_fill(1, torch.tensor(0), -1e4).softmax(1)


def class_bias(fitting):
    logits, labels = (torch.cat([sample[i] for sample in fitting])[::3] for i in (1, 2))
    temperature, bias = gmm_nig.fit_temperature(logits, labels, bias=True, ignore_index=0)
    return lambda sample: (sample.logits / temperature + bias).softmax(1)


if __name__ == "__main__":
    args = arguments(__doc__).parse_args()
    scans = find_scans(args.data / "semantickitti", "train")
    rows = {"softmax": softmax, "temperature + class bias": class_bias}
    rows |= {name: variant(options) for name, options in VARIANTS.items()}
    print(f"{'':26}   mIoU    NLL    ACE  AUROC  shifted NLL  shifted ACE")
    for name, predictor in rows.items():
        print(f"{name:26}{evaluate(predictor, scans, args.checkpoint)}", flush=True)
