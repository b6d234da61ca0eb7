"""All the relations of a block as one `Adjacency`, whose size follows its edges however many relations there are.

A *list* is one destination's in-edges in one relation. A bundle's rows are the lists that have any edges in the whole
graph, relation after relation and then by destination. So a mean or a softmax over a row of `Bundle.edges` is one over
a node's neighbours in one relation.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from unified.graph.adjacency import Adjacency, offsets_of

RelationKey = tuple[str, str, str]
"""Source type, relation, destination type."""


class RelationTable:
    """What all the bundles of one graph share: its relations, in the order of its `Schema`."""

    def __init__(self, keys: Sequence[RelationKey], has_weights: Sequence[bool]) -> None:
        self.keys = tuple(keys)
        self.has_weights = tuple(has_weights)
        """Where only some relations have weights, a bundle gives the edges of the others the weight 1."""
        self.positions = {key: position for position, key in enumerate(self.keys)}


@dataclass(eq=False)
class Bundle(Mapping[RelationKey, Adjacency]):
    """Stands in for `Graph.relations`. As a mapping it gives each relation by itself, at a cost in destinations."""

    table: RelationTable
    num_src: dict[str, int]
    num_dst: dict[str, int]
    """The rows by node type, in the order in which they are numbered through. It has the relations into `num_dst`."""
    edges: Adjacency
    """Its destinations are the lists. Its sources are numbered through the types."""
    targets: Tensor
    """[lists]: each list's destination, numbered through the types."""
    first_lists: np.ndarray
    first_edges: np.ndarray
    """These two are on the host, [relations + 1]: where each relation of the table starts, and where the last stops."""
    _unbundled: dict[RelationKey, Adjacency] = field(default_factory=dict, init=False, repr=False)

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    @cached_property
    def first_sources(self) -> dict[str, int]:
        """The number of each type's first source."""
        return _number_through(self.num_src)

    @cached_property
    def first_destinations(self) -> dict[str, int]:
        """The number of each type's first destination."""
        return _number_through(self.num_dst)

    @cached_property
    def _keys(self) -> list[RelationKey]:
        return [key for key in self.table.keys if key[2] in self.num_dst]

    def __iter__(self) -> Iterator[RelationKey]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self.table.positions and key[2] in self.num_dst  # type: ignore[index]

    def __getitem__(self, key: RelationKey) -> Adjacency:
        if key not in self:
            raise KeyError(key)
        if key not in self._unbundled:
            self._unbundled[key] = self._unbundle(key)
        return self._unbundled[key]

    def _unbundle(self, key: RelationKey) -> Adjacency:
        """Returns one relation, with a row for every destination of its type."""
        src_type, _, dst_type = key
        position = self.table.positions[key]
        lists = slice(*self.first_lists[position : position + 2].tolist())
        own_edges = slice(*self.first_edges[position : position + 2].tolist())
        rows = self.targets[lists] - self.first_destinations[dst_type]

        def spread(values: Tensor) -> Tensor:
            return values.new_zeros(self.num_dst[dst_type]).index_put((rows,), values)

        edges = self.edges
        data = {name: values[own_edges] for name, values in edges.data.items()}
        if not self.table.has_weights[position]:
            data.pop("weight", None)
        return Adjacency(
            offsets=offsets_of(spread(edges.offsets[lists.start : lists.stop + 1].diff())),
            sources=edges.sources[own_edges] - self.first_sources[src_type],
            num_src=self.num_src[src_type],
            in_degree=spread(edges.in_degree[lists]),
            looped=spread(edges.looped[lists]),
            inverse_probability=None if edges.inverse_probability is None else spread(edges.inverse_probability[lists]),
            data=data,
            totals=spread(edges.counts[lists]),
        )

    @cached_property
    def relations(self) -> Tensor:
        """[lists]: each list's position in the table."""
        return torch.from_numpy(np.arange(len(self.table.keys)).repeat(np.diff(self.first_lists))).to(
            self.targets.device
        )

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Bundle":
        return replace(self, edges=self.edges.moved(move), targets=move(self.targets))


def _number_through(counts: Mapping[str, int]) -> dict[str, int]:
    return dict(zip(counts, np.cumsum([0, *counts.values()]).tolist(), strict=False))
