"""Training with the head against the same net, loss, steps and batches under softmax.

    python benchmarks/training.py DATA [PART ...] [--seeds 0 1 2]

Weights are kept under runs/; delete runs/training after a change to the head. `ptv3` needs

    pip install --no-deps --target runs/ptv3-packages -r benchmarks/training_ptv3.txt
"""

import argparse
from functools import partial

import training_camvid as camvid
import training_cost
import training_lidar as lidar
import training_published as published
from training_scores import show

TABLES = {
    "camvid": ("CamVid, 900 steps", camvid.uncalibrated),
    "calibrated": ("CamVid, fitted on other test places", camvid.calibrated),
    "short": ("CamVid, 300 steps", partial(camvid.uncalibrated, steps=camvid.SHORT)),
    "long": ("CamVid, 2,700 steps", partial(camvid.uncalibrated, steps=camvid.LONG)),
    "weights": ("Generative weight, on CamVid's validation frames", camvid.weights),
    "weights-long": ("The same, 2,700 steps", partial(camvid.weights, steps=camvid.LONG)),
    "published": ("The paper's rule on CamVid, 300 steps", published.compared),
    "small": ("The small LiDAR net", lidar.small),
    "ptv3": ("A narrow PTv3", lidar.ptv3),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data")
    known = [*TABLES, "cost"]
    parser.add_argument("parts", nargs="*", default=known, help=", ".join(known))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(known):
        parser.error(f"expected parts among {known}, received {sorted(unknown)}")
    for part in arguments.parts:
        if part == "cost":
            training_cost.main()
        else:
            title, rows = TABLES[part]
            show(title, (rows(arguments.data, seed) for seed in arguments.seeds))
