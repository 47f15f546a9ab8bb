"""The examples in examples/hosts, and each framework's own way to save, resume and test.

Tests named `torchvision_env` run from `make hosts`.
"""

import runpy
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import laspy
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
from toys import UNTRAINED

import gmm_nig

EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "hosts"
SCRIPTS = ["deeplabv3", "lightning_module", "ptv3", "segformer", "smp_unet", "sphereformer"]


@pytest.fixture(autouse=True)
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return import_module


def assert_learned(out, labels):
    """Valid probabilities, and more accurate than always naming the commonest class."""
    known = (labels >= 0) & (labels < 19)
    assert out.labels.shape == out.novelty.shape == labels.shape
    assert_close(out.probs.sum(1), torch.ones_like(out.confidence))
    assert (out.labels == labels)[known].sum() > labels[known].bincount().max()


@pytest.mark.parametrize("script", SCRIPTS)
def test_example_adds_at_most_five_lines(script):
    lines = (EXAMPLES / f"{script}.py").read_text(encoding="utf-8").splitlines()
    assert 3 <= sum("  # +" in line for line in lines) <= 5
    unmarked = [line for line in lines if "  # +" not in line and "gmm_nig.lidar" not in line]
    assert not [line for line in unmarked if "gmm_nig" in line or "uq." in line]


@pytest.mark.parametrize("script", ["lightning_module", "segformer", "sphereformer"])
def test_example_learns(example, script):
    assert_learned(*example(script).main())


@pytest.mark.parametrize("script", ["deeplabv3", "ptv3", "smp_unet"])
def test_torchvision_env_example_learns(example, script):
    pytest.importorskip("torchvision")
    assert_learned(*example(script).main())


def test_torchvision_env_lraspp_through_its_summed_logits(example):
    models = pytest.importorskip("torchvision.models.segmentation")
    model = models.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=19)
    data = example("streets").images()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model(torch.stack([image for image, _ in data]))
    uq = gmm_nig.wrap(
        model, "classifier", features=lambda x: x, in_features=19, num_classes=19, ignore_index=255
    )
    summary = uq.fit(DataLoader(data), progress=False)
    assert summary.after["nll"] < np.log(19)
    assert uq.predict(data[0][0][None]).resize((64, 128)).probs.shape == (1, 19, 64, 128)


@pytest.fixture
def crops(example):
    return [(image[:, 16:48, :64], y[16:48, :64]) for image, y in example("streets").images()]


def test_trainer_resumes_and_reloads_exactly(example, crops, tmp_path):
    script, image = example("segformer"), crops[7][0][None]
    script.write_tiny_model(tmp_path / "start")
    whole, uq = script.build(tmp_path / "start")
    script.build_trainer(whole, crops, tmp_path / "whole", steps=6).train()

    resumed, _ = script.build(tmp_path / "start")
    trainer = script.build_trainer(resumed, crops, tmp_path / "resumed", steps=6)
    trainer.train(resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-3"))
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)

    uq.calibrate(DataLoader(crops[6:]), progress=False)
    whole.save_pretrained(tmp_path / "final")
    assert_close(script.reload(tmp_path / "final")[1].predict(image), uq.predict(image))
    with pytest.raises(gmm_nig.NotFittedError):  # from_pretrained alone leaves the head out
        script.build(tmp_path / "final")[0](image)


def test_head_built_inside_from_pretrained_is_refused(example, tmp_path):
    script = example("segformer")

    class Subclass(script.SegformerForSemanticSegmentation):
        def __init__(self, config):
            super().__init__(config)
            gmm_nig.replace_classifier(self)

    script.write_tiny_model(tmp_path)
    with pytest.raises(ValueError, match="after from_pretrained"):
        Subclass.from_pretrained(tmp_path)


