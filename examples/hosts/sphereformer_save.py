"""Save a classifier's input from an environment that is too old for gmm-nig.

Copy this file beside SphereFormer's train.py. It needs only Python 3.7, torch 1.8 and NumPy.
"""

from pathlib import Path

import numpy as np


class FeatureSaver:
    """Watches the final Linear. Call it after each forward pass, with one scan a batch."""

    def __init__(self, linear, folder):
        self.folder, self.count = Path(folder), 0
        self.folder.mkdir(parents=True)  # refuses to mix two models' features
        weights = {name: value.cpu().numpy() for name, value in linear.state_dict().items()}
        np.savez(self.folder / "linear.npz", **weights)
        linear.register_forward_hook(self.keep)

    def keep(self, linear, inputs, output):
        self.features = inputs[0].detach()

    def __call__(self, labels, inverse):
        """Write the voxels' features, (V, D), with each point's label and voxel, (N,)."""
        np.savez(
            self.folder / f"scan-{self.count:06d}.npz",
            features=self.features.cpu().numpy(),
            labels=labels.cpu().short().numpy(),
            inverse=inverse.cpu().int().numpy(),
        )
        self.count += 1
