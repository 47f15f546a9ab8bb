"""What each call costs, as ratios in one run, on the GPU if there is one.

    python benchmarks/speed.py DATA

`models` uses real models and scans. The other parts use simulated Gaussian clusters.
"""

import copy
import functools
import os
import subprocess
import sys
import tempfile
from functools import partial

import real
import speed_peers
import torch
from common import DEVICE, once, peak_megabytes, print_table, run_parts, timed
from speed_peers import clusters, finish, with_entropy
from torch import nn

import gmm_nig

MODELS = {"MiniNet": real.mininet, "SqueezeSeg": real.squeezeseg, "CGNet": real.cgnet}
SIZES = [  # points, features, classes
    (1_000, 64, 20),
    (65_536, 64, 20),
    (2_000_000, 64, 20),
    (65_536, 16, 2),
    (65_536, 64, 200),
    (16_384, 64, 1_000),
    (65_536, 1_024, 20),
]


@functools.cache
def wrapped(name, data):
    """The bare model, a wrapped copy that is fitted on every other frame, and the other frames."""
    model = MODELS[name].load(data / name.lower()).to(DEVICE)
    keys, frames = {"ignore_index": 0, "coords": real.coords, "mask": real.mask}, real.kitti
    if name == "CGNet":
        keys, frames = {"ignore_index": real.VOID}, lambda _: real.camvid(data, "test")[::5]
    batches = [(f.input[None], f.labels[None]) for f in frames(data)]
    uq = gmm_nig.wrap(copy.deepcopy(model), **keys)
    uq.fit(batches[::2], progress=False)
    return model, uq, batches[1::2]


def models(data):
    """Against the bare model with its softmax and entropy."""
    rows = {}
    for name in MODELS:
        model, uq, batches = wrapped(name, data)
        image = batches[0][0].to(DEVICE)
        calls = {"bare": lambda m=model, x=image: finish(m(x)), "ours": partial(uq.predict, image)}
        ms = timed(calls | {"head": uq.last, "softmax": partial(finish, model(image))}, 15)
        loader, twin = (batches * 9)[:100], copy.deepcopy(uq)
        rows[name] = {
            "Bare, ms": f"{ms['bare']:.0f}",
            "Its softmax, ms": f"{ms['softmax']:.1f}",
            "Our head, ms": f"{ms['head']:.1f}",
            "`predict` ÷ bare": f"{ms['ours'] / ms['bare']:.2f}",
        }
        for call, some in (twin.fit, loader), (twin.evaluate, loader[:10]):
            spent = once(partial(call, some, progress=False)) / len(some) / ms["bare"]
            rows[name][f"`{call.__name__}` of {len(some)} scans ÷ bare"] = f"{spent:.2f}"
    print_table("Real models", rows)


@functools.lru_cache(1)
def lone_layer(width, classes):
    """Features, labels, a `Linear`, and a handle for it, with no backbone to hide the head."""
    x, labels, linear = clusters(32_768, width, classes)
    uq = gmm_nig.wrap(nn.Sequential(copy.deepcopy(linear)).eval())
    uq.fit(list(zip(x.split(4096), labels.split(4096), strict=True)), progress=False)
    return x, labels, linear, uq


def sizes(_):
    rows = {}
    for points, width, classes in SIZES:
        x, _, linear, uq = lone_layer(width, classes)
        x = x[torch.arange(points) % len(x)]
        calls = {
            "ours": partial(uq.predict, x),
            "softmax": lambda f=linear, x=x: with_entropy(f(x).softmax(1)),
            "log-softmax": lambda f=linear, x=x: finish(f(x)),
        }
        ms, memory = timed(calls), [peak_megabytes(calls[k]) for k in ("ours", "log-softmax")]
        rows[f"{points:,} × {width:,}, {classes:,} classes"] = {
            "`uq.predict`, ms": f"{ms['ours']:.3g}" if ms["ours"] < 99 else f"{ms['ours']:.0f}",
            **{f"÷ `Linear`, {k}": f"{ms['ours'] / ms[k]:.2f}" for k in list(calls)[1:]},
            "Peak MB, ours / bare": "{:.0f} / {:.0f}".format(*memory),
        }
    print_table("Points × features", rows)


def peers(_):
    speed_peers.compare()


def calls(_):
    """Each other public call on one scan, or on 12 for those that read a loader."""
    rows = {}
    for points, width, classes in (1_000, 32, 5), (120_000, 64, 20):
        x, labels, linear = clusters(13 * points, width, classes)
        (x, labels), *loader = zip(x.split(points), labels.split(points), strict=True)
        uq = gmm_nig.wrap(nn.Sequential(copy.deepcopy(linear)).eval(), coords=lambda x: x[:, :3])
        uq.fit(loader[:6], progress=False)
        for name, spent in _each_call(uq, linear, x, labels, loader[6:]).items():
            rows.setdefault(name, {})[f"{points:,} points, {classes} classes"] = spent
    print_table("ms a scan", rows)


