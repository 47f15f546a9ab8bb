"""The pretrained models of benchmarks/real, on crops of real scans and images."""

from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import gmm_nig
from gmm_nig.lidar.datasets import find_scans
from gmm_nig.lidar.projection import Sensor


@pytest.fixture(scope="module")
def real(real_data):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        return import_module("real")


def test_concatenated_scans_get_the_results_that_they_have_alone(real, real_data, monkeypatch):
    # Every eighth point, on an image an eighth as wide.
    monkeypatch.setattr(real.points, "SENSOR", Sensor(width=256))

    def thinned(scan):
        points, labels = scan.points(), scan.benchmark.to_classes(scan.raw_labels())
        return points[::8], labels[::8]

    def batch(*scans):
        points, labels = zip(*scans, strict=True)
        return real.points.collate(points) | {"segment": torch.cat(labels)}

    scans = [thinned(scan) for scan in find_scans(real_data / "semantickitti", "train")[::3]]
    uq = gmm_nig.wrap(real.points.load(real_data / "mininet"), ignore_index=0)
    assert uq.fit([batch(*scans[:2]), batch(*scans[2:4])], progress=False).scans == 4
    snow = thinned(find_scans(real_data / "wads", intensity_scale=255)[0])
    parts = scans[0], snow, scans[4]
    alone, joint = [uq.predict(batch(part)) for part in parts], uq.predict(batch(*parts))
    expected = gmm_nig.Prediction._make(map(torch.cat, zip(*alone, strict=True)))
    assert (joint.labels == expected.labels).float().mean() > 0.9999
    assert_close(joint[1:], expected[1:], atol=1e-3, rtol=1e-3)
    # Pooled, the scans would share one drift.
    assert alone[1].drift[0] > alone[0].drift[0] + 1


@pytest.mark.parametrize("name", ["squeezeseg", "mininet", "cgnet"])
def test_wrap_fits_and_predicts_with_default_settings(real, real_data, name):
    model = getattr(real, name).load(real_data / name)
    if name == "cgnet":
        frames, ignore, crop = real.camvid(real_data, "val")[:3], real.VOID, slice(100, 260)
    else:
        frames, ignore, crop = real.kitti(real_data)[:3], 0, slice(896, 1152)
    *fitting, (x, labels) = [(f.input[None, ..., crop], f.labels[None, :, crop]) for f in frames]
    uq = gmm_nig.wrap(model, ignore_index=ignore)
    uq.fit(fitting, progress=False)
    with torch.no_grad():
        own = model(x).argmax(1)
    out = uq.last().resize(x.shape[2:])
    ours, theirs = (
        (guess == labels)[labels != ignore].float().mean() for guess in (out.labels, own)
    )
    assert ours > theirs - 0.03 > 0.5
    with torch.autocast("cpu", torch.bfloat16):
        rounded = uq.predict(x[..., :128]).resize((x.shape[2], 128))
    assert (rounded.labels == out.labels[..., :128]).float().mean() > 0.8
