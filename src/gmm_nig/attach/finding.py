"""Finding a model's final classifier from the model's structure."""

import re
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..support.internals import compiled_original

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d  # torch 2.4 cannot trace a union
PARALLEL = (nn.DataParallel, DistributedDataParallel)

_ROLE = re.compile(r"class|cls|head|seg|sem|logit|pred|final|last|(^|_)out(c|put)?(_conv)?$")
_NO_CLASSIFIER = (
    "If the model has no such classifier, say where the features are: pass features=, "
    "in_features= and num_classes=."
)


class _Site(NamedTuple):
    """A weighted layer of any kind, and what shows whether it gives the model's output."""

    path: str
    module: nn.Module
    inputs: int
    outputs: int
    depth: int  # indices of containers are not counted
    named: bool  # its own name says so
    unread: bool  # no layer or norm that is declared later takes its width


def wrappers(model: nn.Module) -> list[nn.Module]:
    """The model's parallel and compiled wrappers, from the outside in, and then the model."""
    if isinstance(model, PARALLEL):
        return [model, *wrappers(model.module)]
    compiled = compiled_original(model)
    return [model] if compiled is None else [model, *wrappers(compiled)]


def is_layer(module: nn.Module) -> bool:
    """Whether it gives each output from one feature vector. Libraries have their own `Linear`."""
    if isinstance(module, (nn.Linear, *_CONVOLUTIONS)):
        return True
    return type(module).__name__ == "Linear" and isinstance(getattr(module, "weight", 0), Tensor)


def widths(layer: Any) -> tuple[int, int]:
    """Input and output channels."""
    if isinstance(layer, _CONVOLUTIONS):
        return layer.in_channels, layer.out_channels
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    return layer.weight.shape[1], layer.weight.shape[0]


