"""The way up from every earlier format: of a head, of a model's checksums and of a tool."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .. import formulas as f
from ..bayes.mixture import join
from ..readout import BASE, Readout
from ..support.checks import plain
from ..support.identity import CASTS, same_checksums
from ..support.internals import submodules
from ..support.precision import on_cpu
from .options import decode, encode, format_of

State = Mapping[str, Tensor]

# Format 2's buffers of the readout, and the first of the weights that each becomes.
_SHARED = {
    "evidence.temperature": f.TEMPERATURE,
    "trust.typical": f.TYPICAL,
    "trust.spread": f.SPREAD,
    "trust.far": f.FAR,
    "trust.ceiling": f.CEILING,
    "trust.validated": f.VALIDATED,
    "trust.strengths": f.POINT_STRENGTH,
}
_SHARED_WITH_LOGITS = {
    "evidence.context_weight": f.CONTEXT,
    "evidence.base": BASE.start,
    "novelty.weights": f.SURPRISE_WEIGHT,
    "novelty.offset": f.NOVELTY_OFFSET,
    "novelty.margin": f.NOVELTY_MARGIN,
}


def class_counts(state: State) -> tuple[int, int]:
    """How many classes a state of any format has, and how many of those were added."""
    own = {key.removeprefix("head."): value for key, value in state.items()}
    added = round(float(own["added_classes"])) if "added_classes" in own else 0
    return len(own.get("mixture.points", ())), added or len(own.get("linear.odds", ()))


@on_cpu()
def head_state(
    saved: State, blank: State, readout: Readout, hosted: bool, keep: bool
) -> dict[str, Tensor]:
    """A state of format 1 or 2, over that of a new head of its size, whose readout this is."""
    old = {key.removeprefix("head."): value.cpu() for key, value in saved.items()}
    if format_of(saved) == 1:
        old = _format_2(old, readout, hosted) | {"options": blank["options"]}
    else:
        keep = decode(old["options"])["keep_labels"] > 0.5
    old["mixture.effective"] = old.pop("mixture.evidence")
    new = {key: old.get(key, value) for key, value in blank.items()}
    calibrated, trained, updates, shortlist, coords, mask = old["status.values"].tolist()
    has_logits, own = hosted or trained > 0.5, {k.removeprefix("readout."): old[k] for k in old}
    keep = hosted and keep
    config = replace(readout.config, keep_labels=keep)

    readout.reset(has_logits, keep)
    w, v = readout.shared, readout.classwise.T
    for name, first in (_SHARED | (_SHARED_WITH_LOGITS if has_logits else {})).items():
        if name in own:
            w[first : first + own[name].numel()] = own[name]
    if "trust.limits" in own:
        w[f.SCAN_LIMIT] = own["trust.limits"][1]
        set_usual(w, own["trust.usual"], own["trust.deviation"])
    v[f.MODEL], v[f.DENSITY] = (
        own["evidence.model_weight"] * has_logits,
        own["evidence.density_weight"],
    )
    v[f.BIAS], v[f.BASE_BIAS] = (
        own["evidence.bias"],
        own["evidence.log_frequency"] * (not has_logits),
    )
    v[f.FREQUENCY] = own.get("trust.prior", 1)
    v[f.LABEL_OFFSET] *= not keep  # Kept labels could be the ignored class.
    readout.restrict(old["mixture.known"] > 0, has_logits)
    status = [2 * has_logits, -1 if calibrated > 0.5 else updates, shortlist, coords, mask, 0]
    return new | {
        "format_version": blank["format_version"],
        "options": encode(config, round(decode(old["options"])["ignore_index"]), hosted),
        "status.values": torch.tensor(status, dtype=torch.float32),
        "readout.correction": own.get("evidence.correction", readout.correction),
        "readout.residual": own.get("trust.center", readout.residual),
    }


def set_usual(w: Tensor, usual: Tensor, deviation: Tensor) -> None:
    """From format 2's values for log shift, the level and −log size, (3,) each."""
    w[f.USUAL_SHIFT], w[f.USUAL_LEVEL], w[f.USUAL_SIZE] = *usual[:2], (-usual[2]).expm1().relu()
    w[f.SHIFT_DEVIATION], w[f.LEVEL_DEVIATION] = deviation[:2]


