"""GMM-NIG with this library's defaults, trained in place of the classifier or fitted beside it."""

from typing import Any

from torch import Tensor

from gmm_nig import HeadConfig, Prediction, replace_classifier, wrap
from gmm_nig.lidar.config import Config, check_choice
from gmm_nig.lidar.methods.base import Batches, Method
from gmm_nig.lidar.samples import IGNORE

__all__ = ["GMMNIG", "Wrapped"]


class GMMNIG(Method):
    """``replace_classifier``. Further options are the fields of ``HeadConfig``."""

    attach = staticmethod(replace_classifier)
    scalings: tuple[str, ...] = ("none", "bias")

    def __init__(
        self, config: Config, components: int = 3, host_logits: bool = True, **settings: Any
    ) -> None:
        super().__init__(config)
        check_choice(f"scaling of {config.method}", str(config.scaling), self.scalings)
        self.uq = self.attach(
            self.net,
            "classifier",
            ignore_index=IGNORE,
            coords=self._coords,
            mask=_filled,
            components=components,
            keep_labels=settings.get("keep_labels"),
            host_logits=host_logits,
            config=HeadConfig(focal_gamma=config.focal_gamma, **settings),
        )

    def loss(self, images: Tensor, labels: Tensor, step: int) -> Tensor:
        self.net(images)
        return self.uq.loss(labels)

    def fit(self, training: Batches, held_out: Batches) -> None:
        if self.config.scaling != "none":
            self.uq.calibrate(held_out, progress=False)

    def predict(self, images: Tensor) -> Prediction:
        return self.uq.predict(images)

    def _coords(self, images: Tensor) -> Tensor:
        sensor = self.config.sensor
        mean, std = images.new_tensor([sensor.mean, sensor.std])[:, 1:4, None, None]
        return images[:, 1:4] * std + mean


class Wrapped(GMMNIG):
    """``wrap`` around the softmax network, fitted on the held-out scans alone."""

    attach = staticmethod(wrap)  # type: ignore[assignment]
    scalings = ("bias",)

    def __init__(self, config: Config, **options: Any) -> None:
        super().__init__(config, **options)
        self.estimator = self.uq.head  # no part of the network, but saved and moved with it

    def fit(self, training: Batches, held_out: Batches) -> None:
        self.uq.fit(held_out, progress=False)


def _filled(images: Tensor) -> Tensor:
    return (images != 0).any(1)
