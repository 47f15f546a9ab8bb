"""Opening what `uq.save` wrote."""

import os
import zipfile
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .attach.handle import FILE_FORMAT, Handle, fingerprint_in
from .attach.wrap import replace_classifier, wrap
from .config import HeadConfig
from .head import GMMNIGHead
from .support.checks import describe
from .tools.abstention import Abstention
from .tools.label_sets import LabelSets
from .tools.novelty import NoveltyMeter

_TOOLS = {tool.__name__: tool for tool in (Abstention, LabelSets, NoveltyMeter)}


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
    if not fingerprint_in(saved).matches(model, inside):
        raise ValueError(
            f"Expected the model that {path} was saved for, received a {type(model).__name__} "
            "with other weights. Load the model's own checkpoint of that time first."
        )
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
    uq.tap.keys, uq.head.class_names = replace(uq.tap.keys, **keys), saved.get("class_names")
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
    if found not in range(1, FILE_FORMAT + 1):
        raise ValueError(
            f"Expected format {FILE_FORMAT} or earlier in {path}, received {found}. "
            "Upgrade gmm-nig."
        )
    return saved
