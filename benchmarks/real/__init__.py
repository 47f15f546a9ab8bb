"""Real data and trained models for the benchmarks.

Each data set takes the folder that holds `semantickitti/`, `wads/`, `nuscenes/`, `camvid/`,
`aerial/`, `drives/` and `poses/`. All but `drives` return a list of `Frame`. Each pretrained
model's `load` takes the folder of its weights.
"""

from . import aerial, cgnet, mininet, pointnet2, points, resnet, squeezeseg
from .camvid import DUSK, VOID, camvid
from .camvid import NAMES as CAMVID_NAMES
from .camvid import SHIFTS as IMAGE_SHIFTS
from .drives import Sweep, drives
from .frame import Frame
from .pointnet2 import front, front_of
from .scans import NAMES as KITTI_NAMES
from .scans import SENSOR, UNSEEN_SHIFTS, coords, kitti, mask, nuscenes, wads

__all__ = [
    "CAMVID_NAMES",
    "DUSK",
    "IMAGE_SHIFTS",
    "KITTI_NAMES",
    "SENSOR",
    "UNSEEN_SHIFTS",
    "VOID",
    "Frame",
    "Sweep",
    "aerial",
    "camvid",
    "cgnet",
    "coords",
    "drives",
    "front",
    "front_of",
    "kitti",
    "mask",
    "mininet",
    "nuscenes",
    "pointnet2",
    "points",
    "resnet",
    "squeezeseg",
    "wads",
]
