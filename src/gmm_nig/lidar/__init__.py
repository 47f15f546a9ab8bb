"""LiDAR segmentation from files to a report. Projection and .bin files need no extra."""

from gmm_nig.lidar.clouds import write_prediction
from gmm_nig.lidar.datasets import read_points

__all__ = ["read_points", "write_prediction"]
