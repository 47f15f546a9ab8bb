"""The way back from pixels to points that minds depth, and carries probabilities."""

import torch
from torch import Tensor
from torch.nn import functional as F

from gmm_nig.lidar.projection import RangeImage

__all__ = ["refine"]

_CHUNK = 1 << 16


def refine(
    view: RangeImage,
    values: Tensor,
    k: int = 5,
    window: int = 5,
    sigma: float = 1.0,
    cutoff: float = 1.0,
) -> Tensor:
    """Give each point the mean of values, (C, H, W), over its nearest pixels in range: (N, C).

    This is RangeNet++'s search (Milioto et al., 2019) with a mean in place of the vote. Among the
    window's filled pixels, distance = |range difference|·(1 − Gaussian weight of the offset); the
    k nearest within the cutoff count, and the point's own pixel always does. Azimuth wraps.
    """
    height, width = view.winner.shape
    device = values.device
    steps = torch.arange(window, device=device) - window // 2
    down, across = torch.cartesian_prod(steps, steps).T
    gaussian = (-(down**2 + across**2) / (2 * sigma**2)).softmax(0)

    pixels = torch.arange(height * width, device=device).unsqueeze(1)
    rows = pixels // width + down
    neighbours = rows.clamp(0, height - 1) * width + (pixels + across) % width
    ranges = view.to_pixels(view.range, empty=torch.inf).flatten()[neighbours]
    ranges[(rows < 0) | (rows >= height)] = torch.inf
    nobody = height * width
    table = F.pad(values.flatten(1).T, (0, 0, 0, 1)).contiguous()

    means, home = [], view.pixel.clamp_min(0)
    for pixel, own in zip(home.split(_CHUNK), view.range.split(_CHUNK), strict=True):
        distance = (ranges[pixel] - own.unsqueeze(1)).abs() * (1 - gaussian)
        distance[:, window**2 // 2] = -1
        distance, slot = distance.topk(k, largest=False, sorted=False)
        chosen = neighbours[pixel.unsqueeze(1), slot]
        chosen[distance > cutoff] = nobody
        means.append(F.embedding_bag(chosen, table, mode="mean", padding_idx=nobody))
    return torch.cat(means)
