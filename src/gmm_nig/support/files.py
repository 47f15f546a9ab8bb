"""Writing so that a process killed at any moment leaves the old file or the new, never a part."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

__all__ = ["replacing"]


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of path once it is complete.

    As with ``open``, an existing file keeps its mode, and a symbolic link is written through.
    """
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"Expected a file to write, received the folder or device {path}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")  # every rank may write
    try:
        with partial.open("w+b") as file:  # some writers read their header back
            if path.exists():
                shutil.copymode(path, partial)  # first, so that private content stays private
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
