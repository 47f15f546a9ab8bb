"""Imports run one way, and torch's private names have one home."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest
import torch

import gmm_nig

ROOT = Path(gmm_nig.__file__).parent
LAYERS = [
    ["support", "config", "formulas"],
    ["kernels", "pooling"],
    ["bayes", "losses", "prediction"],
    ["readout", "metrics", "health", "fusion"],
    ["fitting"],
    ["saving"],
    ["head"],
    ["report", "export"],
    ["attach"],
    ["tools"],
    ["loading"],
    ["lidar"],
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}
FILES = sorted(path for path in ROOT.rglob("*.py") if path != ROOT / "__init__.py")
OWNERS = torch.nn.Module(), torch.nn.Module, torch.Tensor
PRIVATE = {name for owner in OWNERS for name in dir(owner)} | {"_orig_mod", "_is_replica"}


def imports(tree, package):
    """All that a file imports, also inside functions and under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def upward(source, parts):
    """The imports of a file at `parts` of the package that are not from a layer below."""
    own, package = parts[0], ".".join(["gmm_nig", *parts[:-1]])
    names = [name.split(".") for name in imports(ast.parse(source), package)]
    used = {name[1] for name in names if name[0] == "gmm_nig" and len(name) > 1} - {own}
    # A name that is no module is one of the package's own, which stand below lidar only.
    return {name for name in used if HEIGHT.get(name, HEIGHT["loading"]) >= HEIGHT[own]}


def private_names(source):
    def is_private(name):
        return name.startswith("_") and not name.endswith("__")

    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value).split(".")[0]
            if owner in ("torch", "nn", "F", "dist") or node.attr in PRIVATE:
                yield node.attr
        elif isinstance(node, ast.Constant) and node.value in PRIVATE and is_private(node.value):
            yield node.value
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for name in imports(node, ""):
                if name.startswith("torch.") and any(map(is_private, name.split("."))):
                    yield name


def test_imports_run_one_way():
    parts = {path: path.relative_to(ROOT).with_suffix("").parts for path in FILES}
    found = {parts[path]: upward(path.read_text("utf-8"), parts[path]) for path in FILES}
    assert not {file: names for file, names in found.items() if names}


def test_no_files_import_each_other_in_a_cycle():
    names = {".".join(["gmm_nig", *p.relative_to(ROOT).with_suffix("").parts]): p for p in FILES}
    modules, graph = {name.removesuffix(".__init__") for name in names}, {}
    for name, path in names.items():
        found = imports(ast.parse(path.read_text("utf-8")), name.rpartition(".")[0])
        found = {each if each in modules else each.rpartition(".")[0] for each in found}
        graph[name.removesuffix(".__init__")] = found & modules
    assert "gmm_nig.bayes.mixture" in graph["gmm_nig.readout"]
    TopologicalSorter(graph).prepare()


def test_private_torch_names_have_one_home():
    homes = {path: sorted(private_names(path.read_text("utf-8"))) for path in FILES}
    assert homes.pop(ROOT / "support" / "internals.py")
    assert not {path: names for path, names in homes.items() if names}


@pytest.mark.parametrize(
    "source", ["from ..head import A", "from .. import head", "import gmm_nig.head"]
)
def test_an_upward_import_is_found(source):
    assert upward(source, ["bayes", "nig"]) == {"head"}
    assert not upward(source, ["attach", "tap"])
    assert upward(f"def later():\n    {source}", ["bayes", "nig"])


@pytest.mark.parametrize(
    "source", ["torch._C", "x._version", "from torch._dynamo import a", "getattr(m, '_modules')"]
)
def test_a_private_name_is_found(source):
    assert list(private_names(source))
