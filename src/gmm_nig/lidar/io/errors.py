"""Errors about a file. A reader's message goes on from the file's name, which `naming` adds."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

__all__ = ["check_count", "naming", "parsing"]


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path} {error}") from error.__cause__


@contextmanager
def parsing(kind: str) -> Iterator[None]:
    """The parsing libraries have no error type of their own for a bad file."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise ValueError(
            f"is a truncated or malformed {kind} file ({type(error).__name__}: {cause}); "
            "copy or export it again"
        ) from error


def check_count(count: int, limit: int | None) -> None:
    if limit is not None and count > limit:
        raise ValueError(f"has {count:,} points or more, above the limit of {limit:,}; split it")
