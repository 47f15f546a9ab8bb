"""`objects`, `label_issues` and `choose_scans` beside their plain baselines, on four real models.

    pip install --no-deps --target runs/peers -r benchmarks/peers.txt
    python benchmarks/decisions.py DATA

The label noise is simulated. Every head is fitted with doubt=False, so that no fit runs a model:
the fade is for shift, and these scans are clean.
"""

import random
import sys
from collections import defaultdict
from statistics import mean, stdev

import evidence_cases as cases
import numpy as np
import real
import torch
import torch.nn.functional as F
from common import print_table
from scipy import ndimage
from sklearn.metrics import average_precision_score

import gmm_nig
from gmm_nig.lidar.datasets import find_scans
from gmm_nig.lidar.projection import project
from gmm_nig.metrics import auroc
from gmm_nig.support.layout import resample

sys.path.append(str(cases.RUNS / "peers"))

LEAST_POINTS = 5  # of an object that is scored
LEAST_SHARE = 0.002  # of a scan, for an object or class that is mislabelled
NOISE = "an object, any class", "an object, the likeliest class", "two classes swapped"
VARIANTS, NOISY_SETS = 3, 200


def fitted(case, frames, labelled=True):
    uq = case.wrap(doubt=False)
    uq.fit([(f.input[None], f.labels[None])[: 1 + labelled] for f in frames], progress=False)
    return uq


def regions(labels, ignore_index):
    """Numbers the connected regions of each class from 0, and gives −1 to the ignored."""
    ids = np.full(labels.shape, -1)
    for label in set(labels.unique().tolist()) - {ignore_index}:
        found = ndimage.label(labels == label, np.ones((3, 3)))[0]
        ids = np.where(found > 0, found + ids.max(), ids)
    return torch.from_numpy(ids)


def instances(data):
    """SemanticKITTI's own, on the range images of `real.kitti`."""
    scans = [s for split in ("train", "val") for s in find_scans(data / "semantickitti", split)]
    for scan in sorted(scans, key=lambda scan: scan.name):
        ids = torch.from_numpy(np.fromfile(scan.label_path, np.uint32).astype(np.int64))
        yield project(scan.points(), real.SENSOR).to_pixels(ids.where(ids >> 16 > 0, -1), -1)


def softmax(case, logits):
    ignored = torch.arange(logits.shape[1]) == case.ignore_index
    return logits.masked_fill(ignored[:, None, None], -torch.inf).softmax(1)


def ranking(confidence, right):
    order = confidence.argsort(descending=True, stable=True)
    confidence, right = confidence[order].double(), right[order]
    aurc = ((~right).cumsum(0) / torch.arange(1, len(right) + 1)).mean()
    ace = sum(gaps.sum().abs() for gaps in (confidence - right.double()).tensor_split(10))
    scores = aurc, auroc(confidence[right], confidence[~right]), ace / len(right)
    return " / ".join(f"{100 * score:.1f}" for score in scores)


def objects(case, frames):
    """AURC / AUROC / ACE in %, at held-out places. An object's true label is its commonest."""
    places, found = sorted({f.place for f in frames}), defaultdict(lambda: defaultdict(list))
    things = list(instances(case.data)) if case.kind == "range" else None
    for fold in range(2):
        own = [i for i, f in enumerate(frames) if places.index(f.place) % 2 == fold]
        others = [f for i, f in enumerate(frames) if i not in own]
        uq = fitted(case, others[:: 1 if case.kind == "range" else 2])
        for i in own[:: 1 if case.kind == "range" else 2]:
            truth, observed = frames[i].labels, uq._observe(frames[i].input[None])
            ours = uq.last().resize(truth.shape)
            probs = softmax(case, F.interpolate(observed.logits, truth.shape, mode="bilinear"))
            top, labels = probs.max(1)
            plain = gmm_nig.Prediction(labels, probs, top, top, ours.novelty)
            labels = labels[0].where(ours.novelty[0].isfinite(), case.ignore_index)
            kinds = {"instances": things[i]} if things else {}
            kinds["predicted regions"] = regions(labels, case.ignore_index)
            kinds["true regions"] = regions(truth, case.ignore_index)
            for kind, ids in kinds.items():
                inside = ids >= 0
                row = ids[inside].unique(return_inverse=True)[1]
                votes = torch.zeros(len(row.bincount()), probs.shape[1] + 1)
                votes.index_put_((row, truth[inside]), torch.ones(()), True)
                size, votes[:, case.ignore_index] = votes.sum(1), 0
                scored = (size >= LEAST_POINTS) & (2 * votes.sum(1) > size)
                for name, out in ("mean softmax", plain), ("mean of our probs", ours):
                    sums = torch.zeros(len(size), probs.shape[1])
                    top, label = sums.index_add(0, row, out.probs[0][:, inside].T).max(1)
                    found[kind][name].append((top / size, label == votes.argmax(1), scored))
                for name, out in ("softmax, pooled alike", plain), ("objects", ours):
                    out = out.objects(ids[None])
                    found[kind][name].append(
                        (out.confidence, out.labels == votes.argmax(1), scored)
                    )
    for kind, methods in found.items():
        row = {}
        for name, parts in methods.items():
            confidence, right, scored = map(torch.cat, zip(*parts, strict=True))
            row |= {"n": int(scored.sum()), name: ranking(confidence[scored], right[scored])}
        yield kind, row


