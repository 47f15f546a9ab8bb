"""Short names that change whenever some files' contents do."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gmm_nig.lidar.datasets import Scan

__all__ = ["digest", "fingerprint", "hash_files", "source_fingerprint"]

_PACKAGE = Path(__file__).parents[1]


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:10]


def hash_files(paths: Iterable[Path]) -> list[str]:
    """A hash of each file's contents. Saved models hold these, so the formula must not change."""
    paths = tqdm(list(paths), "hash", disable=None, leave=False, delay=1)
    return [hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in paths]


def fingerprint(scans: Sequence[Scan], hashes: Sequence[str] = ()) -> str:
    """Changes with any byte of the scans or their labels, and not when the dataset is moved.

    Arguments:
        hashes: Those of the scans' files, if they are known already.
    """
    names = [(scan.name, scan.intensity_scale) for scan in scans]
    labels = hash_files(scan.label_path for scan in scans if scan.label_path)
    return digest(names, hashes or hash_files(scan.path for scan in scans), labels)


@cache
def source_fingerprint() -> str:
    """Changes with the package's code."""
    return digest(hash_files(sorted(_PACKAGE.rglob("*.py"))))
