"""Fit the head on what sphereformer_save.py wrote: `python sphereformer_fit.py FOLDER`.

The saved Linear is the whole model here, so its logits stay a term of the prediction.
"""

import sys
from pathlib import Path

import numpy as np
import torch

import gmm_nig


def load(path):
    with np.load(path) as arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def scans(folder):
    """Each point's features and label, one scan at a time."""
    for scan in map(load, sorted(Path(folder).glob("scan-*.npz"))):
        yield scan["features"].float()[scan["inverse"].long()], scan["labels"]


def main(folder):
    weights = load(Path(folder, "linear.npz"))
    linear = torch.nn.Linear(*reversed(weights["weight"].shape))
    linear.load_state_dict(weights)
    uq = gmm_nig.wrap(linear, ignore_index=255)
    print(uq.fit(scans(folder)))
    torch.save(uq.state_dict(), Path(folder, "head.pt"))
    return uq


if __name__ == "__main__":
    main(*sys.argv[1:])
