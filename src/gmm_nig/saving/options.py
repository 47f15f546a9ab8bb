"""A saved state's format, and the options that it carries."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ..config import HeadConfig

FORMAT = 3

# A part of the format. Options are float32, which averaging two states cannot truncate.
_OPTIONS = (
    *("ignore_index", "host_logits", "keep_labels", "whiten", "scaling", "doubt", "density"),
    *("linear", "neighbourhoods", "class_biases", "correction", "scan_doubt", "prior_strength"),
    *("prior_scale", "saturation", "scan_correlation"),
)


def encode(config: HeadConfig, ignore_index: int, hosted: bool) -> Tensor:
    """The options that shape a result, but not the sizes, which the shapes give."""
    values = asdict(config) | {"ignore_index": ignore_index, "host_logits": hosted}
    return torch.tensor([values[name] or 0 for name in _OPTIONS], dtype=torch.float32)


def decode(options: Tensor) -> dict[str, float]:
    return {n: float(f"{v:.5g}") for n, v in zip(_OPTIONS, options.tolist(), strict=True)}


def check_options(saved: Tensor, own: Tensor) -> None:
    """Refuse other options than a head's own. It takes the state's `keep_labels` instead."""
    ours, theirs = decode(own), decode(saved)
    differ = [n for n in _OPTIONS if not math.isclose(ours[n], theirs[n], rel_tol=1e-3)]
    if names := [name for name in differ if name != "keep_labels"]:
        expected, received = (", ".join(f"{n}={v[n]:g}" for n in names) for v in (ours, theirs))
        raise ValueError(
            f"Expected a state that was saved with {expected}, received one with {received} "
            "(1 is True). Pass the options that it was saved with, or use gmm_nig.load."
        )


def format_of(state: Mapping[str, Any]) -> int | None:
    """None if the state holds no head."""
    version = state.get("format_version", state.get("head.format_version"))
    if version is not None and not 1 <= round(float(version)) <= FORMAT:
        raise ValueError(
            f"Expected a head saved in format {FORMAT} or earlier, received format "
            f"{round(float(version))}. Upgrade gmm-nig to the version that saved it."
        )
    return version if version is None else round(float(version))
