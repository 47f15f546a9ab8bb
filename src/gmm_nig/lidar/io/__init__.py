"""Reading and writing point clouds. Each format's library is imported when it is first needed."""

from gmm_nig.lidar.io.cloud import Cloud
from gmm_nig.lidar.io.reading import read_cloud
from gmm_nig.lidar.io.sweeps import read_points
from gmm_nig.lidar.io.writing import write_prediction

__all__ = ["Cloud", "read_cloud", "read_points", "write_prediction"]
