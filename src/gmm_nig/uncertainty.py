"""What the head reports about each point."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["Prediction", "entropy"]


def entropy(probs: Tensor, dim: int = 1) -> Tensor:
    """Shannon entropy in nats, H = −Σ p·log p, with 0·log 0 = 0.

    Args:
        probs: Probabilities (not logits), such as (N, C) or (B, C, *).
        dim: The class axis, which the result lacks.

    Example:
        >>> entropy(torch.tensor([[0.5, 0.5], [1.0, 0.0]]))
        tensor([0.6931, 0.0000])
    """
    # log 1 in place of log 0 keeps the gradient finite as well as the value.
    return (probs * -torch.where(probs == 0, 1.0, probs).log()).sum(dim)


class Prediction(NamedTuple):
    """Labels and their uncertainty, for N points or for a batch of grids.

    Attributes:
        labels: The predicted class, (N,) or (B, *).
        probs: Class probabilities, (N, C) or (B, C, *).
        confidence: The probability of the predicted class, shaped as ``labels``.
        entropy: Entropy of ``probs`` in nats, shaped as ``labels``.
        novelty: Negative log-density per feature, shaped as ``labels``. Higher is less familiar.
    """

    labels: Tensor
    probs: Tensor
    confidence: Tensor
    entropy: Tensor
    novelty: Tensor

    def take(self, index: Tensor) -> "Prediction":
        """Go from voxels or pixels to points.

        Args:
            index: Each point's voxel, or its pixel counted row by row through the batch, (P,).

        Returns:
            A prediction for P points.
        """
        index = torch.as_tensor(index, device=self.labels.device).long()
        size = self.labels.numel()
        if index.ndim != 1:
            raise ValueError(
                f"Expected one flat index per point, received shape {tuple(index.shape)}. "
                "For a range image pass row * width + column."
            )
        if len(index) and not 0 <= (low := int(index.min())) <= (high := int(index.max())) < size:
            raise ValueError(
                f"Expected indices from 0 to {size - 1}, received {low if low < 0 else high}. "
                "Pass the map of this scan, and leave out points that have no voxel or pixel."
            )
        return Prediction(
            self.labels.flatten()[index],
            self.probs.movedim(1, -1).flatten(0, -2)[index],
            self.confidence.flatten()[index],
            self.entropy.flatten()[index],
            self.novelty.flatten()[index],
        )

    def resize(self, size: tuple[int, int]) -> "Prediction":
        """Go to an image's (height, width): probabilities and novelty bilinearly."""
        if self.probs.ndim != 4:
            raise ValueError(
                f"Expected a prediction on an image grid, (B, C, H, W), received "
                f"{tuple(self.probs.shape)}. Use take(index) to go from voxels to points."
            )
        if tuple(size) == self.labels.shape[1:]:
            return self

        def stretch(grid: Tensor) -> Tensor:
            return F.interpolate(grid, size, mode="bilinear", align_corners=False)

        probs = stretch(self.probs)
        # Labels that are not the most probable class (the model's own, kept) stay so.
        kept = self.confidence < self.probs.amax(1)
        nearest = F.interpolate(
            torch.stack([self.labels, kept.long()], 1).float(), size, mode="nearest-exact"
        ).long()
        labels = torch.where(nearest[:, 1] > 0, nearest[:, 0], probs.argmax(1))
        confidence = probs.gather(1, labels.unsqueeze(1)).squeeze(1)
        # An infinite novelty times an interpolation weight of zero is NaN.
        novelty = stretch(self.novelty.unsqueeze(1)).squeeze(1).nan_to_num(torch.inf, torch.inf)
        return Prediction(labels, probs, confidence, entropy(probs), novelty)
