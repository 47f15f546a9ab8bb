"""The uncertainty methods, by name."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gmm_nig.lidar.config import Config, check_choice
from gmm_nig.lidar.methods.base import Method
from gmm_nig.lidar.methods.ddu import DDU
from gmm_nig.lidar.methods.evidential import Evidential
from gmm_nig.lidar.methods.gmmseg import GMMSeg
from gmm_nig.lidar.methods.ours import GMMNIG, Wrapped
from gmm_nig.lidar.methods.published import Published
from gmm_nig.lidar.methods.sampling import MEMBERS, Ensemble, MCDropout

__all__ = ["METHODS", "Method", "build", "networks"]


class Recipe(NamedTuple):
    """How a method is made.

    Attributes:
        scaling: What it fits on held-out scans, unless the run says otherwise.
        softmax_networks: How many trained softmax networks it uses; 0 if it trains its own.
    """

    title: str
    make: Callable[..., Method]
    scaling: str = "none"
    softmax_networks: int = 0


METHODS = {
    "softmax": Recipe("Softmax (MSP)", Method, softmax_networks=1),
    "temperature": Recipe("Temperature scaling", Method, "temperature", 1),
    "temperature-bias": Recipe("Temperature + class bias", Method, "bias", 1),
    "mc-dropout": Recipe("MC Dropout", MCDropout, softmax_networks=1),
    "ensemble": Recipe("Deep ensemble", Ensemble, softmax_networks=MEMBERS),
    "evidential": Recipe("Evidential", Evidential),
    "ddu": Recipe("DDU", DDU, "temperature"),
    "gmmseg": Recipe("GMMSeg", GMMSeg),
    "gmm-nig-published": Recipe("GMM-NIG as published", Published),
    "gmm-niw": Recipe("GMM-NIW", partial(Published, rank=8)),
    "gmm-nig": Recipe("GMM-NIG", GMMNIG, "bias"),
    "wrap": Recipe("Softmax, wrapped", Wrapped, "bias", 1),
}

_AFTER_TRAINING = {"doubt"}  # options that training does not see


def build(config: Config) -> Method:
    """An untrained method."""
    check_choice("method", config.method, METHODS)
    recipe = METHODS[config.method]
    try:
        return recipe.make(
            replace(config, scaling=config.scaling or recipe.scaling), **config.options
        )
    except TypeError as error:
        if not config.options:
            raise
        raise ValueError(f"{config.method} does not take {config.options}: {error}") from None


def networks(config: Config) -> list[Config]:
    """The recipes of the networks that a method is made from, which methods may share."""
    count = METHODS[config.method].softmax_networks
    if not count:
        options = {k: v for k, v in config.options.items() if k not in _AFTER_TRAINING}
        return [replace(config, scaling=None, options=options)]
    softmax = replace(config, method="softmax", scaling=None, options={})
    # Far-apart seeds: the ensembles of seeds 0, 1, 2, … share no member.
    return [replace(softmax, seed=config.seed + 1000 * n) for n in range(count)]
