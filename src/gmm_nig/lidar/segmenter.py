"""A finished model: points in, labels and their uncertainty out."""

import pickle
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gmm_nig import Prediction, entropy
from gmm_nig.lidar import knn
from gmm_nig.lidar.config import Config
from gmm_nig.lidar.files import save
from gmm_nig.lidar.methods import build
from gmm_nig.lidar.projection import RangeImage, project

__all__ = ["CHECKPOINT", "Segmenter", "to_points"]

CHECKPOINT = "model.pt"
_FORMAT = 2  # 1 lacks `used`, and the sensor and classes of the config


class Segmenter(nn.Module):
    """A method with the projection before it and the way back after it.

    Attributes:
        used: Hashes of the scan files that it was trained or calibrated on, if they are known.

    Example:
        ``Segmenter.load("runs/salsanext").predict(scan.points()).entropy``
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.method = config, build(config)
        self.used: list[str] | None = None
        self.eval()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @torch.no_grad()
    def predict(self, points: Tensor | RangeImage, refine: bool = False) -> Prediction:
        """Predict for points, (N, 4), in the benchmark's classes, where class 0 has probability 0.

        An invalid point keeps its place, with label 0, uniform probabilities, infinite novelty and
        no trust. Only the methods "gmm-nig" and "wrap" give `trust` and `drift`.

        Arguments:
            refine: Average over the nearest pixels in range, instead of taking the point's own.
        """
        view = points if isinstance(points, RangeImage) else self.project(points)
        out = self.method.predict(view.image.unsqueeze(0))
        probs, labels, valid = to_points(view, out.probs[0], refine)
        # A label was chosen before the fade, and stands where that lifted another class above it.
        kept = view.to_points(out.labels[0].where(out.confidence[0] < out.probs[0].amax(0), -1))
        labels = labels.where((kept < 0) | ~valid, kept + 1)
        confidence = probs.gather(1, labels.clamp_min(1)[:, None])[:, 0]
        planes = torch.cat([out.novelty] + ([] if out.trust is None else [out.trust]))
        novelty, *trust = (knn.refine(view, planes) if refine else view.to_points(planes)).T
        rest = [novelty.where(valid, torch.inf)]
        if trust:
            rest += [trust[0].where(valid, 0), out.drift[0, 0, 0].repeat(len(valid))]
        return Prediction(labels, probs, confidence, entropy(probs), *rest)

    def project(self, points: Tensor) -> RangeImage:
        return project(torch.as_tensor(points).to(self.device), self.config.sensor)

    def save(self, path: Path) -> None:
        content = {"config": asdict(self.config), "state": self.state_dict(), "used": self.used}
        save({"format": _FORMAT, **content}, path)

    @classmethod
    def load(
        cls, path: Path | str, device: str | torch.device = "cpu", **sensor: Any
    ) -> "Segmenter":
        """Load a checkpoint, or the one in a run's folder.

        Arguments:
            sensor: Another ``height``, ``width``, ``fov_up`` or ``fov_down``; None keeps its own.
        """
        path = Path(path, CHECKPOINT) if Path(path).is_dir() else Path(path)
        if not path.is_file():
            other = next(path.parent.glob(f"*-{CHECKPOINT}"), None)  # the demo's
            remedy = f"name {other}" if other else "`gmm-nig train` writes it when it finishes"
            raise ValueError(f"{path} does not exist; {remedy}")
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
            version = saved["format"]
        except (pickle.UnpicklingError, EOFError, LookupError, OSError, RuntimeError, TypeError):
            raise ValueError(
                f"{path} is damaged, or is not the {CHECKPOINT} of a finished run"
            ) from None
        if version not in (1, _FORMAT):
            raise ValueError(f"{path} has format {version}, expected {_FORMAT}; update gmm-nig")
        config = Config(**saved["config"])
        if changes := {name: value for name, value in sensor.items() if value is not None}:
            config = replace(config, crop=None, **changes)
        segmenter = cls(config)
        segmenter.used = saved.get("used")
        segmenter.load_state_dict(saved["state"])
        return segmenter.to(device)


def to_points(view: RangeImage, probs: Tensor, refine: bool) -> tuple[Tensor, Tensor, Tensor]:
    """From probabilities, (C, H, W), the points', (N, 1 + C), their argmax and which are valid."""
    probs = knn.refine(view, probs) if refine else view.to_points(probs)
    valid = view.valid & ~probs.sum(1).isnan()
    probs[~valid] = 1 / probs.shape[1]
    return F.pad(probs, (1, 0)), (probs.max(1).indices + 1) * valid, valid
