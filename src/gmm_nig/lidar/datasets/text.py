"""Scans saved as a table of text, one point to a line."""

import csv
import re
from itertools import islice
from pathlib import Path

import numpy as np

__all__ = ["INTENSITY", "begins_as_scan", "read_table"]

# What files call the fourth value, in order of preference.
INTENSITY = ("intensity", "scalar_intensity", "remission", "reflectance", "reflectivity", "i")

_HEADER_LINES = 30  # in which a header is searched for
# A spreadsheet's #N/A, #DIV/0! or #### is a bad value, whose row must not vanish as a comment.
_COMMENT = re.compile(r"\s*(//|#(?![A-Z]{2}|N/|#+[,;\t]))")


def read_table(path: Path) -> tuple[list[str] | None, np.ndarray]:
    """The columns' names, if a header gives them, and the values, (N, columns)."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError("is text, but not UTF-8; save it as UTF-8") from None
    names, start = _header(lines)
    rows = [(n, line) for n, line in enumerate(lines[start:], start + 1) if _has_data(line)]
    if not rows:
        raise ValueError("is text with no points; expected x, y, z and intensity on each line")
    delimiter = _delimiter(lines[start - 1] if names else rows[0][1])
    width = len(names or _cells(rows[0][1], delimiter))
    first = start if names else rows[0][0]
    decimal_comma = delimiter != "," and not any("." in line for _, line in rows)
    table = np.full((len(rows), width), np.nan)
    words = np.zeros(width, int)  # the first line on which each column is not a number
    for row, (number, line) in zip(table, rows, strict=True):
        cells = _cells(line.replace(",", ".") if decimal_comma else line, delimiter)
        if len(cells) != width:
            raise ValueError(
                f"has {len(cells)} values on line {number}, {line[:60]!r}, but {width} on line "
                f"{first}; give every point the same columns, and begin a title with #"
            )
        for column, cell in enumerate(cells):
            try:
                row[column] = float(cell)
            except ValueError:
                words[column] = words[column] or number
    for column in np.flatnonzero(words).tolist():
        if names is None or names[column] in ("x", "y", "z", *INTENSITY):
            raise ValueError(
                f"is text with no number in column {column + 1} of line {words[column]}, "
                f"{lines[words[column] - 1][:60]!r}; expected x, y, z and intensity on each line, "
                "under an optional header that names them"
            )
    return names, table


def begins_as_scan(path: Path) -> bool:
    """Whether a text file starts as a scan does, and not as notes, poses or a calibration."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = list(islice(iter(lambda: file.readline(1000), ""), _HEADER_LINES))
    first = next(filter(_has_data, lines), "")
    cells = _cells(first, _delimiter(first))
    numbers = all(re.fullmatch(r"[-+\d.,eE]+|nan", cell) for cell in cells)
    return _header(lines)[0] is not None or (numbers and 3 <= len(cells) <= 7)


def _header(lines: list[str]) -> tuple[list[str] | None, int]:
    """The names, and the index of the line after them. CloudCompare writes //X,Y,Z."""
    for index, line in enumerate(lines[:_HEADER_LINES]):
        names = _cells(line.lstrip("#/ ").lower(), _delimiter(line))
        if {"x", "y", "z"} <= set(names):
            return names, index + 1
    return None, 0


def _has_data(line: str) -> bool:
    return bool(line.strip(" \t\n,;")) and not _COMMENT.match(line)


def _delimiter(line: str) -> str | None:
    """None is any white space. Commas between digits, beside spaces, are decimal commas."""
    for mark in ";|":
        if mark in line:
            return mark
    separates = re.search(r",(?!\d)|(?<!\d),", line) or len(line.split()) < 3
    return "," if "," in line and separates else None


def _cells(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return [cell.strip('"') for cell in line.split()]
    cells = next(csv.reader([line.rstrip(f"{delimiter} \n")], delimiter=delimiter), [])
    return [cell.strip() for cell in cells]
