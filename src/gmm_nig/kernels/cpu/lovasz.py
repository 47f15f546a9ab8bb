"""The Lovász slopes on a CPU, by a radix sort of only the errors whose slope is not zero."""

import numpy as np
from numba import njit

# A float32 from 0 to 2 ranks like its low 30 bits: three digits of ten.
_DIGIT = 10
_MASK = 2**_DIGIT - 1
_LARGEST = 2 ** (3 * _DIGIT) - 1
# A key is the inverted error, then 32 bits of index, then whether the point is of the class.
_SHIFT = 33


@njit(cache=True, nogil=True, error_model="numpy")
def fill_slopes(bits: np.ndarray, targets: np.ndarray, slopes: np.ndarray) -> None:
    """Write into zeros, (C, N), from the residuals' bits, (C, N), and labels (−1 if ignored)."""
    sizes = np.zeros(len(bits), np.int64)
    floors = np.full(len(bits), _LARGEST, np.int64)
    for i, c in enumerate(targets):
        if c >= 0:
            sizes[c] += 1
            floors[c] = min(floors[c], bits[c, i] & 0x7FFFFFFF)
    keys, spare = np.empty(len(targets), np.int64), np.empty(len(targets), np.int64)
    for c in np.flatnonzero(sizes):
        floor, remaining, count = floors[c], sizes[c], 0
        # No branches on the data here or below: they could not be predicted.
        for i in range(len(targets)):
            error, own = min(bits[c, i] & 0x7FFFFFFF, _LARGEST), targets[i] == c
            keys[np.uint64(count)] = (_LARGEST - error) << _SHIFT | i << 1 | own
            count += own | ((error > floor) & (targets[i] >= 0))
        for rank, key in enumerate(_sort(keys[:count], spare[:count])):
            before = np.float64(remaining + rank)
            rise = remaining - (key & 1) * (2 * remaining + rank + 1)
            slopes[c, np.uint32(key >> 1)] = rise / (before * (before + 1))
            remaining -= key & 1


@njit(cache=True, nogil=True)
def _sort(keys: np.ndarray, spare: np.ndarray) -> np.ndarray:
    starts = np.zeros((3, _MASK + 2), np.uint32)
    for key in keys:
        for place in range(3):
            starts[place, (key >> (_SHIFT + place * _DIGIT) & _MASK) + 1] += 1
    for place in range(3):
        start = starts[place]
        for digit in range(_MASK):
            start[digit + 1] += start[digit]
        for key in keys:
            digit = key >> (_SHIFT + place * _DIGIT) & _MASK
            spare[start[digit]] = key
            start[digit] += 1
        keys, spare = spare, keys
    return keys