def per_point(layer: nn.Module, features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, bool]:
    """Features and logits with channels on axis 1, and whether the layer has them on the last.

    A convolution's output gets the features under the middle of its kernel.
    """
    if not isinstance(layer, _CONVOLUTIONS):
        return features.movedim(-1, 1), logits.movedim(-1, 1), True
    for axis, size in enumerate(() if layer.padding == "same" else logits.shape[2:]):
        padding = 0 if isinstance(layer.padding, str) else layer.padding[axis]
        span = layer.dilation[axis] * (layer.kernel_size[axis] - 1)
        if span != 2 * padding or layer.stride[axis] != 1:
            middle = torch.arange(size, device=features.device) * layer.stride[axis]
            middle = (middle + span // 2 - padding).clamp(0, features.shape[axis + 2] - 1)
            features = features.index_select(axis + 2, middle)
    return features, logits, False


def find_module(model: nn.Module, name: str | nn.Module) -> nn.Module:
    """A submodule, given itself or by its dotted name, with or without the wrappers' prefixes."""
    for wrapper in reversed(wrappers(model)):
        for path, module in wrapper.named_modules(remove_duplicate=False):
            if module is name or path == name:
                return module
    raise ValueError(
        f"Expected a submodule of the model, received {name!r}. "
        f"The likeliest classifiers are {_listing(_search(wrappers(model)[-1])[0])}."
    )


def find_classifier(model: nn.Module, name: str | nn.Module | None) -> nn.Module:
    """The named classifier, or the model's only candidate. A named block is searched."""
    scope = wrappers(model)[-1] if name is None else find_module(model, name)
    prefix = f"{name}." if name and isinstance(name, str) else ""
    candidates, sure = _search(scope)
    if not candidates:
        raise ValueError(
            f"Expected a final Linear or convolution, received a {type(scope).__name__} with "
            f"none. {_NO_CLASSIFIER}"
        )
    if not sure:
        raise ValueError(
            f"Expected one clear final classifier, found {_listing(candidates, prefix)}. Pass the "
            f"name of the one that gives the model's output as the second argument. "
            f"{_NO_CLASSIFIER}"
        )
    layer = candidates[0].module
    if not is_layer(layer):
        raise ValueError(
            f"Expected a Linear or a plain convolution, found the {type(layer).__name__} "
            f"{_listing(candidates, prefix)}, which has no one feature vector for each output. "
            f"{_NO_CLASSIFIER} The model's own logits will do: features=lambda out: out."
        )
    return layer


def _search(model: nn.Module) -> tuple[list[_Site], bool]:
    """The layers that may give the output, and whether one of them clearly does.

    Layers that cannot take a head (transposed, sparse) compete too. Otherwise a model
    that ends in one would get the head on its runner-up.
    """
    sites = _sites(model)
    followed = set()
    for block in model.modules():
        if isinstance(block, nn.Sequential):
            weighted = [child for child in block if any(p.ndim > 1 for p in child.parameters())]
            followed |= {inner for child, _ in pairwise(weighted) for inner in child.modules()}
    ends = [site for site in sites if site.module not in followed]
    named = [site for site in ends if site.named and site.unread]
    # The last layer of each of the model's parts, unless a classifier declared earlier reads it.
    tails = {site.path.split(".")[0]: site for site in sites}.values()
    read = {site.inputs for site in named}
    likely = named + [s for s in tails if s in ends and s.unread and s.outputs not in read]

    def hidden(site: _Site) -> bool:
        """Whether it is like a backbone's last layer: deep inside, and of a width that recurs."""
        inputs = {other.inputs for other in sites[1:] if other is not site}
        return not site.named and site.depth > 1 and site.outputs in inputs

    if named:
        likely = [site for site in likely if not (hidden(site) and site.depth > 2)]
    if not likely:
        return [site for site in ends if site.named] or ends[-1:], False

    # Other heads lie as near the top, or give the same classes.
    depth, classes = max(site.depth for site in likely), {site.outputs for site in likely}
    found = [
        site
        for site in ends
        if site in likely
        or (site.depth <= depth and (site.named or site.unread))
        or (site.unread and site.outputs in classes)
    ]
    return found, len(found) == 1 and not hidden(found[0])


def _sites(model: nn.Module) -> list[_Site]:
    """The model's weighted layers, in the order of their declaration."""
    sites: list[_Site] = []
    taken: set[int] = set()
    for path, module in reversed(list(model.named_modules())):
        own = vars(module)
        inputs = own.get("in_features", own.get("in_channels"))
        outputs = own.get("out_features", own.get("out_channels"))
        if is_layer(module) and not isinstance(module.weight, nn.UninitializedParameter):
            inputs, outputs = widths(module)
        # Blocks have such attributes too, but no weights of their own.
        weighted = is_layer(module) or any(p.ndim > 1 for p in module.parameters(False))
        if weighted and inputs is not None and outputs is not None:
            names = [name.lower() for name in path.split(".") if not name.isdigit()] or [""]
            named = bool(_ROLE.search(names[-1]))
            # A wide expansion is split up before it is read, as by attention or a pixel shuffle.
            split = bool(sites) and not named and outputs > max(inputs, 255)
            # Twin branches are concatenated before they are read.
            joined = not named and 2 * outputs in taken and _has_twin(model, path, module)
            unread = outputs not in taken and not (split or joined)
            sites.append(_Site(path, module, inputs, outputs, len(names), named, unread))
            taken.add(inputs)
        elif next(module.children(), None) is None:
            norm = own.get("num_features", own.get("num_channels"))
            taken.update(own.get("normalized_shape", [norm]))
    return sites[::-1]


def _has_twin(model: nn.Module, path: str, layer: nn.Module) -> bool:
    siblings = model.get_submodule(path.rpartition(".")[0]).children()
    others = [widths(other) for other in siblings if other is not layer and is_layer(other)]
    return is_layer(layer) and widths(layer) in others


def _listing(sites: list[_Site], prefix: str = "") -> str:
    shown = [f"{(prefix + s.path).strip('.')!r} ({s.inputs} → {s.outputs})" for s in sites]
    return ", ".join(shown if len(shown) <= 12 else [*shown[:6], "…", *shown[-6:]]) or "none"
