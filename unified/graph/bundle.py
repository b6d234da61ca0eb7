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

from unified.graph.adjacency import GATE, Adjacency, offsets_of
from unified.graph.indexing import sum_by_index, upload

RelationKey = tuple[str, str, str]
"""Source type, relation, destination type."""


class RelationTable:
    """What all the bundles of one graph share: its relations, in the order of its `Schema`."""

    def __init__(self, keys: Sequence[RelationKey], has_weights: Sequence[bool]) -> None:
        self.keys = tuple(keys)
        self.has_weights = tuple(has_weights)
        """Where only some relations have weights, a bundle gives the edges of the others the weight 1."""
        self.positions = {key: position for position, key in enumerate(self.keys)}
        self._extended: dict[tuple[RelationKey, ...], RelationTable] = {}

    def extend(self, keys: tuple[RelationKey, ...]) -> "RelationTable":
        """Returns a table that has these further relations, without weights, at its end."""
        if keys not in self._extended:
            self._extended[keys] = RelationTable(self.keys + keys, self.has_weights + (False,) * len(keys))
        return self._extended[keys]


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
        return key in self.table.positions and key[2] in self.num_dst

    def __getitem__(self, key: RelationKey) -> Adjacency:
        if key not in self:
            raise KeyError(key)
        if key not in self._unbundled:
            self._unbundled[key] = self._unbundle(key)
        return self._unbundled[key]

    def lists_of(self, position: int) -> slice:
        """Returns the lists of the relation at this position of the table."""
        return slice(*self.first_lists[position : position + 2].tolist())

    def select_lists(self, position: int) -> Adjacency:
        """Returns one relation, with a row for each of its lists. Its sources are numbered within their type."""
        src_type = self.table.keys[position][0]
        lists = self.lists_of(position)
        own_edges = slice(*self.first_edges[position : position + 2].tolist())
        edges = self.edges
        data = {name: values[own_edges] for name, values in edges.data.items()}
        if not self.table.has_weights[position]:
            data.pop("weight", None)
        return Adjacency(
            offsets=edges.offsets[lists.start : lists.stop + 1] - own_edges.start,
            sources=edges.sources[own_edges] - self.first_sources.get(src_type, 0),
            num_src=self.num_src.get(src_type, 0),
            in_degree=edges.in_degree[lists],
            looped=edges.looped[lists],
            inverse_probability=_select(edges.inverse_probability, lists),
            data=data,
            edge_inverse_probability=_select(edges.edge_inverse_probability, own_edges),
            totals=edges.counts[lists],
        )

    def _unbundle(self, key: RelationKey) -> Adjacency:
        """Returns one relation, with a row for every destination of its type."""
        dst_type = key[2]
        position = self.table.positions[key]
        rows = self.targets[self.lists_of(position)] - self.first_destinations[dst_type]

        def spread(values: Tensor) -> Tensor:
            return values.new_zeros(self.num_dst[dst_type]).index_put((rows,), values)

        edges = self.select_lists(position)
        return replace(
            edges,
            offsets=offsets_of(spread(edges.offsets.diff())),
            in_degree=spread(edges.in_degree),
            looped=spread(edges.looped),
            inverse_probability=None if edges.inverse_probability is None else spread(edges.inverse_probability),
            totals=spread(edges.counts),
        )

    @cached_property
    def relations(self) -> Tensor:
        """[lists]: each list's position in the table."""
        positions = np.arange(len(self.table.keys)).repeat(np.diff(self.first_lists))
        return upload(torch.from_numpy(positions), self.targets.device)

    def sum_degrees(self, ntype: str, weighted: bool) -> Tensor:
        """Returns the in-degree in the whole graph, over all relations, of one type's destinations."""

        def sum_by_type() -> dict[str, Tensor]:
            degrees = self.edges.in_degree if weighted else self.edges.counts
            counts = list(self.num_dst.values())
            return dict(zip(self.num_dst, sum_by_index(degrees, self.targets, sum(counts)).split(counts), strict=True))

        return self.edges.cached(("degrees by type", weighted), sum_by_type)[ntype]

    def without_edges(self, counts: Mapping[str, int]) -> "Bundle":
        """Returns a bundle of the same relations with no edges, whose sources and destinations are these `counts`."""
        none = self.targets[:0]
        starts = np.zeros_like(self.first_lists)
        edges = Adjacency.of(none, none, sum(counts.values()), 0)
        return Bundle(self.table, dict(counts), dict(counts), edges, none, starts, starts)

    def with_loops(self, keys: tuple[RelationKey, ...], feature_width: int) -> "Bundle":
        """Returns a bundle with these further relations, each of which is `Adjacency.of_loops` for one node type."""
        edges = self.edges
        device = self.targets.device
        counts = np.array([self.num_dst.get(key[2], 0) for key in keys])
        first_loops = counts.cumsum()

        def number_loops(firsts: Mapping[str, int]) -> Tensor:
            shifts = np.array([firsts.get(key[2], 0) for key in keys]) - first_loops + counts
            return upload(torch.from_numpy(np.arange(first_loops[-1]) + shifts.repeat(counts)), device)

        loops = Adjacency.of_loops(edges.num_src, int(first_loops[-1]), 0, device)
        num_loops = len(loops.sources)

        def pad(values: Tensor, count: int, value: float) -> Tensor:
            return torch.cat([values, values.new_full((count, *values.shape[1:]), value)])

        def pad_ones(values: Tensor | None, count: int) -> Tensor | None:
            return None if values is None else pad(values, count, 1)

        data = edges.data
        if feature_width == 1 and "feat" not in data and "weight" in data:  # A loop has the weight 1 and the feature 0.
            data = data | {"feat": data["weight"][:, None]}
        joined = Adjacency(
            offsets=torch.cat([edges.offsets, loops.offsets[1:] + len(edges.sources)]),
            sources=torch.cat([edges.sources, number_loops(self.first_sources)[:num_loops]]),
            num_src=edges.num_src,
            in_degree=pad(edges.in_degree, loops.num_dst, 1),
            looped=pad(edges.looped, loops.num_dst, 1),
            inverse_probability=pad_ones(edges.inverse_probability, loops.num_dst),
            data={name: pad(values, num_loops, name in ("weight", GATE)) for name, values in data.items()},
            edge_inverse_probability=pad_ones(edges.edge_inverse_probability, num_loops),
            totals=pad(edges.counts, loops.num_dst, 1),
        )
        return replace(
            self,
            table=self.table.extend(keys),
            edges=joined,
            targets=torch.cat([self.targets, number_loops(self.first_destinations)]),
            first_lists=np.append(self.first_lists, edges.num_dst + first_loops),
            first_edges=np.append(self.first_edges, len(edges.sources) + first_loops.clip(max=num_loops)),
        )

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Bundle":
        return replace(self, edges=self.edges.moved(move), targets=move(self.targets))


def _select(values: Tensor | None, rows: slice) -> Tensor | None:
    return None if values is None else values[rows]


def _number_through(counts: Mapping[str, int]) -> dict[str, int]:
    return dict(zip(counts, np.cumsum([0, *counts.values()]).tolist(), strict=False))
