"""The readout: evidence, as far as it was validated, faded by trust."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..bayes.mixture import ClassMixture
from ..config import HeadConfig
from ..kernels.reference import traceable_shortlist
from ..prediction import Prediction, entropy
from ..support.internals import FixedPrecision, is_exporting
from ..support.layout import Layout
from ..support.points import finite, flat, rows, unflat
from ..support.precision import full_precision
from . import fused
from .evidence import Evidence, tempering
from .neighbourhoods import has_neighbourhoods
from .novelty import NoveltyScore
from .terms import Terms, shortlisted, surroundings, surroundings_at
from .trust import Signs, Trust

__all__ = ["Reading", "Readout"]

_HEAVY_TAILS = 100  # the degrees of freedom up to which `traceable_shortlist` is exact enough


class Reading(NamedTuple):
    """The readout's steps for N points, flat.

    Attributes:
        log_q: The evidence, before the fade, (N, C).
        excess: See `Trust.excess`.
    """

    terms: Terms
    log_q: Tensor
    signs: Signs
    excess: Tensor


class Readout(FixedPrecision):
    """Everything between the mixture and a `Prediction`.

    Attributes:
        shortlist: Beside a model, how many of its likeliest classes get their own density.
    """

    allowed: Tensor

    def __init__(
        self, features: int, num_classes: int, ignore_index: int, config: HeadConfig
    ) -> None:
        super().__init__()
        self.evidence = Evidence(
            features, num_classes, tempering(features) if config.scaling else 1
        )
        self.trust = Trust(features, num_classes, config.doubt and config.density)
        self.novelty = NoveltyScore()
        self.config, self.shortlist = config, num_classes
        # Not a bool, since torch's weight averaging subtracts buffers.
        allowed = (torch.arange(num_classes) != ignore_index).to(torch.float32)
        self.register_buffer("allowed", allowed, persistent=False)

    @property
    def valid(self) -> Tensor:
        """False for an ignored class's channel, (C,)."""
        return self.allowed > 0.5

    def reset(self) -> None:
        """End a calibration, which leaves the base evidence."""
        self.trust.reset()
        self.novelty.reset()
        self.shortlist = len(self.allowed)

    def forward(
        self, mixture: ClassMixture, features: Tensor, logits: Tensor | None, layout: Layout
    ) -> Prediction:
        """Differentiable in features, (N, F) or (B, F, *), and logits, (N, C) or (B, C, *)."""
        inputs = [features] if logits is None else [features, logits]
        learning = torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
        if learning or not kernels.is_fused(features):
            return self.unfused(mixture, features, logits, layout)
        parts = mixture, self.evidence, self.trust, self.novelty
        return fused.predict(parts, self.valid, self.shortlist, features, logits, layout)

    def unfused(
        self, mixture: ClassMixture, features: Tensor, logits: Tensor | None, layout: Layout
    ) -> Prediction:
        """`forward` in plain torch: the definition, which the kernels follow."""
        with full_precision(features):
            terms, log_q, signs, excess = self.read(mixture, features, logits, layout)
            valid = self.valid & mixture.present if logits is None else self.valid
            probs, trust = self.trust(log_q, terms.surprise, excess, valid)
            novelty = self.novelty(terms)
        real, uniform = terms.real, valid.to(probs) / valid.sum()
        probs = probs.where(real[:, None], uniform)
        labels = log_q.where(real[:, None], uniform).argmax(1)
        drift = layout.spread(signs.drift(self.trust.usual, self.trust.deviation))
        confidence = probs.gather(1, labels[:, None])[:, 0]
        rest = (
            confidence,
            entropy(probs),
            novelty.where(real, math.inf),
            trust.where(real, 0),
            drift,
        )
        labels, *others = (values.reshape(layout.shape) for values in (labels, *rest))
        return Prediction(labels, unflat(probs, layout.shape), *others)

    def read(
        self, mixture: ClassMixture, features: Tensor, logits: Tensor | None, layout: Layout
    ) -> Reading:
        """The steps up to the fade."""
        with full_precision(features):
            terms = self.terms(mixture, features, logits, layout)
            present = mixture.present & self.valid
            with torch.no_grad():
                residuals = self.trust.residuals(terms, mixture.class_means(), present, layout)
                signs = self.trust.signs(terms, residuals, layout)
            return self.weigh(terms, signs, present, layout)

    def terms(
        self, mixture: ClassMixture, features: Tensor, logits: Tensor | None, layout: Layout
    ) -> Terms:
        real = finite(features).flatten()
        real = real if layout.mask is None else real & layout.mask
        z = mixture.whiten(flat(features).where(real[:, None], 0))
        around = None
        if logits is not None:
            around, real = surroundings(flat(logits).to(z), self.valid, real, layout)
        present, size, classes = mixture.present & self.valid, self.shortlist, mixture.num_classes
        degrees = self.config.prior_strength + (self.config.saturation or math.inf)
        if is_exporting() and around is not None and size < classes and degrees < _HEAVY_TAILS:
            score = partial(traceable_shortlist, z, mixture.density())
            density, size = shortlisted(score, around[0], present, size), classes
        else:
            density = flat(kernels.class_log_density(features, mixture.density()))
        return Terms.of(z, density, present, real, around, size)

    def terms_at(
        self,
        mixture: ClassMixture,
        features: Tensor,
        logits: Tensor,
        layout: Layout,
        index: Tensor,
    ) -> Terms:
        """`terms` of the points at flat positions `index`, over the valid classes."""
        real = (finite(features) & logits.amax(1).isfinite()).flatten()
        real = real if layout.mask is None else real & layout.mask
        x, around = rows(features, index), surroundings_at(logits, self.valid, real, layout, index)
        density = kernels.class_log_density(x, mixture.density()).float()
        return Terms.of(
            mixture.whiten(x), density, self.valid, real[index], around, len(self.allowed)
        )

    def used_terms(self, layout: Layout) -> Tensor:
        """1 for those of a, w and c that the settings and the layout give a meaning, (2 + S,)."""
        around = self.config.neighbourhoods and has_neighbourhoods(layout)
        used = torch.full_like(self.evidence.base, around)
        used[0], used[1] = 1, self.config.density
        return used

    def weigh(self, terms: Terms, signs: Signs, present: Tensor, layout: Layout) -> Reading:
        log_q = self.evidence(terms, present, layout.spread(self.trust.gate(signs))[:, None])
        excess = self.trust.excess(terms.surprise, terms.covered, signs, layout)
        return Reading(terms, log_q, signs, excess)
