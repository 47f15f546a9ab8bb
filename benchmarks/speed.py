"""What a prediction costs, as ratios in one run, on the GPU if there is one.

    python benchmarks/speed.py DATA [models] [shortlist] [sizes] [peers] [start]

`models` and `shortlist` use real models and scans. The others use simulated Gaussian clusters.
"""

import argparse
import copy
import functools
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import real
import speed_peers
import torch
from evidence_cases import UNKNOWN_OBJECTS
from speed_meters import DEVICE, Calls, milliseconds, peak_megabytes, race, ratio, table
from speed_peers import finish, with_entropy
from torch import nn
from torchmetrics.functional.classification import binary_auroc

import gmm_nig
from gmm_nig.support.layout import resample

MODELS = {"MiniNet": real.mininet, "SqueezeSeg": real.squeezeseg, "CGNet": real.cgnet}
SIZES = [  # points, features, classes
    (1_000, 64, 20),
    (65_536, 64, 20),
    (5_000_000, 64, 20),
    (65_536, 16, 2),
    (65_536, 64, 200),
    (16_384, 64, 1_000),
    (65_536, 1_024, 20),
]


def frames(name, data, **shift):
    if name == "CGNet":
        return real.camvid(data, "test", (480, 360), **shift)[::5]
    return real.kitti(data, **shift)


@functools.cache
def wrapped(name, data):
    """The bare model, and a wrapped copy that is fitted on every other frame."""
    model = MODELS[name].load(data / name.lower()).to(DEVICE)
    lidar = {"ignore_index": 0, "coords": real.coords, "mask": real.mask}
    uq = gmm_nig.wrap(
        copy.deepcopy(model), **{"ignore_index": real.VOID} if name == "CGNet" else lidar
    )
    uq.fit([(f.input[None], f.labels[None]) for f in frames(name, data)[::2]], progress=False)
    return model, uq


def models(data):
    """`uq.predict` against the bare model with its softmax and entropy."""

    def row(name):
        (model, uq), image = wrapped(name, data), frames(name, data)[1].input[None].to(DEVICE)
        jobs = {"bare": lambda: finish(model(image)), "ours": partial(uq.predict, image)}
        jobs |= {"head": uq.last, "softmax": partial(finish, model(image))}
        if uq.predict(image).labels.shape[1:] != image.shape[2:]:
            jobs["resized"] = lambda: uq.predict(image).resize(image.shape[2:])
        ms = race(jobs, 4.0, 15)
        whole = ratio(ms["ours"], ms["bare"])
        whole += f"; {ratio(ms['resized'], ms['bare'])} with `resize`" if "resized" in ms else ""
        observed = uq.observe()
        with Calls() as calls:
            uq.head.predict(*observed)
        # The model's own time swings by more than the head costs, so it is also counted just once.
        parts = [b - s + h for b, s, h in zip(ms["bare"], ms["softmax"], ms["head"], strict=True)]
        times = (milliseconds(ms[job]) for job in ("bare", "softmax", "head"))
        return name, *times, ratio(parts, ms["bare"]), whole, calls.views[False]

    columns = "Bare, ms", "Its softmax and entropy, ms", "Ours in their place, ms"
    columns += "Ratio by parts", "Ratio of whole calls", "The head's operators"
    table(("Model", *columns), map(row, MODELS))


def shortlist(data):
    """What changes when all classes are scored, with the same fitted weights."""

    def row(name, shift):
        uq = wrapped(name, data)[1]
        whole = copy.deepcopy(uq.head)
        whole.readout.shortlist = whole.num_classes
        options, parts = {"shift": shift, "strength": 0.7} if shift else {}, []
        for frame in frames(name, data, **options)[1 :: 4 if shift else 2]:
            seen = uq.observe(frame.input[None].to(DEVICE))
            outs = [head.predict(*seen).cpu() for head in (uq.head, whole)]
            labels = resample(frame.labels[None], outs[0].labels.shape)
            odd = (
                labels < 0
                if frame.raw is None
                else torch.isin(frame.raw, torch.tensor(UNKNOWN_OBJECTS))[None]
            )
            nll = [
                -out.probs.gather(1, labels[:, None] % whole.num_classes)[:, 0].log()
                for out in outs
            ]
            moved = (outs[0].probs - outs[1].probs).abs().sum(1) / 2
            columns = [labels != whole.ignore_index, odd, outs[0].labels != outs[1].labels, moved]
            columns += [*nll, *(out.novelty for out in outs)]
            parts.append(torch.stack(columns)[:, outs[0].novelty.isfinite()])
        known, odd, changed, moved, *scores = torch.cat(parts, 1)
        nll = " / ".join(f"{values[known > 0].mean():.4f}" for values in scores[:2])
        rated = known + odd > 0
        areas = (
            binary_auroc((s[rated] - s.mean()) / s.std(), odd[rated].long()) for s in scores[2:]
        )
        auroc = " / ".join(f"{100 * area:.1f}" for area in areas) if odd.any() else "–"
        title = f"{name}, {uq.head.readout.shortlist} classes" + (f", {shift}" if shift else "")
        return title, f"{changed.mean():.3%}", f"{moved.mean():.5f}", nll, auroc

    cases = [
        (name, s)
        for name in MODELS
        for s in (None, "haze" if name == "CGNet" else "intensity drift")
    ]
    columns = "Labels changed", "Mean total variation", "NLL", "Unknown objects, AUROC"
    table(("Shortlist / all classes", *columns), (row(*case) for case in cases))


