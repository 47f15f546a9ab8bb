"""Tables of text with one point to a line, read by `numpy.loadtxt`."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from gmm_nig.lidar.io.arrays import name_columns
from gmm_nig.lidar.io.cloud import INTENSITY, Cloud, find_axes, from_columns
from gmm_nig.lidar.io.errors import check_count

__all__ = ["begins_as_cloud", "read_text", "single_spaced"]

_HEADER_LINES = 100  # in which a header is searched for
# Empty rows and comments. A spreadsheet's #N/A, #DIV/0! or #### is a bad value, not a comment.
_NO_DATA = re.compile(r"[\s,;]*$|\s*(//|#(?![A-Z]{2,5}[/!?]|N/A|#+[,;\t]))")
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)


class _Rows:
    """A file's rows of data. `loadtxt` takes them one by one, so its errors are in the latest."""

    def __init__(self, lines: Iterator[str], start: int) -> None:
        self.lines = islice(enumerate(lines, 1), start, None)
        self.number, self.line = 0, ""

    def __iter__(self) -> Iterator[str]:
        for self.number, self.line in self.lines:  # noqa: B020
            if not _NO_DATA.match(self.line):
                yield self.line


def read_text(path: Path, limit: int | None) -> Cloud:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        head = list(islice(file, _HEADER_LINES))
        names, start = _header(head)
        rows = _Rows(chain(head, file), start)
        first = next(iter(rows), "")
        count = int(first) if first.strip().isdecimal() else None  # as in a PTS file
        if count is not None or (not names and _numbers_columns(first, head[rows.number :])):
            first = next(iter(rows), "")
        if not first:
            raise ValueError("is text with no points; expected x, y and z on each line")
        cells = (cell for row in _Rows(iter(head), start) for cell in _cells(row))
        commas = any("," in cell and _NUMBER.fullmatch(cell) for cell in cells)
        table = _load(first, rows, names, commas, limit)
    check_count(len(table), limit)
    if not names:
        return from_columns(name_columns(table), count)
    columns = {name: table[name] for name in table.dtype.names or ()}
    return from_columns(
        {name: v.astype(str) if v.dtype == object else v for name, v in columns.items()}, count
    )


def begins_as_cloud(path: Path) -> bool:
    """Whether a text file starts as a cloud does, and not as notes, poses or a calibration."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        head = file.read(1 << 13).splitlines()
    rows = (_cells(line) for line in islice(_Rows(iter(head), 0), 2))
    return bool(_header(head)[0]) or any(_numeric(row) and len(row) <= 7 for row in rows)


def single_spaced(text: bytes) -> bytes:
    """The PLY and PCD libraries want single spaces, line feeds and no empty line."""
    lines = map(bytes.split, text.removeprefix(b"\xef\xbb\xbf").splitlines())
    return b"".join(b" ".join(cells) + b"\n" for cells in lines if cells)


def _load(
    first: str, rows: _Rows, names: list[str], commas: bool, limit: int | None
) -> np.ndarray:
    """A plain array if there are no names, and otherwise records, typed as the first row is."""
    delimiter, cells = _delimiter(first), _cells(first)
    width = len(names or cells)
    lines: Iterator[str] = islice(chain([first], rows), None if limit is None else limit + 1)
    lines = (line.strip() for line in lines) if delimiter is None else lines
    if delimiter != "," and commas:
        lines = map(_decimal_points, lines)
    if delimiter and first.rstrip("\n ").endswith(delimiter) and len(cells) == width:
        lines = (line.rstrip("\n ").removesuffix(delimiter) for line in lines)

    options: dict[str, Any] = {"ndmin": 2}
    if names:
        needed = {*find_axes(names), *(name for name in names if name.lower() in INTENSITY)}
        pairs = zip(names, cells + [""] * width, strict=False)
        types = [(name, "f8" if name in needed else _type(cell)) for name, cell in pairs]
        optional = [i for i, (name, t) in enumerate(types) if t == "f8" and name not in needed]
        gaps = dict.fromkeys(optional, lambda cell: float(cell.strip() or "nan"))
        options = {"ndmin": 1, "dtype": types, "converters": gaps}
    try:
        return np.loadtxt(lines, delimiter=delimiter, comments=None, quotechar='"', **options)
    except ValueError as error:
        cause = re.sub(r" at row \d+|;.*|\.$| to \w+64", "", str(error))
        cause = cause.replace("the dtype passed requires", "there should be")
        expected = f"the columns {', '.join(names)}" if names else "the same columns of numbers"
        raise ValueError(
            f"cannot be read at line {rows.number}, {rows.line.strip()[:60]!r} ({cause}); "
            f"expected {expected} on each line, with x, y and z first or named in a header; "
            "correct the line, or begin it with #"
        ) from None


def _header(head: list[str]) -> tuple[list[str], int]:
    """The names on a line above the data, and that line's number. CloudCompare writes //X,Y,Z."""
    for number, line in enumerate(head, 1):
        names = _cells(line.lstrip("#/ "))
        if find_axes(names):
            lower = [name.lower() for name in names]
            if twice := {name for name in lower if name and lower.count(name) > 1}:
                raise ValueError(f"has two columns named {min(twice)}; rename one")
            return [name or f"column_{index}" for index, name in enumerate(names)], number
        if _numeric(_cells(line)):
            break
    return [], 0


def _numbers_columns(first: str, rest: list[str]) -> bool:
    """Whether the first row is 0,1,2,…, which pandas writes above columns that have no names."""
    cells = _cells(first)
    if len(cells) < 3 or cells != [str(index) for index in range(len(cells))]:
        return False
    if all(cell.lstrip("-").isdecimal() for row in _Rows(iter(rest), 0) for cell in _cells(row)):
        raise ValueError(
            f"begins with {first.strip()[:60]!r}, which could be a header or a point; "
            "name the columns x, y, z and so on in the first line"
        )
    return True


def _delimiter(line: str) -> str | None:
    """None is any white space, between which a comma is a decimal comma."""
    if mark := next((mark for mark in ";|\t" if mark in line.strip()), None):
        return None if mark == "\t" and _numeric(line.split()) else mark
    return "," if "," in line and not _numeric(line.split()) else None


def _cells(line: str) -> list[str]:
    delimiter = _delimiter(line) or " "
    line = " ".join(line.split()) if delimiter == " " else line.rstrip("\n ")
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in (cells[:-1] if line.endswith(delimiter) else cells)]


def _numeric(cells: list[str]) -> bool:
    return len(cells) >= 3 and all(_NUMBER.fullmatch(c) and c[-1] != "," for c in cells)


def _type(cell: str) -> str:
    if cell.isdecimal() and len(cell) > 15:  # a time in nanoseconds, which float64 would round
        return "i8"
    return "f8" if _NUMBER.fullmatch(cell) else "O"


def _decimal_points(line: str) -> str:
    if re.search(r"\d\.\d", line):
        raise ValueError("of points and commas in numbers, one may separate thousands")
    return line.replace(",", ".")
