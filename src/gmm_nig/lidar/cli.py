"""The commands. Results go to standard output, and progress to standard error."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from gmm_nig.lidar import evaluation, tables
from gmm_nig.lidar.config import SCALINGS, Config, Hardware, digest
from gmm_nig.lidar.coverage import MAX_LOST, Coverage, check_coverage
from gmm_nig.lidar.datasets import Scan, find_scans, read_classes
from gmm_nig.lidar.demo import recipe, run_demo, simulate
from gmm_nig.lidar.files import refuse_existing
from gmm_nig.lidar.fingerprints import fingerprint
from gmm_nig.lidar.methods import METHODS
from gmm_nig.lidar.options import (
    Accelerator,
    Classes,
    Data,
    FovDown,
    FovUp,
    Height,
    IntensityScale,
    Json,
    Knn,
    MaxLost,
    Overwrite,
    Split,
    Width,
    parse_settings,
    trains,
)
from gmm_nig.lidar.runs import Workspace, describe, leave_out_used, thin
from gmm_nig.lidar.segmenter import CHECKPOINT, Segmenter
from gmm_nig.lidar.writers import FORMATS, write_predictions
from gmm_nig.report.tables import markdown_table

__all__ = ["app"]

app = Typer(
    help="LiDAR segmentation with calibrated uncertainty. Start with: gmm-nig demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Run = Annotated[Path, Argument(help=f"A finished run's folder, or its {CHECKPOINT}.")]


@app.command()
def demo(
    data: Annotated[
        Path | None, Option(help="Labelled scans, in place of simulated ones.")
    ] = None,
    out: Annotated[Path, Option(help="Where the picture and the reports go.")] = Path("demo"),
    steps: Annotated[int, Option(help="Training steps.")] = 400,
    seed: Annotated[int, Option(help="Seeds the streets and the network.", min=0)] = 0,
    intensity_scale: IntensityScale = None,
    classes: Classes = None,
    height: Height = None,
    width: Width = None,
    fov_up: FovUp = None,
    fov_down: FovDown = None,
    max_lost: MaxLost = MAX_LOST,
    as_json: Json = False,
) -> None:
    """Wrap a small network, and compare it with its softmax on clean and shifted scans.

    Example: gmm-nig demo --data ~/semantickitti
    """
    width = (1024 if data else 512) if width is None else width
    own = read_classes(classes) if classes else None
    folder = data or simulate(out, seed, width)
    scans = find_scans(folder, classes=own, intensity_scale=intensity_scale)
    sensor = {"height": height, "fov_up": fov_up, "fov_down": fov_down}
    config = recipe(steps, scans[0].benchmark.name, seed, width, classes=own, **sensor)
    coverage = check_coverage(thin(scans, 50), config.sensor, max_lost)
    summary, reports, files = run_demo(scans, config, out)
    summary = f"Real scans. {summary}\n{coverage}" if data else f"Simulated streets. {summary}"
    parts = [summary, *(f"## {title}\n\n{report}" for title, report in reports.items())]
    parts.append(f"Wrote {', '.join(map(str, files.values()))}.")
    clean, shifted = (evaluation.results(report) for report in reports.values())
    _print(as_json, "\n\n".join(parts), summary=summary, results=clean, shifted=shifted, **files)


@app.command()
@trains
def train(
    config: Config,
    workspace: Workspace,
    coverage: Coverage,
    method: Annotated[str, Option(help=", ".join(METHODS))] = "gmm-nig",
    settings: Annotated[
        list[str] | None, Option("--set", help="An option of the method, as NAME=VALUE.")
    ] = None,
    scaling: Annotated[
        str | None,
        Option(help=f"Fit on held-out scans: {', '.join(SCALINGS)}.", show_default="by method"),
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train and calibrate a model, by default with the paper's recipe.

    Example: gmm-nig train --data ~/semantickitti --out runs/salsanext --workers 8
    """
    config = replace(
        config, method=method, scaling=scaling, options=parse_settings(settings or [])
    )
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


