"""SemanticKITTI (Behley et al., 2019), and datasets in its layout such as WADS."""

from gmm_nig.lidar.datasets.scans import Benchmark, Category
from gmm_nig.lidar.projection import Sensor

__all__ = ["COMMON_CLASSES", "FALLING_SNOW", "SEMANTICKITTI", "SPLITS"]

FALLING_SNOW, LYING_SNOW = 110, 111  # the raw ids that WADS adds

SPLITS = {
    "train": [f"{n:02d}" for n in range(11) if n != 8],
    "val": ["08"],
    "test": [f"{n:02d}" for n in range(11, 22)],
}

SEMANTICKITTI = Benchmark(
    name="semantickitti",
    categories=(
        Category("unlabeled", "#bbbbbb", (0, 1, 52, 99, FALLING_SNOW, LYING_SNOW)),
        Category("car", "#2f7ed8", (10, 252)),
        Category("bicycle", "#39d0e0", (11,)),
        Category("motorcycle", "#1b3a8c", (15,)),
        Category("truck", "#5b35b5", (18, 258)),
        Category("other-vehicle", "#8fa8ff", (20, 13, 16, 256, 257, 259)),
        Category("person", "#e8202a", (30, 254)),
        Category("bicyclist", "#ff4fc3", (31, 253)),
        Category("motorcyclist", "#8f1d56", (32, 255)),
        Category("road", "#8a6a9e", (40, 60)),
        Category("parking", "#f0b3e6", (44,)),
        Category("sidewalk", "#4b2a56", (48,)),
        Category("other-ground", "#b0476b", (49,)),
        Category("building", "#f2c12e", (50,)),
        Category("fence", "#f07f36", (51,)),
        Category("vegetation", "#2a9235", (70,)),
        Category("trunk", "#7a4312", (71,)),
        Category("terrain", "#a3d86a", (72,)),
        Category("pole", "#15b8a0", (80,)),
        Category("traffic-sign", "#c40000", (81,)),
    ),
    sensor=Sensor(),
    columns=4,
    intensity_scale=1.0,
    label_dtype="<u4",
    absent_scores_zero=True,
    epochs=50,
    splits=tuple((name, split) for split, names in SPLITS.items() for name in names),
)

# Car, road, sidewalk, building, fence, vegetation, trunk, terrain, pole and traffic sign: a
# handful of scans holds enough of these for a stable mIoU.
COMMON_CLASSES = (1, 9, 11, 13, 14, 15, 16, 17, 18, 19)