def noisy(case, truth, confusions, rng):
    """The true labels, and then each kind of `NOISE` in turn."""
    ids, least = (
        regions(truth, case.ignore_index),
        LEAST_SHARE * (truth != case.ignore_index).sum(),
    )
    large = (ids[ids >= 0].bincount() >= least).nonzero()[:, 0].tolist()
    present = (truth[ids >= 0].bincount() >= least).nonzero()[:, 0].tolist()
    yield truth
    for _ in range(VARIANTS):
        for likeliest in False, True:
            old = int(truth[chosen := ids == rng.choice(large)][0])
            new = confusions[old].argmax() if likeliest else rng.choice([*set(present) - {old}])
            yield truth.masked_fill(chosen, new)
        a, b = rng.sample(present, 2)
        yield truth.masked_fill(truth == a, b).masked_fill(truth == b, a)


def labels(case, frames):
    """Average precision in %, when a fifth of the scans are noisy.

    All start from the model's output, at the classifier's resolution. cleanlab has no ignored
    label, so it is scored on the labelled pixels alone.
    """
    from cleanlab.segmentation.rank import get_label_quality_scores

    frames, rng = frames[:: 1 if case.kind == "range" else 2], random.Random(1)
    uq = fitted(case, frames[:: len(frames) // 10], labelled=False)
    classes = uq.head.num_classes
    confusions = torch.zeros(classes + 1, classes)
    for frame in frames:
        predicted = softmax(case, uq._observe(frame.input[None]).logits).max(1).indices
        truth = resample(frame.labels[None], predicted.shape)
        confusions.index_put_((truth, predicted), torch.ones(()), True)
    confusions[:classes].fill_diagonal_(0)

    scores = defaultdict(list)

    for frame in frames:
        x, parts = frame.input[None], case.model.parts(frame.input[None])
        uq.model.parts, probs = lambda _, parts=parts: parts, softmax(case, parts[1])
        for variant in noisy(case, frame.labels, confusions, rng):
            given = resample(variant[None], (1, *probs.shape[2:]))
            issues = gmm_nig.label_issues(uq, [(x, given)])
            known = given[0] != case.ignore_index
            some = given[:, None, known].numpy(), probs[:, :, None, known].numpy()
            scores["label_issues"].append(float(issues.scan_scores))
            scores["cleanlab"].append(-get_label_quality_scores(*some, verbose=False)[0][0])

    for offset, kind in enumerate(NOISE):
        found = defaultdict(list)
        for _ in range(NOISY_SETS):
            variant = np.zeros(len(frames), int)
            for scan in rng.sample(range(len(frames)), len(frames) // 5):
                variant[scan] = 1 + offset + len(NOISE) * rng.randrange(VARIANTS)
            for name, values in scores.items():
                values = np.reshape(values, (len(frames), -1))[range(len(frames)), variant]
                found[name].append(average_precision_score(variant > 0, values))
        yield kind, {name: f"{100 * mean(values):.0f}" for name, values in found.items()}


def scans(case, frames, draws=8):
    """NLL at three held-out places after a fit on ten scans of the others.

    The baselines also give their paired excess over choose_scans, with its standard error.
    """
    places, found = sorted({f.place for f in frames}), defaultdict(list)
    unlabelled = fitted(case, frames[:: len(frames) // 10], labelled=False)
    outs = (unlabelled.predict(f.input[None]) for f in frames)
    entropy = torch.stack([out.entropy[out.novelty.isfinite()].mean() for out in outs])
    for draw in range(draws):
        rng = random.Random(100 + draw)
        held_out = rng.sample(places, 3)
        pool = [f for f in frames if f.place not in held_out]
        choices = {
            "choose_scans": gmm_nig.choose_scans(unlabelled, [f.input[None] for f in pool], 10),
            "random": rng.sample(range(len(pool)), 10),
            "highest entropy": entropy[[f.place not in held_out for f in frames]].topk(10).indices,
        }
        test = [(f.input[None], f.labels[None]) for f in frames if f.place in held_out][::3]
        for name, chosen in choices.items():
            uq, losses = fitted(case, [pool[scan] for scan in chosen]), []
            for batch in uq._reader(test):
                probs = uq.last().flat().probs.clamp_min(1e-6)
                losses.append(F.nll_loss(probs.log(), batch.labels, ignore_index=probs.shape[1]))
            found[name].append(float(sum(losses) / len(losses)))
    row = {"choose_scans": f"{mean(ours := found.pop('choose_scans')):.3f}"}
    for name, values in found.items():
        excess = [100 * (theirs / own - 1) for theirs, own in zip(values, ours, strict=True)]
        error, worse = stdev(excess) / draws**0.5, sum(value > 0 for value in excess)
        row[name] = f"{mean(values):.3f} ({mean(excess):+.1f} ± {error:.1f}%; worse in {worse})"
    yield f"{draws} draws", row


def tabulated(part):
    def run(case, _):
        if case.kind != "points":
            title = f"{case.name}. {part.__doc__.splitlines()[0]}"
            print_table(title, dict(part(case, case.frames())))

    return run


if __name__ == "__main__":
    cases.main(__doc__, {part.__name__: tabulated(part) for part in (objects, labels, scans)})
