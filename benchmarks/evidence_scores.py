"""One method's answers on some frames, and their scores."""

from collections import defaultdict

import torch
from evidence_methods import own_logits

from gmm_nig.metrics import Reliability, auroc

FREQUENT = 0.002  # the least share of the points of a class whose recall counts


class Scores:
    def __init__(self, case):
        self.case, self.rows = case, defaultdict(list)

    def add(self, method, frames):
        for f in frames:
            own = own_logits(self.case, f).log_softmax(1)
            self.rows[f.frame.place].append((*method(f), own, f.labels, f.ordinary, f.odd))
        return self

    def changes(self):
        """Each place's NLL over the softmax's, less 1."""
        return {place: self._change(*self._columns([place])) for place in self.rows}

    def compute(self):
        """Failures are the model's own errors, ranked by the probability of the model's label."""
        case, columns = self.case, self._columns(self.rows)
        probs, predicted, novelty, own, labels, ordinary, odd = columns
        truth, results = labels.where(ordinary, case.ignore_index), []
        for chosen in predicted, own.argmax(1):
            metric = Reliability(probs.shape[1], case.ignore_index)
            metric.update(probs, truth, -probs.gather(1, chosen[:, None])[:, 0], chosen)
            recall = metric.confusion.diagonal() / metric.confusion.sum(1)
            results.append({**metric.compute(), "recall": recall})
        ours, models = results
        known = ordinary & (labels != case.ignore_index)
        shares = labels[known].bincount(minlength=probs.shape[1]) / known.sum()
        result = {key: float(ours[key]) for key in ("nll", "ace", "aurc", "accuracy")}
        return result | {
            "miou": float(ours["iou"][[c for c in case.common if shares[c] > 0]].mean()),
            "auroc": float(models["auroc"]),
            "aupr": float(models["aupr"]),
            "recall": float((ours["recall"] - models["recall"])[shares > FREQUENT].min()),
            "change": self._change(*columns),
            "worst": max(self.changes().values()),
            "expected": float(probs.gather(1, predicted[:, None])[known].mean())
            - result["accuracy"],
            "novelty": float(auroc(novelty[odd & ~ordinary], novelty[known])),
        }

    def _columns(self, places):
        return [torch.cat(c) for c in zip(*(r for p in places for r in self.rows[p]), strict=True)]

    def _change(self, probs, predicted, novelty, own, labels, ordinary, odd):
        known = ordinary & (labels != self.case.ignore_index)
        ours, theirs = (t[known].gather(1, labels[known, None]) for t in (probs, own))
        return float(ours.clamp_min(1e-30).log().sum() / theirs.clamp_min(-69).sum() - 1)


def cells(result):
    """The columns of every table."""
    return {
        "NLL": f"{result['nll']:.3f}",
        "NLL change, %": f"{100 * result['change']:+.1f}",
        "Worst place": f"{100 * result['worst']:+.1f}",
        "ACE": f"{100 * result['ace']:.1f}",
        "AURC": f"{100 * result['aurc']:.2f}",
        "AUROC": f"{100 * result['auroc']:.1f}",
        "AUPR": f"{100 * result['aupr']:.1f}",
        "mIoU": f"{100 * result['miou']:.1f}",
        "Worst recall": f"{100 * result['recall']:+.1f}",
    }
