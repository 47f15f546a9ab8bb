"""What `wrap(...).fit` costs on the real SqueezeSeg, beside the model's own forward passes.

    python benchmarks/fit.py ../shared/data ../shared/data/squeezeseg

The real training scans are repeated to make up the count. Forward passes are timed inside the
same fit, so both figures meet the same machine. Each size runs in a process of its own.
"""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context

from cached import arguments, load_squeezeseg

import gmm_nig
from gmm_nig.lidar.datasets import find_scans
from gmm_nig.lidar.projection import Sensor, project


def measure(data, checkpoint, count):
    batches = []
    for scan in find_scans(data / "semantickitti", "train")[:30]:
        view = project(scan.points(), Sensor(width=2048))
        batches.append((view.image[None], view.to_pixels(scan.labels())[None]))
    passes = []

    def step(model, batch):
        start = time.perf_counter()
        model(batch[0])
        passes.append(time.perf_counter() - start)
        return batch[1]

    start = time.perf_counter()
    uq = gmm_nig.wrap(load_squeezeseg(checkpoint), ignore_index=0)
    uq.fit(islice(cycle(batches), count), step=step, progress=False)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (
        f"{count:4} scans: fit {seconds:6.1f} s, inference {sum(passes):6.1f} s, "
        f"ratio {seconds / sum(passes):.2f}, peak memory {peak / 1024:.0f} MB"
    )


if __name__ == "__main__":
    args = arguments(__doc__).parse_args()
    for count in 30, 300:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(pool.submit(measure, args.data, args.checkpoint, count).result(), flush=True)
