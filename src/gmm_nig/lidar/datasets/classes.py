"""A user's own classes, from a file in the style of semantic-kitti.yaml."""

import warnings
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from gmm_nig.lidar.colours import GREY, colour_of

__all__ = ["read_classes"]

_UNLABELLED = {"unlabeled", "unlabelled", "void", "ignore", "ignored"}
_SPLITS = {"train": "train", "valid": "val", "val": "val", "test": "test"}
_SECTIONS = ("labels", "color_map", "learning_map", "learning_map_inv", "learning_ignore", "split")
_UNUSED = ("name", "content")  # semantic-kitti.yaml has these too
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def read_classes(path: Path) -> dict[str, Any]:
    """The file's ``categories`` and ``splits``, as plain data for ``Benchmark.with_classes``.

    The ignored classes together become class 0, and the others follow in their order.
    """
    import yaml  # type: ignore[import-untyped]

    try:
        # Every value stays text, so that sequence 010 is not octal, nor a class "no" false.
        _refuse_repeats(yaml.compose(content := path.read_bytes(), yaml.BaseLoader))
        sections = _sections(yaml.load(content, yaml.BaseLoader))
        return {"categories": _categories(sections), "splits": _splits(sections["split"])}
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} is not in the style of semantic-kitti.yaml: {cause}") from None


def _refuse_repeats(node: Any, depth: int = 2) -> None:
    """PyYAML lets the last of two equal keys win. To us, 010 and 10 are equal too."""
    seen = set()
    for key, value in node.value if depth and node is not None and node.id == "mapping" else ():
        if (name := str(key.value).lstrip("0")) in seen:
            line = key.start_mark.line + 1
            raise ValueError(f"expected each key once, got {key.value} again on line {line}")
        seen.add(name)
        _refuse_repeats(value, depth - 1)


def _sections(document: Any) -> dict[str, dict]:
    if not isinstance(document, dict) or not document.get("labels"):
        raise ValueError("expected `labels:`, with a line such as `10: car` for each id")
    absent = [name for name in _SECTIONS if name not in document]
    for key in [key for key in document if key not in (*_SECTIONS, *_UNUSED)]:
        if meant := get_close_matches(key.lower(), absent, 1, cutoff=0.75):
            raise ValueError(f"expected the key {meant[0]}, got {key!r}; correct or remove it")
        warnings.warn(f"{key!r} is not read; the keys are {', '.join(_SECTIONS)}", stacklevel=3)
    sections = {name: document.get(name) or {} for name in _SECTIONS}
    for name, section in sections.items():
        if not isinstance(section, dict):
            raise ValueError(f"expected lines of `key: value` under {name}, got {section!r:.60}")
        if name != "split":
            sections[name] = {_id(key, name): value for key, value in section.items()}
    return sections


def _categories(sections: dict[str, dict]) -> list[list]:
    names, inverse = sections["labels"], sections["learning_map_inv"]
    mapping = {raw: _id(c, "learning_map") for raw, c in sections["learning_map"].items()}
    members: dict[int, list[int]] = {}
    for raw, label in sorted((mapping or {raw: raw for raw in names}).items()):
        members.setdefault(label, []).append(raw)
    for label, flag in sections["learning_ignore"].items():
        if label not in members and _FLAGS.get(str(flag).lower()):
            raise ValueError(f"expected classes, not raw ids, under learning_ignore, got {label}")
    ignored: list[int] = []
    categories: list[list] = []
    for label, ids in sorted(members.items()):
        first = _id(inverse.get(label, ids[0]), "learning_map_inv")
        if first not in ids:
            raise ValueError(
                f"expected one of class {label}'s ids, {ids}, under learning_map_inv, got {first}"
            )
        ids.sort(key=lambda raw: raw != first)
        if not isinstance(name := names.get(ids[0]), str) or not name:
            raise ValueError(f"expected a name for id {ids[0]} under labels, got {name!r:.60}")
        flag = str(sections["learning_ignore"].get(label, name.lower() in _UNLABELLED)).lower()
        if flag not in _FLAGS:
            raise ValueError(f"expected True or False under learning_ignore, got {flag!r:.60}")
        if _FLAGS[flag]:
            ignored += ids
        else:
            bgr = sections["color_map"].get(ids[0])
            categories.append([name, colour_of(label) if bgr is None else _hex(bgr), ids])
    kept = [name for name, *_ in categories]
    if len(kept) < 2 or len(set(kept)) < len(kept):
        raise ValueError(f"expected two or more classes with distinct names, got {kept!r:.200}")
    return [["unlabeled", GREY, ignored], *categories]


def _splits(section: dict) -> dict[str, str]:
    splits: dict[str, str] = {}
    for name, sequences in section.items():
        if name not in _SPLITS or not isinstance(sequences or [], list):
            raise ValueError(f"expected lists named train, valid or test under split, got {name}")
        for sequence in map(str, sequences):
            if splits.setdefault(sequence, _SPLITS[name]) != _SPLITS[name]:
                raise ValueError(f"expected each sequence in one split, got {sequence} in two")
    return splits


def _id(text: Any, section: str, limit: int = 1 << 16) -> int:
    if not (str(text).isdecimal() and int(text) < limit):
        raise ValueError(f"expected whole numbers below {limit} under {section}, got {text!r:.60}")
    return int(text)


def _hex(bgr: Any) -> str:
    if not isinstance(bgr, list) or len(bgr) != 3:
        raise ValueError(f"expected [blue, green, red] under color_map, got {bgr!r:.60}")
    return "#" + bytes(_id(part, "color_map", 256) for part in reversed(bgr)).hex()
