"""Runs of consecutive numbers, such as a node's edges or a graph's nodes."""

from collections.abc import Sequence

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def expand_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The members of every run, one run after another."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def span_lengths(spans: np.ndarray) -> np.ndarray:
    """Of runs that are given as rows of the first number and the one after the last."""
    return spans[:, 1] - spans[:, 0]


def expand_spans(spans: np.ndarray) -> np.ndarray:
    return expand_ranges(spans[:, 0], span_lengths(spans))


def segment_sums(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The sum of each run of the values, in float64."""
    return np.bincount(np.repeat(np.arange(len(lengths)), lengths), values, len(lengths)).astype(np.float64)


def isin_sorted(numbers: np.ndarray, rising: np.ndarray) -> np.ndarray:
    """Whether each number is in the rising array, which may be far longer and is not read whole."""
    return np.searchsorted(rising, numbers, "right") > np.searchsorted(rising, numbers)


def find_segment(bounds: Sequence[int] | np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return np.searchsorted(bounds, numbers, side="right") - 1
