"""A head's saved state: its format, the options that it carries, and the way up from format 1."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ..bayes.mixture import join
from ..config import HeadConfig
from ..readout.evidence import tempering
from ..readout.trust import NEVER
from .status import FIELDS

__all__ = ["FORMAT", "check_options", "decode", "encode", "format_of", "migrate"]

FORMAT = 2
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
    ours, theirs = decode(own), decode(saved)
    if names := [n for n in _OPTIONS if not math.isclose(ours[n], theirs[n], rel_tol=1e-3)]:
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


def migrate(
    saved: Mapping[str, Tensor], blank: dict[str, Tensor], config: HeadConfig, hosted: bool
) -> dict[str, Tensor]:
    """A head's or a handle's state of format 1, over that of a new head of its size.

    Its weights become the fitted evidence, with no gate; its doubt is g, with a uniform prior; and
    its temperature for a scan is the fade by level.
    """
    old = {key.removeprefix("head."): value.cpu() for key, value in saved.items()}
    new = blank | {key: value for key, value in old.items() if key.startswith("mixture.")}
    if "projection" in old:
        wide = join(old["projection"], old["mixture.center"], old["mixture.matrix"])
        new |= {"mixture.wide_center": wide[0].float(), "mixture.wide_matrix": wide[1].float()}
        new["mixture.projection"] = old["projection"]
    ones, active = torch.ones_like(old["bias"]), bool(old["calibration.active"] > 0.5)
    weights = {name: old[f"calibration.{name}"] for name in ("host_weight", "weight", "bias")}
    if not active:
        start = tempering(len(old["mixture.center"])) / (1 + hosted) if config.scaling else 1.0
        weight = start * config.density * (4 * old["log_weight"]).exp() * ones
        weights = {"host_weight": ones, "weight": weight, "bias": 4 * old["bias"]}
    elif config.scaling and bool(weights["host_weight"].any()) != hosted:
        raise ValueError(
            f"Expected a state that was saved with host_logits={hosted}, received one with "
            f"host_logits={not hosted}. Pass the options that it was saved with."
        )
    names = "model_weight", "density_weight", "bias"
    new |= {f"readout.evidence.{n}": v for n, v in zip(names, weights.values(), strict=True)}
    new["readout.evidence.log_frequency"] = weights["bias"] * (not hosted)
    trust = {"validated": torch.tensor(NEVER)}
    if active:
        trust |= {name: old[f"calibration.{name}"] for name in ("typical", "spread")}
    if active and old.get("drift.usual", 1) < 1:
        usual, deviation = old["drift.usual"].item(), max(old["drift.deviation"].item(), 0.05)
        strength = 6.0 * (config.doubt and config.density and config.scan_doubt)
        trust["limits"] = torch.tensor([1, strength * (usual + 2 * deviation)])
        trust["strengths"] = torch.tensor([0, 0, strength, 0])
        trust["usual"] = torch.tensor([NEVER, usual, NEVER])
        trust["deviation"] = torch.tensor([1, deviation, 1])
    new |= {f"readout.trust.{name}": value.float() for name, value in trust.items()}
    new["status.values"][FIELDS.index("calibrated")] = 1
    return new