def _format_2(old: State, readout: Readout, hosted: bool) -> dict[str, Tensor]:
    """Those of format 2's tensors that a state of format 1 gives.

    Its weights become the fitted evidence, with no gate; its doubt is g, with a uniform prior; and
    its temperature for a scan is the fade by level.
    """
    config, new = readout.config, {k: v for k, v in old.items() if k.startswith("mixture.")}
    if "projection" in old:
        wide = join(old["projection"], old["mixture.center"], old["mixture.matrix"])
        new |= {"mixture.wide_center": wide[0].float(), "mixture.wide_matrix": wide[1].float()}
        new["mixture.projection"] = old["projection"]
    ones, active = torch.ones_like(old["bias"]), bool(old["calibration.active"] > 0.5)
    weights = [old[f"calibration.{name}"] for name in ("host_weight", "weight", "bias")]
    if not active:
        start = f.tempering(len(old["mixture.center"])) / (1 + hosted) if config.scaling else 1.0
        weight = start * config.density * (4 * old["log_weight"]).exp() * ones
        weights = [ones, weight, 4 * old["bias"]]
    elif config.scaling and bool(weights[0].any()) != hosted:
        raise ValueError(
            f"Expected a state that was saved with host_logits={hosted}, received one with "
            f"host_logits={not hosted}. Pass the options that it was saved with."
        )
    names = "model_weight", "density_weight", "bias", "log_frequency"
    new |= {f"evidence.{n}": v for n, v in zip(names, [*weights, weights[2]], strict=True)}
    trust: dict[str, Any] = {"validated": f.NEVER}
    if active:
        trust |= {name: old[f"calibration.{name}"] for name in ("typical", "spread")}
    if active and old.get("drift.usual", 1) < 1:
        trust |= _drift_1(old["drift.usual"], old["drift.deviation"])
        strength = 6.0 * (config.doubt and config.density and config.scan_doubt)
        trust["limits"] = [1, strength * (trust["usual"][1] + 2 * trust["deviation"][1])]
        trust["strengths"] = [0, 0, strength, 0]
    new |= {f"trust.{name}": torch.as_tensor(value).float() for name, value in trust.items()}
    return new | {"status.values": torch.tensor([1, 0, 0, 0, -1, -1])}


def _drift_1(usual: Any, deviation: Any) -> dict[str, Tensor]:
    values = [f.NEVER, float(usual), f.NEVER], [1, max(float(deviation), 0.05), 1]
    return dict(zip(("usual", "deviation"), torch.tensor(values).float(), strict=True))


def model_matches(probe: Tensor, model: nn.Module, head: nn.Module | None) -> bool:
    """Whether the model has format 2's checksums: sums of bit patterns, weighted by row."""
    sums = []
    for module in submodules(model, head):
        buffers = dict(module.named_buffers(recurse=False))
        own = [p for _, p in module.named_parameters(recurse=False, remove_duplicate=False)]
        for tensor in *own, *map(buffers.get, ("running_mean", "running_var")):
            if tensor is not None and tensor.is_floating_point() and tensor.numel():
                rows = (
                    plain(tensor).detach().reshape(len(tensor) if tensor.ndim else 1, -1).float()
                )
                bits = torch.stack([rows.to(t).float().view(torch.int32).sum(1) for t in CASTS])
                sums.append(
                    (bits * torch.arange(1, len(rows) + 1, device=rows.device)).sum(1).cpu()
                )
    return same_checksums(torch.stack(sums) if sums else probe[:0], probe.cpu())


def tool_state(
    state: Mapping[str, Any], saved: State, head: nn.Module, model: nn.Module | None
) -> dict[str, Any] | None:
    """A tool's state of format 1 or 2; None unless it was fitted for the head's `saved` state."""
    if state["format"] == 2:
        digest = hashlib.sha256()
        for _, tensor in sorted(saved.items()):
            digest.update(tensor.cpu().flatten().contiguous().numpy().data)
        checked = (
            model is None or state["model"] is None or model_matches(state["model"], model, head)
        )
        return dict(state) if checked and state["source"] == digest.hexdigest() else None
    if state["source"] not in _hashes_1(list(saved.values()), head, model):
        return None
    if "drift" not in state:
        return {"units": None, "classes": None, **state}
    ranks = {"marginals": state["marginals"], "quantiles": state["joint"]}
    return ranks | _drift_1(state["drift"]["usual"], state["drift"]["deviation"])


def joint_rank(marginals: Tensor, surprise: Tensor, second: Tensor) -> Tensor:
    """What a meter of format 1 ranks: surprise together with the energy or the entropy, (N,)."""
    ranks = torch.searchsorted(marginals, torch.stack([surprise, second]).float())
    return -(marginals.shape[1] + 1 - ranks).prod(0)


def _hashes_1(saved: list[Tensor], head: Any, model: nn.Module | None) -> list[str]:
    """One for each value of the options that a state of format 1 does not tell."""
    tensors = list(saved)
    if model is not None:
        inside = [f"{name}." for name, module in model.named_modules() if module is head]
        for key, tensor in model.state_dict().items():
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
