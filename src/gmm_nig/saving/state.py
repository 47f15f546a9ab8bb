"""A head's parts, and loading them whole or not at all."""

import zlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..bayes.mixture import ClassMixture
from ..config import HeadConfig
from ..fitting.training import OnlineWeights
from ..readout import LinearTerm, Readout
from ..support.identity import DIGESTS, Fingerprint
from ..support.internals import FixedPrecision, before_loading
from ..support.precision import on_cpu
from . import migration
from .options import FORMAT, check_options, decode, encode, format_of

# Where the logits come from: nowhere, the mixture's linear discriminant, or a trained classifier.
NO_LOGITS, DISCRIMINANT, TRAINED = range(3)
CALIBRATED = -1


class Status(FixedPrecision):
    """The whole numbers that steer a head: in a buffer, and in Python, which needs no device.

    Attributes:
        logits: NO_LOGITS, DISCRIMINANT or TRAINED.
        updates: How many there have been, or CALIBRATED until the next one.
        shortlist: How many of the logits' likeliest classes get their own density; 0 for all.
        coords, mask: Whether the calibration had them; −1 if either will do.
        places: How many the calibration saw.
    """

    FIELDS = "logits", "updates", "shortlist", "coords", "mask", "places"
    values: Tensor

    def __init__(self, logits: int) -> None:
        super().__init__()
        self.logits, self.updates, self.shortlist, self.places = logits, 0, 0, 0
        self.coords = self.mask = -1
        values = [getattr(self, name) for name in self.FIELDS]
        self.register_buffer("values", torch.tensor(values, dtype=torch.float32))

    def set(self, **values: int) -> None:
        for name, value in values.items():
            setattr(self, name, int(value))
            self.values[self.FIELDS.index(name)].fill_(value)


