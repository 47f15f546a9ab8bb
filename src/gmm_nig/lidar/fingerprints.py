"""Short names that change whenever some scans' contents, or this package's code, do."""

import hashlib
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from tqdm import tqdm

from gmm_nig.lidar.config import digest
from gmm_nig.lidar.datasets import Scan

__all__ = ["fingerprint", "hash_files", "source_fingerprint"]

_DIGITS = 16
_CLOCK_STEP = 2 * 10**9  # ns; a file changed this lately could change again with the same times
_PACKAGE = Path(__file__).parents[1]
# The modules of this folder that no network's weights depend on; nor do they on `report`.
_AFTER_TRAINING = {
    "__main__", "cli", "clouds", "coverage", "demo", "evaluation", "knn", "options",
    "segmenter", "shifts", "simulate", "tables", "writers",
}  # fmt: skip


def fingerprint(scans: Sequence[Scan], memo: Path | None = None) -> str:
    """Changes with any byte of the scans or their labels, and not when the dataset is moved."""
    files = [path for scan in scans for path in (scan.path, scan.label_path) if path]
    return digest([(scan.name, scan.intensity_scale) for scan in scans], hash_files(files, memo))


def hash_files(paths: Iterable[Path], memo: Path | None = None) -> list[str]:
    """A hash of each file's contents.

    Arguments:
        memo: A file of earlier results. As in git's index, a file is read again only if its size
            or times have changed, and its change time cannot be set back.
    """
    lines = memo.read_text(errors="replace").splitlines() if memo and memo.exists() else []
    known = {line[:_DIGITS]: line[_DIGITS:] for line in lines if len(line) == 2 * _DIGITS}
    files = [(path, *_stamp(path)) for path in paths]
    unread = [file for file in files if file[1] not in known]
    with ThreadPoolExecutor(4) as pool:
        hashes = pool.map(lambda file: _hash(file[0].read_bytes()), unread)
        hashes = tqdm(hashes, "fingerprint", len(unread), disable=None, leave=False, delay=1)
        known.update({stamp: value for (_, stamp, _), value in zip(unread, hashes, strict=True)})
    if memo and (new := [f"{stamp}{known[stamp]}\n" for _, stamp, settled in unread if settled]):
        memo.parent.mkdir(parents=True, exist_ok=True)
        with memo.open("a") as file:  # appended, since several processes may be here at once
            file.writelines(new)
    return [known[stamp] for _, stamp, _ in files]


@cache
def source_fingerprint(training_only: bool = False) -> str:
    """Changes with the package's code, or with the part of it that training can reach."""
    here = _PACKAGE / "lidar"
    files = [
        path
        for path in sorted(_PACKAGE.rglob("*.py"))
        if not (training_only and path.parent == here and path.stem in _AFTER_TRAINING)
        and not (training_only and path.parent == _PACKAGE / "report")
    ]
    return digest([_hash(path.read_text("utf-8").encode()) for path in files])


def _stamp(path: Path) -> tuple[str, bool]:
    """What identifies this version of the file, and whether a later one must differ in it."""
    stat = path.stat()
    stamp = ascii((str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return _hash(stamp.encode()), time.time_ns() - stat.st_ctime_ns > _CLOCK_STEP


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGITS]
