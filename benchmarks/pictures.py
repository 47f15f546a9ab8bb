"""The pictures of the pages on decomposing, guarantees, novelty, learning and shift.

python benchmarks/pictures.py ../shared/data ../shared/data/squeezeseg
"""

import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from cached import arguments, join, pixels, replay, wrapped
from matplotlib.colors import ListedColormap, PowerNorm
from PIL import Image

import gmm_nig
from gmm_nig.abstention import shares
from gmm_nig.lidar.datasets import FALLING_SNOW, find_scans
from gmm_nig.metrics import Reliability

FOLDER = Path(__file__).parents[1] / "docs" / "images"
AHEAD = slice(512, 1536)  # the front half of the range image
MARK = ListedColormap(["#d5d9de", "#1f5fbf"])


def save(figure, name):
    FOLDER.mkdir(exist_ok=True)
    figure.savefig(path := FOLDER / f"{name}.png", dpi=90)
    Image.open(path).convert("RGB").quantize(128).save(path, optimize=True)


def strips(name, rows, **legend):
    """Range images, from {title: (scan, one value a pixel, imshow's options)}."""
    figure, axes = plt.subplots(len(rows), figsize=(9, 1.15 * len(rows)), layout="constrained")
    for ax, (title, (scan, values, options)) in zip(axes, rows.items(), strict=True):
        image = values.float().where(scan.raw_labels > 0, torch.nan).view(64, -1)[:, AHEAD]
        image = image[image.isfinite().float().mean(1) > 0.3]  # WADS's beams leave rows empty
        shown = ax.imshow(image, aspect="auto", interpolation="nearest", **options)
        ax.set_title(title, loc="left", fontsize=10, pad=3)
        ax.set_axis_off()
    if legend:
        figure.colorbar(shown, ax=axes, pad=0.01, shrink=0.8, **legend)
    save(figure, name)


def decomposition(uq, clean, snow):
    rows, shades = {}, {"cmap": "magma_r", "vmin": 0, "vmax": 2}
    for place, scan in ("Sequence 08", clean), ("Snow", snow):
        start = time.process_time()
        parts = gmm_nig.decompose(uq, scan.features, scan.logits)._asdict()
        means = {part: round(t[scan.labels > 0].mean().item(), 3) for part, t in parts.items()}
        print(f"{place}: {means} nats, in {time.process_time() - start:.2f} CPU seconds")
        rows |= {f"{place}: {part}": (scan, values, shades) for part, values in parts.items()}
    strips("decomposition", rows, label="nats", extend="max")


def novelty(meter, clean, snow):
    rows, shades = {}, {"cmap": "magma_r", "norm": PowerNorm(4, 0, 1)}
    rows["Snow: the falling snow, as labelled"] = marked(snow, snow.raw_labels == FALLING_SNOW)
    for place, scan in ("Snow", snow), ("Sequence 08", clean):
        rank, drift = meter.read(scan.features, scan.logits)
        rows[f"{place}: drift {drift.item():+.1f}"] = scan, rank, shades
    strips("novelty", rows, label="rank", ticks=[0, 0.7, 0.8, 0.9, 0.95, 1])


def marked(scan, mask):
    return scan, mask, {"cmap": MARK, "vmin": 0, "vmax": 1}


def learning(uq, taught, other):
    examples = taught.draw(200, taught.raw_labels == FALLING_SNOW)
    label = gmm_nig.add_class(uq, [examples._replace(labels=examples.labels == 0)], step=replay)
    found = uq.predict(other.features, other.logits).labels == label
    truth = other.raw_labels == FALLING_SNOW
    titles = "Falling snow, as labelled", "As found, after 200 points of another scan"
    strips("learning", {t: marked(other, m) for t, m in zip(titles, (truth, found), strict=True)})


def places(uq, scans):
    figure, ax = plt.subplots(figsize=(6.5, 3), layout="constrained")
    thresholds = torch.linspace(0.99, 0, 100)
    for name, samples in scans.items():
        accepted, wrong = (100 * t.mean(0) for t in shares(uq, samples, thresholds, replay))
        ax.plot(thresholds, 100 * wrong / accepted, label=name)
    ax.axhline(5, color="0.4", linestyle=":")
    ax.set(xlabel="confidence threshold", ylabel="errors among accepted points, %", xlim=(0.3, 1))
    ax.legend(title="sequence", frameon=False, ncols=2)
    save(figure, "guarantees")


def reliability(uq, fitting, cases):
    temperature, bias = gmm_nig.fit_temperature(
        fitting.logits, fitting.labels, bias=True, ignore_index=0
    )
    methods = {
        "softmax": lambda scan: scan.logits.index_fill(1, torch.tensor(0), -1e4).softmax(1),
        "temperature + class bias": lambda scan: (scan.logits / temperature + bias).softmax(1),
        "wrap": lambda scan: uq.predict(scan.features, scan.logits).probs,
    }
    figure, axes = plt.subplots(1, 2, figsize=(7, 3.2), sharey=True, layout="constrained")
    for ax, (title, scans) in zip(axes, cases.items(), strict=True):
        ax.axline((1, 1), slope=1, color="0.4", linestyle=":")
        for name, method in methods.items():
            metric = Reliability(20, ignore_index=0)
            for scan in scans:
                metric.update(method(scan), scan.labels)
            ax.plot(*metric.reliability_diagram()[:2], "o-", markersize=3, label=name)
        ax.set(title=title, xlabel="confidence", xlim=(0, 1.02), ylim=(0, 1.02))
    axes[0].set_ylabel("accuracy")
    axes[0].legend(frameon=False, fontsize=9)
    save(figure, "shift")


if __name__ == "__main__":
    args = arguments(__doc__).parse_args()
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})

    def load(split, folder="semantickitti", whole=False, **options):
        scans = find_scans(args.data / folder, split, **options)
        return [pixels(args.checkpoint, scan, whole=whole) for scan in scans]

    clean, snow = load("val", whole=True), load("all", "wads", True, intensity_scale=255)
    uq = wrapped(train := load("train"))
    decomposition(uq, clean[0], snow[0])
    reliability(uq, join(train).draw(130_000), {"Sequence 08": clean, "Snow": snow})
    learning(uq, *snow)
    meter = gmm_nig.NoveltyMeter(wrapped(load("00,01,03,04,06,07,10")))
    novelty(meter.fit(load("02,05,09"), step=replay), clean[0], snow[0])
    places(wrapped(load("00,01,02,03,04")), {f"{n:02}": load(f"{n:02}") for n in range(5, 11)})
