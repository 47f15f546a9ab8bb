"""Linear maps that make a product over dimensions a fair model of correlated features."""

import torch
from torch import Tensor

_RIDGE = 1e-3


def whitening_matrix(within: Tensor, between: Tensor, points: Tensor, decorrelate: bool) -> Tensor:
    """A, (D, D), with A·Σ·Aᵀ = I for Σ the covariance `within`, made safely invertible.

        A = (R + λI)^(−1/2) · diag(σ)⁻¹,   R = correlations,   λ = 0.001 + D / points

    The symmetric root keeps each output close to its input channel, and moves smoothly with Σ.

    Args:
        within: The pooled within-class covariance, (D, D).
        between: The variance of the class means, (D,); the scale for channels with no spread.
        points: How many points `within` rests on.
        decorrelate: If false, only divide by σ.
    """
    variance = within.diagonal() + 1e-6 * between
    # A dead channel gets a small share of a typical live one's variance.
    live = torch.where(variance > 1e-20 * variance.max(), variance, torch.nan)
    typical = live.sort().values.gather(0, (live > 0).sum(0, keepdim=True) // 2 % len(live))
    scale = (variance + _RIDGE * typical.nan_to_num(1 / _RIDGE).clamp_min(1e-40)).rsqrt()
    if not decorrelate:
        return scale.diag()
    correlation = within * scale * scale.unsqueeze(1)
    diagonal = 1 - correlation.diagonal() + _RIDGE + len(within) / points.clamp_min(len(within))
    return _inverse_root(correlation + diagonal.diag()) * scale


def discriminant_projection(x: Tensor, labels: Tensor, width: int) -> Tensor:
    """Orthonormal rows, (width, F): the directions that part the classes, then the widest others.

    The first serve the labels and the rest serve novelty. x is (N, F) and labels is (N,).
    """
    _, index, sizes = labels.unique(return_inverse=True, return_counts=True)
    x = x - x.mean(0)
    means = x.new_zeros(len(sizes), x.shape[1]).index_add(0, index, x) / sizes.unsqueeze(1)
    residual = x.sub_(means[index])
    within, means = (residual.T @ residual).double() / len(x), means.double()
    matrix = whitening_matrix(within, means.square().mean(0), sizes.sum(), decorrelate=True)
    parting = torch.linalg.svd(means @ matrix.T, full_matrices=False).Vh[: len(sizes) - 1] @ matrix
    widest = torch.linalg.eigh(within).eigenvectors.flip(1).T
    return torch.linalg.qr(torch.cat([parting, widest])[:width].T).Q.T.float()


def _inverse_root(matrix: Tensor) -> Tensor:
    """Coupled Newton–Schulz steps: unlike `eigh`, matrix products never wait for the device."""
    eye = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    norm = matrix.norm()
    root, inverse = matrix / norm, eye
    # The smallest eigenvalue, at least 0.001 / D, grows 2.25-fold a step, then converges fast.
    for _ in range(18 if len(matrix) <= 64 else 24):
        step = torch.addmm(eye, inverse, root, beta=1.5, alpha=-0.5)
        root, inverse = root @ step, step @ inverse
    return inverse / norm.sqrt()
