"""The Student-t density, accurate from very heavy tails to the Gaussian limit."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from .. import formulas
from ..kernels import Components
from ..support.checks import can_read


def student_t_logpdf(
    x: Tensor, df: Tensor | float, loc: Tensor | float = 0.0, scale: Tensor | float = 1.0
) -> Tensor:
    """Elementwise log-density of the Student-t; arguments broadcast and are differentiable.

        log p = log Γ((ν + 1)/2) − log Γ(ν/2) − ½·log(νπ) − log σ − (ν + 1)/2 · log(1 + z²/ν)

    with z = (x − μ)/σ. Half-precision input gives float32.

    Example:
        >>> student_t_logpdf(torch.zeros(1), df=1.0).exp()  # 1/π
        tensor([0.3183])
    """
    x = torch.as_tensor(x)
    dtype = torch.promote_types(x.dtype, torch.float32)
    for argument in (df, loc, scale):
        if isinstance(argument, Tensor) and argument.ndim:
            dtype = torch.promote_types(dtype, argument.dtype)
    nu, mu, sigma = (
        torch.as_tensor(value, dtype=torch.float64, device=x.device) for value in (df, loc, scale)
    )
    if can_read(x):
        for name, value in ("df", nu), ("scale", sigma):
            if (value <= 0).any():
                raise ValueError(f"Expected {name} > 0, received {value.min().item()}.")
    # Beyond 1e100 the density is Gaussian to the last bit; this admits df = inf.
    nu = nu.clamp_max(1e100)
    ratio = ((x.double() - mu) / sigma).square() / nu
    return formulas.score(log_normaliser(nu) - sigma.log(), (nu + 1) / 2, ratio.log1p()).to(dtype)


def log_normaliser(df: Tensor) -> Tensor:
    """log Γ((ν + 1)/2) − log Γ(ν/2) − ½·log(νπ) for float64 ν.

    The two lgammas cancel as ν grows, even in float64, so large ν takes the asymptotic series.
    """
    small, large = df.clamp_max(200), df.clamp_min(200)
    direct = ((small + 1) / 2).lgamma() - (small / 2).lgamma() - (small * math.pi).log() / 2
    r = 1 / large
    series = -math.log(2 * math.pi) / 2 - r / 4 + r**3 / 24 - r**5 / 20
    return torch.where(df < 200, direct, series)


def student_t_components(df: Tensor, loc: Tensor, scale: Tensor) -> Components:
    """The kernel's form of M products of D Student-t densities, from ν (M,), μ and σ (M, D)."""
    offset = loc.shape[1] * log_normaliser(df) - scale.log().sum(1)
    return Components(loc, 1 / (scale * df.sqrt().unsqueeze(1)), (df + 1) / 2, offset)


@lru_cache(1024)
def student_t_quantile(level: float, df: float) -> float:
    """The t below which the given share lies, for ν ≥ 1.

    With t = √ν·cot θ, the density of θ is in proportion to sin^(ν − 1) θ, which is integrated.
    """
    if level < 0.5:
        return -student_t_quantile(1 - level, df)
    steps = np.linspace(0, 1, 1 << 14) ** 2  # finer in the tail
    angles = math.pi / 2 * steps
    middle = np.sin((angles[1:] + angles[:-1]) / 2) ** (df - 1)
    tail = np.concatenate([[0], np.cumsum(middle * np.diff(angles))])
    return math.sqrt(df) / math.tan(np.interp(2 * (1 - level) * tail[-1], tail, angles))
