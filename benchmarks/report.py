"""`uq.evaluate` on real models: its estimate of accuracy, its pages, and the docs' picture.

    python benchmarks/report.py DATA

Every third place is scored, at the size of its labels, and the head is fitted on the others. That
is sequences 02, 05 and 08 of SemanticKITTI; of CamVid's test set every third frame is used.
`accuracy` leaves its pages in runs/report.
"""

from functools import cache
from pathlib import Path

import real
from common import print_table, run_parts

import gmm_nig
from gmm_nig.lidar.shifts import SHIFTS
from gmm_nig.report.pictures import draw_views
from gmm_nig.support.trees import map_tensors

ROOT = Path(__file__).resolve().parents[1]
MODELS = {"mininet": "MiniNet", "squeezeseg": "SqueezeSeg", "cgnet": "CGNet"}
STRENGTH = 0.7
DRAWN = "intensity drift", "range noise"  # of the four, where the fade does best and worst


def batches(frames):
    return [(frame.input[None], frame.labels[None]) for frame in frames]


def split(data, name, shift=None):
    """The frames to fit on, and those to score."""
    if name == "cgnet":
        frames = real.camvid(data, "test", shift=shift, strength=STRENGTH)[::3]
    else:
        frames = real.kitti(data, shift, STRENGTH)
    scored = sorted({frame.place for frame in frames})[2::3]
    return [[f for f in frames if (f.place in scored) == side] for side in (False, True)]


@cache
def fitted(data, name):
    lidar = {"coords": real.coords, "mask": real.mask, "ignore_index": 0}
    options = {"ignore_index": real.VOID} if name == "cgnet" else lidar
    uq = gmm_nig.wrap(getattr(real, name).load(data / name), **options)
    uq.fit(batches(split(data, name)[0]), progress=False)
    return uq


def evaluate(data, name, frames):
    options = {"names": [f"{frame.place} #{number}" for number, frame in enumerate(frames)]}
    options["class_names"] = real.CAMVID_NAMES if name == "cgnet" else real.KITTI_NAMES
    return fitted(data, name).evaluate(batches(frames), progress=False, **options)


def accuracy(data):
    """Each method's mean confidence, which uses no labels, less its own accuracy, in points."""
    rows = {}
    for name, title in MODELS.items():
        cases = {"clean": split(data, name)[1]}
        for shift in real.IMAGE_SHIFTS if name == "cgnet" else SHIFTS:
            cases[f"simulated {shift}"] = split(data, name, shift)[1][::3]
        if name != "cgnet":
            cases["WADS"] = real.wads(data)
        for case, frames in cases.items():
            report = evaluate(data, name, frames)
            truth = report.scores["GMM-NIG"]["accuracy"]
            gaps = {k: f"{100 * (v - truth):+.1f}" for k, v in report.mean_confidence.items()}
            rows[f"{title}, {case}"] = {
                "Scans": len(frames),
                "Accuracy": f"{100 * truth:.1f}",
            } | gaps
            if case == "clean":
                report.save(ROOT / "runs" / "report" / f"{name}.html")
    print_table("Mean confidence less accuracy", rows)


def picture(data):
    """The first scan of 08, which MiniNet never trained on. The front quarter is drawn."""
    shown = {}
    for title, shift in ("Clean", None), *((f"Simulated {shift}", shift) for shift in DRAWN):
        frames = [frame for frame in split(data, "mininet", shift)[1] if frame.place == "08"]
        report = evaluate(data, "mininet", frames[:1])
        (scan,) = report.worst
        front = map_tensors(lambda grid: grid[:, 768:1280], scan.views[:1])
        shown[title] = scan._replace(views=front)
    path = ROOT / "docs" / "images" / "mininet.png"
    path.parent.mkdir(exist_ok=True)
    draw_views(shown, report).savefig(path, dpi=100, pil_kwargs={"optimize": True})
    print(f"{path.name}: {path.stat().st_size / 1000:.0f} KB")


if __name__ == "__main__":
    run_parts(__doc__, [accuracy, picture])
