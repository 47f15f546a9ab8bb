"""Scoring a model on points, in memory that does not grow with the split."""

import heapq
import math
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor
from tqdm import tqdm

from gmm_nig.lidar.datasets import Benchmark, Scan
from gmm_nig.lidar.segmenter import Segmenter
from gmm_nig.metrics import Reliability

__all__ = ["Result", "evaluate"]

Result = dict[str, Any]

_RANGES = (0, 10, 20, 30, 50, math.inf)
_WORST = 3


def evaluate(
    segmenter: Segmenter, scans: Sequence[Scan], *, refine: bool = False, by_range: bool = True
) -> Result:
    """Score all labelled points together. The result is plain JSON, with None where undefined.

    It holds ``Reliability``'s scores, ``miou`` by the benchmark's convention, ``miou_present``
    over the classes that occur in the truth, ``seconds`` a scan from points to prediction, the
    curves, the scores by class and by range, and the ``worst`` scans.
    """
    benchmark, device = segmenter.config.benchmark, segmenter.device
    for scan in scans:
        scan.check_labels()
    bands = list(pairwise(_RANGES)) if by_range else []
    overall, *banded = (
        Reliability(len(benchmark.categories), 0, sync=False).to(device)
        for _ in range(1 + len(bands))
    )
    worst: list[tuple[float, str]] = []
    seconds = 0.0
    segmenter.predict(scans[0].points(), refine)  # compilation is not part of a scan's time
    for scan in tqdm(scans, f"evaluate {segmenter.config.method}", disable=None, leave=False):
        points, truth = scan.points().to(device), scan.labels().to(device)
        start = time.perf_counter()
        prediction = segmenter.predict(points, refine)
        prediction.labels[-1].item()  # waits for a GPU
        seconds += time.perf_counter() - start

        # As in a submission, where every point needs a real class.
        labels = prediction.labels.clamp_min(1)
        overall.update(prediction.probs, truth, prediction.entropy, labels)
        distance = points[:, :3].norm(dim=1)
        for (near, far), metric in zip(bands, banded, strict=True):
            inside = truth.where((near <= distance) & (distance < far), 0)
            metric.update(prediction.probs, inside, prediction.entropy, labels)
        if truth.any():
            error = (labels != truth)[truth > 0].float().mean().item()
            worst = heapq.nlargest(_WORST, [*worst, (error, scan.name)])
    if not worst:
        raise ValueError(f"none of the {len(scans)} scans has a labelled point to score")

    scores, support = _scores(overall, benchmark), overall.confusion.sum(1)
    classes = list(zip(benchmark.names, scores.pop("iou"), support.tolist(), strict=True))[1:]
    return scores | {
        "scans": len(scans),
        "seconds": seconds / len(scans),
        "classes": {name: {"iou": iou, "count": int(count)} for name, iou, count in classes},
        "ranges": {
            f"{near}–{far} m" if far < math.inf else f"over {near} m": _scores(metric, benchmark)
            for (near, far), metric in zip(bands, banded, strict=True)
            if metric.count
        },
        "diagram": _plain(overall.reliability_diagram()._asdict()),
        "risk": _plain(overall.risk_coverage()._asdict()),
        "worst": {name: error for error, name in worst},
    }


def _scores(metric: Reliability, benchmark: Benchmark) -> Result:
    scores = metric.compute()
    scores["miou_present"] = scores["iou"][metric.confusion.sum(1) > 0].mean()
    if benchmark.absent_scores_zero:
        scores["miou"] = scores["iou"][1:].nan_to_num().mean()
    return _plain(scores)


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _plain(value.tolist())
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if math.isnan(value) else value
