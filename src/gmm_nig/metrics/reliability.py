"""The metric that users update, and the exact AUROC of two sets of scores."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from ..prediction import entropy
from ..support.checks import check_labels, check_shapes, labelled
from ..support.internals import FixedPrecision
from . import ranking

_RESOLUTION = 2**15
_CHUNK = 2**17  # values at a time, so that temporaries stay in the cache
_LOG_ODDS = 17.0  # beyond those of any float32 confidence below 1


class Diagram(NamedTuple):
    """Each bin's mean confidence, accuracy (both NaN if it is empty) and share of the points."""

    confidence: Tensor
    accuracy: Tensor
    share: Tensor


class RiskCoverage(NamedTuple):
    """The error rate among the share ``coverage`` of points with the lowest failure scores."""

    coverage: Tensor
    risk: Tensor


class Reliability(FixedPrecision, Metric):
    """Segmentation and uncertainty metrics, pooled over all points, with a state of fixed size.

    A torchmetrics `Metric`. `ace`, `auroc`, `aupr` and `aurc` come from 32,768 bins whose edges
    follow the ranks of the data: exact up to that many distinct scores, and tested to 1e-4 beyond.
    Ties on a bin's edge are shared pro rata. The other scores are plain sums.

    Arguments:
        num_classes: C, the width of the probabilities.
        ignore_index: The label of points that do not count. If it is one of the C classes,
            predicting it is an error, and it never enters `miou`.
        bins: The number of confidence bins for ACE and ECE.
        rank: What tells errors apart when no ``failure_score`` is given. "confidence" is that
            of the predicted class. It needs no sort: log-odds within ±17 go in bins of 0.001.
        sync: Whether results cover all ranks, which must then all ask for them.
            Pass False in code that runs on one rank only. With NCCL, move the metric to the GPU.

    Example:
        >>> metric = Reliability(2)
        >>> metric.update(torch.tensor([[0.95, 0.05], [1.0, 0.0]]), torch.tensor([0, 1]))
        >>> round(metric.compute()["ece"].item(), 3)
        0.475
    """

    is_differentiable = False
    # Calling the metric then updates before it resets, so a refused batch loses nothing.
    full_state_update = True

    count: Tensor
    confusion: Tensor  # (C, C), true class by predicted class
    losses: Tensor  # summed NLL and Brier score
    by_width: Tensor  # (3, bins): summed confidence, correct mass, mass
    # Rank tables, with errors as the positives. In fixed bins a score is summed over its points.
    by_confidence: Tensor
    by_score: Tensor

    def __init__(
        self,
        num_classes: int,
        ignore_index: int = -100,
        *,
        bins: int = 10,
        rank: Literal["entropy", "confidence"] = "entropy",
        sync: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"sync_on_compute": sync, **kwargs})
        if num_classes < 1 or bins < 1:
            raise ValueError(f"Expected num_classes and bins ≥ 1, received {num_classes}, {bins}.")
        if rank not in ("entropy", "confidence"):
            raise ValueError(f"Expected rank as 'entropy' or 'confidence', received {rank!r}.")
        self.num_classes, self.ignore_index, self.bins = num_classes, ignore_index, bins
        self.rank = rank
        self.add_state("count", torch.tensor(0), "sum")
        sums = {"confusion": (num_classes, num_classes), "losses": (2,), "by_width": (3, bins)}
        for name, shape in sums.items():
            self.add_state(name, torch.zeros(shape, dtype=torch.float64), "sum")
        for name in "by_confidence", "by_score":
            table = torch.zeros(3, _RESOLUTION, dtype=torch.float64)
            self.add_state(name, table, _merge if rank == "entropy" else "sum")

    def update(
        self,
        probs: Tensor,
        labels: Tensor,
        failure_score: Tensor | None = None,
        predicted: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> None:
        """Add a batch, or refuse it whole. The optional arguments are shaped as ``labels``.

        Arguments:
            probs: Probabilities, never logits, (N, C) or (B, C, *).
            labels: True classes, (N,) or (B, *).
            failure_score: Higher where an error is likelier, on any scale. Entropy by default.
            predicted: Classes to score in place of the most probable ones.
            weight: How many points each one stands for.
        """
        classes, scored = self.num_classes, self.rank == "entropy"
        if not scored and failure_score is not None:
            raise ValueError("Expected rank='confidence' or a failure_score, received both.")
        labels = check_labels(labels, classes, self.ignore_index).to(probs.device)
        check_shapes(probs, labels)
        keep = labelled(labels, classes, self.ignore_index)
        index = keep.flatten().nonzero().squeeze(1)

        def kept(name: str, values: Tensor) -> Tensor:
            if values.shape != labels.shape:
                raise ValueError(
                    f"Expected one {name} for each label, {tuple(labels.shape)}, "
                    f"received {tuple(values.shape)}."
                )
            return (
                values.detach().flatten().to(index.device).index_select(0, index).to(self.device)
            )

        truth = kept("label", labels)
        guess = None if predicted is None else kept("predicted class", predicted).long()
        score = None if failure_score is None else kept("failure_score", failure_score)
        mass = torch.ones_like(truth) if weight is None else kept("weight", weight)
        if probs.shape[1] != classes:
            raise ValueError(
                f"Expected {classes} classes on axis 1 of probs, received {probs.shape[1]}. "
                "Set num_classes to the model's number of outputs."
            )
        if guess is not None and not labelled(guess, classes, -1).all():
            raise ValueError(
                f"Expected predicted classes from 0 to {classes - 1}, "
                f"received values from {int(guess.min())} to {int(guess.max())}."
            )
        if score is not None and score.isnan().any():
            raise ValueError("Expected a failure_score, received NaN. Use inf for 'no idea'.")
        if not (mass.isfinite() & (mass >= 0)).all():
            raise ValueError(
                f"Expected finite weights ≥ 0, received {mass.min():g} to {mass.max():g}."
            )
        if not len(index):
            return
        rows, parts = probs.detach().movedim(1, -1).flatten(0, -2), []
        for part in _slices(len(index), _CHUNK // classes + 1 if probs.is_cpu else len(index)):
            some = _check_probs(rows.index_select(0, index[part]).to(self.device))
            chosen = some.max(1).indices if guess is None else guess[part]
            values = [*some.gather(1, torch.stack([chosen, truth[part]], 1)).T]
            values += [
                some.square().sum(1),
                *([entropy(some)] if scored and score is None else []),
            ]
            parts.append((chosen, *values))
        columns = [mass, truth, *map(torch.cat, zip(*parts, strict=True))]
        columns += [] if score is None else [score]
        for part in _slices(len(index), _CHUNK if self.device.type == "cpu" else len(index)):
            self._add(*(column[part] for column in columns))

    def _add(
        self,
        mass: Tensor,
        truth: Tensor,
        guess: Tensor,
        confidence: Tensor,
        own: Tensor,
        squares: Tensor,
        score: Tensor | None = None,
    ) -> None:
        """Each is (N,). The last four are p of the guess and of the truth, Σp², and the score."""
        # Edges are rounded as the input was, so that a float32 0.3 lies on its edge.
        cell = torch.bucketize(
            confidence,
            torch.arange(1, self.bins, device=confidence.device).to(confidence) / self.bins,
        )
        mass, confidence, own = mass.double(), confidence.double(), own.double()
        right = mass * (guess == truth)
        nll = -own.clamp_min(torch.finfo(torch.float32).tiny).log()
        brier = squares - 2 * own + 1
        self.count += len(truth)
        self.confusion.view(-1).index_add_(0, truth * self.num_classes + guess, mass)
        self.losses += torch.stack([nll, brier]) @ mass
        for total, values in zip(self.by_width, (confidence * mass, right, mass), strict=True):
            total.index_add_(0, cell, values)
        if score is None:
            place = confidence.clamp_max(1).logit() / _LOG_ODDS
            cell = ((place.clamp(-1, 1) + 1) * ((_RESOLUTION - 1) / 2)).long()
            parts = confidence * mass, right, mass - right
            for total, values in zip(self.by_confidence, parts, strict=True):
                total.index_add_(0, cell, values)
            return
        for table, values in (self.by_confidence, confidence), (self.by_score, score.double()):
            table.copy_(_merge([table, torch.stack([values, right, mass - right])]))

    def compute(self) -> dict[str, Tensor]:
        """The scores, as float64 fractions that are NaN where undefined.

        Confidence is the probability of the predicted class, and a bin's gap is
        |mean confidence − accuracy|. The two kinds of ACE cannot be compared with each other.

        Keys:
            iou: TP / (TP + FP + FN), (C,); NaN for a class that is ignored, or is neither a label
                nor a prediction.
            recall: TP / (TP + FN), (C,); NaN for a class that is no label.
            miou: The mean IoU without the NaNs. SemanticKITTI's evaluator scores those as 0.
            accuracy: The share of right points.
            ace: The adaptive calibration error: the mean gap over bins of equal mass.
            ace_equal_width: The average calibration error: the mean gap over the bins among
                [0, 0.1], (0.1, 0.2], … that are not empty. Sparse bins dominate it.
            ece: The gap over those bins, weighted by their mass.
            nll: The mean −log p of the true class, in nats. A probability of 0 counts as 87.
            brier: The mean squared distance from the one-hot label, from 0 to 2.
            auroc: The chance that an error has a higher failure score than a right point.
            aupr: Average precision with errors as the positives, without interpolation.
            aurc: The error rate among the lowest failure scores, integrated over coverage.
            count: The number of labelled points, unweighted.
        """
        hits, total = self.confusion.diagonal(), self.confusion.sum()
        iou = hits / (self.confusion.sum(0) + self.confusion.sum(1) - hits)
        if 0 <= self.ignore_index < self.num_classes:
            iou[self.ignore_index] = torch.nan
        by_mass, by_width = self._diagram(equal_mass=True), self._diagram(equal_mass=False)
        scores = self._ranked()
        return {
            "miou": iou.nanmean(),
            "accuracy": hits.sum() / total,
            "ace": (by_mass.confidence - by_mass.accuracy).abs().mean(),
            "ace_equal_width": (by_width.confidence - by_width.accuracy).abs().nanmean(),
            "ece": (self.by_width[0] - self.by_width[1]).abs().sum() / total,
            "nll": self.losses[0] / total,
            "brier": self.losses[1] / total,
            "auroc": ranking.area_under_roc(scores),
            "aupr": ranking.average_precision(scores),
            "aurc": ranking.area_under_risk(scores),
            "iou": iou,
            "recall": hits / self.confusion.sum(1),
            "count": self.count.clone(),
        }

    def reliability_diagram(self, equal_mass: bool = True) -> Diagram:
        """The bins behind ``ace``, or else those behind ``ece`` and ``ace_equal_width``."""
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self._diagram(equal_mass)

    def risk_coverage(self, steps: int = 100) -> RiskCoverage:
        """The curve behind ``aurc``, at the coverages 1/steps, 2/steps, …, 1."""
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            table = self._ranked()
        right, wrong = ranking.split(table, table[1:], steps).cumsum(1)
        return RiskCoverage(
            torch.arange(1, steps + 1, device=table.device).to(table) / steps,
            wrong / (right + wrong),
        )

    def _ranked(self) -> Tensor:
        if self.rank == "entropy":
            return ranking.exact(self.by_score)
        table = self._confidences().flip(1)
        return torch.cat([-table[:1], table[1:]])

    def _confidences(self) -> Tensor:
        if self.rank == "entropy":
            return ranking.exact(self.by_confidence)
        total, right, wrong = self.by_confidence[:, self.by_confidence[1:].sum(0) > 0]
        return torch.stack([total / (right + wrong), right, wrong])

    def _diagram(self, equal_mass: bool) -> Diagram:
        sums = self.by_width
        if equal_mass:
            table = self._confidences()
            mass = table[1:].sum(0)
            sums = ranking.split(table, torch.stack([table[0] * mass, table[1], mass]), self.bins)
        return Diagram(sums[0] / sums[2], sums[1] / sums[2], sums[2] / sums[2].sum())


def auroc(positives: Tensor, negatives: Tensor) -> Tensor:
    """The exact chance that one of ``positives`` outscores one of ``negatives``; a tie is half.

    Example:
        >>> auroc(torch.tensor([2.0, 3.0]), torch.tensor([1.0, 2.0])).item()
        0.875
    """
    scores = torch.cat([positives.flatten().double(), negatives.flatten().double()]).detach()
    if scores.isnan().any():
        raise ValueError("Expected scores that can be ranked, received NaN. Drop those points.")
    positive = torch.arange(len(scores), device=scores.device) < positives.numel()
    return ranking.area_under_roc(ranking.exact(torch.stack([scores, ~positive, positive])))


def _merge(tables: Tensor | list[Tensor]) -> Tensor:
    return ranking.compress(ranking.exact(torch.cat(list(tables), 1)), _RESOLUTION)


def _slices(total: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, total, size)]


def _check_probs(rows: Tensor) -> Tensor:
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    sums = rows.sum(1)
    if sums.isnan().any():
        raise ValueError(
            "Expected probabilities, received NaN at labelled points. Look for an overflow in the "
            "model, or give those points the label ignore_index."
        )
    # The margin admits the rounding of bfloat16.
    if rows.min() < 0 or (sums - 1).abs().max() > 0.01:
        raise ValueError(
            f"Expected probabilities that sum to 1 over axis 1, received values from "
            f"{rows.min():.3g} to {rows.max():.3g} with sums from {sums.min():.3g} to "
            f"{sums.max():.3g}. If they are logits, pass logits.softmax(1)."
        )
    return rows
