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

    Pointcept sums probabilities over fragments and augmentations, and keeps only the labels.
    Here `labels` are a vote of the handle's labels, since the fade can erase a rare class from
    an argmax. Confidence is that label's mean probability, entropy is that of the mean
    probabilities, and novelty is the mean novelty.
    """

    def test(self):
        uq, loader = gmm_nig.replace_classifier(self.model), self.test_loader
        self.test_loader = votes = _Votes(loader, Path(self.cfg.save_path, "result"))

        def vote(model, args, output):
            votes.add(args[0]["index"], uq.last())

        try:
            with self.model.register_forward_hook(vote):
                super().test()
        finally:
            self.test_loader = loader


class _Votes:
    """Stands in for the test loader, so that it knows when a scan's last fragment is done."""

    def __init__(self, loader, folder):
        self.loader, self.folder = loader, folder
        self.batch_size, self.dataset = loader.batch_size, loader.dataset

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        for batch in self.loader:
            scan = dict(batch[0])  # the tester pops its keys
            self.size, self.sums = scan["segment"].size, None
            yield batch
            if self.sums is not None:  # a scan whose labels are on disk is not run again
                self.write(scan)

    def add(self, index, out):
        # Each pass votes for its label, as strongly as it believes it.
        votes = torch.zeros_like(out.probs).scatter(
            1, out.labels[:, None], out.confidence[:, None]
        )
        rows = torch.column_stack([votes, out.probs, out.novelty, torch.ones_like(out.novelty)])
        if self.sums is None:
            self.sums = rows.new_zeros(self.size, rows.shape[1])
        self.sums.index_add_(0, index, rows)

    def write(self, scan):
        mean = (self.sums[:, :-1] / self.sums[:, -1:]).cpu()
        if "origin_segment" in scan:
            mean = mean[scan["inverse"]]
        votes, probs = mean[:, :-1].chunk(2, 1)
        labels = votes.argmax(1)
        np.savez(
            self.folder / f"{scan['name']}_uncertainty.npz",
            labels=labels.numpy(),
            confidence=probs.gather(1, labels[:, None])[:, 0].numpy(),
            entropy=gmm_nig.entropy(probs).numpy(),
            novelty=mean[:, -1].numpy(),
        )


def _step(model, batch):
    device = next(model.parameters()).device
    model({k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.items()})
    return batch["segment"]