class HeadState(FixedPrecision):
    """All that a `GMMNIGHead` holds. See there for the arguments.

    Attributes:
        digests: A table of scans that the head has learnt from.
        _mark: A checksum, by which a guarantee knows this head's predictions.
        _revision: Changes with each fit, calibration or load, and when an update ends one.
        _asked_to_keep: Whether `keep_labels=True` was passed, which format 1 did not save.
        _migrated: A state of an earlier format that was loaded, and the head as that left it.
    """

    format_version: Tensor
    options: Tensor
    digests: Tensor
    _asked_to_keep = False

    @torch.inference_mode(False)
    def __init__(
        self,
        in_features: int,
        num_classes: int,
        components: int,
        ignore_index: int,
        config: HeadConfig,
        hosted: bool,
    ) -> None:
        super().__init__()
        self.in_features, self.num_classes = in_features, num_classes
        self.ignore_index, self.config, self.hosted = ignore_index, config, hosted
        own = config.linear and config.scaling and not hosted
        self.linear = LinearTerm(in_features, num_classes, own)
        self.mixture = ClassMixture(in_features, num_classes, components, config)
        if self.mixture.projection is not None:
            self.mixture.projection.requires_grad_(not (own or hosted))
        self.readout = Readout(self.mixture.width, num_classes, ignore_index, config)
        self.online, self.status = OnlineWeights(), Status(TRAINED if hosted else NO_LOGITS)
        self.register_buffer("format_version", torch.tensor(FORMAT, dtype=torch.float32))
        self.register_buffer("options", encode(config, ignore_index, hosted))
        self.register_buffer("digests", torch.zeros(DIGESTS, dtype=torch.float32))
        self._fitted, self._mark, self._revision = False, 0, 0
        self._migrated: tuple[dict[str, Tensor], Fingerprint] | None = None
        self._reset_readout()
        before_loading(self, HeadState._prepare)
        self.register_load_state_dict_post_hook(HeadState._loaded)

    @property
    def device(self) -> torch.device:
        return self.options.device

    @property
    def _keeps_labels(self) -> bool:
        return self.config.keep_labels and self.status.logits == TRAINED

    def _reset_readout(self) -> None:
        has_logits = self.status.logits != NO_LOGITS
        self.readout.reset(has_logits, self._keeps_labels)
        self.readout.follow(self.mixture, has_logits)

    def _refresh(self) -> None:
        """Read what Python keeps of the buffers."""
        if self.options.is_meta:
            return
        for name, value in zip(Status.FIELDS, self.status.values.tolist(), strict=True):
            setattr(self.status, name, round(value))
        keep = decode(self.options)["keep_labels"] > 0.5
        self.config = self.readout.config = replace(self.config, keep_labels=keep)
        self._fitted = bool(self.mixture.present.any())
        parts = self.readout.shared, self.readout.classwise.flatten(), self.mixture.offset
        self._mark = zlib.crc32(torch.cat([*parts, self.mixture.center]).cpu().numpy().tobytes())

    def _blank(self, added: int = 0) -> "HeadState":
        """A new state on the CPU, of the same arguments and with so many added classes."""
        sizes = self.in_features, self.linear.outputs, self.mixture.components, self.ignore_index
        with on_cpu(), torch.random.fork_rng([]):
            twin = HeadState(*sizes, self.config, self.hosted)
            if added:
                twin._grow(added)
        return twin

    @torch.inference_mode(False)
    @torch.no_grad()
    def _grow(self, added: int) -> None:
        """Set the number of classes beyond those that it was built with. New ones are empty."""
        classes, odds = self.linear.outputs + added, self.linear.odds.new_zeros(added)
        mixture = ClassMixture(self.in_features, classes, self.mixture.components, self.config)
        readout = Readout(mixture.width, classes, self.ignore_index, self.config)
        readout.reset(self.status.logits != NO_LOGITS, self._keeps_labels)
        pairs = [(odds, self.linear.odds)]
        for new, old in (mixture, self.mixture), (readout, self.readout):
            pairs += zip(new.state_dict().values(), old.state_dict().values(), strict=True)
        for target, source in pairs:
            shared = slice(min(len(target), len(source)))
            target[shared] = source[shared].to(target.device)
        mixture.to(self.device).train(self.training).projection = self.mixture.projection
        self.mixture, self.readout, self.linear.odds = mixture, readout.to(self.device), odds
        self.num_classes = classes
        self._detach_state()

    def _detach_state(self) -> None:
        """New tensors in place of those that a change writes to: a state dict keeps its own."""
        self.status.values, self.digests = self.status.values.clone(), self.digests.clone()
        self.options = self.options.clone()
        self._revision += 1

    def _prepare(self, saved: dict[str, Any], prefix: str, *_: Any) -> None:
        """Migrate a state, or refuse one that would load in part, before anything is written."""
        keys = [key for key in saved if key.startswith(prefix)]
        given = {key.removeprefix(prefix): saved[key] for key in keys}
        if not given:
            return
        if "weight" in given:
            raise RuntimeError(
                f"Expected a head's state, received a layer's {prefix}weight. To start from a "
                "softmax checkpoint, keep that layer and call gmm_nig.replace_classifier(model)."
            )
        # A state may have gained classes, or be from before the head did.
        classes, gained = migration.class_counts(given)
        added = gained if classes - gained == self.linear.outputs else 0
        blank, earlier = self._blank(added), None
        own = blank.state_dict()
        if "options" in given:
            check_options(given["options"], own["options"])
        if (format_of(given) or FORMAT) < FORMAT and classes == blank.num_classes:
            earlier = {key: value.clone() for key, value in given.items()}
            kind = self.hosted, self._asked_to_keep
            given = migration.head_state(earlier, own, blank.readout, *kind)
        if gained > added and given["status.values"][0] != TRAINED:  # into a head as large
            given |= {key: value for key, value in own.items() if key.startswith("linear.")}
            if given["status.values"][0] == DISCRIMINANT:
                raise RuntimeError(
                    f"Expected a head of {classes - gained} classes, as before {gained} were "
                    f"added, received one of {classes}. Build it with its first arguments."
                )
        for key, tensor in own.items():
            if key not in given or given[key].shape != tensor.shape:
                received = tuple(given[key].shape) if key in given else "none"
                raise RuntimeError(
                    f"Expected {prefix + key} of shape {tuple(tensor.shape)} in the state, "
                    f"received {received}. Build the head with the arguments it was saved with."
                )
        self._migrated = None if earlier is None else (earlier, Fingerprint())
        if added != len(self.linear.odds):
            self._grow(added)
        for key in keys:
            del saved[key]
        saved.update({prefix + key: value for key, value in given.items()})

    def _loaded(self, _: Any) -> None:
        self._revision += 1
        self._refresh()
        if self._migrated is not None and self._migrated[1].checksums is None:
            self._migrated[1].matches(self)
