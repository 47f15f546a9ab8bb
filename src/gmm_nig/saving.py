"""A handle in one file: its options, its state, and its guarantees and meter."""

import os
import warnings
import zipfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .attach import Handle, replace_classifier, wrap
from .attach.finding import wrappers
from .attach.weights import WeightWatch
from .config import HeadConfig
from .head import GMMNIGHead
from .support.checks import describe
from .support.files import replacing
from .support.internals import forward_hooks
from .support.trees import map_tensors
from .tools.abstention import Abstention
from .tools.label_sets import LabelSets
from .tools.novelty import NoveltyMeter

__all__ = ["load", "save"]

_FORMAT = 1
_TOOLS = {tool.__name__: tool for tool in (Abstention, LabelSets, NoveltyMeter)}
_KEYS = "coords", "mask", "scans", "labels"


def save(uq: Handle, path: str | os.PathLike[str]) -> None:
    """See `Handle.save`."""
    uq.check()
    head, tap, tools = uq.head, uq.tap, {}
    modules = wrappers(uq.model)[-1].named_modules()
    if (name := next((n for n, m in modules if tap.at in forward_hooks(m)), None)) is None:
        raise RuntimeError("Expected a handle that watches its model. Save it before remove().")
    for kind, tool in uq.tools.items():
        try:
            tools[kind] = tool.state_dict()
        except RuntimeError:
            warnings.warn(f"The {kind} is not saved: its model or head changed.", stacklevel=3)
    (watch := WeightWatch()).check(uq.model, head)
    keys = {key: getattr(tap.keys, key) for key in _KEYS} | {"features": tap.features}
    saved = {
        "gmm_nig_format": _FORMAT,
        "in_model": tap.in_model,
        "classifier": name,
        "sizes": [head.in_features, head.linear.outputs],
        "options": {
            "components": head.mixture.components,
            "ignore_index": head.ignore_index,
            "sync": head.sync,
        },
        "hosted": head.hosted,
        "config": asdict(head.config),
        "keys": {key: value for key, value in keys.items() if isinstance(value, str)},
        "functions": [key for key, value in keys.items() if callable(value)],
        "probe": watch.probe,
        "state": dict(uq.state_dict()),
        "tools": tools,
    }
    with replacing(Path(path)) as file:
        torch.save(map_tensors(Tensor.cpu, saved), file)


def load(path: str | os.PathLike[str], model: nn.Module, **functions: Any) -> Handle:
    """Attach what `uq.save` wrote to a model that has the weights of that time.

    If this raises, the model is as it was. Guarantees and the meter are in `uq.tools`.

    Args:
        functions: Those of coords=, mask=, scans=, labels= and features= that were functions,
            which no file can hold.

    Example:
        >>> import tempfile
        >>> model = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
        >>> uq = wrap(model)
        >>> summary = uq.fit(list(torch.randn(5, 200, 3)), progress=False)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     uq.save(f"{folder}/uq.pt")
        ...     load(f"{folder}/uq.pt", model).head.fitted
        True
    """
    if not (isinstance(path, str | os.PathLike) and isinstance(model, nn.Module)):
        raise ValueError(
            f"Expected a path and a model, received {describe(path)} and {describe(model)}. "
            "Call load(path, model)."
        )
    saved = _read(path)
    if unknown := sorted(functions.keys() - {*saved["functions"], *saved["keys"]}):
        raise ValueError(
            f"Expected only the functions that {path} was saved with, {saved['functions']}, "
            f"received {unknown[0]}=. The file holds every other option."
        )
    if missing := [f"{name}=" for name in saved["functions"] if functions.get(name) is None]:
        raise ValueError(
            f"Expected {' and '.join(missing)} again, since {path} cannot hold a function, "
            f"received none. Call load(path, model, {missing[0]}...)."
        )
    keys, config = saved["keys"] | functions, HeadConfig(**saved["config"])
    features, options = keys.pop("features", None), saved["options"] | {"config": config}

    # Everything that can fail is tried before the model is touched.
    with torch.random.fork_rng([]):
        trial = GMMNIGHead(*saved["sizes"], hosted=saved["hosted"], **options)
    trial.load_state_dict({k: v for k, v in saved["state"].items() if not k.startswith("model_")})
    inside = next((m for m in model.modules() if isinstance(m, GMMNIGHead)), None)
    if inside is not None and not saved["in_model"]:
        raise ValueError(
            f"Expected a plain model, as {path} is from wrap, received one with a head."
        )
    try:
        WeightWatch(saved["probe"]).check(model, inside or trial)
    except RuntimeError:
        raise ValueError(
            f"Expected the model that {path} was saved for, received a {type(model).__name__} "
            "with other weights. Load the model's own checkpoint of that time first."
        ) from None

    uq = (replace_classifier if saved["in_model"] else wrap)(
        model,
        saved["classifier"],
        features=features,
        in_features=saved["sizes"][0],
        num_classes=saved["sizes"][1],
        host_logits=saved["hosted"] or features is not None,
        **options,
    )
    uq.load_state_dict(saved["state"])
    uq.tap.keys = replace(uq.tap.keys, **keys)
    for kind, state in saved["tools"].items():
        _TOOLS[kind](uq).load_state_dict(state)
    return uq


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    with open(path, "rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():  # torch.load does not read the checksums
                raise zipfile.BadZipFile
            file.seek(0)
            saved = torch.load(file, "cpu", weights_only=True)
        except Exception as error:
            raise ValueError(
                f"Expected a file that uq.save wrote, but {path} is damaged or of another kind. "
                "Copy it again, or save it again."
            ) from error
    if (found := saved.get("gmm_nig_format") if isinstance(saved, dict) else None) is None:
        raise ValueError(
            f"Expected a file that uq.save wrote, but {path} holds something else. For a state "
            "dict, call wrap or replace_classifier, and then load_state_dict."
        )
    if found != _FORMAT:
        raise ValueError(
            f"Expected format {_FORMAT} in {path}, received {found}. Upgrade gmm-nig."
        )
    return saved
