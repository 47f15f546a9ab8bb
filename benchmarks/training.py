"""Training with the head against the same net, loss, steps and batches under softmax.

    python benchmarks/training.py DATA

Weights are kept under runs/; delete runs/training after a change to the head. `ptv3` needs

    pip install --no-deps --target runs/ptv3-packages -r benchmarks/training_ptv3.txt
"""

import argparse

import training_camvid as camvid
import training_lidar as lidar
import training_published as published
from common import keep_freed_memory
from training_scores import show

TABLES = {
    "camvid": ("CamVid, 900 steps", camvid.compared, 5),
    "published": ("The paper's rule on CamVid, 300 steps", published.compared, 3),
    "ptv3": ("A narrow PTv3 on concatenated scans", lidar.compared, 3),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--parts", nargs="+", choices=TABLES, default=TABLES)
    arguments = parser.parse_args()
    keep_freed_memory()
    for title, rows, seeds in map(TABLES.get, arguments.parts):
        show(title, [rows(arguments.data, seed) for seed in range(seeds)])
