"""Wrap a real SqueezeSeg checkpoint, and compare it with the cheap alternatives on real scans.

    python examples/pretrained_squeezeseg.py DATA CHECKPOINT

DATA holds `semantickitti/` and, for the snow columns, `wads/`. CHECKPOINT is a folder of
lidar-bonnetal's weights. Everything is fitted on the training sequences and scored on pixels.
"""

import argparse
import copy
import math
from collections import defaultdict
from pathlib import Path

import torch
from squeezeseg import load_squeezeseg

import gmm_nig
from gmm_nig.lidar.datasets import COMMON_CLASSES, FALLING_SNOW, find_scans
from gmm_nig.lidar.projection import Sensor, project
from gmm_nig.metrics import Reliability, auroc

MOST_SCANS = 30  # of each split, since the fitting scans' features are kept for the baselines


def images(root, split, **options):
    """Range images (1, 5, 64, 2048) of evenly spaced scans, with classes and raw ids."""
    scans = find_scans(root, split, **options)
    for scan in scans[:: math.ceil(len(scans) / MOST_SCANS)]:
        view = project(scan.points(), Sensor(width=2048))
        labels, raw = view.to_pixels(scan.labels()), view.to_pixels(scan.raw_labels())
        yield view.image[None], labels[None], raw[None]


def fit_methods(model, training):
    """Functions from the classifier's input to (probabilities, novelty), with their weights."""
    classifier, features = copy.deepcopy(model.classifier), []
    spy = model.classifier.register_forward_pre_hook(lambda _, args: features.append(args[0]))

    uq = gmm_nig.wrap(model, ignore_index=0)
    summary = uq.fit(training)
    print(summary)

    spy.remove()
    pairs = [(x, labels) for x, (_, labels) in zip(features, training, strict=True)]
    logits = torch.cat([classifier(x)[..., ::16] for x, _ in pairs])
    labels = torch.cat([labels[..., ::16] for _, labels in pairs])

    def scaled(temperature, bias):
        def method(x):
            probs = (classifier(x) / temperature + bias[:, None, None]).softmax(1)
            return probs, gmm_nig.entropy(probs)

        return method, f"logits {1 / temperature:.2f}"

    def bare(head):
        # The head has the 19 real classes; the model's channel 0 is the ignored one.
        head.fit((x, labels - 1) for x, labels in pairs)

        def method(x):
            out = head.predict(x)
            return torch.cat([torch.zeros_like(out.probs[:, :1]), out.probs], 1), out.novelty

        return method, f"density {head.mixture.average(head.calibration.weight):.3f}"

    def wrapped(handle, watched, fitted):
        def method(x):
            watched(x)
            out = handle.last()
            return out.probs, out.novelty if handle.head.config.density else out.entropy

        return method, f"logits {fitted.host_weight:.2f}, density {fitted.density_weight:.3f}"

    no_density = gmm_nig.wrap(classifier, ignore_index=0, config=gmm_nig.HeadConfig(density=False))
    return {
        "softmax": scaled(1.0, torch.tensor([-1e4] + [0.0] * 19)),
        "temperature": scaled(*gmm_nig.fit_temperature(logits, labels, ignore_index=0)),
        "temperature + class bias": scaled(
            *gmm_nig.fit_temperature(logits, labels, bias=True, ignore_index=0)
        ),
        "as_published": bare(gmm_nig.GMMNIGHead.as_published(64, 19, ignore_index=-1)),
        "bare GMMNIGHead": bare(gmm_nig.GMMNIGHead(64, 19, ignore_index=-1)),
        "wrap, density off": wrapped(
            no_density, classifier, no_density.fit(pairs, progress=False)
        ),
        "wrap": wrapped(uq, model.classifier, summary),
    }, uq


@torch.no_grad()
def compare(data, checkpoint):
    """One row of figures for each method."""
    model, kitti = load_squeezeseg(checkpoint), data / "semantickitti"
    methods, uq = fit_methods(model, [(x, labels) for x, labels, _ in images(kitti, "train")])
    splits = {"clean": images(kitti, "val")}
    if (data / "wads").is_dir():
        splits["snow"] = images(data / "wads", "all", intensity_scale=255)

    metrics, scores = defaultdict(lambda: Reliability(20, ignore_index=0)), defaultdict(list)
    for split, scans in splits.items():
        for image, labels, raw in scans:
            x = uq.observe(image).features
            for name, (method, _) in methods.items():
                probs, novelty = method(x)
                metrics[name, split].update(probs, labels)
                probe = raw == FALLING_SNOW if split == "snow" else labels > 0
                scores[name, split].append(novelty[probe])
                if split == "clean":
                    scores[name, "far"].append(method(30 * x)[0].amax(1)[probe])

    table = {}
    for name, (_, weights) in methods.items():
        clean = metrics[name, "clean"].compute()
        row = {"mIoU": 100 * clean["iou"][list(COMMON_CLASSES)].mean(), "NLL": clean["nll"]}
        row |= {"ACE": 100 * clean["ace"], "AUROC": 100 * clean["auroc"]}
        if "snow" in splits:
            snow = metrics[name, "snow"].compute()
            novelty = auroc(*(torch.cat(scores[name, split]) for split in ("snow", "clean")))
            row |= {
                "snow NLL": snow["nll"],
                "snow ACE": 100 * snow["ace"],
                "novelty": 100 * novelty,
            }
        row["conf. ×30"] = torch.cat(scores[name, "far"]).mean()
        table[name] = {key: float(value) for key, value in row.items()}, weights
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("checkpoint", type=Path)
    table = compare(**vars(parser.parse_args()))
    print("\nSequence 08, then snow. mIoU is over the ten common classes; AUROC finds errors;")
    print("novelty is the AUROC of falling snow against clean points (entropy, with no density).")
    print(f"{'':25}" + "".join(f"{key:>10}" for key in table["wrap"][0]) + "  weights")
    for name, (row, weights) in table.items():
        cells = (
            f"{v:10.3f}" if "NLL" in k or "conf" in k else f"{v:10.1f}" for k, v in row.items()
        )
        print(f"{name:25}{''.join(cells)}  {weights}")
