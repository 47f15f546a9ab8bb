"""Per-point uncertainty for segmentation models, in one pass."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .abstention import Abstention
from .calibration import fit_temperature
from .config import PUBLISHED, HeadConfig
from .decomposition import decompose
from .head import GMMNIGHead
from .hosts import Handle, Summary, replace_classifier, wrap
from .label_sets import LabelSets
from .learning import adapt, add_class
from .losses import discriminative_loss, focal_loss, generative_loss, lovasz_softmax
from .niw import NIWPosterior
from .novelty import NoveltyMeter
from .posterior import NIGPosterior
from .sinkhorn import SinkhornEM
from .state import NotFittedError
from .student_t import student_t_logpdf
from .uncertainty import Prediction, entropy

if TYPE_CHECKING:
    from . import metrics

__all__ = [
    "PUBLISHED",
    "Abstention",
    "GMMNIGHead",
    "Handle",
    "HeadConfig",
    "LabelSets",
    "NIGPosterior",
    "NIWPosterior",
    "NotFittedError",
    "NoveltyMeter",
    "Prediction",
    "SinkhornEM",
    "Summary",
    "adapt",
    "add_class",
    "decompose",
    "discriminative_loss",
    "entropy",
    "fit_temperature",
    "focal_loss",
    "generative_loss",
    "lovasz_softmax",
    "metrics",
    "replace_classifier",
    "student_t_logpdf",
    "wrap",
]


def __getattr__(name: str) -> Any:
    if name == "metrics":  # torchmetrics is slow to import
        return import_module(".metrics", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