@app.command()
def evaluate(
    run: Run,
    data: Data,
    split: Split = None,
    report: Annotated[
        Path | None, Option(help="The HTML page to write.", show_default="beside the model")
    ] = None,
    knn: Knn = False,
    intensity_scale: IntensityScale = None,
    classes: Classes = None,
    height: Height = None,
    width: Width = None,
    fov_up: FovUp = None,
    fov_down: FovDown = None,
    max_lost: MaxLost = MAX_LOST,
    accelerator: Accelerator = "auto",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Score a model on points, and write a report. With no labels, estimate its accuracy.

    Example: gmm-nig evaluate runs/salsanext --data ~/semantickitti --knn
    """
    sensor = {"height": height, "width": width, "fov_up": fov_up, "fov_down": fov_down}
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
    scans, remark = leave_out_used(segmenter, scans, keep=split is not None)
    coverage = check_coverage(scans, config.sensor, max_lost)
    if report is None:
        # Named by its inputs, so that it replaces nothing but its own earlier copy.
        name = digest(asdict(config), own, fingerprint(scans), knn)
        report = (run if run.is_dir() else run.parent) / f"report-{name}.html"
    elif report.is_dir():
        raise ValueError(f"{report} is a folder; name the page, such as {report / 'report.html'}")
    elif not overwrite:
        refuse_existing(report)
    page, result = evaluation.assess(segmenter, scans, refine=knn)
    summary = f"Backbone {config.backbone}{', with KNN' * knn}. Scored on {describe(scans)}."
    summary += f"{remark}\n{coverage}"
    page.notes += [*summary.splitlines(), f"A scan takes {result['seconds']:.2f} s."]
    page.save(report)
    text = f"{_drifts(result['drift'])}{page}\n\nReport: {report}"
    _print(as_json, text, **result, summary=summary, coverage=coverage._asdict(), report=report)


@app.command()
@trains
def compare(
    config: Config,
    workspace: Workspace,
    coverage: Coverage,
    data: Data,
    table: Annotated[
        list[str] | None,
        Option(help=f"One or more of {', '.join(tables.TABLES)}.", show_default="methods"),
    ] = None,
    split: Split = None,
    seeds: Annotated[int, Option(help="Runs a row, from --seed on.", min=1)] = 3,
    knn: Knn = False,
    intensity_scale: IntensityScale = None,
    max_lost: MaxLost = MAX_LOST,
    as_json: Json = False,
) -> None:
    """Make the paper's tables and further ablations. Finished runs are kept and not redone.

    Example: gmm-nig compare --data ~/semantickitti --out runs/tables --table components
    """
    scans = find_scans(
        data, split, usual="val", classes=config.classes, intensity_scale=intensity_scale
    )
    scored = check_coverage(scans, config.sensor, max_lost)
    results = tables.compare(table or ["methods"], config, workspace, scans, seeds, knn)
    if results:
        summary = f"{workspace.summary} {coverage}\nScored on {describe(scans)}. {scored}"
        parts = [f"## {name}\n\n{markdown_table(rows)}" for name, rows in results.items()]
        _print(as_json, "\n\n".join([summary, *parts]), summary=summary, tables=results)


@app.command()
def predict(
    run: Run,
    data: Data,
    out: Annotated[Path, Option(help="The folder to write to.")],
    formats: Annotated[
        list[str] | None,
        Option("--format", help=f"One or more of {', '.join(FORMATS)}.", show_default="npz"),
    ] = None,
    split: Annotated[str, Option(help="all, train, val, test, or a list such as 08,09.")] = "all",
    knn: Knn = False,
    intensity_scale: IntensityScale = None,
    height: Height = None,
    width: Width = None,
    fov_up: FovUp = None,
    fov_down: FovDown = None,
    max_lost: MaxLost = MAX_LOST,
    accelerator: Accelerator = "auto",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write each point's label and uncertainty, and print each scan's drift.

    Example: gmm-nig predict runs/salsanext --data 000000.bin --out predictions --format ply
    """
    sensor = {"height": height, "width": width, "fov_up": fov_up, "fov_down": fov_down}
    segmenter = Segmenter.load(run, Hardware(accelerator).device, **sensor)
    benchmark = segmenter.config.benchmark
    scans = find_scans(data, split, benchmark=benchmark, intensity_scale=intensity_scale)
    coverage = check_coverage(scans, segmenter.config.sensor, max_lost)
    files, drift = write_predictions(
        segmenter,
        scans,
        out,
        formats or ["npz"],
        split=split if split in ("train", "val") else "test",
        refine=knn,
        overwrite=overwrite,
    )
    text = f"Predicted {describe(scans)} into {out}.\n{coverage}"
    _print(as_json, _drifts(drift) + text, files=files, drift=drift, coverage=coverage._asdict())


def _drifts(drift: dict[str, float]) -> str:
    """A line for each scan. They go first, so that the result is not scrolled away."""
    lines = [f"{value:7.1f}  {name}\n" for name, value in drift.items()]
    heading = "Drift, in deviations from the scans that the model was calibrated on:\n"
    return "".join([heading, *lines, "\n"]) if lines else ""


def _print(as_json: bool, text: str, **result: Any) -> None:
    print(json.dumps(result, default=str) if as_json else text)
