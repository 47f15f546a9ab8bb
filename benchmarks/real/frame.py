"""The form in which every data set hands out its scans and images."""

from typing import NamedTuple

from torch import Tensor


class Frame(NamedTuple):
    """One labelled input.

    Attributes:
        input: A normalised range image (5, H, W), or RGB from 0 to 255 (3, H, W).
        labels: Classes, (H, W).
        place: Frames of one place are near copies: never split a place.
        raw: The data set's own ids, (H, W), where it has them.
    """

    input: Tensor
    labels: Tensor
    place: str
    raw: Tensor | None = None
