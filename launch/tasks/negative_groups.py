"""Groups a batch's edges by the negatives of one end. A hundred node types can make thousands of pairs of types."""

from typing import Any, NamedTuple

import numpy as np
import scipy  # It loads `sparse` on first use.
from torch import Tensor

from sampling.batch import Pairs
from sampling.examples.edges import PooledPairs
from sampling.spans import expand_ranges, offsets_of


class NegativeGroup(NamedTuple):
    """Edges that one product sets against their negatives. Its other fields are those of `Pairs`, for one end."""

    examples: np.ndarray
    """Their positions among this rank's examples."""
    negatives: Tensor
    excluded: Any
    history: Tensor | None

    def take(self, rows: slice) -> "NegativeGroup":
        return NegativeGroup(
            self.examples[rows],
            self.negatives[rows] if len(self.negatives) > 1 else self.negatives,
            None if self.excluded is None else self.excluded[rows],
            None if self.history is None else self.history[rows],
        )


def group_by_negatives(all_pairs: list[Pairs], end: int) -> list[NegativeGroup]:
    """Returns a group for each node type where negatives follow from that, and otherwise for each of the pairs."""
    members: dict[str | int, list[int]] = {}
    for position, pairs in enumerate(all_pairs):
        members.setdefault(pairs.ntypes[end] if isinstance(pairs, PooledPairs) else position, []).append(position)
    sizes = np.array([len(pairs.relations) for pairs in all_pairs])
    offsets = offsets_of(sizes)
    groups = []
    for positions in members.values():
        first = all_pairs[positions[0]]
        excluded = first.excluded[end] if first.excluded else None
        if excluded is not None and len(positions) > 1:
            excluded = scipy.sparse.vstack([all_pairs[position].excluded[end] for position in positions], "csr")
        history = first.negative_history[end] if first.negative_history else None
        examples = expand_ranges(offsets[positions], sizes[positions])
        groups.append(NegativeGroup(examples, first.negatives[end], excluded, history))
    return groups
