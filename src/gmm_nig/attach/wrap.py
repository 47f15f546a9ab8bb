"""The two ways in: beside a trained classifier, or in its place."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..config import HeadConfig
from ..head import GMMNIGHead
from ..support.internals import before_loading, forward_hooks, is_compiled
from .arguments import Key, Keys, parameter_names
from .finding import PARALLEL, find_classifier, find_module, widths, wrappers
from .handle import Handle
from .hooks import hook
from .tap import Features, Tap

_DEFAULT = HeadConfig()


def wrap(
    model: nn.Module,
    classifier: str | nn.Module | None = None,
    *,
    ignore_index: int = -100,
    coords: Key = None,
    mask: Key = None,
    scans: Key = None,
    keep_labels: bool | None = None,
    components: int = 3,
    features: Features = None,
    in_features: int | None = None,
    num_classes: int | None = None,
    host_logits: bool = True,
    scan_doubt: bool = True,
    config: HeadConfig = _DEFAULT,
    sync: bool = True,
) -> Handle:
    """Give a trained model calibrated uncertainty. Its weights, state and output stay the same.

    The handle watches the model until `remove()`, or until nothing refers to the handle.

    Args:
        model: Any module, also inside DistributedDataParallel, DataParallel or torch.compile.
        classifier: The final Linear or convolution, or its name, if it cannot be found.
        ignore_index: The label of unlabelled points. It may be one of the output channels.
        coords: Positions in any unit, (N, 3), (B, N, 3) or (B, 3, H, W): the name of one of the
            model's arguments, a key or an attribute of one, or a function of them. Pointcept's
            `coord` and PyTorch Geometric's `pos` are found unasked.
        mask: Likewise, True for the real points, (N,) or (B, *).
        scans: Likewise, each point's scan in a concatenated batch. `offset` and `batch` are found
            unasked. Otherwise a list of points is one scan.
        keep_labels: By default the labels are the model's own, and confidence is their calibrated
            probability. False gives the head's labels, with as many points for each class as the
            model gave. A loaded state brings its own setting.
        components: Mixture components for each class.
        features: For a model with no classifier: a key, an attribute or a function that takes
            (N, D) or (B, D, *) from its output, or from that of the module named by `classifier`.
        in_features, num_classes: D and C, needed with `features`.
        host_logits: Whether the classifier's own logits are a term of the prediction.
        scan_doubt: False judges each point by itself, for lists of points that are no scans.
        config: The head's settings.
        sync: Whether fitting pools all ranks' data. False is for code that runs on one rank.

    Example:
        >>> model = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
        >>> uq = wrap(model)
        >>> summary = uq.fit(list(torch.randn(5, 200, 3)), progress=False)
        >>> uq.predict(torch.randn(7, 3)).confidence.shape
        torch.Size([7])
    """
    keys = Keys(parameter_names(wrappers(model)[-1]), None, scans, coords, mask)
    config = _settings(config, scan_doubt, keep_labels)
    if handle := _existing(model, keys, _options(config, ignore_index, components, host_logits)):
        return handle
    module, sizes = _locate(model, classifier, features, in_features, num_classes)
    hosted, config = features is None and host_logits, replace(config, linear=False)
    head = GMMNIGHead(*sizes, components, ignore_index, config=config, hosted=hosted, sync=sync)
    head._asked_to_keep = bool(keep_labels)
    with torch.inference_mode(False):
        head.eval().requires_grad_(False).to(_device(module))
    tap = Tap(head, wrappers(model)[-1], keys, features, in_model=False)
    return Handle(_callable(model), tap, module)


def replace_classifier(
    model: nn.Module,
    classifier: str | nn.Module | None = None,
    *,
    ignore_index: int = -100,
    labels: Key = None,
    coords: Key = None,
    mask: Key = None,
    scans: Key = None,
    keep_labels: bool | None = None,
    components: int = 3,
    features: Features = None,
    in_features: int | None = None,
    num_classes: int | None = None,
    host_logits: bool = True,
    scan_doubt: bool = True,
    config: HeadConfig = _DEFAULT,
    sync: bool = True,
) -> Handle:
    """Make the head the model's classifier. Call it before the optimiser and DDP are built.

    The old layer keeps its place and its keys, and its logits are the linear term, so whatever it
    knew is a warm start. On a model that already has a head, such as an EMA copy, this returns a
    handle for that head. The other arguments are those of `wrap`.

    Args:
        labels: For a model that is given its labels: their key among its arguments, or a function
            of those arguments. Every training pass then updates the head.
        host_logits: False freezes the old layer and classifies by density alone.
    """
    keys = Keys(parameter_names(wrappers(model)[-1]), labels, scans, coords, mask)
    config = _settings(config, scan_doubt, keep_labels)
    if handle := _existing(model, keys, _options(config, ignore_index, components, host_logits)):
        return handle
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ValueError(
            "Expected a plain model, received DistributedDataParallel, which would never average "
            "the new parameters' gradients. Call replace_classifier before wrapping the model."
        )
    module, sizes = _locate(model, classifier, features, in_features, num_classes)
    hosted = features is None and host_logits
    config = replace(config, linear=config.linear and host_logits)
    head = GMMNIGHead(*sizes, components, ignore_index, config=config, hosted=hosted, sync=sync)
    head._asked_to_keep = bool(keep_labels)
    with torch.inference_mode(False):
        head.train(module.training).to(_device(module))
    tap = Tap(head, wrappers(model)[-1], keys, features, in_model=True)

    owner = module
    while isinstance(owner, nn.Sequential):  # which would call a new child
        owner = owner[-1]
    if features is None and not host_logits:
        module.requires_grad_(False)
    owner.add_module("uncertainty", head)
    before_loading(owner, _warm_start)
    hook(wrappers(model)[-1], module, tap)
    return Handle(_callable(model), tap)


def _settings(config: HeadConfig, scan_doubt: bool, keep_labels: bool | None) -> HeadConfig:
    keep = config.keep_labels if keep_labels is None else bool(keep_labels)
    return replace(config, scan_doubt=bool(config.scan_doubt and scan_doubt), keep_labels=keep)


def _options(config: HeadConfig, ignore: int, components: int, logits: bool) -> dict[str, Any]:
    own = {"ignore_index": ignore, "components": components, "host_logits": logits}
    return asdict(config) | own


def _existing(model: nn.Module, keys: Keys, asked: dict[str, Any]) -> Handle | None:
    """A handle for the head that `replace_classifier` put in this model, or in its original."""
    owners = [getattr(h, "__self__", None) for m in model.modules() for h in forward_hooks(m)]
    taps = {owner for owner in owners if isinstance(owner, Tap) and owner.in_model}
    if not taps and any(isinstance(module, GMMNIGHead) for module in model.modules()):
        raise ValueError(
            "Expected a model with a plain classifier, received one that has a GMMNIGHead of its "
            "own. Call that head's loss, fit and predict."
        )
    if not taps:
        return None
    if len(taps) > 1:
        raise ValueError(
            f"Expected one head in the model, found {len(taps)}. Pass the part that has one."
        )
    (tap,), usual = taps, _options(_DEFAULT, -100, 3, True)
    head = tap.head
    actual = _options(head.config, head.ignore_index, head.mixture.components, head.hosted)
    for name, value in asked.items():
        if value not in (usual[name], actual[name]):
            raise ValueError(
                f"Expected the options of the head that is already in this model, which has "
                f"{name}={actual[name]}, received {name}={value}. Leave it out, or pass it to "
                "the first replace_classifier."
            )
    given = {name: key for name, key in vars(keys).items() if key and name != "names"}
    tap.keys, tap.recording = replace(tap.keys, **given), True
    return Handle(_callable(model), tap)


def _locate(
    model: nn.Module,
    name: str | nn.Module | None,
    features: Features,
    in_features: int | None,
    num_classes: int | None,
) -> tuple[nn.Module, tuple[int, int]]:
    """The module to watch, with D and C."""
    if features is not None:
        if in_features is None or num_classes is None:
            raise ValueError(
                f"Expected in_features and num_classes beside features=, received {in_features} "
                f"and {num_classes}. Pass the features' width and the number of classes."
            )
        module = wrappers(model)[-1] if name is None else find_module(model, name)
        return module, (in_features, num_classes)
    layer = find_classifier(model, name)
    sizes = widths(layer)[0], max(widths(layer)[1], 2)  # one channel z stands for (0, z)
    if (in_features or sizes[0], num_classes or sizes[1]) != sizes:
        raise ValueError(
            f"Expected a classifier from {in_features} to {num_classes}, found {layer}. "
            "Name the right layer, or pass features= if the model has none."
        )
    return layer, sizes


def _callable(model: nn.Module) -> nn.Module:
    """The outermost wrapper that one rank can call by itself."""
    layers = wrappers(model)
    if any(map(is_compiled, model.modules())):
        torch.compiler.reset()  # graphs that exist would skip a new hook
    parallel = [depth for depth, layer in enumerate(layers) if isinstance(layer, PARALLEL)]
    return layers[max(parallel, default=-1) + 1]


def _device(module: nn.Module) -> torch.device:
    device = next(module.parameters(), torch.empty(0)).device
    if device.type == "meta":  # a loader would leave what it does not know as raw memory
        raise ValueError(
            "Expected a model with weights, received one on the meta device. Attach the head "
            "after from_pretrained or to_empty, and then load its state with load_state_dict."
        )
    return device


def _warm_start(owner: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Weights saved without a head load, strictly too, and leave the head unfitted."""
    inner = prefix + "uncertainty."
    keys = [key for key in state if key.startswith(prefix)]
    if keys and not any(key.startswith(inner) for key in keys):
        head: Any = owner.uncertainty
        state.update(head._blank().state_dict(prefix=inner))
