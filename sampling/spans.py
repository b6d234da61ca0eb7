"""Arithmetic on consecutive numbers, such as a node's in-edges or a graph's nodes.

A *span* is a row `[start, stop]`, with the stop left out as in `range`. *Segments* are spans that follow each other
with no gap, so that their lengths or their offsets describe them.
"""

from collections.abc import Sequence

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Returns where each segment of these lengths starts, and then where the last one stops."""
    offsets = np.empty(len(lengths) + 1, np.int64)
    offsets[0] = 0
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def expand_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the concatenation of `arange(start, start + length)` for every start and length."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def span_lengths(spans: np.ndarray) -> np.ndarray:
    return spans[:, 1] - spans[:, 0]


def expand_spans(spans: np.ndarray) -> np.ndarray:
    """Returns all the numbers in the spans: `[[2, 4], [7, 8]]` gives `[2, 3, 7]`."""
    return expand_ranges(spans[:, 0], span_lengths(spans))


def segment_sums(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the sum of each segment of the values, in float64."""
    segment_of_value = np.repeat(np.arange(len(lengths)), lengths)
    return np.bincount(segment_of_value, values, len(lengths)).astype(np.float64)


def segment_cumsum(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the cumulative sum of the rows in float64, starting afresh with each segment."""
    totals = np.concatenate([np.zeros((1, *values.shape[1:])), np.cumsum(values, 0, np.float64)])
    return totals[1:] - np.repeat(totals[offsets_of(lengths)[:-1]], lengths, 0)


def find_segment(offsets: Sequence[int] | np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Returns the index of the segment that holds each number. Given a table's `bounds`, that is each row's part."""
    return np.searchsorted(offsets, numbers, side="right") - 1


def stable_order(groups: np.ndarray, num_groups: int) -> np.ndarray:
    """Returns the order that sorts some group numbers and keeps ties in place. NumPy sorts 16 bits in linear time."""
    return np.argsort(groups.astype(np.min_scalar_type(num_groups)), kind="stable")


def isin_sorted(numbers: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Returns whether each number is in the sorted array, which may be far longer and is not read whole."""
    return np.searchsorted(sorted_values, numbers, "right") > np.searchsorted(sorted_values, numbers)


def slice_between(sorted_values: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Returns those of the sorted values that lie in [start, stop), as a view."""
    first, last = np.searchsorted(sorted_values, [start, stop])
    return sorted_values[first:last]
