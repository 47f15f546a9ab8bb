"""Falling snow as a new class, and adapting to the snowy place, from 5 to 5,000 points.

    python benchmarks/learning.py ../shared/data ../shared/data/squeezeseg

Points come from one snow scan and are scored on the other, both ways round, with two draws each.
With --simulated, stray returns in training sequences stand in: the defaults were chosen on those.
"""

import copy
import time
import warnings
from collections import defaultdict

import torch
from cached import arguments, join, pixels, print_table, replay, wrapped
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.mixture import GaussianMixture

import gmm_nig
from gmm_nig.lidar.datasets import COMMON_CLASSES, FALLING_SNOW, find_scans

SIZES = 5, 20, 200, 1000, 5000
DRAWS = [(source, 1 - source, seed) for source in (0, 1) for seed in (0, 1)]
FLOORED = "Gaussian GMM, variance floor"
FLOORS = {"Gaussian GMM": 1e-6, FLOORED: 0.5}
NEW = 20


def iou(found, truth):
    return 100 * (found & truth).sum() / (found | truth).sum()


def miou(predicted, labels):
    present = [label for label in COMMON_CLASSES if (labels == label).any()]
    return torch.stack([iou(predicted == label, labels == label) for label in present]).mean()


class Peers:
    """Point estimates, which are given the head's whitening and points of the known classes."""

    def __init__(self, mixture, known):
        self.center, self.matrix = mixture.center.clone(), mixture.matrix.clone()
        self.past, self.known = known, self.whiten(known.draw(20_000))
        self.classes = {name: self.gaussians(known, floor) for name, floor in FLOORS.items()}

    def whiten(self, sample):
        return ((sample.features - self.center) @ self.matrix.T).double().numpy()

    def gaussian(self, sample, floor):
        """Up to the head's three components, but no more than the points can bear."""
        components = min(3, 1 + len(sample.labels) // 50)
        model = GaussianMixture(
            components, covariance_type="diag", reg_covar=floor, random_state=0
        )
        return model.fit(self.whiten(sample))

    def gaussians(self, sample, floor):
        labels = (sample.labels.bincount() > 1).nonzero()[:, 0].tolist()
        return {c: self.gaussian(sample.draw(5000, sample.labels == c), floor) for c in labels}

    def blended(self, examples, floor):
        """Each class refitted on old and new points, in the proportion that `adapt` gives them."""
        models = {}
        for label in examples.labels.unique().tolist():
            old = self.past.draw(1000, self.past.labels == label)
            new = (examples.labels == label).nonzero()[:, 0]
            count = round(len(old.labels) * len(new) / (49 + len(new)))
            if count:
                index = new[torch.arange(count) % len(new)]
                models[label] = self.gaussian(join([old, [t[index] for t in examples]]), floor)
        return models

    def densities(self, models, sample):
        z, scores = self.whiten(sample), torch.full((len(sample.labels), NEW), -torch.inf)
        for label, model in models.items():
            scores[:, label] = torch.from_numpy(model.score_samples(z))
        return scores

    def new_class(self, examples, samples, rivals):
        """Each peer's score for the new class on the samples. `rivals` are the known classes'."""
        for name, floor in FLOORS.items():
            own = {0: self.gaussian(examples, floor)}
            scores = [self.densities(own, sample)[:, 0] for sample in samples]
            yield name, [mine - best for mine, best in zip(scores, rivals[name], strict=True)]
        x = torch.cat([torch.from_numpy(z) for z in (self.whiten(examples), self.known)])
        weights = {True: 400 / len(examples.labels), False: 1}
        model = LogisticRegression(class_weight=weights, max_iter=300)
        model.fit(x, torch.arange(len(x)) < len(examples.labels))
        scores = [model.decision_function(self.whiten(sample)) for sample in samples]
        yield "logistic regression", list(map(torch.from_numpy, scores))


def predict(uq, sample):
    return uq.predict(sample.features, sample.logits)


def add_snow(uq, peers, known, clean, snow):
    """A peer's threshold is set to take as many known training pixels as the head does."""
    original, results = copy.deepcopy(uq.state_dict()), defaultdict(lambda: defaultdict(list))
    labels = predict(uq, clean).labels
    for source, target, seed in DRAWS:
        source, target = snow[source], snow[target]
        target = target.draw(30_000, (target.labels > 0) | (target.raw_labels == FALLING_SNOW))
        samples, truth = (known, clean, target), target.raw_labels == FALLING_SNOW
        rivals = {
            name: [peers.densities(models, sample).amax(1) for sample in samples]
            for name, models in peers.classes.items()
        }
        for size in SIZES:
            examples = source.draw(size, source.raw_labels == FALLING_SNOW, seed)
            start = time.process_time()
            gmm_nig.add_class(uq, [examples._replace(labels=examples.labels == 0)], step=replay)
            results["CPU milliseconds"]["add_class", size] += [1e3 * (time.process_time() - start)]
            outs = [predict(uq, sample) for sample in samples]
            uq.load_state_dict(original)
            taken = int((outs[0].labels == NEW).sum())
            rows = {"add_class": (outs[1].labels, outs[2].labels == NEW, outs[2].probs[:, NEW])}
            for name, scores in peers.new_class(examples, samples, rivals):
                bar = scores[0].topk(taken + 1).values[-1]
                rows[name] = labels.where(scores[1] <= bar, NEW), scores[2] > bar, scores[2]
            for name, (on_clean, found, score) in rows.items():
                lost = miou(labels, clean.labels) - miou(on_clean, clean.labels)
                results["IoU of the new class"][name, size].append(iou(found, truth))
                results["Average precision"][name, size].append(
                    100 * average_precision_score(truth, score)
                )
                results["mIoU lost on clean scans"][name, size].append(lost)
    return results


def adapt_to_snow(handles, peers, snow):
    """The Gaussian peers have the variance floor, and borrow the head's calibration."""
    results, readout = defaultdict(list), handles["adapt, density alone"].head.readout()
    classes, floor = (table[FLOORED] for table in (peers.classes, FLOORS))
    for source, target, seed in DRAWS:
        target = snow[target].draw(15_000)
        for size in 0, *SIZES:
            examples, rows = snow[source].draw(size, seed=seed), {}
            for name, uq in handles.items():
                original = copy.deepcopy(uq.state_dict())
                if size:
                    gmm_nig.adapt(uq, [examples], step=replay)
                rows[name] = predict(uq, target).labels
                uq.load_state_dict(original)
            for name, refit in ("new points", peers.gaussians), ("old and new", peers.blended):
                d = peers.densities(classes | refit(examples, floor), target)
                name = f"Gaussian GMM, {name}"
                rows[name] = (readout.weight * (d - d.amax(1, True)) + readout.bias).argmax(1)
            for name, labels in rows.items():
                results[name, size].append(100 * (labels == target.labels).float().mean())
    return {"Accuracy after adapting": results}


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--simulated", action="store_true")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="sklearn")  # duplicate points among a handful
    train = find_scans(args.data / "semantickitti", "train")
    if args.simulated:
        held = [scan for scan in train if scan.group in ("00", "03", "06", "10")]
        train, clean = (
            [s for s in train if s not in held],
            [pixels(args.checkpoint, s) for s in held],
        )
        snow = [pixels(args.checkpoint, s, "stray returns", 0.4) for s in held[::6]]
        place = clean[0], clean[2]
    else:
        val = find_scans(args.data / "semantickitti", "val")
        wads = find_scans(args.data / "wads", intensity_scale=255)
        clean, snow = ([pixels(args.checkpoint, s, whole=True) for s in x] for x in (val, wads))
        place = snow
    train = [pixels(args.checkpoint, scan) for scan in train]
    uq, bare = (wrapped(train, host_logits=hosted) for hosted in (True, False))
    peers = Peers(uq.head.mixture, join(train[::2]).draw(200_000))
    tables = add_snow(uq, peers, join(train[1::2]).draw(30_000), join(clean).draw(40_000), snow)
    tables |= adapt_to_snow({"adapt": uq, "adapt, density alone": bare}, peers, place)
    for title, results in tables.items():
        table = defaultdict(dict)
        for (name, size), values in results.items():
            values, digits = torch.tensor(values), 2 if "lost" in title else 1
            table[name][size] = f"{values.mean():.{digits}f} ± {values.std():.{digits}f}"
        print_table(f"{title}, by the number of points", table)
