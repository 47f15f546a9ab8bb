"""Reports on the real models, the README's picture, and what a report costs.

    python benchmarks/report.py DATA [pages] [picture] [speed] [commands]

The LiDAR models are fitted on every sequence but 08 and scored on 08; CGNet on every other one
of its test places and scored on the rest, at every fourth frame. Fits and pages stay in
runs/report: delete it to refit.
"""

import subprocess
import sys
import tempfile
import time
from functools import cache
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
MODELS = "mininet", "squeezeseg", "cgnet"
SHIFT, STRENGTH = "beam loss", 0.7


def batches(frames):
    return [(frame.input[None], frame.labels[None]) for frame in frames]


def split(data, name, shift=None):
    """The batches to fit on, and those to score."""
    if name == "cgnet":
        frames = real.camvid(data, "test")[::4]
        places = sorted({frame.place for frame in frames})
        scored = set(places[1::2])
    else:
        frames, scored = real.kitti(data, shift, STRENGTH), {"08"}
    return [batches(f for f in frames if (f.place in scored) == side) for side in (False, True)]


@cache
def fitted(data, name):
    model, path = getattr(real, name).load(data / name), OUT / f"{name}.pt"
    lidar = {"coords": real.coords, "mask": real.mask, "ignore_index": 0}
    uq = gmm_nig.wrap(model, **({"ignore_index": real.VOID} if name == "cgnet" else lidar))
    if not path.exists():
        uq.fit(split(data, name)[0])
        torch.save(uq.state_dict(), path)
    uq.load_state_dict(torch.load(path, weights_only=True))
    return uq


def evaluate(data, name, loader):
    names = real.CAMVID_NAMES if name == "cgnet" else real.KITTI_NAMES
    report = fitted(data, name).evaluate(loader, class_names=names, progress=False)
    if name != "cgnet":
        report.colours = [category.colour for category in SEMANTICKITTI.categories]
    return report


def pages(data):
    cases = {name: (name, split(data, name)[1]) for name in MODELS}
    cases["mininet-wads"] = "mininet", batches(real.wads(data))
    cases["mininet-unlabelled"] = "mininet", [image for image, _ in cases["mininet"][1]]
    for title, (name, loader) in cases.items():
        report = evaluate(data, name, loader)
        report.save(OUT / f"{title}.html")
        print(f"## {title}\n\n{report}\n")


def picture(data):
    """The first scan of sequence 08. Every shift's figures are printed, and one is drawn."""
    shown = {}
    for shift in None, *SHIFTS:
        report = evaluate(data, "mininet", split(data, "mininet", shift)[1][:1])
        (scan,) = report.worst
        print(f"{shift or 'clean'}: accuracy {scan.row.accuracy:.3f}, {scan.row.confidence}")
        if shift in (None, SHIFT):
            front = map_tensors(lambda grid: grid[:, 512:1536], scan.views[:1])
            shown[f"Simulated {shift}" if shift else "Clean"] = scan._replace(views=front)
    path = ROOT / "docs" / "images" / "mininet.png"
    path.parent.mkdir(exist_ok=True)
    draw_views(shown, report).savefig(path, dpi=110, pil_kwargs={"optimize": True})
    print(f"{path.name}: {path.stat().st_size / 1000:.0f} KB\n")


def seconds(*calls, repeats=3):
    """The least processor time of each, taken in turns."""

    def once(call):
        start = time.process_time()
        call()
        return time.process_time() - start

    rounds = [[once(call) for call in calls] for _ in range(repeats)]
    return [min(column) for column in zip(*rounds, strict=True)]


@torch.no_grad()
def speed(data):
    print("| Model | One pass, s | predict | evaluate | With no labels | The page, s |")
    print("|---|---:|---:|---:|---:|---:|")
    for name in MODELS:
        uq, loader = fitted(data, name), (split(data, name)[1] * 2)[:6]
        images, report = [image for image, _ in loader], evaluate(data, name, loader)
        base, *rest, page = seconds(
            lambda uq=uq, images=images: [uq.model(image) for image in images],
            lambda uq=uq, images=images: [uq.predict(image) for image in images],
            lambda uq=uq, loader=loader: uq.evaluate(loader, progress=False),
            lambda uq=uq, images=images: uq.evaluate(images, progress=False),
            lambda report=report: report.save(OUT / "timed.html"),
        )
        ratios = " | ".join(f"{value / base:.2f}×" for value in rest)
        print(f"| {name} | {base / len(images):.2f} | {ratios} | {page:.1f} |")

    print("\n| Points | Classes | Softmax, ms | Reliability.update | By confidence |")
    print("|---:|---:|---:|---:|---:|")
    for points, classes in (1_000, 20), (130_000, 20), (130_000, 200), (2_000_000, 20):
        logits, labels = 3 * torch.randn(points, classes), torch.randint(classes, (points,))
        batch = logits.softmax(1), labels
        metrics = [Reliability(classes, rank=rank) for rank in ("entropy", "confidence")]
        updates = [lambda metric=metric, batch=batch: metric.update(*batch) for metric in metrics]
        times = seconds(lambda logits=logits: logits.softmax(1), *updates)
        print(f"| {points:,} | {classes} | {' | '.join(f'{1000 * t:.1f}' for t in times)} |")


def commands(data):
    """Wall time in new processes, with the demo's model on real scans."""

    def run(title, *arguments):
        start = time.perf_counter()
        command = [sys.executable, "-m", "gmm_nig.lidar", *map(str, arguments)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        print(f"| {title} | {time.perf_counter() - start:.1f} |", flush=True)

    print("\n| Command | s |\n|---|---:|")
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "wrapped-model.pt")
        run("--help", "--help")
        run("demo", "demo", "--out", folder)
        for title, chosen in ("1 scan", "08/000000"), ("33 scans", "all"):
            scans = "--data", data / "semantickitti", "--split", chosen
            run(f"predict, {title}", "predict", model, *scans, "--out", folder, "--overwrite")
            run(f"evaluate, {title}", "evaluate", model, *scans)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (pages, picture, speed, commands)}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(parts):
        sys.exit(__doc__)
    OUT.mkdir(parents=True, exist_ok=True)
    for part in sys.argv[2:] or parts:
        parts[part](Path(sys.argv[1]))
