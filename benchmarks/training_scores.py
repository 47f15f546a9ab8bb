"""What the parts of training.py share: cached weights, scores and tables."""

from pathlib import Path

import torch

from gmm_nig import discriminative_loss
from gmm_nig.metrics import Reliability

CACHE = Path(__file__).resolve().parents[1] / "runs" / "training"
COLUMNS = {"miou": (100, 1), "nll": (1, 3), "aurc": (100, 2), "ace": (100, 1), "auroc": (100, 1)}
# The rows that one run gives, by whether it took `uq.loss`: its linear term, and its head.
# With its own loss, a network's weights are those that it gets under softmax.
ROWS = {
    False: ("Softmax", "Own loss + uq.update"),
    True: ("uq.loss, linear term alone", "uq.loss"),
}


def cached(name, model, train):
    """`model` in eval mode, with the weights of the one that `train()` returns."""
    path = CACHE / f"{name}.pt"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(train().state_dict(), path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    model.load_state_dict(torch.load(path, weights_only=True))
    return model.eval()


def score(logits, labels, ignore_index):
    """COLUMNS for logits, (N, C). mIoU is over the labels' classes; errors rank by confidence."""
    probs, metric = logits.softmax(1), Reliability(logits.shape[1], ignore_index)
    metric.update(probs, labels, -probs.amax(1))
    result = metric.compute()
    result["miou"] = result["iou"][labels[labels != ignore_index].unique()].mean()
    return torch.stack([result[name] * unit for name, (unit, _) in COLUMNS.items()])


def criterion(uq, joint):
    """A function of (logits, labels): `uq.loss`, or else Lovász + focal beside `uq.update`."""

    def own(logits, labels):
        uq.update(labels)
        return discriminative_loss(logits, labels, ignore_index=uq.head.ignore_index)

    return (lambda logits, labels: uq.loss(labels)) if joint else own


def show(title, seeds):
    """A Markdown table of means and standard deviations, from each seed's {row: scores}."""
    seeds = list(seeds)
    print(f"\n| {title} | Seeds | mIoU | NLL | AURC | ACE | AUROC | mIoU by seed |")
    print("|---" * 8 + "|")
    for row in seeds[0]:
        values = torch.stack([rows[row] for rows in seeds if row in rows])
        cells = [
            f"{column.mean():.{digits}f}"
            + (f" ± {column.std():.{digits}f}" if column[1:].numel() else "")
            for column, (_, digits) in zip(values.T, COLUMNS.values(), strict=True)
        ]
        each = ", ".join(f"{value:.1f}" for value in values[:, 0])
        print("|", " | ".join([row, str(len(values)), *cells, each]), "|", flush=True)