def test_lightning_resumes_and_reloads_exactly(example, crops, tmp_path):
    script, image = example("lightning_module"), crops[7][0][None]
    loaders = DataLoader(crops[:3]), DataLoader(crops[6:7])

    def fresh():
        torch.manual_seed(0)
        module = script.Segmenter()
        module.net.dropout.p = 0  # Lightning does not save the random state
        return module

    whole, first, resumed = fresh(), fresh(), fresh()
    script.build_trainer(tmp_path / "whole", epochs=2).fit(whole, *loaders)
    trainer = script.build_trainer(tmp_path / "parts", epochs=1)
    trainer.fit(first, *loaders)
    path = trainer.checkpoint_callback.best_model_path
    trainer = script.build_trainer(tmp_path / "resumed", epochs=2)
    trainer.fit(resumed, *loaders, ckpt_path=path)
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)

    resumed.uq.calibrate(DataLoader(crops[3:6]), progress=False)
    trainer.save_checkpoint(tmp_path / "final.ckpt")
    loaded = script.Segmenter.load_from_checkpoint(tmp_path / "final.ckpt", weights_only=True)
    assert_close(loaded.uq.predict(image), resumed.uq.predict(image))


def test_lightning_sanity_check_names_its_remedy(example, crops, tmp_path):
    script = example("lightning_module")
    trainer = script.L.Trainer(default_root_dir=tmp_path, max_epochs=1, devices=1, logger=False)
    with pytest.raises(gmm_nig.NotFittedError, match="num_sanity_val_steps=0"):
        trainer.fit(script.Segmenter(), DataLoader(crops), DataLoader(crops))


@pytest.fixture
def voxels(example):
    scans = [example("sphereformer").prepare(*scan) for scan in example("streets").read()]
    for _, voxel_labels, labels, inverse in scans:
        voxel_labels[::7] = 255
        labels[inverse % 7 == 0] = 255
    return scans


def test_sphereformer_contract(example, voxels):
    """In train.py's order: optimiser, DataParallel, a strict load of softmax weights, autocast."""
    script = example("sphereformer")
    softmax, model = nn.DataParallel(script.StandIn()).state_dict(), script.StandIn()
    uq = gmm_nig.replace_classifier(model, ignore_index=255)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    parallel = nn.DataParallel(model)
    parallel.load_state_dict(softmax, strict=True)
    model.cpu()
    for inputs, target, _, _ in voxels[:3]:
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(*inputs), target, torch.rand(19) + 1, ignore_index=255)
        uq.update(target)
        loss.backward()
        optimizer.step()
    assert uq.head.in_features == 32
    assert uq.head.mixture.points.sum() == sum((scan[1] != 255).sum() for scan in voxels[:3])

    inputs, _, labels, inverse = voxels[7]
    with torch.no_grad():
        output = model.eval()(*inputs)[inverse, :]
    assert_close(uq.last().take(inverse).logits(), output)
    with pytest.raises(ValueError, match="labels of the voxels"):
        uq.update(labels)


@UNTRAINED
def test_saved_features_give_the_head_of_the_live_model(example, voxels, tmp_path):
    model, folder = example("sphereformer").StandIn().eval(), tmp_path / "features"
    save = example("sphereformer_save").FeatureSaver(model.linear, folder)
    for inputs, _, labels, inverse in voxels[:7]:
        model(*inputs)
        save(labels, inverse)
    offline = example("sphereformer_fit").main(folder)

    # The stand-in treats each voxel by itself, so it can be given one for each point.
    def step(model, scan):
        model(*(part[scan[3]] for part in scan[0]))
        return scan[2]

    live, loaded = (gmm_nig.wrap(model, ignore_index=255) for _ in range(2))
    live.fit(voxels[:7], step=step, progress=False)
    loaded.load_state_dict(torch.load(folder / "head.pt", weights_only=True))
    out, expected = loaded.predict(*voxels[7][0]), live.predict(*voxels[7][0])
    assert_close(offline.predict(save.features).probs, out.probs, rtol=0, atol=1e-3)
    # One rehearses on disturbed features and the other on disturbed input, so their fades differ.
    assert (out.labels == expected.labels).float().mean() > 0.99
    assert_close(out.novelty, expected.novelty, rtol=0.02, atol=0.02)


class Segmentor(nn.Module):
    """What the recipe needs of Pointcept's DefaultSegmentorV2."""

    def __init__(self):
        super().__init__()
        self.seg_head = nn.Linear(8, 3)

    def forward(self, batch):
        return {"seg_logits": self.seg_head(batch["feat"])}


class Summing:
    """What it needs of SemSegTester, which empties each scan's dict and sums probabilities."""

    @torch.no_grad()
    def test(self):
        assert self.test_loader.batch_size == 1 and len(self.test_loader)
        self.model.eval()
        for (scan,) in self.test_loader:
            total = self.totals[scan.pop("name")] = torch.zeros(scan.pop("segment").size, 3)
            for part in scan.pop("fragment_list"):
                total[part["index"]] += self.model(part)["seg_logits"].softmax(1)


