"""Saving state whole, and never over finished work."""

from pathlib import Path
from typing import Any

import torch

from gmm_nig.support.files import replacing

__all__ = ["refuse_existing", "save"]


def save(state: Any, path: Path) -> None:
    with replacing(path) as file:
        torch.save(state, file)


def refuse_existing(*paths: Path) -> None:
    for path in paths:
        if path.exists():
            raise ValueError(f"{path} exists already; write elsewhere, or pass --overwrite")
