"""What `fit` and `calibrate` cost in time and memory.

    python benchmarks/fit.py DATA

On the real models, scans are repeated to make up the count, and the time is set against one pass
of the model over as many: its clean passes are timed inside the same fit. Each row has a process
of its own.
"""

import argparse
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

import real
import torch

import gmm_nig

# Points, classes and features of simulated data.
SIZES = (1000, 2, 16), (100_000, 20, 64), (5_000_000, 20, 64), (200_000, 1000, 1024)
BATCH = 10_000


def peak():
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f}"


def on_model(data, name, count):
    model, passes = getattr(real, name).load(data / name), []
    if name == "cgnet":
        frames, uq = real.camvid(data, "test")[::4], gmm_nig.wrap(model, ignore_index=real.VOID)
    else:
        frames = real.kitti(data)
        uq = gmm_nig.wrap(model, ignore_index=0, coords=real.coords, mask=real.mask)

    def step(model, batch):
        start = time.perf_counter()
        model(batch[0])
        passes.append(time.perf_counter() - start)
        return batch[1]

    batches = [(frame.input[None], frame.labels[None]) for frame in frames]
    uq.fit(batches[:1], progress=False)  # compiles the kernels
    start = time.perf_counter()
    uq.fit(islice(cycle(batches), count), step=step, progress=False)
    seconds = time.perf_counter() - start
    return f"| {name} | {count} | {seconds:.0f} | {seconds / sum(passes[:count]):.2f} | {peak()} |"


def on_layer(points, classes, width):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    means, layer = 2 * torch.randn(classes, width) / width**0.5, torch.nn.Linear(width, classes)
    layer.load_state_dict({"weight": means, "bias": -means.square().sum(1) / 2})
    size = min(BATCH, points // 10)

    def batches():
        for _ in range(points // size):
            labels = torch.randint(classes, (size,))
            yield torch.randn(size, width).add_(means[labels]), labels

    uq, cells = gmm_nig.wrap(layer), []
    gmm_nig.GMMNIGHead(2, 2).fit(torch.randn(9, 2), torch.arange(9) % 2)  # loads the kernels
    for call in uq.fit, uq.calibrate:
        start = time.process_time()
        call(batches(), progress=False)
        cells += [f"{time.process_time() - start:.1f}", peak()]
    return f"| {points:,} | {classes} | {width} | {' | '.join(cells)} |"


def apart(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        print(pool.submit(function, *arguments).result(), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="holds the data sets and the models' weights")
    parser.add_argument("--models", nargs="*", default=["mininet", "squeezeseg", "cgnet"])
    parser.add_argument("--scans", nargs="+", type=int, default=[100, 300])
    parser.add_argument("--sizes", nargs="*", type=int, default=range(len(SIZES)), help="indices")
    args = parser.parse_args()
    print("| Model | Scans | fit, s | ÷ one pass | Peak MB |\n|---|---:|---:|---:|---:|")
    for name in args.models:
        for count in args.scans:
            apart(on_model, args.data, name, count)
    print("\n| Points | Classes | Features | fit, CPU s | Peak MB | Then calibrate | Peak MB |")
    print("|" + "---:|" * 7)
    for index in args.sizes:
        apart(on_layer, *SIZES[index])
