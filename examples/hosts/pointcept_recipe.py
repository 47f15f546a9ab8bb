"""A segmentor, a tester and a calibration hook for Pointcept.

Copy this file to `pointcept/gmm_nig_recipe.py`, and add `import pointcept.gmm_nig_recipe` to
`tools/train.py` and `tools/test.py`. A config's `custom_imports` would reach only the launcher,
and not the process of each GPU.
"""

from pathlib import Path

import numpy as np
import torch
from pointcept.engines.hooks.builder import HOOKS
from pointcept.engines.hooks.default import HookBase
from pointcept.engines.test import TESTERS, SemSegTester
from pointcept.models.builder import MODELS
from pointcept.models.default import DefaultSegmentorV2

import gmm_nig


@MODELS.register_module()
class GMMNIGSegmentor(DefaultSegmentorV2):
    """Trains with the config's own criteria. Every training pass updates the head."""

    def __init__(self, ignore_index=-1, **kwargs):
        super().__init__(**kwargs)
        gmm_nig.replace_classifier(self, "seg_head", ignore_index=ignore_index, labels="segment")


@HOOKS.register_module()
class GMMNIGCalibrator(HookBase):
    """Calibrates on the validation scans. List it between SemSegEvaluator and CheckpointSaver.

    There the validation scores do not see it, and every checkpoint holds it. A calibration after
    training would be lost, because PreciseEvaluator reloads the best checkpoint.
    """

    def __init__(self, max_batches=None):
        self.max_batches = max_batches

    def after_epoch(self):
        uq = gmm_nig.replace_classifier(self.trainer.model)  # a handle for the head that is there
        uq.calibrate(self.trainer.val_loader, _step, self.max_batches)


@TESTERS.register_module()
class GMMNIGTester(SemSegTester):
    """Writes `result/NAME_uncertainty.npz` beside each `NAME_pred.npy`, from the same passes.

    Pointcept sums probabilities over fragments and augmentations, and keeps only the labels. Here
    a `Fusion` joins them, and the file holds every field of its prediction but `probs`.
    """

    def test(self):
        uq, loader = gmm_nig.replace_classifier(self.model), self.test_loader
        self.test_loader = scans = _Scans(loader, Path(self.cfg.save_path, "result"))

        def add(model, args, output):
            scans.fusion.add(uq.last(), args[0]["index"])

        try:
            with self.model.register_forward_hook(add):
                super().test()
        finally:
            self.test_loader = loader


class _Scans:
    """Stands in for the test loader, so that it knows when a scan's last fragment is done."""

    def __init__(self, loader, folder):
        self.loader, self.folder = loader, folder
        self.batch_size, self.dataset = loader.batch_size, loader.dataset

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        for batch in self.loader:
            scan, self.fusion = dict(batch[0]), gmm_nig.Fusion()  # the tester pops its keys
            yield batch
            if len(self.fusion):  # a scan whose labels are on disk is not run again
                own = np.arange(scan["segment"].size)
                out = self.fusion.read(scan["inverse"] if "origin_segment" in scan else own).cpu()
                fields = {name: v.numpy() for name, v in out._asdict().items() if name != "probs"}
                np.savez(self.folder / f"{scan['name']}_uncertainty.npz", **fields)


def _step(model, batch):
    device = next(model.parameters()).device
    model({k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.items()})
    return batch["segment"]
