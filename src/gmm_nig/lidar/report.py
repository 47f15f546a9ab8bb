"""Results as a table of text, and as one self-contained page."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import mean, stdev

import jinja2
from matplotlib.figure import Figure

from gmm_nig.lidar.datasets import Scan
from gmm_nig.lidar.evaluation import Result
from gmm_nig.lidar.files import replacing
from gmm_nig.lidar.pictures import draw_curves, draw_scan
from gmm_nig.lidar.segmenter import Segmenter

__all__ = ["markdown_table", "write_report"]

# A result's key: its heading, its factor and its decimals.
_COLUMNS = {
    "miou": ("mIoU", 100, 1),
    "miou_present": ("mIoU, present", 100, 1),
    "ace": ("ACE", 100, 2),
    "auroc": ("AUROC", 100, 1),
    "aupr": ("AUPR", 100, 1),
    "nll": ("NLL", 1, 3),
    "seconds": ("s / scan", 1, 2),
    "gflops": ("GFLOPs", 1, 2),
}


def markdown_table(rows: Mapping[str, Sequence[Result]]) -> str:
    """A row for each title: the mean of its runs, ± their standard deviation if several."""
    keys = _keys(runs[0] for runs in rows.values())
    lines = [["", *(_COLUMNS[key][0] for key in keys)]]
    lines += [[title, *(_cell(key, runs) for key in keys)] for title, runs in rows.items()]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(
        f"| {' | '.join([title.ljust(first), *map(str.rjust, cells, widths)])} |"
        for title, *cells in lines
    )


def write_report(
    path: Path,
    results: Mapping[str, Result],
    segmenter: Segmenter,
    scans: Sequence[Scan],
    *,
    summary: str,
    refine: bool = False,
) -> None:
    """Write the page. The last of the results is the segmenter's, whose worst scans are drawn."""
    shown, last = list(results.items())[-1]
    by_name = {scan.name: scan for scan in scans}
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("gmm_nig.lidar"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = pages.get_template("report.html").render(
        summary=summary,
        results=results,
        shown=shown,
        last=last,
        keys=_keys,
        columns=_COLUMNS,
        cell=_cell,
        colours={category.name: category.colour for category in scans[0].benchmark.categories},
        curves=_embedded(draw_curves(results)),
        worst=[
            (name, error, _embedded(draw_scan(segmenter, by_name[name], refine)))
            for name, error in last["worst"].items()
        ],
    )
    with replacing(path) as file:
        file.write(page.encode(errors="replace"))


def _keys(results: Iterable[Result]) -> list[str]:
    """The columns that all the results have."""
    shared = set(_COLUMNS).intersection(*results)
    return [key for key in _COLUMNS if key in shared]


def _cell(key: str, runs: Sequence[Result]) -> str:
    _, factor, decimals = _COLUMNS[key]
    if any(run[key] is None for run in runs):
        return "–"
    values = [factor * run[key] for run in runs]
    spread = f" ± {stdev(values):.{decimals}f}" if len(runs) > 1 and key != "gflops" else ""
    return f"{mean(values):.{decimals}f}{spread}"


def _embedded(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
