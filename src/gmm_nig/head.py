"""The head: a mixture for each class's features, and the readout that turns it into trust."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from . import formulas as f
from . import kernels
from .config import PUBLISHED, HeadConfig
from .fitting import fit as fitting
from .fitting.reader import FEATURE_KEYS, Groups, Reader, by_key
from .fitting.rehearsal import Disturb
from .fitting.summary import Summary
from .fitting.training import due, joint_loss, learn
from .health import Health, health
from .prediction import Origin, Prediction, laid_out, logits_of, with_origin
from .saving.state import CALIBRATED, DISCRIMINANT, NO_LOGITS, TRAINED, HeadState
from .support.checks import NotFittedError, check_features, class_list, is_eager, plain
from .support.collectives import Ranks
from .support.identity import digests, remember
from .support.internals import in_backward, is_learning
from .support.layout import Layout, Pass
from .support.points import class_counts
from .support.targets import Targets
from .support.trees import map_tensors

_PATIENCE = 4, 32  # training passes with no labels: before the first update, and between two


class GMMNIGHead(HeadState):
    """A classifier that knows the density of its features, in place of a `Linear`.

        d_c = log (1/K)·Σ_k Π_j Student-t(z_j; ν_ck, μ_ckj, σ_ckj),      z = A·(x − center)

    A linear term carries the gradient in training. In prediction it is weighed with d and with
    each point's neighbourhood, and the result fades to the class prior far from the data.

    Features are (N, D), (B, D, *) or (B, *, D), and labels (N,) or (B, *). Every call also takes:

        coords   positions in any unit, (N, 3), (B, *, 3) or (B, 3, *), which give neighbourhoods
        scans    each point's scan, if a list of points holds several
        mask     True for the real points

    Args:
        in_features: D.
        num_classes: C, counting `ignore_index` if that is one of 0 … C − 1.
        components: K, for each class.
        ignore_index: The label of points to pass over. It is never predicted.
        config: The method's settings.
        hosted: Whether a model's own logits are the linear term. Every call then takes them as
            `host_logits`.
        sync: Whether `update`, `fit` and `calibrate` pool all ranks' data. False is for code
            that runs on one rank only.
        feature_axis: 1 or −1. It is needed only for features (B, D, D), where both would fit.

    Attributes:
        summary: That of the latest `fit` or `calibrate`.
        class_names: Those that a fit was given.

    Example:
        >>> labels = torch.arange(600) % 2
        >>> head = GMMNIGHead(8, 2).fit(torch.randn(600, 8) + 5 * labels[:, None], labels)
        >>> head.predict(torch.tensor([[5.0] * 8, [500.0] * 8])).confidence.round(decimals=1)
        tensor([1.0000, 0.5000])
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        components: int = 3,
        ignore_index: int = -100,
        *,
        config: HeadConfig = HeadConfig(),  # noqa: B008  (frozen)
        hosted: bool = False,
        sync: bool = True,
        feature_axis: int | None = None,
    ) -> None:
        if min(in_features, components, num_classes - 1) < 1:
            raise ValueError(
                f"Expected in_features ≥ 1, num_classes ≥ 2 and components ≥ 1, received "
                f"{in_features}, {num_classes} and {components}. A binary task has two classes."
            )
        if not (hosted or config.density):
            raise ValueError(
                "Expected the density or a model's logits, received neither. Keep one."
            )
        if feature_axis not in (None, 1, -1):
            raise ValueError(f"Expected a feature_axis of 1 or -1, received {feature_axis}.")
        super().__init__(in_features, num_classes, components, ignore_index, config, hosted)
        self.sync, self.feature_axis, self._unlabelled = sync, feature_axis, 0
        self.summary: Summary | None = None
        self.class_names: list[str] | None = None
        with torch.inference_mode(False):
            self.targets = Targets(ignore_index)

    @classmethod
    def as_published(
        cls, in_features: int, num_classes: int, components: int = 3, ignore_index: int = -100
    ) -> "GMMNIGHead":
        """The paper's rule, for comparison: Bayes with uniform class priors, on raw features."""
        return cls(in_features, num_classes, components, ignore_index, config=PUBLISHED)

    @property
    def fitted(self) -> bool:
        """Whether any class has statistics."""
        if not (self._fitted or torch.compiler.is_compiling()):
            self._refresh()
        return self._fitted

    def forward(
        self,
        features: Tensor,
        host_logits: Tensor | None = None,
        *,
        coords: Tensor | None = None,
        scans: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Logits, laid out as the features are. In train mode they are the linear term's."""
        logits = self._forward(self._observe(features, host_logits, coords, scans, mask))
        return logits.movedim(1, -1) if self._is_last(features) else logits

    def predict(
        self,
        features: Tensor,
        host_logits: Tensor | None = None,
        *,
        coords: Tensor | None = None,
        scans: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Prediction:
        """Labels and their uncertainty, in either mode, with no gradient."""
        with torch.no_grad():
            out = self._predict(self._observe(features, host_logits, coords, scans, mask))
        return laid_out(out, out.labels.shape, self._is_last(features))

    def health(self, *args: Any, false_alarms: float = 0.05, **kwargs: Any) -> Health:
        """How each scan is doing, for the arguments of `predict`. See `Handle.health`."""
        observed = self._observe(*args, **kwargs)
        with torch.no_grad():
            return self._health(self._predict(observed), observed.layout, false_alarms)

    def loss(
        self,
        features: Tensor,
        labels: Tensor,
        *,
        weight: Tensor | None = None,
        groups: Tensor | None = None,
        host_logits: Tensor | None = None,
        coords: Tensor | None = None,
        scans: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """`objective` of `forward`. In train mode, with gradients on, it also updates."""
        observed = self._observe(features, host_logits, coords, scans, mask)
        loss = self._objective(observed, self._forward(observed), labels, weight)
        if self.training and is_learning():
            self._update(observed, labels, groups)
        return loss

    def objective(
        self,
        features: Tensor,
        logits: Tensor,
        labels: Tensor,
        weight: Tensor | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        """λ·generative + (1 − λ)·(Lovász + focal), with class weights, (C,), on the second.

        On an image the labels may be larger than the logits, which are then resized.
        """
        logits = logits.movedim(-1, 1) if self._is_last(features) else logits
        return self._objective(self._observe(features, mask=mask), logits, labels, weight)

    def update(
        self,
        features: Tensor,
        labels: Tensor,
        groups: Tensor | None = None,
        host_logits: Tensor | None = None,
        *,
        coords: Tensor | None = None,
        scans: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> None:
        """One streaming Sinkhorn-EM and conjugate step, which ends any calibration.

        Features change ever more slowly, so after 16 calls fewer are taken: at last 1 in 31.
        """
        self._update(self._observe(features, host_logits, coords, scans, mask), labels, groups)

    def fit(
        self,
        features: Tensor | Iterable[Any],
        labels: Tensor | None = None,
        groups: Tensor | None = None,
        *,
        host_logits: Tensor | None = None,
        coords: Tensor | None = None,
        scans: Tensor | None = None,
        mask: Tensor | None = None,
        calibration: Iterable[Any] | None = None,
        class_names: Sequence[str] | None = None,
    ) -> "GMMNIGHead":
        """Fit the statistics afresh and calibrate, in one pass and in bounded memory.

        Takes tensors, or a loader whose batches are (features, labels), (features, labels, groups)
        or dicts with this call's arguments as their keys. `groups` names each point's place. The
        last two arguments are those of `Handle.fit`.
        """
        loader = _loader(features, labels, groups, host_logits, coords, scans, mask)
        held_out = None if calibration is None else self._reader(calibration)
        self._fit(self._reader(loader), held_out, None, class_names)
        return self

    def calibrate(
        self,
        features: Tensor | Iterable[Any],
        labels: Tensor | None = None,
        groups: Tensor | None = None,
        *,
        host_logits: Tensor | None = None,
        coords: Tensor | None = None,
        scans: Tensor | None = None,
        mask: Tensor | None = None,
        class_names: Sequence[str] | None = None,
    ) -> "GMMNIGHead":
        """Refit the readout alone, on data that the head and its backbone never trained on."""
        loader = _loader(features, labels, groups, host_logits, coords, scans, mask)
        self._calibrate(self._reader(loader), None, class_names)
        return self

    def logits(self, features: Tensor, host_logits: Tensor | None = None) -> Tensor | None:
        """The linear term, laid out as the features are; None if the head has none yet."""
        logits = self._logits(self._observe(features, host_logits))
        return logits.movedim(1, -1) if logits is not None and self._is_last(features) else logits

    def check(self) -> None:
        """Raise unless the head is fitted."""
        if not self.fitted:
            raise NotFittedError(
                "Expected a fitted head, but it has had 0 labelled points. Call fit(...), train "
                "it with loss(...) or update(...), or load a checkpoint that has its state: a "
                "softmax checkpoint has none. Skip validation before the first training step "
                "(num_sanity_val_steps=0 in Lightning)."
            )

    def train(self, mode: bool = True) -> "GMMNIGHead":
        if not (mode or torch.compiler.is_compiling() or self.options.is_meta):
            self.targets.report(self.num_classes)
            self._refresh()  # an averaged copy's buffers change without a call
        return super().train(mode)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, num_classes={self.num_classes}, "
            f"components={self.mixture.components}, ignore_index={self.ignore_index}"
        )

    # The same calls on a `Pass`, which is how a handle and the tools make them.

    def _logits(self, observed: Pass) -> Tensor | None:
        if self.status.logits == NO_LOGITS:
            return None
        return self.linear(observed.features, observed.logits, self.mixture, self.readout)

    def _predict(self, observed: Pass, shared: Tensor | None = None) -> Prediction:
        """With other `shared` weights, if they are given."""
        self.check()
        (features, _, layout), status = observed, self.status
        for name in "coords", "mask":
            if getattr(status, name) == (getattr(layout, name) is None):
                was, now = ("with", "none") if getattr(status, name) else ("without", "some")
                raise ValueError(
                    f"Expected input {was} {name}, as in the head's calibration, received {now}. "
                    f"Pass the same {name}= as then, or calibrate again."
                )
        logits, weights = self._logits(observed), self.readout.weights(self.mixture)
        weights = weights if shared is None else weights._replace(shared=shared)
        fields = kernels.predict(
            Pass(features, logits, layout), self.mixture.density(), weights, status.shortlist
        )
        scores = logits if self._keeps_labels and features.ndim == 4 else None
        origin = Origin(
            self._mark, weights.classwise, scores if scores is None else scores.detach()
        )
        return with_origin(Prediction(*fields), origin)

    def _health(self, out: Prediction, layout: Layout, false_alarms: float) -> Health:
        return health(out, layout, self.readout.shared, self.status.places, false_alarms)

    def _forward(self, observed: Pass) -> Tensor:
        if not self.training:
            return logits_of(self._predict(observed))
        features = observed.features
        if is_eager() and torch.is_grad_enabled() and not in_backward():
            if self._unlabelled >= _PATIENCE[self.status.updates != 0]:
                raise RuntimeError(
                    f"Expected labels for the head's statistics, but {self._unlabelled} training "
                    "passes brought none. After each forward pass add head.update(features, "
                    "labels), or with a handle uq.update(labels); or take the loss from "
                    "head.loss(features, labels) or uq.loss(labels)."
                )
            self._unlabelled += 1
        if self.linear.layer is not None and self.status.logits != TRAINED and is_learning():
            # The head's own layer counts in prediction once a gradient has reached it.
            logits = self.linear(features, None, self.mixture, self.readout)
            if not is_eager():
                self._end_calibration(TRAINED)
            elif logits.requires_grad:
                logits.register_hook(self._reached)
            return logits
        if (given := self._logits(observed)) is not None:
            return given
        if self.config.anchor and features.requires_grad:
            self.mixture.anchored = True
        w, v = self.readout.shared.clone(), self.readout.classwise.T.clone()  # `update` writes
        density = self.mixture.log_density(features).movedim(1, -1)
        density = density.where(~density.isnan(), 0)
        logits = f.own_logit(w, v, 0, 0, density - density.detach().amax(-1, True), 0)
        return logits.masked_fill(~self.readout.valid, -120).movedim(-1, 1)

    def _objective(
        self, observed: Pass, logits: Tensor, labels: Tensor, weight: Tensor | None
    ) -> Tensor:
        features, _, layout = observed
        fine, coarse = self.targets(features, labels, self.num_classes, layout)
        return joint_loss(self.mixture, features, plain(logits), fine, coarse, weight)

    def _update(self, observed: Pass, labels: Tensor, groups: Tensor | None) -> None:
        if in_backward():
            return  # a checkpointed loss, replayed
        features, layout, status = observed.features.detach(), observed.layout, self.status
        eager, ranks = not torch.compiler.is_compiling(), self._ranks()
        if eager:
            self._unlabelled = 0
            if status.updates != CALIBRATED and not due(status.updates):
                return status.set(updates=status.updates + 1)
        labels = self.targets(features, labels, self.num_classes, layout)[1]
        if groups is None:
            scans, count = layout.scan_ids(labels.device), layout.num_scans
        else:
            scans, count = layout.ids(groups, labels.device, "groups"), None
        counts = class_counts(labels, scans, count, self.num_classes, self.config.scan_correlation)
        with torch.no_grad():
            if status.updates == CALIBRATED:
                if eager and not ranks.total(counts)[0].any():
                    return
                self._end_calibration(
                    NO_LOGITS if status.logits == DISCRIMINANT else status.logits
                )
            batch = Pass(features, self._logits(observed), layout)
            learn(self.mixture, self.readout, self.online, batch, labels, counts, ranks)
        if eager:
            remember(self.digests, digests(labels, layout), ranks)
            status.set(updates=status.updates + 1)

    def _reached(self, _: Tensor) -> None:
        if self.status.updates != CALIBRATED:  # which only a batch with labels ends
            self._end_calibration(TRAINED)

    def _end_calibration(self, logits: int) -> None:
        status = self.status
        if status.updates == CALIBRATED:
            self._detach_state()
            status.set(updates=0, shortlist=0, coords=-1, mask=-1, places=0)
        elif status.logits == logits:
            return
        status.set(logits=logits)
        with torch.no_grad():
            self._reset_readout()

    def _fit(
        self, reader: Reader, calibration: Reader | None, disturb: Disturb | None, names: Any
    ) -> None:
        guessed = self.linear.layer is not None and self.status.logits != TRAINED
        if guessed:
            for each in filter(None, [reader, calibration]):
                each.linear = lambda _: None
        with self._fitting(names):
            result = fitting.fit(reader, calibration, self.mixture, self.readout, disturb, guessed)
            self._install(result, reader.ranks, DISCRIMINANT if guessed else self.status.logits)
            if guessed:
                self.linear.follow(self.mixture)

    def _calibrate(self, reader: Reader, disturb: Disturb | None, names: Any) -> None:
        self.check()
        with self._fitting(names):
            guessed = self.status.logits == DISCRIMINANT
            result = fitting.calibrate(reader, self.mixture, self.readout, disturb, guessed)
            seen = result.digests.where(result.digests.any(1, True), self.digests.cpu())
            self._install(result._replace(digests=seen), reader.ranks, self.status.logits)

    @contextmanager
    def _fitting(self, names: Any) -> Iterator[None]:
        self.targets.report(self.num_classes)
        names = self.class_names if names is None else class_list(names, self.num_classes)
        devices = [self.device] if self.options.is_cuda else []
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices):
            yield
        assert self.summary is not None
        self.class_names = self.summary._names = names

    def _install(self, fit: fitting.Fit, ranks: Ranks, logits: int) -> None:
        """Nothing changes before this, and an earlier state dict keeps its own tensors."""
        mixture, readout = fit.mixture.to(self.device), fit.readout.to(self.device)
        ranks.adopt_first(nn.ModuleList([mixture, readout]))
        # An optimiser may hold the projection.
        if self.mixture.projection is not None and mixture.projection is not None:
            self.mixture.projection.copy_(mixture.projection)
            mixture.projection = self.mixture.projection
        self._detach_state()
        self.mixture, self.readout, self.summary = (
            mixture.train(self.training),
            readout,
            fit.summary,
        )
        self.digests.copy_(fit.digests)
        self.status.set(logits=logits, updates=CALIBRATED, places=fit.summary.places)
        self.status.set(shortlist=fit.shortlist, coords=fit.has_coords, mask=fit.has_mask)
        self._refresh()

    def _ranks(self) -> Ranks:
        return Ranks.of(self.sync, self.device)

    def _is_last(self, features: Any) -> bool:
        """Whether the features' width is on the last of several axes."""
        if not isinstance(features, Tensor) or features.ndim < 3 or self.feature_axis is not None:
            return self.feature_axis == -1 and getattr(features, "ndim", 0) > 2
        first, last = (features.shape[axis] == self.in_features for axis in (1, -1))
        if first and last and features.ndim == 3:
            raise ValueError(
                f"Expected the features on one axis, received {tuple(features.shape)}, where both "
                "fit. Build the head with feature_axis=1 for (B, D, N), or -1 for (B, N, D)."
            )
        return bool(last and not first)

    def _observe(
        self,
        features: Any,
        host_logits: Any = None,
        coords: Any = None,
        scans: Any = None,
        mask: Any = None,
    ) -> Pass:
        if host_logits is not None and not self.hosted:
            raise ValueError(
                "Expected features alone, received host_logits too, which this head would not "
                "use. Pass positions as coords=, or build the head with hosted=True."
            )
        if self._is_last(features):
            features = features.movedim(-1, 1)
            host_logits = host_logits if host_logits is None else host_logits.movedim(-1, 1)
        features = check_features(features, self.in_features)
        return Pass(features, host_logits, Layout.of(features, scans, coords, mask))

    def _reader(self, loader: Any, step: Any = None, groups: Groups | None = None) -> Reader:
        if step is not None:
            raise ValueError("Expected no step beside a bare head, which has no model. Omit it.")

        def run(batch: Any, _: Any) -> tuple[Pass, Any, Any]:
            given = map_tensors(lambda tensor: tensor.to(self.device), by_key(batch))
            labels, named = given.pop("labels", None), given.pop("groups", None)
            return self._observe(**given), labels, named

        sizes = self.num_classes, self.ignore_index
        return Reader(loader, run, self._logits, *sizes, self._ranks(), groups)


def _loader(features: Any, *others: Any) -> Iterable[Any]:
    """A loader as it is, or one batch of the tensors."""
    if isinstance(features, Tensor) or others[0] is not None:
        return [dict(zip(FEATURE_KEYS, (features, *others), strict=True))]
    if any(other is not None for other in others):
        raise ValueError(
            "Expected any groups, host_logits, coords, scans or mask in each batch of a loader, "
            "received one for all. Make each batch a dict, with a tensor under each key you need."
        )
    return features
