"""SemanticKITTI, nuScenes-lidarseg and plain folders of scans."""

from gmm_nig.lidar.datasets.classes import read_classes
from gmm_nig.lidar.datasets.discovery import find_scans
from gmm_nig.lidar.datasets.nuscenes import NUSCENES
from gmm_nig.lidar.datasets.scans import Benchmark, Scan
from gmm_nig.lidar.datasets.semantickitti import COMMON_CLASSES, FALLING_SNOW, SEMANTICKITTI

__all__ = [
    "BENCHMARKS",
    "COMMON_CLASSES",
    "FALLING_SNOW",
    "NUSCENES",
    "SEMANTICKITTI",
    "Benchmark",
    "Scan",
    "find_scans",
    "read_classes",
]

BENCHMARKS = {benchmark.name: benchmark for benchmark in (SEMANTICKITTI, NUSCENES)}
