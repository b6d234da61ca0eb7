"""Linear operators on the ordered pairs of a graph's nodes."""

from collections.abc import Iterator
from itertools import product
from typing import Literal

import torch
from torch import Tensor

from unified.graph.adjacency import Adjacency, expand_runs
from unified.graph.indexing import gather_rows, sum_by_index
from unified.slots.domain.lifted import require_few
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.propagation.base import Propagation, Weights
from unified.slots.registry import filling

_MAPS = (
    ("pair", "in place"),
    ("pair", "transposed"),
    *product(("diagonal", "row", "column"), ("on the diagonal", "along rows", "along columns")),
    *product(("trace", "all"), ("on the diagonal", "along rows")),
)
"""What each equivariant map reads, and where it writes that."""


@filling("propagation", "pair_adjacency")
class PairAdjacency(Propagation):
    """The pair (i, j) gets the sum of the pairs in which a neighbour replaces its `first` or its `second` node.

    With `along: diagonal` it gets (j, j) alone.
    """

    fixed = linear = True
    requires = {"domain": "ordered_pairs"}

    def __init__(self, shape: Shape, *, along: Literal["first", "second", "diagonal"] = "second") -> None:
        super().__init__(shape)
        self.along = along

    def support(self, incoming: IncomingEdges) -> Adjacency:
        lifted = incoming.graph.lifted
        i, j = lifted["ends"]
        edges = lifted["edges"]
        row_of = lifted["row_of"]

        def build() -> Adjacency:
            if self.along == "diagonal":
                return Adjacency.of(row_of(j, j), torch.arange(len(j), device=j.device), len(j), len(j))
            replaced = i if self.along == "first" else j
            degrees = edges.offsets.diff()[replaced]
            require_few(degrees.sum(), "links between pairs")
            pair, edge = expand_runs(edges.offsets[replaced], degrees)
            neighbours = edges.sources[edge]
            sources = row_of(neighbours, j[pair]) if self.along == "first" else row_of(i[pair], neighbours)
            weight = edges.data["weight"][edge] if "weight" in edges.data else None
            return Adjacency.of(sources, pair, len(j), len(j), weight=weight)

        return incoming.edges.cached(self.along, build)

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        return Weights(incoming.edges.data.get("weight")).apply(incoming.edges, values)


@filling("propagation", "equivariant_maps")
class EquivariantMaps(Propagation):
    """A basis of the linear maps of matrices that commute with relabelling, with means in place of sums.

    These are the identity and the transpose; the diagonal, the rows' means and the columns' means, each written on the
    diagonal, along rows or along columns; and the mean of the diagonal or of all, each on the diagonal or everywhere.
    """

    fixed = linear = separate = global_support = True
    offers = frozenset({"equivariant_maps"})
    requires = {"domain": "ordered_pairs", "channels": "equivariant_maps"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)

    def runs(self, incoming: IncomingEdges, values: Tensor) -> Iterator[Tensor]:
        lifted = incoming.graph.lifted
        i, j = lifted["ends"]
        segments = lifted["segments"]
        sizes = segments.sizes[segments.index][:, None, None]
        nodes = torch.arange(len(sizes), device=i.device)
        diagonal = lifted["row_of"](nodes, nodes)
        on_diagonal = (i == j)[:, None, None]

        def summarize(what: str, x: Tensor) -> Tensor:
            """Returns a row for each node."""
            if what in ("diagonal", "trace"):
                x = gather_rows(x, diagonal)
            else:
                x = sum_by_index(x, j if what == "column" else i, len(nodes)) / sizes
            return segments.spread(segments.sum(x)) / sizes if what in ("trace", "all") else x

        for k, (what, where) in enumerate(_MAPS):
            x = values if values.shape[1] == 1 else values[:, k : k + 1]
            if what == "pair":
                yield gather_rows(x, lifted["row_of"](j, i)) if where == "transposed" else x
                continue
            written = gather_rows(summarize(what, x), j if where == "along columns" else i)
            yield written * on_diagonal if where == "on the diagonal" else written
