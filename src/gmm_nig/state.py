"""What a head's saved state must be, and what the head checks before it predicts."""

import copy
from typing import Any

import torch
from torch import Tensor

from .growth import resize
from .labels import check_labels, labelled, widen_labels
from .mixture import ClassMixture
from .precision import FixedPrecision

__all__ = ["FORMAT", "GuardedHead", "NotFittedError"]

FORMAT = 1


class NotFittedError(RuntimeError, ValueError):
    """A head with no statistics was asked to predict."""


class GuardedHead(FixedPrecision):
    """The checks of `GMMNIGHead`, none of which makes a training step wait on the device."""

    mixture: ClassMixture
    format_version: Tensor
    stray: Tensor

    def __init__(self, in_features: int, num_classes: int, ignore_index: int) -> None:
        super().__init__()
        self.in_features, self.num_classes = in_features, num_classes
        self.ignore_index, self.added = ignore_index, 0
        # A float, so that averaging two state dicts cannot truncate it.
        self.register_buffer("format_version", torch.tensor(FORMAT, dtype=torch.float32))
        # The lowest and highest stray label since the last check; 0 is never one.
        self.register_buffer("stray", torch.zeros(2, dtype=torch.int64), persistent=False)
        self._fitted = False
        self.register_load_state_dict_post_hook(_look_again)

    @property
    def valid(self) -> Tensor:
        """The classes that may be predicted, (C,): all but an ignored class's channel."""
        return torch.arange(self.num_classes, device=self.stray.device) != self.ignore_index

    @property
    def fitted(self) -> bool:
        """Whether any class has statistics. Asks the device only until the answer is yes."""
        if not (self._fitted or torch.compiler.is_compiling() or self.stray.is_meta):
            self._fitted = bool(self.mixture.seen.any())
        return self._fitted

    def train(self, mode: bool = True) -> Any:
        if not mode and self.training and not torch.compiler.is_compiling():
            self.report_stray_labels()
        if not mode:
            _ = self.fitted  # compiled code cannot ask
        return super().train(mode)

    def report_stray_labels(self) -> None:
        """Raise for labels out of range that were passed over on a GPU or in compiled code."""
        if not self.stray.is_meta and self.stray.any():
            stray = self.stray.clone()
            self.stray.zero_()
            check_labels(stray, self.num_classes, self.ignore_index)

    def require_fitted(self) -> None:
        if not self.fitted:
            raise NotFittedError(
                "Expected a fitted head, but it has seen 0 labelled points. Call fit(...), train "
                "it with loss(...) or update(...), or load a checkpoint that has its state: a "
                "softmax checkpoint has none. Skip validation before the first training step "
                "(num_sanity_val_steps=0 in Lightning)."
            )

    def check_features(self, features: Tensor) -> None:
        width = self.in_features
        if not (isinstance(features, Tensor) and features.is_floating_point()):
            received = getattr(features, "dtype", type(features).__name__)
            raise ValueError(
                f"Expected features as a floating-point tensor, received {received}. "
                "Pass torch.as_tensor(features).float()."
            )
        if features.ndim < 2 or features.shape[1] != width:
            raise ValueError(
                f"Expected features of width {width}, as (N, {width}) or (B, {width}, *), "
                f"received {tuple(features.shape)}. Move them to axis 1, or change in_features."
            )

    def check_batch(
        self, features: Tensor, labels: Tensor, groups: Tensor | None, *, wait: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Labels and groups as int64 beside the features. `wait` allows a look at GPU labels."""
        self.check_features(features)
        shape = features.shape[:1] + features.shape[2:]
        labels = widen_labels(labels)
        if groups is not None:
            groups = widen_labels(groups).to(features.device)
            if groups.shape == shape[:1]:
                groups = groups.view(-1, *[1] * (len(shape) - 1)).expand(shape)
        for name, ids in ("labels", labels), ("groups", groups):
            if ids is not None and ids.shape != shape:
                raise ValueError(
                    f"Expected {name} of shape {tuple(shape)} for features of shape "
                    f"{tuple(features.shape)}, received {tuple(ids.shape)}. Give each point one."
                )
        if wait or (labels.device.type == "cpu" and not torch.compiler.is_compiling()):
            check_labels(labels, self.num_classes, self.ignore_index)
        else:
            fine = labelled(labels, self.num_classes, self.ignore_index)
            stray = labels.where(~fine & (labels != self.ignore_index), 0).flatten()
            self.stray.copy_(torch.stack(torch.cat([stray, self.stray]).aminmax()))
        return labels.to(features.device), groups

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Refuse a state that would load only in part, before anything is overwritten."""
        own = self.state_dict(prefix=prefix)
        if any(key in state for key in own):
            version = round(float(state.get(prefix + "format_version", FORMAT)))
            if version != FORMAT:
                raise ValueError(
                    f"Expected a head saved in format {FORMAT}, received format {version}. "
                    "Upgrade gmm-nig to the version that saved it."
                )
            # A state may have gained classes by `add_class`, or be from before the head did.
            classes = len(state.get(prefix + "bias", self.valid))
            added = round(float(state.get(prefix + "added_classes", 0)))
            related = self.num_classes - self.added in (classes, classes - added)
            if differs := related and (classes, added) != (self.num_classes, self.added):
                resize(twin := copy.deepcopy(self), classes, added)
                own = twin.state_dict(prefix=prefix)
            for key, tensor in own.items():
                if key not in state or state[key].shape != tensor.shape:
                    received = tuple(state[key].shape) if key in state else "none"
                    raise RuntimeError(
                        f"Expected {key} of shape {tuple(tensor.shape)} in the state, received "
                        f"{received}. Build the head with the arguments that it was saved with."
                    )
            if differs:
                resize(self, classes, added)
        super()._load_from_state_dict(state, prefix, *args)


def _look_again(head: GuardedHead, _: Any) -> None:
    head._fitted = False
    head.stray = torch.zeros(2, dtype=torch.int64, device=head.format_version.device)
    _ = head.fitted