def _each_call(uq, linear, x, labels, loader):
    out, head, twin = uq.predict(x), gmm_nig.GMMNIGHead(*linear.weight.T.shape), copy.deepcopy(uq)
    guard = gmm_nig.Abstention(uq).fit(loader, 0.5, 0.5, groups="scan")
    sets, meter = gmm_nig.LabelSets(uq).fit(loader, 0.5, groups="scan"), gmm_nig.NoveltyMeter(uq)
    fusion, where, ids = gmm_nig.Fusion(0.2), 4 * x[:, :3], torch.arange(len(x)) // 50
    for _ in range(256):  # after which one step in 31 updates
        head.to(DEVICE).update(x[:500], labels[:500])

    def steps(loss):
        with torch.enable_grad():
            for _ in range(31):
                loss(x.detach().requires_grad_()).backward()

    single = {
        "`Linear` and softmax": lambda: finish(linear(x)),
        "`predict`, with coords": partial(uq.predict, x),
        "`health`": uq.health,
        "`take`": partial(out.take, ids),
        "`objects`": partial(out.objects, ids),
        "`Fusion.add`": partial(fusion.add, out, where),
        "`Fusion.read`": partial(fusion.read, where),
        "`Abstention.accept`": partial(guard.accept, out),
        "`LabelSets.contain`": partial(sets.contain, out),
        "`NoveltyMeter.read`": partial(meter.fit(loader).read, x),
        "`decompose`": partial(gmm_nig.decompose, uq, x),
    }
    training = {
        "A step of `Linear`, Lovász + focal": lambda x: gmm_nig.discriminative_loss(
            linear(x), labels
        ),
        "A step of `head.loss`": lambda x: head.loss(x, labels),
    }
    moved = [(x + 1, labels) for x, labels in loader]
    reading = {
        "`evaluate`": partial(uq.evaluate, loader, progress=False),
        "`Abstention.fit`": partial(guard.fit, loader, 0.5, 0.5, groups="scan"),
        "`LabelSets.fit`": partial(sets.fit, loader, 0.5, groups="scan"),
        "`NoveltyMeter.fit`": partial(meter.fit, loader),
        "`label_issues`": partial(gmm_nig.label_issues, uq, loader),
        "`choose_scans`": partial(gmm_nig.choose_scans, uq, loader, 2),
        "`fit`": partial(twin.fit, loader, progress=False),
        "`calibrate`": partial(twin.calibrate, loader, progress=False),
        "`adapt`": lambda: gmm_nig.adapt(copy.deepcopy(uq), moved),
        "`add_class`": lambda: gmm_nig.add_class(
            copy.deepcopy(uq), [(x, y < 1) for x, y in moved]
        ),
    }
    ms = timed(single)
    ms |= {
        k: v / 31
        for k, v in timed({k: partial(steps, v) for k, v in training.items()}, 1, 1).items()
    }
    ms |= {k: v / len(loader) for k, v in timed(reading, 1, 1).items()}
    return {name: f"{spent:.2g}" if spent < 10 else f"{spent:.0f}" for name, spent in ms.items()}


START = """
import sys, time, torch
x, start = torch.randn(100, 64, device=sys.argv[2]), time.perf_counter()
import gmm_nig
imported = time.perf_counter() - start
head = gmm_nig.GMMNIGHead(64, 20).to(x.device)
head.load_state_dict(torch.load(sys.argv[1], weights_only=True))
start = time.perf_counter()
head.predict(x).labels.cpu()
print(imported, time.perf_counter() - start)
"""


def start(_):
    """In a new process with empty caches, and then in another."""
    head = gmm_nig.GMMNIGHead(64, 20).to(DEVICE).fit(*clusters(4096, 64, 20)[:2])
    with tempfile.TemporaryDirectory() as folder:
        torch.save(head.state_dict(), f"{folder}/head.pt")
        command = [sys.executable, "-c", START, f"{folder}/head.pt", DEVICE]
        caches = os.environ | {"NUMBA_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
        runs = [map(float, subprocess.check_output(command, env=caches).split()) for _ in range(2)]
    rows = {
        name: {"Import after torch": f"{imported:.2f}", "First prediction": f"{first:.1f}"}
        for name, (imported, first) in zip(("After installing", "Later"), runs, strict=True)
    }
    print_table("Seconds", rows)


if __name__ == "__main__":
    run_parts(__doc__, [models, sizes, peers, calls, start])
