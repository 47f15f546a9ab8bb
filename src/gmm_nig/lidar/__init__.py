"""Point cloud files, and LiDAR segmentation from files to a report."""

from gmm_nig.lidar.io import Cloud, read_cloud, read_points, write_prediction

__all__ = ["Cloud", "read_cloud", "read_points", "write_prediction"]