@UNTRAINED
def test_pointcept_recipe(monkeypatch, tmp_path):
    registry = SimpleNamespace(register_module=lambda: lambda cls: cls)
    for name, members in {
        "engines.hooks.builder": {"HOOKS": registry},
        "engines.hooks.default": {"HookBase": object},
        "engines.test": {"TESTERS": registry, "SemSegTester": Summing},
        "models.builder": {"MODELS": registry},
        "models.default": {"DefaultSegmentorV2": Segmentor},
    }.items():
        monkeypatch.setitem(sys.modules, f"pointcept.{name}", SimpleNamespace(**members))
    recipe = runpy.run_path(str(EXAMPLES / "pointcept_recipe.py"))
    config = runpy.run_path(str(EXAMPLES / "pointcept_config.py"))

    def build():
        arguments = dict(config["model"])
        return recipe[arguments.pop("type")](**arguments)

    labels = torch.arange(300) % 4 - 1
    batches = [{"feat": x + labels[:, None], "segment": labels} for x in torch.randn(6, 300, 8)]
    model, hook = build(), recipe["GMMNIGCalibrator"]()
    model(batches[0])
    hook.trainer = SimpleNamespace(model=model, val_loader=batches[1:])
    hook.after_epoch()

    tester = recipe[config["test"]["type"]]()
    tester.model, tester.cfg, tester.totals = build(), SimpleNamespace(save_path=tmp_path), {}
    tester.model.load_state_dict(model.state_dict(), strict=True)
    uq = gmm_nig.replace_classifier(tester.model)
    assert uq.head.status.updates < 0

    # Points 100 to 199 are in both fragments, and `inverse` goes on to the original points.
    inverse = np.random.default_rng(0).integers(300, size=500)
    scans = []
    for name, pair in ("a", batches[:2]), ("b", batches[2:4]):
        indices = torch.arange(200), torch.arange(100, 300)
        parts = [{"feat": b["feat"][i], "index": i} for b, i in zip(pair, indices, strict=True)]
        scan = {"name": name, "segment": labels.numpy(), "fragment_list": parts}
        scans.append(scan | {"inverse": inverse, "origin_segment": labels.numpy()[inverse]})
    tester.test_loader = DataLoader(scans, collate_fn=list)
    (tmp_path / "result").mkdir()
    tester.test()

    fusion = gmm_nig.Fusion()
    for part in parts:
        fusion.add(uq.predict(part), part["index"])
    expected = fusion.read(torch.arange(300))
    assert (expected.labels == tester.totals["b"].argmax(1)).float().mean() > 0.9
    with np.load(tmp_path / "result" / "b_uncertainty.npz") as saved:
        assert set(saved) == set(expected._fields) - {"probs"}
        assert_close(dict(saved), {key: getattr(expected, key)[inverse].numpy() for key in saved})


def test_the_survey_example_labels_a_tile_and_keeps_its_fields(tmp_path):
    def write(name):
        las, points = laspy.create(point_format=6, file_version="1.4"), 20_000
        las.header.offsets = origin = np.array([770_000.0, 6_270_000, 0])
        xyz, tall = (
            torch.rand(points, 3).numpy() * [120, 120, 0.3],
            torch.rand(points).numpy() < 0.4,
        )
        xyz[tall, 2] += 8 * torch.rand(points).numpy()[tall] ** 2
        las.xyz, las.classification = origin + xyz, np.where(tall, 5, 2)
        las.gps_time = np.arange(points) / 7
        las.write(tmp_path / name)
        return tmp_path / name

    paths = write("labelled.laz"), write("tile.laz"), tmp_path / "out.laz"
    runpy.run_path(str(EXAMPLES.parent / "survey_tile.py"))["main"](*paths)
    source, result = map(laspy.read, paths[1:])
    for name in source.point_format.dimension_names:
        assert np.array_equal(result[name], source[name]), name
    right = np.array(result["label"]) == np.array(source.classification)
    assert (
        right.mean() > 0.8
        and result["confidence"][right].mean() > result["confidence"][~right].mean()
    )
