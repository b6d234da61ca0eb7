"""Runs of consecutive numbers, such as a node's edges or a graph's nodes."""

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def expand(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The members of every run, one run after another."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def lengths_of(spans: np.ndarray) -> np.ndarray:
    """Of runs that are given as rows of the first number and the one after the last."""
    return spans[:, 1] - spans[:, 0]


def members_of(spans: np.ndarray) -> np.ndarray:
    return expand(spans[:, 0], lengths_of(spans))


def sums_of(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The sum of each run of the values, in float64."""
    return np.bincount(np.repeat(np.arange(len(lengths)), lengths), values, len(lengths)).astype(np.float64)


def among(numbers: np.ndarray, rising: np.ndarray) -> np.ndarray:
    """Whether each number is in the rising array, which may be far longer and is not read whole."""
    return np.searchsorted(rising, numbers, "right") > np.searchsorted(rising, numbers)
