"""The products of up to three copies of a feature's tensors that are again tensors of the degrees 0 to 2."""

from functools import cache
from itertools import accumulate, combinations_with_replacement

import numpy as np
import torch
from torch import Tensor

from unified.slots.harmonics import (
    as_tensor,
    can_couple,
    clebsch_gordan,
    components_of,
)

_PAIRS = [
    (a, b, c)
    for b in range(3)
    for a in range(b + 1)
    for c in range(b - a, a + b + 1)
    if a != b or c % 2 == 0  # The other products of a tensor with itself vanish.
]
"""The degrees of two factors and of their product, in the order of the higher factor."""
_PAIR_STARTS = [0, *accumulate(2 * c + 1 for _, _, c in _PAIRS)]
_USABLE_PAIRS = [sum(2 * c + 1 for _, b, c in _PAIRS if b <= third) for third in range(3)]
"""For each degree of a third factor, how many leading components of the pairs have no higher factor."""


@cache
def list_paths(degree: int) -> list[tuple[int, ...]]:
    """Lists the ways to a result of this degree, by the degrees (a), (a, b) or (a, b, their product, third factor)."""
    doubles = [(a, b) for a, b in combinations_with_replacement(range(3), 2) if (a, b, degree) in _PAIRS]
    triples = [
        (a, b, c, third)
        for a, b, third in combinations_with_replacement(range(3), 3)
        for c in range(5)
        if (a, b, c) in _PAIRS and can_couple(c, third, degree) and (a + b + third + degree) % 2 == 0
    ]
    return [(degree,), *(pair for pair in doubles if (sum(pair) + degree) % 2 == 0), *triples]


def compute_symmetric_powers(tensors: Tensor) -> list[Tensor]:
    """Maps [rows, 9, width] to [rows, components, paths, width] for each degree, with the paths of `list_paths`."""
    rows, _, width = tensors.shape
    singles = tensors.transpose(0, 1).flatten(1)  # With the components first, each table is one matrix product.
    pairs = as_tensor(_tabulate_pairs(), singles).flatten(1) @ (singles[:, None] * singles).flatten(0, 1)
    monomials = [singles, pairs]
    for third, usable in enumerate(_USABLE_PAIRS):
        monomials.append((pairs[:usable, None] * singles[components_of(third)]).flatten(0, 1))
    results = as_tensor(_tabulate_paths(), singles) @ torch.cat(monomials)
    results = results.unflatten(1, (rows, width)).transpose(0, 1)
    shapes = [(2 * degree + 1, len(list_paths(degree))) for degree in range(3)]
    blocks = results.split([size * count for size, count in shapes], 1)
    return [block.unflatten(1, shape) for block, shape in zip(blocks, shapes, strict=True)]


def _components_of_pair(a: int, b: int, c: int) -> slice:
    position = _PAIRS.index((a, b, c))
    return slice(_PAIR_STARTS[position], _PAIR_STARTS[position + 1])


@cache
def _tabulate_pairs() -> np.ndarray:
    table = np.zeros((_PAIR_STARTS[-1], 9, 9))
    for a, b, c in _PAIRS:
        coefficients = clebsch_gordan(a, b, c).transpose(2, 0, 1)
        table[_components_of_pair(a, b, c), components_of(a), components_of(b)] = coefficients
    return table


@cache
def _tabulate_paths() -> np.ndarray:
    """Returns the matrix that takes the monomials of `compute_symmetric_powers` to its results."""
    blocks = []
    for degree in range(3):
        size = 2 * degree + 1
        paths = list_paths(degree)
        singles = np.zeros((size, len(paths), 9))
        doubles = np.zeros((size, len(paths), _PAIR_STARTS[-1]))
        triples = [np.zeros((size, len(paths), usable, 2 * third + 1)) for third, usable in enumerate(_USABLE_PAIRS)]
        for number, path in enumerate(paths):
            if len(path) == 1:
                singles[:, number, components_of(degree)] = np.eye(size)
            elif len(path) == 2:
                doubles[:, number, _components_of_pair(path[0], path[1], degree)] = np.eye(size)
            else:
                a, b, c, third = path
                coefficients = clebsch_gordan(c, third, degree).transpose(2, 0, 1)
                triples[third][:, number, _components_of_pair(a, b, c)] = coefficients
        blocks.append(np.concatenate([part.reshape(size * len(paths), -1) for part in (singles, doubles, *triples)], 1))
    return np.concatenate(blocks)
