"""Write docs/api.md from the public signatures and docstrings: python docs/make_api.py

Signatures are copied from the source, so the page is the same under every Python and torch.
"""

import ast
import inspect
import re
import textwrap
from dataclasses import is_dataclass
from functools import cached_property
from pathlib import Path

import gmm_nig
from gmm_nig import lidar, metrics
from gmm_nig.lidar import projection
from gmm_nig.lidar.datasets import find_scans
from gmm_nig.lidar.segmenter import Segmenter
from gmm_nig.tools.decomposition import Decomposition
from gmm_nig.tools.label_issues import LabelIssues, Region
from gmm_nig.tools.novelty import Novelty

PAGE = Path(__file__).with_name("api.md")
FIRST = ["wrap", "replace_classifier", "load", "Handle", "Summary", "Prediction", "Health"]
FIRST += ["Fusion", "Report"]
TYPES = """| Type in a signature | Stands for |
|---|---|
| `Source` | A `Handle`, or a fitted `GMMNIGHead` |
| `Key`, `Features` | A name, a function or None |
| `Step` | A function of `(model, batch)` that calls the model, and returns the labels or None |
| `Groups` | A function of a batch that names its place, or each scan's or point's; or `"scan"` |
| `Disturb` | A function of a batch that returns a disturbed copy |"""
SECTION = re.compile(
    r"^(Args|Arguments|Attributes|Keys|Returns|Raises|Example):\n((?:    .*\n|\n)+)", re.M
)


def chapters():
    """By heading, each public object under the name that imports it."""
    top = {name: getattr(gmm_nig, name) for name in [*FIRST, *gmm_nig.__all__]}
    del top["metrics"], top["lidar"]
    model = {name: top.pop(name) for name in FIRST}
    tools = {name: top.pop(name) for name in list(top) if ".tools." in top[name].__module__}
    tools |= {kind.__name__: kind for kind in (Novelty, Decomposition, LabelIssues, Region)}
    files = {name: getattr(lidar, name) for name in lidar.__all__} | {
        "datasets.find_scans": find_scans,
        "projection.Sensor": projection.Sensor,
        "projection.project": projection.project,
        "projection.RangeImage": projection.RangeImage,
        "segmenter.Segmenter": Segmenter,
    }
    return {
        "A model and its handle": model,
        "Tools": tools,
        "The head and its parts": top,
        "gmm_nig.metrics": {name: getattr(metrics, name) for name in metrics.__all__},
        "gmm_nig.lidar": files,
    }


def signature(name, thing):
    """The call of a function or a constructor, or a record's fields."""
    source = textwrap.dedent(inspect.getsource(thing))
    node = ast.parse(source).body[0]
    if is_dataclass(thing) or hasattr(thing, "_fields"):
        fields = [part for part in node.body if isinstance(part, ast.AnnAssign)]
        fields = [part for part in fields if not part.target.id.startswith("_")]
        rows = "".join(f"    {ast.get_source_segment(source, part)},\n" for part in fields)
        return f"{name}(\n{rows})"
    if inspect.isclass(thing):
        own = ours(thing.__init__)
        return signature(name, thing.__init__).removesuffix(" -> None") if own else name
    header = "\n".join(source.splitlines()[node.lineno - 1 : node.body[0].lineno - 1])
    header = re.sub(r'\b(self|cls)\b,?\s*|  #.*|"([A-Z]\w+)"', r"\2", header).rstrip(":\n")
    constants = inspect.unwrap(thing).__globals__
    header = re.sub(r"(?<== )_\w+", lambda found: short(constants[found[0]]), header)
    return name + header[header.index("(") :]


def short(value):
    """Of a config, only the fields that differ from the defaults."""
    if not is_dataclass(value):
        return repr(value)
    own = [f"{k}={v!r}" for k, v in vars(value).items() if v != getattr(type(value), k)]
    return f"{type(value).__name__}({', '.join(own)})"


def ours(thing):
    return getattr(thing, "__module__", "").startswith("gmm_nig")


def members(cls):
    """The documented methods and properties that the class has from this package."""
    found = {}
    for base in filter(ours, cls.__mro__):
        for name, member in vars(base).items():
            if isinstance(member, property | cached_property):
                found.setdefault(name, (getattr(member, "fget", None) or member.func, False))
            elif inspect.isfunction(member := getattr(member, "__func__", member)):
                found.setdefault(name, (member, True))
    return {name: pair for name, pair in found.items() if name[0] != "_" and pair[0].__doc__}


def prose(text):
    """Markdown would take a shape's star for emphasis. Code and indented equations stay."""
    return re.sub(r"(`.*?`|^    .*)|\*", lambda found: found[1] or r"\*", text, flags=re.M)


def markdown(thing):
    def section(found):
        title, body = found[1], textwrap.dedent(found[2]).strip()
        if title == "Example":
            return f"```pycon\n{body}\n```\n\n" if ">>>" in body else f"{body}\n\n"
        body = re.sub(r"\n +", " ", body)
        if title == "Returns":
            return f"Returns: {body}\n\n"
        return re.sub(r"^([\w*, ]+):", r"- `\1`:", body, flags=re.M) + "\n\n"

    parts = SECTION.sub(section, inspect.cleandoc(thing.__doc__) + "\n").split("```")
    return "```".join(part if i % 2 else prose(part) for i, part in enumerate(parts)).strip()


def entry(name, thing):
    if not callable(thing):
        yield f"### {name}\n\n```py\n{short(thing)}\n```"
        return
    last = name.split(".")[-1]
    # Users get these from a call, and never make one.
    made = thing in (gmm_nig.Handle, gmm_nig.Summary, gmm_nig.Report, gmm_nig.Health)
    yield f"### {name}" + ("" if made else f"\n\n```py\n{signature(last, thing)}\n```")
    yield markdown(thing)
    for member, (function, called) in members(thing).items() if inspect.isclass(thing) else ():
        yield f"#### {last}.{member}"
        if called:
            yield f"```py\n{signature(member, function)}\n```"
        yield markdown(function)


def render():
    def link(name):
        return f"[{name}](#{name.lower().replace('.', '')})"

    parts = ["# API", "Generated from the source by `python docs/make_api.py`."]
    parts += ["\n".join(f"- {k}: {', '.join(map(link, v))}" for k, v in chapters().items())]
    parts.append(TYPES)
    for heading, things in chapters().items():
        parts += [f"## {heading}", *(part for pair in things.items() for part in entry(*pair))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