def clusters(points, width, classes):
    """Features, labels, and an overconfident `Linear` for them."""
    centers = torch.randn(classes, width) * 4 / width**0.5
    labels, linear = torch.randint(classes, (points,)), nn.Linear(width, classes)
    linear.load_state_dict({"weight": 1.3 * centers, "bias": -0.65 * centers.square().sum(1)})
    features = centers[labels] + torch.randn(points, width)
    return features.to(DEVICE), labels.to(DEVICE), linear.to(DEVICE)


def sizes(_):
    """A wrapped lone `Linear`, with no backbone to hide the head's cost."""

    @functools.lru_cache(1)
    def fitted(width, classes):
        x, labels, linear = clusters(32_768, width, classes)
        uq = gmm_nig.wrap(nn.Sequential(copy.deepcopy(linear)))
        uq.fit(list(zip(x.split(4096), labels.split(4096), strict=True)), progress=False)
        return x, linear, uq

    def row(points, width, classes):
        x, linear, uq = fitted(width, classes)
        x = x[torch.arange(points) % len(x)]
        jobs = {
            "ours": partial(uq.predict, x),
            "quick": lambda: finish(linear(x)),
            "usual": lambda: with_entropy(linear(x).softmax(1)),
            "linear": partial(linear, x),
        }
        ms = race(jobs)
        ratios = [ratio(ms["ours"], ms[name]) for name in ("usual", "quick", "linear")]
        memory = " / ".join(f"{peak_megabytes(jobs[name]):,.0f}" for name in ("ours", "quick"))
        return f"{points:,} × {width:,}", f"{classes:,}", milliseconds(ms["ours"]), *ratios, memory

    columns = (
        "÷ `softmax`, entropy",
        "÷ `log_softmax`, entropy",
        "÷ `Linear` alone",
        "Peak MB, ours / bare",
    )
    table(("Features", "Classes", "`uq.predict`, ms", *columns), (row(*size) for size in SIZES))


@functools.cache
def bare_head():
    x, labels, _ = clusters(65_536, 64, 20)
    return gmm_nig.GMMNIGHead(64, 20).to(DEVICE).fit(x, labels).eval(), x


def peers(_):
    """A head with no model beside it, which scores every class."""
    (head, x), ours = bare_head(), "`head.predict`"
    jobs = {ours: head.predict} | speed_peers.peers(head)
    jobs = {name: partial(job, x) for name, job in jobs.items()}
    if DEVICE == "cuda":
        head.predict(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            head.predict(x)
        jobs["The same from a CUDA graph"] = graph.replay
    ms = race(jobs, rounds=7)
    rows = (
        (name, milliseconds(ms[name]), ratio(ms[name], ms[ours]), f"{peak_megabytes(job):,.0f}")
        for name, job in jobs.items()
    )
    table(("65,536 × 64, 20 classes", "ms", "÷ ours", "Peak MB"), rows)


START = """
import sys, time, torch
clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
x, start = torch.randn(100, 64, device=sys.argv[2]), clock()
import gmm_nig
imported = clock() - start
head = gmm_nig.GMMNIGHead(64, 20).to(x.device)
head.load_state_dict(torch.load(sys.argv[1], weights_only=True))
start = clock()
head.predict(x).labels.cpu()
print(imported, clock() - start)
"""


def start(_):
    """Importing and the first call, in a new process with empty caches and then in another."""
    with tempfile.TemporaryDirectory() as folder:
        torch.save(bare_head()[0].state_dict(), f"{folder}/head.pt")
        command = [sys.executable, "-c", START, f"{folder}/head.pt", DEVICE]
        caches = os.environ | {"NUMBA_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
        runs = [subprocess.check_output(command, env=caches).split() for _ in range(2)]
    (_, cold), (imported, warm) = (map(float, run) for run in runs)
    print(f"\nImport after torch: {imported:.2f} s. First call: {warm:.1f} s; cold, {cold:.0f} s.")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (models, shortlist, sizes, peers, start)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of real scans and models")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_grad_enabled(False)
    threads = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    print(
        torch.cuda.get_device_name() if DEVICE == "cuda" else threads, "| torch", torch.__version__
    )
    for name in arguments.parts or parts:
        torch.manual_seed(0)
        parts[name](arguments.data)
