"""Time and peak memory of the head and its rivals, in one run, on the GPU if there is one.

    python benchmarks/speed.py [inference] [density] [training] [start]

The features are simulated: correlated Gaussian clusters, with C = 20 classes and K = 3.
"""

import argparse
import functools
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial

import speed_contestants as rivals
import torch
from speed_meters import DEVICE, peak_jobs, peak_megabytes, race
from torch import nn

import gmm_nig
from gmm_nig import kernels

CLASSES, POINTS, SAMPLE = 20, 65_536, 8_192
# The features' shape, and the width that the density works in. By default that is at most 64.
SIZES = {
    "65,536 points": ((POINTS, 64), 64),
    "range image": ((1, 64, 64, 1024), 64),
    "120,000 points": ((120_000, 64), 64),
    "4 images": ((4, 64, 64, 1024), 64),
    "40 images": ((40, 64, 64, 1024), 64),
    "D = 32": ((POINTS, 32), 32),
    "D = 256, projected": ((POINTS, 256), 64),
    "D = 256": ((POINTS, 256), 256),
}


def clusters(points, width):
    fixed = torch.Generator().manual_seed(0)
    centers = torch.randn(CLASSES, width, generator=fixed) * 3 / width**0.5
    mixing = torch.eye(width) + torch.randn(width, width, generator=fixed) / width**0.5 / 2
    labels = torch.randint(CLASSES, (points,))
    return ((centers[labels] + torch.randn(points, width)) @ mixing).to(DEVICE), labels.to(DEVICE)


@functools.cache
def fitted(width=64, dims=64):
    head = gmm_nig.GMMNIGHead(width, CLASSES, 3, config=gmm_nig.HeadConfig(max_features=dims))
    return head.to(DEVICE).fit(*clusters(20_000, width)).eval()


@functools.cache
def contestants(width, dims):
    return rivals.contestants(fitted(width, dims), DEVICE)


