"""Finding a model's final classifier from the model's structure."""

import re
from itertools import pairwise

from torch import nn
from torch.nn.parallel import DistributedDataParallel

__all__ = ["PARALLEL", "Layer", "find_classifier", "find_module", "shells", "widths"]

Layer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
PARALLEL = (nn.DataParallel, DistributedDataParallel)

_ROLE = re.compile(r"class|cls|head|seg|sem|logit|pred|final|last")


def shells(model: nn.Module) -> list[nn.Module]:
    """The model's parallel and compiled wrappers, from the outside in, and then the model."""
    if isinstance(model, PARALLEL):
        return [model, *shells(model.module)]
    compiled = model._modules.get("_orig_mod")
    return [model] if compiled is None else [model, *shells(compiled)]


def widths(layer: Layer) -> tuple[int, int]:
    """Input and output channels."""
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    return layer.in_channels, layer.out_channels


def find_module(model: nn.Module, name: str | nn.Module) -> nn.Module:
    """A submodule, given itself or by its dotted name, with or without the wrappers' prefixes."""
    for shell in reversed(shells(model)):
        for path, module in shell.named_modules(remove_duplicate=False):
            if module is name or path == name:
                return module
    raise ValueError(
        f"Expected a submodule of the model, received {name!r}. "
        f"The likeliest classifiers are {_listing(_candidates(shells(model)[-1]))}."
    )


def find_classifier(model: nn.Module, name: str | nn.Module | None) -> Layer:
    """The named classifier, or the model's only candidate. A named block is searched."""
    scope = shells(model)[-1] if name is None else find_module(model, name)
    candidates = _candidates(scope)
    if not candidates:
        raise ValueError(
            f"Expected a Linear or a convolution with at least 2 outputs, received a "
            f"{type(scope).__name__} with none. For a model with no such classifier, say where "
            "the features are: pass features=, in_features= and num_classes=."
        )
    if len(candidates) > 1:
        within = f" within {name!r}" if isinstance(name, str) else ""
        raise ValueError(
            f"Expected one final classifier, found{within}: {_listing(candidates)}. Pass the name "
            "of the one that gives the model's output as the second argument. If the model has no "
            "classifier, pass features=, in_features= and num_classes=."
        )
    return next(iter(candidates.values()))


def _candidates(model: nn.Module) -> dict[str, Layer]:
    """Layers that nothing seems to follow, narrowed by their names where that helps."""
    followed = set()
    for block in model.modules():
        if isinstance(block, nn.Sequential):
            weighted = [child for child in block if any(p.ndim > 1 for p in child.parameters())]
            followed |= {inner for child, _ in pairwise(weighted) for inner in child.modules()}
    layers = {path: m for path, m in model.named_modules() if isinstance(m, Layer)}
    ends = {path: m for path, m in layers.items() if m not in followed and widths(m)[1] > 1}

    def feeds_another(layer: Layer) -> bool:
        return any(
            widths(layer)[1] == (widths(m)[0] if isinstance(m, Layer) else _norm_width(m))
            for m in model.modules()
            if m is not layer
        )

    unread = {path: layer for path, layer in ends.items() if not feeds_another(layer)}
    named = {path: layer for path, layer in ends.items() if _ROLE.search(path.lower())}
    if both := unread.keys() & named.keys():
        # An auxiliary head gives the same classes, whatever it is called.
        classes = {widths(ends[path])[1] for path in both}
        return {path: layer for path, layer in unread.items() if widths(layer)[1] in classes}
    # The class count may happen to be a hidden width too.
    return {**named, **unread} or ends


def _norm_width(module: nn.Module) -> int | None:
    return getattr(module, "num_features", None)


def _listing(layers: dict[str, Layer]) -> str:
    shown = [f"{path!r} ({widths(m)[0]} → {widths(m)[1]})" for path, m in layers.items()]
    return ", ".join(shown if len(shown) <= 12 else [*shown[:6], "…", *shown[-6:]]) or "none"
