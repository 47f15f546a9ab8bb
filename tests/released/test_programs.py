"""The Python of the first release's README and docs, a file for each page, still runs."""

from pathlib import Path

import pytest

PROGRAMS = sorted((Path(__file__).parent / "programs").glob("*.txt"))


def test_every_page_is_kept():
    assert len(PROGRAMS) == 13


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_it_runs(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(program.read_text("utf-8"), str(program), "exec"), {"__name__": "docs"})
