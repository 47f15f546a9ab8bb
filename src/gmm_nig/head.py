"""The head: a mixture for each class's features, and the readout that turns it into trust."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from . import fitting
from .bayes.mixture import ClassMixture
from .config import PUBLISHED, HeadConfig
from .fitting.online import OnlineWeights
from .fitting.reader import feature_reader
from .fitting.rehearsal import Disturb
from .fitting.training import due, joint_loss, learn
from .fitting.witnesses import WITNESSES
from .prediction import Prediction
from .readout import Readout
from .readout.linear import LinearTerm
from .state.formats import FORMAT, encode
from .state.loading import prepare_state
from .state.status import Status
from .support.checks import NotFittedError, check_features, is_eager, plain
from .support.collectives import Ranks
from .support.internals import FixedPrecision, before_loading, in_backward, is_learning
from .support.layout import Layout
from .support.points import class_counts
from .support.precision import full_precision
from .support.targets import Targets

__all__ = ["GMMNIGHead"]


class GMMNIGHead(FixedPrecision):
    """A classifier that knows the density of its features, in place of a `Linear`.

        d_c = log (1/K)·Σ_k Π_j Student-t(z_j; ν_ck, μ_ckj, σ_ckj),      z = A·(x − center)

    A linear term carries the gradient in training. In prediction the readout weighs it with d and
    with each point's neighbourhood, and fades the result to the class prior far from the data.
    Features are (N, D) or (B, D, *), and labels (N,) or (B, *).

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

    Attributes:
        summary: That of the latest `fit` or `calibrate`.
        mark: A checksum on `confidence`, by which a tool knows this head's predictions.
        witnesses: See `fitting.Fit`.
        released_state: The state of format 1 that was just loaded, which saved tools refer to.

    Example:
        >>> labels = torch.arange(600) % 2
        >>> head = GMMNIGHead(8, 2).fit(torch.randn(600, 8) + 5 * labels[:, None], labels)
        >>> head.predict(torch.tensor([[5.0] * 8, [500.0] * 8])).confidence.round(decimals=1)
        tensor([1.0000, 0.5000])
    """

    format_version: Tensor
    options: Tensor
    witnesses: Tensor

    @torch.inference_mode(False)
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
        super().__init__()
        self.in_features, self.num_classes = in_features, num_classes
        self.ignore_index = ignore_index
        self.config, self.hosted, self.sync, self.mark = config, hosted, sync, 0
        self.summary: fitting.Summary | None = None
        self.released_state: dict[str, Tensor] | None = None
        own = config.linear and config.scaling and not hosted
        self.linear = LinearTerm(in_features, num_classes, own)
        self.mixture = ClassMixture(in_features, num_classes, components, config)
        if self.mixture.projection is not None:
            self.mixture.projection.requires_grad_(not (own or hosted))
        self.readout = Readout(self.mixture.width, num_classes, ignore_index, config)
        self.online, self.status, self._fitted = OnlineWeights(), Status(num_classes), False
        self.targets = Targets(ignore_index)
        self.register_buffer("format_version", torch.tensor(FORMAT, dtype=torch.float32))
        self.register_buffer("options", encode(config, ignore_index, hosted))
        self.register_buffer("witnesses", torch.zeros(2 * WITNESSES, 4, dtype=torch.float32))
        before_loading(self, prepare_state)
        self.register_load_state_dict_post_hook(GMMNIGHead._loaded)

    @classmethod
    def as_published(
        cls, in_features: int, num_classes: int, components: int = 3, ignore_index: int = -100
    ) -> "GMMNIGHead":
        """The paper's rule, for comparison: Bayes with uniform class priors, on raw features."""
        return cls(in_features, num_classes, components, ignore_index, config=PUBLISHED)

    @property
    def fitted(self) -> bool:
        """Whether any class has statistics. Asks the device only until the answer is yes."""
        if not (self._fitted or torch.compiler.is_compiling() or self.options.is_meta):
            self._read_status()
        return self._fitted

    @property
    def device(self) -> torch.device:
        return self.options.device

    def forward(
        self, features: Tensor, host_logits: Tensor | None = None, layout: Layout | None = None
    ) -> Tensor:
        """Logits, (N, C) or (B, C, *). In train mode they are the linear term's."""
        if not self.training:
            return self._predict(features, host_logits, layout).logits()
        features = check_features(features, self.in_features)
        if self.linear.layer is not None and is_learning() and not self.status.trained:
            return self._first_logits(features)
        if (logits := self.logits(features, host_logits)) is not None:
            return logits
        if self.config.anchor and features.requires_grad:
            self.mixture.anchored = True
        evidence = self.readout.evidence
        density = self.mixture.log_density(features).movedim(1, -1)
        density = density.where(~density.isnan(), 0)
        bias = evidence.log_frequency.masked_fill(~self.readout.valid, -120)
        return (evidence.alone * (density - density.detach().amax(-1, True)) + bias).movedim(-1, 1)

    def predict(
        self, features: Tensor, host_logits: Tensor | None = None, layout: Layout | None = None
    ) -> Prediction:
        """Labels and their uncertainty, in either mode, with no gradient."""
        with torch.no_grad():
            out = self._predict(features, host_logits, layout)
        if is_eager():
            vars(out.confidence)["mark"] = self.mark
        return out

    def loss(
        self,
        features: Tensor,
        labels: Tensor,
        *,
        weight: Tensor | None = None,
        groups: Tensor | None = None,
        host_logits: Tensor | None = None,
    ) -> Tensor:
        """`objective` of `forward`. In train mode, with gradients on, it also updates."""
        loss = self.objective(features, self(features, host_logits), labels, weight)
        if self.training and is_learning():
            self.update(features, labels, groups, host_logits)
        return loss

    def objective(
        self,
        features: Tensor,
        logits: Tensor,
        labels: Tensor,
        weight: Tensor | None = None,
        layout: Layout | None = None,
    ) -> Tensor:
        """λ·generative + (1 − λ)·(Lovász + focal), with class weights, (C,), on the second.

        On an image the labels may be larger than the logits, which are then resized.
        """
        features = check_features(features, self.in_features)
        fine, coarse = self.targets(features, labels, self.num_classes, layout)
        return joint_loss(self.mixture, features, plain(logits), fine, coarse, weight)

    def update(
        self,
        features: Tensor,
        labels: Tensor,
        groups: Tensor | None = None,
        host_logits: Tensor | None = None,
        layout: Layout | None = None,
    ) -> None:
        """One streaming Sinkhorn-EM and conjugate step, which ends any calibration.

        Features change ever more slowly, so after 16 calls fewer are taken: at last 1 in 31.
        """
        features, status = check_features(features, self.in_features).detach(), self.status
        eager, ranks = not torch.compiler.is_compiling(), Ranks.of(self.sync, self.device)
        if in_backward():
            return  # a checkpointed loss, replayed
        if eager and not (status.calibrated or due(status.updates)):
            return status.set(updates=status.updates + 1)
        layout = layout or Layout.of(features)
        labels = self.targets(features, labels, self.num_classes, layout)[1]
        if groups is None:
            scans, count = layout.scan_ids(labels.device), layout.num_scans
        else:
            scans, count = layout.ids(groups, labels.device, "groups"), None
        counts = class_counts(labels, scans, count, self.num_classes, self.config.scan_correlation)
        if status.calibrated:
            if eager and not ranks.total(counts)[0].any():
                return
            self.readout.reset()
            status.revise(calibrated=0, updates=0, shortlist=self.num_classes, coords=-1, mask=-1)
        with torch.no_grad():
            observed = fitting.Pass(features, self.logits(features, host_logits), layout)
            learn(self.mixture, self.readout, self.online, observed, labels, counts, ranks)
        if eager:
            status.set(updates=status.updates + 1)

    def fit(
        self,
        features: Tensor | Iterable[Any],
        labels: Tensor | None = None,
        groups: Tensor | None = None,
        *,
        host_logits: Tensor | None = None,
        calibration: fitting.Reader | None = None,
        disturb: Disturb | None = None,
        class_names: Sequence[str] | None = None,
    ) -> "GMMNIGHead":
        """Fit the statistics afresh and calibrate, in one pass and in constant memory.

        Takes tensors, or an iterable of (features, labels) or (features, labels, groups). The
        last three arguments are those of `Handle.fit`.
        """
        with self._fitting():
            reader = self.reader(features, labels, groups, host_logits)
            result = fitting.fit(reader, calibration, self.mixture, self.readout, disturb)
            self._install(result, reader.ranks, class_names)
            if not self.status.trained:
                self.linear.start(self.mixture, self.readout.evidence.log_frequency)
        return self

    def calibrate(
        self,
        features: Tensor | Iterable[Any],
        labels: Tensor | None = None,
        groups: Tensor | None = None,
        *,
        host_logits: Tensor | None = None,
        disturb: Disturb | None = None,
        class_names: Sequence[str] | None = None,
    ) -> "GMMNIGHead":
        """Refit the readout alone, on data that the head and its backbone never trained on."""
        self.check()
        with self._fitting():
            reader = self.reader(features, labels, groups, host_logits)
            result = fitting.calibrate(reader, self.mixture, self.readout, disturb, self.witnesses)
            self._install(result, reader.ranks, class_names)
        return self

    def logits(self, features: Tensor, host_logits: Tensor | None = None) -> Tensor | None:
        """The linear term, (N, C) or (B, C, *); None if there is none, or it is untrained."""
        if not (self.hosted or self.status.trained):
            return None
        with full_precision(features):
            return self.linear(features, host_logits, self.mixture, self.readout.valid)

    def reader(
        self, loader: Any, labels: Any = None, groups: Any = None, host_logits: Any = None
    ) -> fitting.Reader:
        """The batches of a loader of features, as `fit` reads them. A reader stays as it is."""
        if isinstance(loader, fitting.Reader):
            return loader
        if host_logits is not None and not self.hosted:
            raise ValueError(
                "Expected features alone, received host_logits, which this head would not use. "
                "Build it with hosted=True."
            )

        def forward(features: Tensor) -> fitting.Pass:
            features = check_features(features, self.in_features)
            return fitting.Pass(features, host_logits, Layout.of(features))

        sizes = self.num_classes, self.ignore_index
        return feature_reader(
            loader, labels, groups, forward, self.logits, *sizes, Ranks.of(self.sync, self.device)
        )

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
            self._read_status()  # an averaged copy's buffers change without a call
        return super().train(mode)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, num_classes={self.num_classes}, "
            f"components={self.mixture.components}, ignore_index={self.ignore_index}"
        )

    def _first_logits(self, features: Tensor) -> Tensor:
        """The head's own linear term counts in prediction once a gradient has reached it."""
        with full_precision(features):
            logits = self.linear(features, None, self.mixture, self.readout.valid)
        if not is_eager():
            self.status.set(trained=1)
        elif logits.requires_grad:
            logits.register_hook(lambda _: self.status.set(trained=1))
        return logits

    def _predict(
        self, features: Tensor, host_logits: Tensor | None, layout: Layout | None
    ) -> Prediction:
        features = check_features(features, self.in_features)
        self.check()
        layout = layout or Layout.of(features)
        for name in "coords", "mask":
            if getattr(self.status, name) == (getattr(layout, name) is None):
                was, now = ("with", "none") if getattr(self.status, name) else ("without", "some")
                raise ValueError(
                    f"Expected input {was} {name}, as in the head's calibration, received {now}. "
                    f"Pass the same {name}= to wrap as then, or calibrate again."
                )
        logits = self.logits(features, host_logits)
        out = self.readout(self.mixture, features, logits, layout)
        if not (self.config.keep_labels and host_logits is not None):
            return out
        own = plain(host_logits).argmax(1)
        # An added class, and an invalid point, keep the head's label.
        kept = (out.labels < host_logits.shape[1]) & (out.novelty < torch.inf)
        labels = own.where(kept, out.labels)
        return out._replace(labels=labels, confidence=out.probs.gather(1, labels[:, None])[:, 0])

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        self.targets.report(self.num_classes)
        devices = [self.device] if self.options.is_cuda else []
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices):
            yield

    def _install(self, fit: fitting.Fit, ranks: Ranks, class_names: Sequence[str] | None) -> None:
        """Nothing changes before this, and an earlier state dict keeps its own tensors."""
        mixture, readout = fit.mixture.to(self.device), fit.readout.to(self.device)
        ranks.adopt_first(nn.ModuleList([mixture, readout]))
        # An optimiser may hold the projection.
        if self.mixture.projection is not None and mixture.projection is not None:
            self.mixture.projection.copy_(mixture.projection)
            mixture.projection = self.mixture.projection
        self.mixture, self.readout = mixture.train(self.training), readout
        self.witnesses, (coords, mask) = fit.witnesses.to(self.device), fit.traits
        self.status.revise(calibrated=1, shortlist=readout.shortlist, coords=coords, mask=mask)
        self.summary, fit.summary.class_names = fit.summary, class_names
        self._read_status()

    def _read_status(self) -> None:
        self.status.read()
        self.readout.shortlist = self.status.shortlist
        self._fitted = bool(self.mixture.present.any())
        parts = self.options, self.witnesses.flatten(), self.readout.evidence.bias
        values = torch.cat([*parts, self.mixture.center, self.mixture.offset])
        self.mark = zlib.crc32(values.cpu().numpy().tobytes())

    def _loaded(self, _: Any) -> None:
        self.status.revision += 1
        if not self.options.is_meta:
            self._read_status()
