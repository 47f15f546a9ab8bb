"""`uq.evaluate` on the real models: its estimate of accuracy, its cost, and the README's picture.

    python benchmarks/report.py DATA [accuracy] [picture] [cost] [memory] [metrics] [commands]

Every third place is scored, at the size of its labels, and the head is fitted on the others. That
is sequences 02, 05 and 08 of SemanticKITTI; of CamVid's test set every third frame is used.
`accuracy` leaves its pages in runs/report.
"""

import gc
import os
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path

import real
import torch

import gmm_nig
from gmm_nig.lidar.datasets import SEMANTICKITTI
from gmm_nig.lidar.shifts import SHIFTS
from gmm_nig.metrics import Reliability
from gmm_nig.report.pictures import draw_views
from gmm_nig.support.trees import map_tensors

ROOT = Path(__file__).resolve().parents[1]
OUT = ROOT / "runs" / "report"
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
    names = real.CAMVID_NAMES if name == "cgnet" else real.KITTI_NAMES
    report = fitted(data, name).evaluate(batches(frames), class_names=names, progress=False)
    if name != "cgnet":
        report.colours = [category.colour for category in SEMANTICKITTI.categories]
    return report


def accuracy(data):
    """Each method's mean confidence, which uses no labels, less its own accuracy, in points."""
    print("| Model | Scans | Our accuracy | Softmax | Temperature | `expected_accuracy` |")
    print("|---|---|---:|---:|---:|---:|")
    for name, title in MODELS.items():
        cases = {"clean": split(data, name)[1]}
        for shift in real.IMAGE_SHIFTS if name == "cgnet" else SHIFTS:
            cases[f"simulated {shift}"] = split(data, name, shift)[1][::3]
        if name != "cgnet":
            cases["WADS"] = real.wads(data)
        for case, frames in cases.items():
            report = evaluate(data, name, frames)
            truth = {method: scores["accuracy"] for method, scores in report.scores.items()}
            gaps = [f"{100 * (v - truth[k]):+.1f}" for k, v in report.mean_confidence.items()]
            cells = title, f"{len(frames)}, {case}", f"{100 * truth['GMM-NIG']:.1f}", *gaps
            print(f"| {' | '.join(cells)} |", flush=True)
            if case == "clean":
                report.save(OUT / f"{name}.html")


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


def seconds(*calls, repeats=3):
    """The least processor time of each, taken in turns."""

    def once(call):
        start = time.process_time()
        call()
        return time.process_time() - start

    rounds = [[once(call) for call in calls] for _ in range(repeats)]
    return [min(column) for column in zip(*rounds, strict=True)]


def each(call, images):
    for image in images:
        call(image)


def memory(data, marks=(1, 8, 64)):
    """The tensors that CGNet's evaluation holds between two images."""

    def held():
        gc.collect()
        storages = [o.untyped_storage() for o in gc.get_objects() if type(o) is torch.Tensor]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def watched(loader, before):
        for done, batch in enumerate(islice(cycle(loader), marks[-1]), 1):
            yield batch
            if done in marks:
                print(f"Held after image {done}: {(held() - before) / 1e6:.1f} MB")

    uq, loader = fitted(data, "cgnet"), batches(split(data, "cgnet")[1])
    uq.evaluate(watched(loader, held()), progress=False)


@torch.no_grad()
def cost(data):
    """Times as multiples of the bare model's."""
    print("| Model | A pass, s | `evaluate` | With no labels | The page, s |")
    print("|---|---:|---:|---:|---:|")
    for name, title in MODELS.items():
        uq, loader = fitted(data, name), batches(split(data, name)[1][:8])
        images, run = [image for image, _ in loader], partial(uq.evaluate, progress=False)
        base, *rest, page = seconds(
            partial(each, uq.model, images),
            partial(run, loader),
            partial(run, images),
            partial(run(loader).save, OUT / "timed.html"),
            repeats=2,
        )
        ratios = " | ".join(f"{value / base:.2f}×" for value in rest)
        print(f"| {title} | {base / len(images):.2f} | {ratios} | {page:.1f} |")


def metrics(_):
    """Milliseconds, beside the softmax that makes the probabilities."""
    print('| Points | Classes | Softmax | `update` | With `rank="confidence"` | `compute` |')
    print("|---:|---:|---:|---:|---:|---:|")
    sizes = (1_000, 2), (1_000, 1000), (130_000, 20), (130_000, 1000), (5 * 10**6, 2)
    for points, classes in *sizes, (5 * 10**6, 20):
        logits, labels = torch.randn(points, classes).mul_(3), torch.randint(classes, (points,))
        batch = logits.softmax(1), labels
        both = [Reliability(classes, rank=rank) for rank in ("entropy", "confidence")]
        updates = [partial(metric.update, *batch) for metric in both]
        times = seconds(partial(logits.softmax, 1), *updates, both[0].compute)
        print(f"| {points:,} | {classes} | {' | '.join(f'{1000 * t:.1f}' for t in times)} |")


def commands(data):
    """Processor time in new processes, with the demo's model on real scans."""

    def run(title, *arguments):
        start = os.times().children_user + os.times().children_system
        command = [sys.executable, "-m", "gmm_nig.lidar", *map(str, arguments)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        spent = os.times().children_user + os.times().children_system - start
        print(f"| {title} | {spent:.1f} |", flush=True)

    print("| Command | s |\n|---|---:|")
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "wrapped-model.pt")
        run("`--help`", "--help")
        run("`demo`", "demo", "--out", folder)
        for title, chosen in ("1 scan", "08/000000"), ("33 scans", "all"):
            scans = "--data", data / "semantickitti", "--split", chosen
            run(f"`predict`, {title}", "predict", model, *scans, "--out", folder, "--overwrite")
            run(f"`evaluate`, {title}", "evaluate", model, *scans)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, picture, cost, memory, metrics, commands)}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(parts):
        sys.exit(__doc__)
    for part in sys.argv[2:] or parts:
        parts[part](Path(sys.argv[1]))
        print()
