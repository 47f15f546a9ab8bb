"""The code in the README and the docs runs, from the checkout and from a built wheel."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def python(*arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
@pytest.mark.filterwarnings("error::UserWarning")
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page)), str(page), "exec"), {"__name__": "docs"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_api_reference_is_fresh():
    page = runpy.run_path(str(ROOT / "docs/make_api.py"))["render"]()
    fresh = page == (ROOT / "docs/api.md").read_text("utf-8")
    assert fresh, "Run python docs/make_api.py"


def test_every_picture_is_shown():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    assert [p.name for p in (ROOT / "docs/images").iterdir() if f"/{p.name})" not in text] == []


def test_the_wheel_runs_the_readme(tmp_path):
    site = tmp_path / "site"
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    # A new copy would compile the kernels again, which other tests cover.
    environment = {**os.environ, "PYTHONPATH": str(site), "GMM_NIG_KERNELS": "0"}
    code = "\n".join([*blocks(README), "print(gmm_nig.__file__)"])
    output = python("-W", "error::UserWarning", "-c", code, cwd=tmp_path, env=environment)
    assert Path(output.splitlines()[-1]).is_relative_to(site)
    assert {p.relative_to(site) for p in site.glob("gmm_nig/**/*.py")} == {
        p.relative_to(ROOT / "src") for p in ROOT.glob("src/gmm_nig/**/*.py")
    }
    assert (site / "gmm_nig/py.typed").exists()
    assert (site / "gmm_nig/report/templates/report.html").exists()


def test_the_import_is_light():
    code = (
        "import sys, torch; old = set(sys.modules); import gmm_nig; print(*set(sys.modules) - old)"
    )
    loaded = {name.split(".")[0] for name in python("-c", code).split()}
    assert loaded - sys.stdlib_module_names <= {"gmm_nig", "torch", "numpy", "einops"}
