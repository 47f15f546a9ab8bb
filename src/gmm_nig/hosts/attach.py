"""The two ways in: beside a trained classifier, or in its place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..config import HeadConfig
from ..head import GMMNIGHead
from .estimator import Estimator
from .finding import PARALLEL, find_classifier, find_module, shells, widths
from .handle import Handle
from .taps import AutoUpdate, ClassifierTap, FeatureTap, ReplacingTap, Tap

__all__ = ["replace_classifier", "wrap"]

_DEFAULT = HeadConfig()
Features = str | Callable[[Any], Tensor] | None


def wrap(
    model: nn.Module,
    classifier: str | nn.Module | None = None,
    *,
    ignore_index: int = -100,
    keep_labels: bool = False,
    components: int = 3,
    features: Features = None,
    in_features: int | None = None,
    num_classes: int | None = None,
    host_logits: bool = True,
    scan_doubt: bool | None = None,
    config: HeadConfig = _DEFAULT,
    sync: bool = True,
) -> Handle:
    """Give a trained model calibrated uncertainty. Its weights, state and output stay the same.

    Args:
        model: Any module, also inside DistributedDataParallel, DataParallel or torch.compile.
        classifier: The final Linear or convolution, or its name, if it cannot be found.
        ignore_index: The label of unlabelled points. It may be one of the output channels.
        keep_labels: Report the model's own labels; confidence is their calibrated probability.
        components: Mixture components for each class.
        features: For a model with no classifier: a key, an attribute or a function that takes
            (N, D) or (B, D, *) from its output, or from that of the module named by `classifier`.
        in_features, num_classes: D and C, needed with `features`.
        host_logits: Whether the classifier's own logits are a term of the prediction.
        scan_doubt: Lower the confidence of a whole scan that is unfamiliar. By default only for
            images; pass True for a list of points if each call of the model is one scan.
        config: The head's settings.
        sync: Whether fitting pools all ranks' data. False is for code that runs on one rank.

    Example:
        >>> model = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
        >>> uq = wrap(model)
        >>> scans = [(x, (x[:, 0] > 0).long()) for x in torch.randn(5, 200, 3)]
        >>> summary = uq.fit(scans, progress=False)
        >>> uq.predict(torch.randn(7, 3)).confidence.shape
        torch.Size([7])
    """
    if handle := _existing(model):
        return handle
    module, sizes = _locate(model, classifier, features, in_features, num_classes)
    has_host = features is None
    if keep_labels and not has_host:
        raise ValueError(
            "Expected a classifier whose labels to keep, received features=. Drop one."
        )
    head = _head(sizes, components, ignore_index, config, has_host and host_logits, sync)
    estimator = Estimator(head, has_host=has_host, keep_labels=keep_labels, scan_doubt=scan_doubt)
    estimator.eval().requires_grad_(False).to(_device(module))
    tap = ClassifierTap(estimator) if features is None else FeatureTap(estimator, features)
    hook = module.register_forward_hook(tap, with_kwargs=True)
    return Handle(_callable(model), tap, hook)


def replace_classifier(
    model: nn.Module,
    classifier: str | nn.Module | None = None,
    *,
    ignore_index: int = -100,
    labels: str | Callable[..., Tensor] | None = None,
    components: int = 3,
    features: Features = None,
    in_features: int | None = None,
    num_classes: int | None = None,
    host_logits: bool = True,
    scan_doubt: bool | None = None,
    config: HeadConfig = _DEFAULT,
    sync: bool = True,
) -> Handle:
    """Make the head the model's classifier. Call it before the optimiser and DDP are built.

    The old layer keeps its place and its keys, and its logits stay as a learned term, so whatever
    it knew is a warm start. On a model that already has a head, such as an EMA copy, this returns
    a handle for that head. The other arguments are those of `wrap`.

    Args:
        labels: For a model that is given its labels: their key among its arguments, or a function
            of those arguments. Every training pass then updates the head.
        host_logits: False freezes the old layer and classifies by density alone.
    """
    if handle := _existing(model):
        return handle
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ValueError(
            "Expected a plain model, received DistributedDataParallel, which would never average "
            "the new parameters' gradients. Call replace_classifier before wrapping the model."
        )
    module, sizes = _locate(model, classifier, features, in_features, num_classes)
    has_host = features is None
    head = _head(sizes, components, ignore_index, config, has_host and host_logits, sync)
    estimator = Estimator(head, has_host=has_host, in_model=True, scan_doubt=scan_doubt)
    estimator.train(module.training).to(_device(module))
    tap = ReplacingTap(estimator) if features is None else FeatureTap(estimator, features)

    owner = module
    while isinstance(owner, nn.Sequential):  # which would call a new child
        owner = owner[-1]
    if has_host and not host_logits:
        module.requires_grad_(False)
    owner.add_module("uncertainty", estimator)
    owner._register_load_state_dict_pre_hook(_warm_start, with_module=True)
    module.register_forward_hook(tap, with_kwargs=True, prepend=True)
    if labels is not None:
        shells(model)[-1].register_forward_hook(AutoUpdate(tap, labels), with_kwargs=True)
    return Handle(_callable(model), tap, None)


def _existing(model: nn.Module) -> Handle | None:
    """A handle for the head that `replace_classifier` put in this model, or in its original."""
    hooks: list[Any] = [hook for m in model.modules() for hook in m._forward_hooks.values()]
    taps = [hook for hook in hooks if isinstance(hook, Tap) and hook.estimator.in_model]
    if len(taps) > 1:
        raise ValueError(
            f"Expected one head in the model, found {len(taps)}. Pass the part that has one."
        )
    for tap in taps:
        tap.recording = True
        return Handle(_callable(model), tap, None)
    return None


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
        module = shells(model)[-1] if name is None else find_module(model, name)
        return module, (in_features, num_classes)
    layer = find_classifier(model, name)
    sizes = widths(layer)
    if (in_features or sizes[0], num_classes or sizes[1]) != sizes:
        raise ValueError(
            f"Expected a classifier from {in_features} to {num_classes}, found {layer}. "
            "Name the right layer, or pass features= if the model has none."
        )
    return layer, sizes


def _head(
    sizes: tuple[int, int],
    components: int,
    ignore: int,
    config: HeadConfig,
    hosted: bool,
    sync: bool,
) -> GMMNIGHead:
    if not (hosted or config.density):
        raise ValueError("Expected the density or a host's logits, received neither. Keep one.")
    return GMMNIGHead(*sizes, components, ignore, config=config, hosted=hosted, sync=sync)


def _callable(model: nn.Module) -> nn.Module:
    """The outermost shell that one rank can call by itself."""
    layers = shells(model)
    if any("_orig_mod" in m._modules or m._compiled_call_impl for m in model.modules()):
        torch.compiler.reset()  # graphs that exist would skip a new hook
    parallel = [depth for depth, shell in enumerate(layers) if isinstance(shell, PARALLEL)]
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
        estimator: Any = owner.uncertainty
        state.update(estimator.blank_state(inner))