def table(title, columns):
    print(f"\n| {title} | " + " | ".join(columns) + " |\n" + "|---" * (len(columns) + 1) + "|")
    for name in next(iter(columns.values())):
        print(f"| {name} | " + " | ".join(column[name] for column in columns.values()) + " |")


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@torch.no_grad()
def inference():
    """Every contestant at every size."""
    times, memory, ratios = {}, {}, {}
    for size, (shape, dims) in SIZES.items():
        width, count = shape[1], torch.Size(shape).numel() // shape[1]
        rows = clusters(POINTS, width)[0].repeat(-(-count // POINTS), 1)[:count]
        features = rows.view(shape[0], *shape[2:], width).movedim(-1, 1).contiguous()
        any_layout, rows_only = contestants(width, dims)
        sampled = rivals.SLOW if times else ()
        jobs = {name: partial(run, features) for name, run in any_layout.items()}
        for name, run in rows_only.items():
            run = run() if name == rivals.ONNX else run  # An old session would hide its memory.
            jobs[name] = partial(run, rows[:SAMPLE] if name in sampled else rows)
        peaks = {}
        for name, job in jobs.items():
            if name not in rivals.SLOW:
                job()
            peaks[name] = peak_megabytes(job)
        fastest = race(jobs, 0.5 if times else 2.0, warm=True)
        for results, values in (times, fastest), (memory, peaks):
            results[size] = {
                name: f"~{figure(value * count / SAMPLE)}" if name in sampled else figure(value)
                for name, value in values.items()
            }
        ours = fastest.pop(rivals.OURS)
        ratios[size] = {
            name: f"{ms / ours:.2f}" for name, ms in fastest.items() if name not in rivals.SLOW
        }
    table("ms", times)
    table("peak MB", memory)
    table("time ÷ `head.predict`'s", ratios)
    print(f"\n~ Run on {SAMPLE:,} points and scaled up. The slowest calls are timed only once.")
    if DEVICE == "cuda":
        graph, features = torch.cuda.CUDAGraph(), clusters(POINTS, 64)[0]
        with torch.cuda.graph(graph):
            fitted().predict(features)
        print(f"head.predict from a CUDA graph: {race({'graph': graph.replay})['graph']:.3f} ms")


@torch.no_grad()
def density():
    """head(features) against torch.distributions, its memory and growth; the kernel's limit."""
    head, x = fitted(), clusters(POINTS, 64)[0]
    mixture = head.mixture.density()
    slow = partial(rivals.distributions_density, mixture=mixture)
    torch.testing.assert_close(
        kernels.class_log_density(x[:999], mixture), slow(x[:999]), rtol=1e-4, atol=0
    )
    jobs = {factor: partial(head, x.repeat(factor, 1)) for factor in (1, 2, 5, 10)}
    ms = race({**jobs, "slow": partial(slow, x)})
    extra = peak_megabytes(jobs[1]) - POINTS * CLASSES * 4 / 1e6
    print(
        f"\nhead(features): {figure(ms[1])} ms; torch.distributions: {figure(ms['slow'])} ms, ",
        end="",
    )
    print(f"{ms['slow'] / ms[1]:.0f} × as long. Memory beyond its output: {extra:.1f} MB.")
    print(
        "Time at 2, 5 and 10 × the points:",
        ", ".join(f"{ms[n] / ms[1]:.1f} ×" for n in (2, 5, 10)),
    )

    z, heavy = rivals.whitened(x, mixture).squeeze(1), mixture.components
    light = heavy._replace(inverse_scale=heavy.inverse_scale / 1e3, exponent=heavy.exponent * 1e6)
    cases = {"default tails": (z, heavy), "ν above 32": (z, light), "far points": (z * 1e6, heavy)}
    peaks, operations = peak_jobs(), 4 * POINTS * heavy.mean.numel()
    jobs = {name: partial(kernels.log_density, *case) for name, case in cases.items()}
    ms = race(jobs | {name: job for name, (job, _) in peaks.items()})
    columns = {"ms": {name: figure(ms[name]) for name in cases}}
    for peak, (_, count) in peaks.items():
        rate = count / ms[peak]
        shares = {name: f"{operations / ms[name] / rate:.0%}" for name in cases}
        columns[f"4·N·M·D against {peak} ({rate / 1e6:,.0f} G/s)"] = shares
    table("`log_density`", columns)


def training():
    """Loss, backward and update, against a `Linear` under the same losses."""
    x, labels = clusters(POINTS, 64)
    head, linear = gmm_nig.GMMNIGHead(64, CLASSES).to(DEVICE), nn.Linear(64, CLASSES).to(DEVICE)
    losses = {
        "head": lambda x: head.loss(x, labels),
        "linear": lambda x: gmm_nig.discriminative_loss(linear(x), labels),
    }

    def step(loss):
        loss(x.detach().requires_grad_()).backward()

    jobs = {name: partial(step, loss) for name, loss in losses.items()}
    ms = race(jobs, 3.0)
    print(
        f"\nTraining step: head {figure(ms['head'])} ms, Linear {figure(ms['linear'])} ms, ",
        end="",
    )
    print(f"ratio {ms['head'] / ms['linear']:.2f}.")


START = """
import sys, time, torch
x = torch.randn(100, 64, device=sys.argv[2])
start = time.perf_counter()
import gmm_nig
imported = time.perf_counter() - start
head = gmm_nig.GMMNIGHead(64, 20).to(x.device)
head.load_state_dict(torch.load(sys.argv[1], weights_only=True))
start = time.perf_counter()
head.predict(x).labels.cpu()
print(imported, time.perf_counter() - start)
"""


def start():
    """Importing and the first call, in new processes: one with empty caches, then three more."""
    with tempfile.TemporaryDirectory() as folder:
        torch.save(fitted().state_dict(), f"{folder}/head.pt")
        command = [sys.executable, "-c", START, f"{folder}/head.pt", DEVICE]
        caches = os.environ | {"NUMBA_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
        runs = [
            [*map(float, subprocess.check_output(command, env=caches).split())] for _ in range(4)
        ]
    imported, first = map(min, zip(*runs[1:], strict=True))
    print(f"\nimport gmm_nig after torch: {imported:.3f} s. First call: {first:.2f} s, ", end="")
    print(f"or {runs[0][1]:.1f} s when it has to compile.")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (inference, density, training, start)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or parts
    warnings.simplefilter("ignore", FutureWarning)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.manual_seed(0)
    threads = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    print(
        torch.cuda.get_device_name() if DEVICE == "cuda" else threads,
        f"| torch {torch.__version__}",
    )
    print(
        "Simulated float32 features, C = 20, K = 3. Times are the fastest of calls made in turn."
    )
    for name in chosen:
        parts[name]()
