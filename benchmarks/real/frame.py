"""The form in which every data set hands out its scans and images."""

from typing import NamedTuple

from torch import Tensor


class Frame(NamedTuple):
    """One labelled input.

    Attributes:
        input: A normalised range image (5, H, W), RGB from 0 to 255 (3, H, W), or points as a
            dict of `coord` (N, 3) and `feat` (N, F).
        labels: Classes, (H, W); for points (N,), with −1 for ignored.
        place: Frames of one place are near copies: never split a place.
        raw: The data set's own ids, shaped as the labels, where it has them.
        name: What tells it from the other frames of its data set.
    """

    input: Tensor | dict[str, Tensor]
    labels: Tensor
    place: str
    raw: Tensor | None = None
    name: int | None = None
