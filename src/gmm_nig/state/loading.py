"""Loading a head whole or not at all, and the room that added classes need."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..bayes.mixture import ClassMixture
from ..readout import Readout
from .formats import check_options, format_of, migrate

if TYPE_CHECKING:
    from ..head import GMMNIGHead

__all__ = ["blank", "grow", "prepare_state"]


def blank(head: "GMMNIGHead", added: int = 0) -> "GMMNIGHead":
    """A new head on the CPU, built with the same arguments and then grown."""
    sizes = head.in_features, head.linear.outputs, head.mixture.components, head.ignore_index
    with torch.device("cpu"), torch.random.fork_rng([]):
        twin = type(head)(*sizes, config=head.config, hosted=head.hosted)
        if added:
            grow(twin, added)
    return twin


@torch.inference_mode(False)
@torch.no_grad()
def grow(head: "GMMNIGHead", added: int) -> None:
    """Set the number of classes beyond those that the head was built with. New ones are empty."""
    classes, device = head.linear.outputs + added, head.device
    mixture = ClassMixture(head.in_features, classes, head.mixture.components, head.config)
    readout = Readout(mixture.width, classes, head.ignore_index, head.config)
    odds = head.linear.odds.new_zeros(added)
    pairs = [(odds, head.linear.odds)]
    for new, old in (mixture, head.mixture), (readout, head.readout):
        pairs += zip(new.state_dict().values(), old.state_dict().values(), strict=True)
    for target, source in pairs:
        shared = slice(min(len(target), len(source))) if target.ndim else ...
        target[shared] = source[shared].to(target.device)
    mixture.to(device).train(head.training).projection = head.mixture.projection
    whole = head.status.shortlist == head.num_classes
    readout.shortlist = classes if whole else min(head.status.shortlist, classes)
    head.mixture, head.readout, head.linear.odds = mixture, readout.to(device), odds
    head.num_classes = classes
    head.status.revise(shortlist=readout.shortlist)


def prepare_state(head: "GMMNIGHead", saved: dict[str, Any], prefix: str, *_: Any) -> None:
    """Migrate a state, or refuse one that would load only in part, before anything is written."""
    given = {key.removeprefix(prefix): saved[key] for key in saved if key.startswith(prefix)}
    if not given:
        return
    version, names = format_of(given), {key.removeprefix("head."): key for key in given}
    # A state may have gained classes, or be from before the head did.
    gained = len(given.get("linear.odds", ()))
    if "added_classes" in names:
        gained = round(float(given[names["added_classes"]]))
    classes = len(given[names["mixture.points"]]) if "mixture.points" in names else 0
    added = gained if classes - gained == head.linear.outputs else 0
    own = blank(head, added).state_dict()
    if version == 1:
        released, given = given, migrate(given, own, head.config, head.hosted)
    elif gained > added and not given["status.values"][1]:  # into a head that was built as large
        given |= {key: value for key, value in own.items() if key.startswith("linear.")}
    _check_whole(given, own, prefix)
    head.released_state = {k: v.clone() for k, v in released.items()} if version == 1 else None
    if added != len(head.linear.odds):
        grow(head, added)
    for key in [key for key in saved if key.startswith(prefix)]:
        del saved[key]
    saved.update({prefix + key: value for key, value in given.items()})


def _check_whole(given: Mapping[str, Tensor], own: Mapping[str, Tensor], prefix: str) -> None:
    if "options" in given:
        check_options(given["options"], own["options"])
    for key, tensor in own.items():
        if key not in given or given[key].shape != tensor.shape:
            received = tuple(given[key].shape) if key in given else "none"
            raise RuntimeError(
                f"Expected {prefix + key} of shape {tuple(tensor.shape)} in the state, received "
                f"{received}. Build the head with the arguments that it was saved with."
            )
