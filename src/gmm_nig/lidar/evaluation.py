"""A report on a model's points, by the benchmark's conventions and by range."""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import mean
from typing import Any

import torch
from tqdm import tqdm

from gmm_nig import Report
from gmm_nig.lidar.datasets import Benchmark, Scan
from gmm_nig.lidar.methods import METHODS
from gmm_nig.lidar.methods.ours import GMMNIG
from gmm_nig.lidar.projection import RangeImage
from gmm_nig.lidar.segmenter import Segmenter, to_points
from gmm_nig.report.collector import Answer, Collector, Outcome
from gmm_nig.report.evaluation import OURS, baselines, temperatures
from gmm_nig.report.scorer import Scorer
from gmm_nig.support.collectives import Ranks
from gmm_nig.support.points import flat

__all__ = ["Result", "assess", "evaluate", "results"]

Result = dict[str, Any]

_FALSE_ALARMS = 0.05
_RANGES = (0, 10, 20, 30, 50, math.inf)


def evaluate(segmenter: Segmenter, scans: Sequence[Scan], **options: Any) -> Result:
    """The result of `assess`, with no baselines, for scans that must have labels."""
    result = assess(segmenter, scans, compare=False, **options)[1]
    if "count" not in result:
        raise ValueError(f"none of the {len(scans)} scans has a labelled point to score")
    return result


@torch.no_grad()
def assess(
    segmenter: Segmenter,
    scans: Sequence[Scan],
    *,
    refine: bool = False,
    by_range: bool = True,
    compare: bool = True,
    metric: Any = None,
) -> tuple[Report, Result]:
    """Score all labelled points together; if no scan has labels, estimate the accuracy.

    Arguments:
        metric: A further `Reliability` to update with the model's points.

    Returns:
        The report, and its figures as plain JSON: those of `results`, the `seconds` a scan from
        points to prediction, the scores by `ranges`, and those of the `baselines`.
    """
    config, method = segmenter.config, segmenter.method
    benchmark, ranks = config.benchmark, Ranks.of(False, segmenter.device)
    labelled = any(scan.label_path for scan in scans)
    for scan in scans if labelled else ():
        scan.check_labels()
    others = temperatures(method.uq.head) if compare and isinstance(method, GMMNIG) else {}
    title = OURS if others else METHODS[config.method].title
    collector = Collector([*others, title], benchmark.names, 0, ranks)
    edges = pairwise(_RANGES) if by_range and labelled else ()
    bands = {band: Scorer(len(benchmark.names), 0, ranks) for band in edges}
    seconds = 0.0
    segmenter.predict(scans[0].points(), refine)  # compilation is not part of a scan's time
    for scan in tqdm(scans, f"evaluate {config.method}", disable=None, leave=False):
        points = scan.points().to(ranks.device)
        truth = scan.labels().to(ranks.device) if labelled else None
        start = time.perf_counter()
        out = segmenter.predict(view := segmenter.project(points), refine)
        out.labels[-1].item()  # waits for a GPU
        seconds += time.perf_counter() - start

        # As in a submission, where every point needs a real class.
        ours = out._replace(labels=out.labels.clamp_min(1))
        answers = [(title, ours), *(_baselines(method, view, refine) if others else ())]
        outcome = Outcome(scan.name, answers, out.labels > 0, truth, place=scan.group)
        if isinstance(method, GMMNIG):
            _, drift, coverage, alarm = (part.item() for part in method.uq.health(_FALSE_ALARMS))
            outcome = outcome._replace(drift=drift, coverage=coverage, alarm=bool(alarm))
        collector.add(outcome._replace(grid=view.winner, coords=points[:, :3]))
        own = Answer(ours.probs, ours.labels, ours.confidence)
        if metric is not None:
            metric.update(own.probs, truth, predicted=own.labels)
        for (near, far), scorer in bands.items():
            inside = ((near <= view.range) & (view.range < far)).nonzero()[:, 0]
            scorer.add(*(values.index_select(0, inside) for values in (*own, truth)))  # type: ignore[union-attr]

    report = collector.report()
    report.false_alarms = _FALSE_ALARMS if isinstance(method, GMMNIG) else None
    ranges = {
        f"{near}–{far} m" if far < math.inf else f"over {near} m": scores
        for (near, far), scorer in bands.items()
        if (scores := scorer.result())["count"]
    }
    for scores in *report.scores.values(), *ranges.values():
        _follow(benchmark, scores)
    report.parts = {"By range": ranges} if ranges else {}
    rows = results(report)
    extra = {"ranges": {band: _plain(_scalars(scores)) for band, scores in ranges.items()}}
    return report, rows.pop(title) | extra | {"seconds": seconds / len(scans), "baselines": rows}


def results(report: Report) -> dict[str, Result]:
    """Each method's figures as plain JSON, with None where undefined.

    They hold its `expected_accuracy`, and with labels `Reliability`'s scores, the curves and the
    scores by class. The last also holds each scan's `drift` and `coverage_by_scan`, the names of
    those that rang `alarms`, and the error of the `worst` scans.
    """
    rows: dict[str, Result] = {}
    row: Result
    for title, confidence in report.mean_confidence.items():
        rows[title] = row = {"scans": len(report.scans), "expected_accuracy": confidence}
        if scores := report.scores.get(title):
            classes = zip(report.class_names, scores["iou"], scores["confusion"], strict=True)
            row |= _scalars(scores) | {key: scores[key] for key in ("diagram", "risk")}
            row["classes"] = {n: {"iou": i, "count": sum(c)} for n, i, c in list(classes)[1:]}
    row["drift"] = {scan.name: scan.drift for scan in report.scans if not math.isnan(scan.drift)}
    row["worst"] = {scan.name: 1 - scan.standing[1] for scan, *_ in report.worst}
    row["coverage_by_scan"] = {
        s.name: s.coverage for s in report.scans if not math.isnan(s.coverage)
    }
    row["alarms"] = [scan.name for scan in report.alarms]
    return _plain(rows)


def _baselines(method: Any, view: RangeImage, refine: bool) -> Iterator[tuple[str, Answer]]:
    """From the logits of the method's latest pass."""
    head = method.uq.head
    for title, answer in baselines(head, flat(head._logits(method.uq._observe()))):
        probs, labels, _ = to_points(view, answer.probs.T.unflatten(1, view.winner.shape), refine)
        yield title, Answer(probs, labels.clamp_min(1), probs.amax(1))


def _follow(benchmark: Benchmark, scores: Result) -> None:
    if benchmark.absent_scores_zero:
        scores["miou"] = mean(0.0 if math.isnan(iou) else iou for iou in scores["iou"][1:])


def _scalars(scores: Result) -> Result:
    return {key: value for key, value in scores.items() if isinstance(value, int | float)}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
