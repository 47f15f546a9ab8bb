from dataclasses import replace

import pytest

from gmm_nig.lidar.config import Config, Hardware
from gmm_nig.lidar.datasets import find_scans
from gmm_nig.lidar.runs import Workspace
from gmm_nig.lidar.simulate import write_simulated


@pytest.fixture(scope="session")
def streets(tmp_path_factory):
    """Nine small simulated scans, as sequences 00 to 08. Tests that change files copy them."""
    root = tmp_path_factory.mktemp("streets")
    write_simulated(root, 9, columns=64)
    return root


@pytest.fixture(scope="session")
def workspace(streets, tmp_path_factory):
    training, held_out = find_scans(streets, "00,01,02,03,04"), find_scans(streets, "05,06,07")
    hardware = Hardware("cpu", logger="none")
    return Workspace(tmp_path_factory.mktemp("runs"), training, held_out, hardware)


@pytest.fixture(scope="session")
def tiny():
    return Config(25, "softmax", "small", batch_size=2, width=64, crop=32)


@pytest.fixture(scope="session")
def segmenter(workspace, tiny):
    workspace.train([tiny])
    return workspace.finish(tiny)


@pytest.fixture(scope="session")
def wrapped(workspace, tiny, segmenter):
    return workspace.finish(replace(tiny, method="wrap"))
