"""Writes format2/: what users stored with commit 46b046b, and the answers that it gave.

    git worktree add ../release 46b046b
    PYTHONPATH=../release/src python tests/released/make.py

format1/ is from this file as it stood at that commit, run with commit 859d792.
"""

import io
import lzma
import tempfile
from pathlib import Path

import numpy as np
import torch
from cases import (
    BACKBONE,
    HANDLES,
    HEADS,
    HERE,
    METHODS,
    TOOL_SOURCES,
    C,
    D,
    attach,
    backbone_tensor,
)

import gmm_nig
from gmm_nig.lidar.config import Config
from gmm_nig.lidar.datasets import SEMANTICKITTI
from gmm_nig.lidar.projection import project
from gmm_nig.lidar.segmenter import Segmenter
from gmm_nig.lidar.simulate import simulate_scan

MEANS = 1.2 * torch.randn(C + 1, D, generator=torch.Generator().manual_seed(0))


def points(count=300, classes=C):
    labels = torch.randint(classes, (count,))
    return MEANS[labels] + torch.randn(count, D), labels


def images(count=2, size=(8, 12)):
    x, labels = points(count * size[0] * size[1])
    return x.view(count, *size, D).movedim(-1, 1).contiguous(), labels.view(count, *size)


def new_class():
    return 2 * MEANS[C] + torch.randn(40, D)


def train(model, draw, loss):
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)
    for _ in range(60):
        optimiser.zero_grad()
        loss(*draw()).backward()
        optimiser.step()
    model.eval()


def make_head(name):
    head = HEADS[name]()
    if name == "head-trained":
        head.update(*points())
        train(head, points, head.loss)
    else:
        head.fit([points() for _ in range(10)])
    if name == "head-added-class":
        gmm_nig.add_class(head, new_class())
    if name == "head-adapted":
        gmm_nig.adapt(head, [(x + 0.5, labels) for x, labels in (points(), points())])
    return head, {"state": head.state_dict()}


def make_handle(name):
    model, draw = HANDLES[name][0](), images if "images" in name else points
    if name.startswith("replace"):
        uq = attach(name, model)

        def loss(x, labels):
            model(x)
            return uq.loss(labels)

        train(model, draw, loss)
        if not name.endswith("trained"):
            uq.calibrate([draw() for _ in range(10)], progress=False)
        return uq, {"model": model.state_dict()}
    train(model, draw, lambda x, labels: torch.nn.functional.cross_entropy(model(x), labels))
    uq = attach(name, model)
    scans = [points(classes=C - 1) if "absent" in name else draw() for _ in range(10)]
    uq.fit([x for x, _ in scans] if "unlabelled" in name else scans, progress=False)
    if "adapted" in name:
        gmm_nig.adapt(uq, [(x + 0.5, labels) for x, labels in (images(), images())])
    if "added" in name:
        gmm_nig.add_class(uq, [(new_class(), torch.ones(40, dtype=torch.bool))])
    return uq, {"model": model.state_dict(), "state": uq.state_dict()}


def record(source, x):
    out = source.predict(x)
    return {"inputs": x, **{k: v.clone() for k, v in out._asdict().items() if v is not None}}


def make_tools(source):
    loader = [images(50) for _ in range(6)]
    guard = gmm_nig.Abstention(source).fit(loader, risk=0.1, probability=0.9)
    sets = gmm_nig.LabelSets(source).fit(loader, coverage=0.9)
    meter = gmm_nig.NoveltyMeter(source).fit([images(12)])
    x = images(2)[0]
    shifted = torch.cat([x[:1], x[1:] + 3 * torch.randn_like(x[1:])])
    out, reading = source.predict(x), meter.read(shifted)
    return {
        "abstention": {
            "state": guard.state_dict(),
            "inputs": x,
            "accept": guard.accept(out),
            "threshold": guard.threshold,
            "accepted": guard.accepted,
        },
        "label_sets": {"state": sets.state_dict(), "inputs": x, "contain": sets.contain(out)},
        "meter": {"state": meter.state_dict(), "inputs": shifted, **reading._asdict()},
    }


def street(seed):
    xyz, raw = simulate_scan(np.random.default_rng(seed), columns=32)
    return torch.from_numpy(xyz), SEMANTICKITTI.to_classes(torch.from_numpy(raw.astype(int)))


def make_model(method):
    """A finished run whose backbone is a formula, so that only the classifier needs storing."""
    options = {} if method == "softmax" else {"components": 1}
    segmenter = Segmenter(Config(40, method, "small", width=32, options=options))
    for key, tensor in segmenter.state_dict().items():
        if key.startswith(BACKBONE):
            tensor.copy_(backbone_tensor(key, tensor.shape))
    few = torch.tensor([SEMANTICKITTI.names.index(n) for n in ("car", "road", "building")])
    batches = []
    for xyz, labels in map(street, range(12)):
        view = project(xyz, segmenter.config.sensor)
        labels = view.to_pixels(labels.where(torch.isin(labels, few), 0)) - 1
        batches.append((view.image[None], labels[None]))

    net = segmenter.method.net
    net.features.requires_grad_(False)
    net.classifier.train()
    if trained := [p for p in net.parameters() if p.requires_grad]:
        optimiser = torch.optim.Adam(trained, 0.02)
    for step in range(40):
        x, labels = batches[step % 6]
        if method == "wrap":
            loss = segmenter.method.discriminative(net(x), labels)
        else:
            loss = segmenter.method.loss(x, labels, step)
        if trained:
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    with torch.no_grad():
        segmenter.eval().method.fit(batches[:6], batches[6:])

    with tempfile.TemporaryDirectory() as folder:
        segmenter.save(Path(folder, "model.pt"))
        saved = torch.load(Path(folder, "model.pt"), weights_only=True)
    state = saved["state"]
    shapes = {key: list(state.pop(key).shape) for key in list(state) if key.startswith(BACKBONE)}
    xyz = street(12)[0]
    out = record(segmenter, xyz)
    every = 6  # the network needs the whole scan; a part of its answer is enough to compare
    familiar = {field: values[::every].clone() for field, values in out.items()} | {"inputs": xyz}
    return {"saved": saved, "backbone": shapes, "familiar": familiar, "every": every}


def write(name, content):
    torch.save(content, file := io.BytesIO())
    (HERE / "format2" / f"{name}.pt.xz").write_bytes(lzma.compress(file.getvalue()))


def saved_file(uq):
    with tempfile.TemporaryDirectory() as folder:
        uq.save(Path(folder, "uq.pt"))
        return torch.load(Path(folder, "uq.pt"), weights_only=True)


def main():
    (HERE / "format2").mkdir(exist_ok=True)
    for name in [*HEADS, *HANDLES]:
        torch.manual_seed(0)
        source, content = (make_head if name in HEADS else make_handle)(name)
        x = images()[0] if "images" in name else points(96)[0]
        if "added" in name:
            x = torch.cat([x, new_class()[:16]])
        content |= {"familiar": record(source, x), "far": record(source, 30 * x)}
        content["shifted"] = record(source, x + 1 + torch.randn_like(x))
        if name in TOOL_SOURCES:
            write(f"tools-{name}", make_tools(source))
        write(name, content | ({"file": saved_file(source)} if name in HANDLES else {}))
    for method in METHODS:
        torch.manual_seed(0)
        write(f"model-{method}", make_model(method))


if __name__ == "__main__":
    main()
