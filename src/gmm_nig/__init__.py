"""Per-point uncertainty for segmentation models, in one pass."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .attach.handle import Handle
from .attach.wrap import replace_classifier, wrap
from .bayes.nig import NIGPosterior
from .bayes.niw import NIWPosterior
from .bayes.sinkhorn import SinkhornEM
from .bayes.student_t import student_t_logpdf
from .config import PUBLISHED, HeadConfig
from .fitting.summary import Summary
from .fitting.temperature import fit_temperature
from .fusion import Fusion
from .head import GMMNIGHead
from .health import Health
from .loading import load
from .losses import discriminative_loss, focal_loss, generative_loss, lovasz_softmax
from .prediction import Prediction, entropy
from .report.report import Report
from .support.checks import NotFittedError
from .tools.abstention import Abstention
from .tools.choosing import choose_scans
from .tools.decomposition import decompose
from .tools.label_issues import label_issues
from .tools.label_sets import LabelSets
from .tools.learning import adapt, add_class
from .tools.novelty import NoveltyMeter

if TYPE_CHECKING:
    from . import lidar, metrics

__all__ = [
    "PUBLISHED",
    "Abstention",
    "Fusion",
    "GMMNIGHead",
    "Handle",
    "HeadConfig",
    "Health",
    "LabelSets",
    "NIGPosterior",
    "NIWPosterior",
    "NotFittedError",
    "NoveltyMeter",
    "Prediction",
    "Report",
    "SinkhornEM",
    "Summary",
    "adapt",
    "add_class",
    "choose_scans",
    "decompose",
    "discriminative_loss",
    "entropy",
    "fit_temperature",
    "focal_loss",
    "generative_loss",
    "label_issues",
    "lidar",
    "load",
    "lovasz_softmax",
    "metrics",
    "replace_classifier",
    "student_t_logpdf",
    "wrap",
]


def __getattr__(name: str) -> Any:
    if name in ("lidar", "metrics"):  # their libraries are slow to import
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
