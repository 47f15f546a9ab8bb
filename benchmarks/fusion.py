"""`Fusion` on the ten-frame drives of SemanticKITTI, beside the other ways to join views.

    python benchmarks/fusion.py DATA

Frame 9 of each drive is scored, with all ten frames in voxels of 0.2 m. Each head is fitted on
other drives. The pose errors and the faulty frames are simulated.
"""

import math
from collections import defaultdict

import evidence_cases as cases
import evidence_methods as methods
import numpy as np
import real
import torch
from common import once, print_table, run_parts, timed
from evidence_scores import FREQUENT
from torch.nn.functional import normalize

from gmm_nig import Fusion, Prediction, entropy
from gmm_nig.lidar.projection import project
from gmm_nig.lidar.shifts import SHIFTS
from gmm_nig.metrics import Reliability

VOXEL, POSE_ERROR = 0.2, 0.1  # metres
FAULTY = 2, 5, 8  # the frames whose intensities have drifted


def plain(probs):
    confidence, labels = probs.max(1)
    return Prediction(labels, probs, confidence, entropy(probs), 0 * confidence)


def seen(uq, sweep, faulty=False):
    """Of a scan's filled pixels: the softmax, ours, positions in the drive, classes, moving."""
    points = sweep.points
    if faulty:
        shifted = SHIFTS["intensity drift"](
            points.numpy(), sweep.classes.numpy(), 0.7, np.random.default_rng(0)
        )
        points = torch.from_numpy(shifted[0])
    view = project(points, real.SENSOR)
    logits = uq.model(view.image[None])[0][:, view.filled].T.index_fill(
        1, torch.tensor(0), -math.inf
    )
    index = view.winner[view.filled]
    where = points[index, :3].double() @ sweep.pose[:3, :3].T + sweep.pose[:3, 3]
    ours = uq.last().take(view.filled[None])
    return plain(logits.softmax(1)), ours, where, sweep.classes[index], sweep.moving[index]


def fused(outs, places):
    fusion = Fusion(VOXEL)
    for out, where in zip(outs, places, strict=True):
        fusion.add(out, where)
    return fusion.read(places[-1])


def summed(values, places):
    """Over the voxel of each of the last frame's points."""
    x, y, z = (torch.cat(places) / VOXEL).floor().long().T
    names, voxel = ((x << 40) + (y << 20) + z).unique(return_inverse=True)
    values = torch.cat(values)
    sums = values.new_zeros(len(names), values.shape[1]).index_add_(0, voxel, values)
    return sums[voxel[-len(places[-1]) :]]


def answers(uq, drive, generator):
    own, ours, places, classes, moving = zip(*(seen(uq, sweep) for sweep in drive), strict=True)
    total = summed([out.probs for out in own], places)
    errors = POSE_ERROR * normalize(torch.randn(len(drive), 3, generator=generator))
    faults = [
        seen(uq, s, True)[:2] if n in FAULTY else (own[n], ours[n]) for n, s in enumerate(drive)
    ]
    rows = {
        "Softmax, one frame": own[-1],
        "Ours, one frame": ours[-1],
        "Product of softmaxes": plain(summed([out.probs.log() for out in own], places).softmax(1)),
        "Mean of softmaxes": plain(total / total.sum(1, keepdim=True)),
        "`Fusion` of softmaxes": fused(own, places),
        "`Fusion` of ours": fused(ours, places),
        "… with each pose 10 cm off": fused(
            ours, [p + e for p, e in zip(places, errors, strict=True)]
        ),
        "… with three faulty frames": fused([pair[1] for pair in faults], places),
        "`Fusion` of softmaxes, with the same": fused([pair[0] for pair in faults], places),
    }
    return rows, classes[-1], moving[-1]


def drives(data):
    for case in (cases.case(name, data) for name in ("mininet", "squeezeseg")):
        metrics = defaultdict(lambda: [Reliability(20, 0, rank="confidence") for _ in range(2)])
        generator = torch.Generator().manual_seed(0)
        for held, frames in case.folds():
            uq = methods.ours(case, frames).handle
            for drive in map(real.drives(data).get, held):
                rows, classes, moving = answers(uq, drive, generator)
                for name, out in rows.items():
                    for metric, truth in zip(
                        metrics[name], (classes, classes * moving), strict=True
                    ):
                        metric.update(out.probs, truth, predicted=out.labels)
        counts = metrics["Softmax, one frame"][0].confusion.sum(1)
        results = {name: [metric.compute() for metric in pair] for name, pair in metrics.items()}
        base, table = results["Softmax, one frame"][0], {}
        for name, (all_, moved) in results.items():
            recall = (all_["recall"] - base["recall"])[counts > FREQUENT * counts.sum()].min()
            table[name] = {
                "NLL": f"{all_['nll']:.3f} ({all_['nll'] / base['nll'] - 1:+.0%})",
                "AURC": f"{100 * all_['aurc']:.2f} ({all_['aurc'] / base['aurc'] - 1:+.0%})",
                "ACE": f"{100 * all_['ace']:.1f}",
                "mIoU": f"{100 * all_['iou'][list(case.common)].mean():.1f}",
                "Worst recall": f"{100 * recall:+.1f}",
                f"NLL, {moved['count']:,} moving points": f"{moved['nll']:.2f}",
            }
        print_table(case.name, table)


def cost(data):
    """One real scan of all its points, added 1,000 times along a straight road."""
    model, sweep = real.mininet.load(data / "mininet"), real.drives(data)["08"][0]
    view, where = project(sweep.points, real.SENSOR), sweep.points[:, :3].double()
    out = plain(view.to_points(model(view.image[None])[0]).softmax(1))
    bare, rows = timed({"pass": lambda: model(view.image[None])})["pass"], {}
    for memory in None, 50:
        fusion, times = Fusion(VOXEL, memory), []
        for frame in range(1005):
            moved = where + torch.tensor([0.4 * frame, 0, 0])
            times.append(once(lambda f=fusion, moved=moved: f.add(out, moved)))
        times = torch.tensor(times)
        rows[f"`memory={memory}`"] = {
            "Frame 10, ms": f"{times[5:15].median():.1f}",
            "Frame 1,000, ms": f"{times[-10:].median():.1f}",
            "Mean, ms": f"{times.mean():.1f}",
            "Slowest, ms": f"{times.max():.0f}",
            f"Mean ÷ MiniNet's {bare:.0f} ms": f"{times.mean() / bare:.3f}",
            "Voxels held": f"{len(fusion):,}",
        }
    print_table(f"An `add` of {len(where):,} points", rows)


if __name__ == "__main__":
    run_parts(__doc__, [drives, cost])
