"""The modules between the mixture and a prediction: the linear term, and the readout's weights."""

import torch
from torch import Tensor, nn

from . import formulas as f
from .bayes.mixture import ClassMixture
from .config import HeadConfig
from .kernels import Weights
from .support.checks import plain
from .support.internals import FixedPrecision
from .support.precision import at_least_float32, full_precision

BASE = slice(f.BASE_MODEL, f.BASE_CONTEXT + f.SCALES)  # of h, d and each scale
CELLS = slice(f.CELLS, f.CELLS + f.SCALES)
BARRED = -1e30  # a label's offset; an average of two states would turn −inf into NaN


class Readout(FixedPrecision):
    """The weights that `formulas` names.

    Attributes:
        shared, classwise: `w`, and each class's `v`, (C, ROW).
        correction: R, (C, D).
        residual: The mean residual of the fit's scans, (D,).
    """

    shared: Tensor
    classwise: Tensor
    correction: Tensor
    residual: Tensor
    unfitted: Tensor
    allowed: Tensor

    def __init__(self, width: int, classes: int, ignore_index: int, config: HeadConfig) -> None:
        super().__init__()
        unfitted = torch.tensor(f.SHARED, dtype=torch.float32)
        unfitted[f.SPREAD] = 0.25 + width**-0.5  # what whitened features roughly give
        unfitted[f.CEILING] *= config.doubt and config.density
        self.register_buffer("unfitted", unfitted, persistent=False)
        # Not a bool, since torch's weight averaging subtracts buffers.
        allowed = (torch.arange(classes) != ignore_index).to(torch.float32)
        self.register_buffer("allowed", allowed, persistent=False)
        self.register_buffer("shared", unfitted.clone())
        self.register_buffer("classwise", unfitted.new_zeros(classes, f.ROW))
        self.register_buffer("correction", unfitted.new_zeros(classes, width))
        self.register_buffer("residual", unfitted.new_zeros(width))
        self.config = config

    @property
    def valid(self) -> Tensor:
        """False for an ignored class's channel, (C,)."""
        return self.allowed > 0.5

    def weights(self, mixture: ClassMixture) -> Weights:
        means = mixture.class_means()
        return Weights(self.shared, self.classwise, self.correction, self.residual, means)

    def reset(self, has_logits: bool, keep_labels: bool) -> None:
        """Drop all that a calibration fitted. The base and the voxels' sizes stay."""
        w, v, learnt = self.shared, self.classwise.T, self.shared.clone()
        w.copy_(self.unfitted)
        w[CELLS] = learnt[CELLS]
        w[f.KEEP_LABELS].fill_(keep_labels)
        if has_logits:
            w[BASE] = learnt[BASE].where(learnt[f.CONFLICT_CAP] > 0, w[BASE])
        else:  # The densities stand in for logits, and cannot disagree with themselves.
            w[f.BASE_MODEL].zero_()
            w[f.CONFLICT_CAP].zero_()
            w[f.BASE_DENSITY].fill_(f.tempering(len(self.residual)) if self.config.scaling else 1)
        for row, value in enumerate(f.CLASSWISE):
            v[row].fill_(value)
        v[f.LABEL_OFFSET] = BARRED * (1 - self.allowed)
        self.correction.zero_()
        self.residual.zero_()

    def follow(self, mixture: ClassMixture, has_logits: bool) -> None:
        """Take the classes that have statistics, and with no logits their frequencies."""
        if not has_logits:
            self.classwise[:, f.BASE_BIAS] = mixture.log_frequency() * self.config.scaling
        self.restrict(mixture.present, has_logits)

    def restrict(self, present: Tensor, trained: bool) -> None:
        """Derive the valid classes, and their prior. `trained` logits speak for absent ones."""
        v = self.classwise.T
        v[f.PRESENT] = self.allowed * present
        v[f.VALID] = self.allowed if trained else v[f.PRESENT]
        prior = v[f.FREQUENCY] * v[f.VALID]
        v[f.PRIOR] = prior / prior.sum().clamp_min(1e-30)


class LinearTerm(FixedPrecision):
    """A model's logits, or the head's own, with one more for each added class.

    An added class's logit is log Σ exp(logit) + 2/√D·(d_c − max d) + its log-odds. The sum and the
    maximum are over the other classes, whose odds among themselves stay the same.

    Attributes:
        layer: The head's own classifier, if it has one.
        odds: The log-odds of each added class against a known one.
    """

    odds: Tensor

    def __init__(self, inputs: int, outputs: int, own: bool) -> None:
        super().__init__()
        self.outputs = outputs
        self.layer = nn.Linear(inputs, outputs, dtype=torch.float32) if own else None
        self.register_buffer("odds", torch.zeros(0, dtype=torch.float32))

    def follow(self, mixture: ClassMixture) -> None:
        """Make the layer the mixture's linear discriminant."""
        assert self.layer is not None
        for own, value in zip(self.layer.parameters(), mixture.discriminant(), strict=True):
            own.data = value[: self.outputs].to(own)  # an earlier state dict keeps its tensors

    def forward(
        self, features: Tensor, given: Tensor | None, mixture: ClassMixture, readout: Readout
    ) -> Tensor:
        """Logits for all classes, (N, C) or (B, C, *), from the layer or else from `given`."""
        own = self.outputs
        if self.layer is not None:
            with full_precision(features):
                logits = self.layer(features.movedim(1, -1).float()).movedim(-1, 1)
        elif given is not None and given.shape == (features.shape[0], own, *features.shape[2:]):
            logits = plain(given).to(features.device)
        else:
            received = given if given is None else tuple(given.shape)
            raise ValueError(
                f"Expected the model's logits as host_logits, {own} for each point of features "
                f"{tuple(features.shape)}, received {received}. For no logits, build the head "
                "with hosted=False."
            )
        if not self.odds.shape[0]:
            return logits
        logits = at_least_float32(logits).movedim(1, -1)
        density = mixture.log_density(features.detach()).detach().movedim(1, -1)
        density = density.where(mixture.present, -torch.inf)
        lead = (density[..., own:] - density[..., :own].amax(-1, True)).nan_to_num(-1e4, 1e4, -1e4)
        known = logits.where(readout.valid[:own], -torch.inf)
        total = known.amax(-1, True) - known.log_softmax(-1).amax(-1, True)
        added = total + f.tempering(mixture.width) * lead + self.odds
        return torch.cat([logits, added], -1).movedim(-1, 1)
