"""Progress for a log file, where bars are not drawn."""

import sys

from tqdm import tqdm

__all__ = ["announce"]


def announce(text: str) -> None:
    """Print a line to standard error, above any bar."""
    tqdm.write(text, sys.stderr)
