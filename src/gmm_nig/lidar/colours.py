"""Colours for classes that were given none."""

import colorsys

__all__ = ["GREY", "colour_of"]

GREY = "#bbbbbb"


def colour_of(label: int) -> str:
    """As "#rrggbb". Steps of the golden ratio keep the hues of nearby labels apart."""
    rgb = colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.75, 0.95 - 0.2 * (label % 3))
    return "#" + bytes(round(255 * part) for part in rgb).hex()
