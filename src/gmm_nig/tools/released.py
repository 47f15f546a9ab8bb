"""The way up from a tool's state of format 1."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from ..attach.handle import Handle
from ..prediction import entropy
from ..readout import Reading
from ..readout.trust import NEVER
from ..state.loading import blank
from ..support.points import flat
from .source import Source, head_of

__all__ = ["joint_score", "upgrade"]


def upgrade(state: dict[str, Any], source: Source) -> dict[str, Any] | None:
    """None unless the source has just the state of format 1 that the tool was fitted for."""
    head = head_of(source)
    if head.released_state is None:
        return None
    (twin := blank(head)).load_state_dict(head.released_state)
    own = head.state_dict()
    pairs = [(t, own[key]) for key, t in twin.state_dict().items() if "linear." not in key]
    if not all(a.shape == b.shape and torch.equal(a, b.cpu()) for a, b in pairs):
        return None
    if state["source"] not in _hashes(source, list(head.released_state.values())):
        return None
    if "drift" not in state:
        return {"units": None, "unit": None, "classes": None} | state
    usual, deviation = (float(state["drift"][key]) for key in ("usual", "deviation"))
    return {
        "marginals": state["marginals"],
        "quantiles": state["joint"],
        "usual": torch.tensor([NEVER, usual, NEVER], dtype=torch.float32),
        "deviation": torch.tensor([1, max(deviation, 0.05), 1], dtype=torch.float32),
    }


def joint_score(
    source: Source, reading: Reading, logits: Tensor | None, marginals: Tensor
) -> Tensor:
    """What such a meter's quantiles are of: the joint rank of surprise and energy or entropy."""
    head, surprise = head_of(source), reading.terms.surprise
    valid, wrapped = head.readout.valid, isinstance(source, Handle) and not source.tap.in_model
    if wrapped and logits is not None and not len(head.linear.odds):
        second = -flat(logits).float().where(valid, -torch.inf).logsumexp(1)
    else:
        valid = valid & head.mixture.present if logits is None else valid
        second = entropy(head.readout.trust(reading.log_q, surprise, 0 * reading.excess, valid)[0])
    ranks = torch.searchsorted(marginals, torch.stack([surprise, second]).float())
    return -(marginals.shape[1] + 1 - ranks).prod(0)


def _hashes(source: Source, saved: list[Tensor]) -> list[str]:
    """Format 1's, for each value of scan_doubt, which a state does not tell."""
    head, tensors = head_of(source), list(saved)
    if isinstance(source, Handle):
        inside = [f"{name}." for name, m in source.model.named_modules() if m is head]
        for key, tensor in source.model.state_dict().items():
            if not key.startswith(tuple(inside)):
                tensors.append(tensor)
            elif key.endswith("format_version"):
                tensors += saved
    samples = [
        tensor.flatten()[:: 1 if tensor.ndim < 2 else tensor.numel() // 256 | 1].float().cpu()
        for tensor in tensors
        if isinstance(tensor, Tensor) and tensor.is_floating_point()
    ]
    values, config = torch.cat(samples).numpy().tobytes(), head.config
    options = [f"{config.keep_labels, doubt, config.doubt}" for doubt in (None, False, True)]
    return [hashlib.sha256(values + text.encode()).hexdigest() for text in options]
