"""Real data and trained models for the benchmarks.

Each data set takes the folder that holds `semantickitti/`, `wads/`, `nuscenes/` and `camvid/`,
and returns a list of `Frame`. Each pretrained model's `load` takes the folder of its weights.
"""

from . import cgnet, mininet, points, resnet, squeezeseg
from .camvid import DUSK, VOID, camvid
from .camvid import NAMES as CAMVID_NAMES
from .camvid import SHIFTS as IMAGE_SHIFTS
from .frame import Frame
from .scans import NAMES as KITTI_NAMES
from .scans import SENSOR, coords, kitti, mask, nuscenes, wads

__all__ = [
    "CAMVID_NAMES",
    "DUSK",
    "IMAGE_SHIFTS",
    "KITTI_NAMES",
    "SENSOR",
    "VOID",
    "Frame",
    "camvid",
    "cgnet",
    "coords",
    "kitti",
    "mask",
    "mininet",
    "nuscenes",
    "points",
    "resnet",
    "squeezeseg",
    "wads",
]
