"""The commands. Results go to standard output, and progress to standard error."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import click

from gmm_nig.lidar import evaluation, tables
from gmm_nig.lidar.config import SCALINGS, Config, Hardware
from gmm_nig.lidar.coverage import Coverage, check_coverage
from gmm_nig.lidar.datasets import Scan, find_scans, read_classes
from gmm_nig.lidar.demo import recipe, run_demo, simulate
from gmm_nig.lidar.files import refuse_existing
from gmm_nig.lidar.fingerprints import digest, fingerprint
from gmm_nig.lidar.methods import METHODS
from gmm_nig.lidar.options import (
    ACCELERATOR,
    CLASSES,
    DATA,
    JSON,
    KNN,
    OVERWRITE,
    PATH,
    RUN,
    SENSOR,
    SPLIT,
    TRAINING,
    option,
    parse_settings,
)
from gmm_nig.lidar.runs import Workspace, describe, hold_out, leave_out_used, thin
from gmm_nig.lidar.segmenter import CHECKPOINT, Segmenter
from gmm_nig.lidar.writers import FORMATS, write_predictions
from gmm_nig.report.tables import markdown_table

__all__ = ["app"]

_MAX_CHECKED = 500  # training scans; one sensor made them all


@click.group()
def app() -> None:
    """LiDAR segmentation with calibrated uncertainty. Start with: gmm-nig demo"""


@app.command(
    params=[
        option("--data", "Labelled scans, in place of simulated ones.", type=PATH),
        option("--out", "Where the picture and the reports go.", type=PATH, default="demo"),
        option("--steps", "Training steps.", default=400),
        option("--seed", "Seeds the streets and the network.", type=click.IntRange(0), default=0),
        *SENSOR,
        CLASSES,
        JSON,
    ]
)
def demo(
    data: Path | None,
    out: Path,
    steps: int,
    seed: int,
    width: int | None,
    intensity_scale: float | None,
    max_lost: float,
    classes: Path | None,
    as_json: bool,
    **sensor: Any,
) -> None:
    """Wrap a small network, and compare it with its softmax on clean and shifted scans.

    Example: gmm-nig demo --data ~/semantickitti
    """
    width = (1024 if data else 512) if width is None else width
    own = read_classes(classes) if classes else None
    folder = data or simulate(out, seed, width)
    scans = find_scans(folder, classes=own, intensity_scale=intensity_scale)
    config = recipe(steps, scans[0].benchmark.name, seed, width, classes=own, **sensor)
    coverage = check_coverage(thin(scans, 50), config.sensor, max_lost)
    summary, reports, files = run_demo(scans, config, out)
    summary = f"Real scans. {summary}\n{coverage}" if data else f"Simulated streets. {summary}"
    parts = [summary, *(f"## {title}\n\n{report}" for title, report in reports.items())]
    parts.append(f"Wrote {', '.join(map(str, files.values()))}.")
    clean, shifted = (evaluation.results(report) for report in reports.values())
    _print(as_json, "\n\n".join(parts), summary=summary, results=clean, shifted=shifted, **files)


@app.command(
    params=[
        *TRAINING,
        option("--method", ", ".join(METHODS), default="gmm-nig"),
        option("--set settings", "An option of the method, as NAME=VALUE.", multiple=True),
        option(
            "--scaling", f"Fit on held-out scans: {', '.join(SCALINGS)}.", show_default="by method"
        ),
        OVERWRITE,
        JSON,
    ]
)
def train(settings: tuple[str, ...], overwrite: bool, as_json: bool, **options: Any) -> None:
    """Train and calibrate a model, by default with the paper's recipe.

    Example: gmm-nig train --data ~/semantickitti --out runs/salsanext --workers 8
    """
    config, workspace, coverage = _prepare(**options, options=parse_settings(settings))
    path = workspace.folder / CHECKPOINT
    if not overwrite:
        refuse_existing(path)
    if workspace.train([config]):
        workspace.finish(config).save(path)
        summary = workspace.summary
        _print(
            as_json,
            f"{summary}\n{coverage}\nModel: {path}",
            model=path,
            summary=summary,
            coverage=coverage._asdict(),
            config=asdict(config),
        )


@app.command(
    params=[
        RUN,
        DATA,
        SPLIT,
        option("--report", "The HTML page to write.", type=PATH, show_default="beside the model"),
        KNN,
        *SENSOR,
        CLASSES,
        ACCELERATOR,
        OVERWRITE,
        JSON,
    ]
)
def evaluate(
    run: Path,
    data: Path,
    split: str | None,
    report: Path | None,
    knn: bool,
    intensity_scale: float | None,
    max_lost: float,
    classes: Path | None,
    accelerator: str,
    overwrite: bool,
    as_json: bool,
    **sensor: Any,
) -> None:
    """Score a model on points, and write a report. With no labels, estimate its accuracy.

    RUN is a finished run's folder, or its model.pt.

    Example: gmm-nig evaluate runs/salsanext --data ~/semantickitti --knn
    """
    segmenter = Segmenter.load(run, Hardware(accelerator).device, **sensor)
    config, own = segmenter.config, read_classes(classes) if classes else None
    benchmark = config.benchmark if own is None else config.benchmark.with_ids(own)
    scans: Sequence[Scan] = find_scans(
        data, split, usual="val", benchmark=benchmark, intensity_scale=intensity_scale
    )
    if scans[0].benchmark.name != benchmark.name and any(scan.label_path for scan in scans):
        raise ValueError(
            f"{data} has the classes of {scans[0].benchmark.name}, and the model those of "
            f"{benchmark.name}; it can predict these scans, but cannot be scored on them"
        )
    if report is not None:
        _check_report(report, overwrite)
    scans, remark = leave_out_used(segmenter, scans, keep=split is not None)
    coverage = check_coverage(scans, config.sensor, max_lost)
    if report is None:
        # Named by its inputs, so that it replaces nothing but its own earlier copy.
        name = digest(asdict(config), own, fingerprint(scans), knn)
        report = (run if run.is_dir() else run.parent) / f"report-{name}.html"
    page, result = evaluation.assess(segmenter, scans, refine=knn)
    summary = f"Backbone {config.backbone}{', with KNN' * knn}. Scored on {describe(scans)}."
    summary += f"{remark}\n{coverage}"
    page.notes += [*summary.splitlines(), f"A scan takes {result['seconds']:.2f} s."]
    page.save(report)
    text = f"{_drifts(result['drift'])}{page}\n\nReport: {report}"
    _print(as_json, text, **result, summary=summary, coverage=coverage._asdict(), report=report)


@app.command(
    params=[
        *TRAINING,
        option("--table", ", ".join(tables.TABLES), multiple=True, default=["methods"]),
        SPLIT,
        option("--seeds", "Runs a row, from --seed on.", type=click.IntRange(1), default=3),
        KNN,
        JSON,
    ]
)
def compare(
    table: tuple[str, ...], split: str | None, seeds: int, knn: bool, as_json: bool, **options: Any
) -> None:
    """Make the paper's tables and further ablations. Finished runs are kept and not redone.

    Example: gmm-nig compare --data ~/semantickitti --out runs/tables --table components
    """
    config, workspace, coverage = _prepare(**options)
    data, scale = options["data"], options["intensity_scale"]
    scans = find_scans(data, split, usual="val", classes=config.classes, intensity_scale=scale)
    scored = check_coverage(scans, config.sensor, options["max_lost"])
    if results := tables.compare(table, config, workspace, scans, seeds, knn):
        summary = f"{workspace.summary} {coverage}\nScored on {describe(scans)}. {scored}"
        summary += f"\n{tables.notes(workspace)}"
        parts = [f"## {name}\n\n{markdown_table(rows)}" for name, rows in results.items()]
        _print(as_json, "\n\n".join([summary, *parts]), summary=summary, tables=results)


@app.command(
    params=[
        RUN,
        DATA,
        option("--out", "The folder to write to.", type=PATH, required=True),
        option("--format formats", ", ".join(FORMATS), multiple=True, default=["npz"]),
        option("--split", "all, train, val, test, or a list such as 08,09.", default="all"),
        KNN,
        *SENSOR,
        ACCELERATOR,
        OVERWRITE,
        JSON,
    ]
)
def predict(
    run: Path,
    data: Path,
    out: Path,
    formats: tuple[str, ...],
    split: str,
    knn: bool,
    intensity_scale: float | None,
    max_lost: float,
    accelerator: str,
    overwrite: bool,
    as_json: bool,
    **sensor: Any,
) -> None:
    """Write each point's label and uncertainty, and print each scan's drift.

    RUN is a finished run's folder, or its model.pt.

    Example: gmm-nig predict runs/salsanext --data 000000.bin --out predictions --format ply
    """
    segmenter = Segmenter.load(run, Hardware(accelerator).device, **sensor)
    benchmark = segmenter.config.benchmark
    scans = find_scans(data, split, benchmark=benchmark, intensity_scale=intensity_scale)
    coverage = check_coverage(scans, segmenter.config.sensor, max_lost)
    split = split if split in ("train", "val") else "test"
    files, drift = write_predictions(
        segmenter, scans, out, formats, split=split, refine=knn, overwrite=overwrite
    )
    text = f"Predicted {describe(scans)} into {out}.\n{coverage}"
    _print(as_json, _drifts(drift) + text, files=files, drift=drift, coverage=coverage._asdict())


def _prepare(
    data: Path,
    out: Path,
    training: str | None,
    calibration: str | None,
    epochs: int | None,
    steps: int | None,
    intensity_scale: float | None,
    max_lost: float,
    classes: Path | None,
    **settings: Any,
) -> tuple[Config, Workspace, Coverage]:
    """From the options of training. The further ones are fields of `Hardware` and `Config`."""
    own = read_classes(classes) if classes else None
    find = partial(find_scans, data, classes=own, intensity_scale=intensity_scale)
    scans = find(training, usual="train")
    held = [] if calibration == "none" else find(calibration) if calibration else hold_out(scans)
    hardware = Hardware(**{field.name: settings.pop(field.name) for field in fields(Hardware)})
    apart = set(held)
    workspace = Workspace(out, [scan for scan in scans if scan not in apart], held, hardware)
    benchmark = scans[0].benchmark
    if steps is None:
        samples = len(workspace.training) * (benchmark.epochs if epochs is None else epochs)
        steps = math.ceil(samples / max(settings["batch_size"] * hardware.processes, 1))
    elif epochs is not None:
        raise ValueError("expected --epochs or --steps, got both")
    given = {name: value for name, value in settings.items() if value is not None}
    config = Config(steps, dataset=benchmark.name, classes=own, **given)
    checked = thin([*workspace.training, *held], _MAX_CHECKED)
    return config, workspace, check_coverage(checked, config.sensor, max_lost)


def _check_report(report: Path, overwrite: bool) -> None:
    """No input ends in .html, so a page that does, after any link, replaces none."""
    if report.is_dir():
        raise ValueError(f"{report} is a folder; name the page, such as {report / 'report.html'}")
    if (target := report.resolve()).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"expected --report to end in .html, got {target}")
    if not overwrite:
        refuse_existing(report)


def _drifts(drift: dict[str, float]) -> str:
    """A line for each scan. They go first, so that the result is not scrolled away."""
    lines = [f"{value:7.1f}  {name}\n" for name, value in drift.items()]
    heading = "Drift, in deviations from the scans that the model was calibrated on:\n"
    return "".join([heading, *lines, "\n"]) if lines else ""


def _print(as_json: bool, text: str, **result: Any) -> None:
    print(json.dumps(result, default=str) if as_json else text)
