"""What the parts of training.py share: cached weights, scores and tables."""

from pathlib import Path

import torch
from common import print_table

from gmm_nig import discriminative_loss
from gmm_nig.metrics import Reliability

CACHE = Path(__file__).resolve().parents[1] / "runs" / "training"
COLUMNS = {"mIoU": ("miou", 100, 1), "NLL": ("nll", 1, 3), "AURC": ("aurc", 100, 2)}
COLUMNS["ACE"] = "ace", 100, 1
# The rows that one run gives, by whether it took `uq.loss`: its linear term, and its head.
# With its own loss, a network's weights are those that it gets under softmax.
ROWS = {
    False: ("Softmax", "Own loss + `uq.update`"),
    True: ("`uq.loss`, its linear term", "`uq.loss`"),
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


def score(probs, predicted, labels, ignore_index):
    """COLUMNS. mIoU is over the labels' classes, and errors are ranked by confidence."""
    metric = Reliability(probs.shape[1], ignore_index, rank="confidence")
    metric.update(probs, labels, predicted=predicted)
    result = metric.compute()
    result["miou"] = result["iou"][labels[labels != ignore_index].unique()].mean()
    return torch.stack([result[key] * unit for key, unit, _ in COLUMNS.values()])


def softmax(logits):
    return logits.softmax(1), logits.argmax(1)


def criterion(uq, joint):
    """A function of (logits, labels): `uq.loss`, or else Lovász + focal beside `uq.update`."""

    def own(logits, labels):
        uq.update(labels)
        return discriminative_loss(logits, labels, ignore_index=uq.head.ignore_index)

    return (lambda logits, labels: uq.loss(labels)) if joint else own


def show(title, seeds):
    """Means and standard deviations, from each seed's {row: scores}."""
    table = {}
    for row in seeds[0]:
        values = torch.stack([rows[row] for rows in seeds]).T
        table[row] = {
            name: f"{column.mean():.{digits}f} ± {column.std():.{digits}f}"
            for column, (name, (*_, digits)) in zip(values, COLUMNS.items(), strict=True)
        }
    print_table(f"{title}, {len(seeds)} seeds", table)
