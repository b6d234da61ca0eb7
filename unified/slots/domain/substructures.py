"""The domain whose edges know the substructures that they lie in."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from unified.graph import NODE, PLAIN, Graph
from unified.slots.domain.complexes import RingSize, find_rings, list_neighbours
from unified.slots.domain.lifted import Lifting
from unified.slots.filling import Shape, States
from unified.slots.registry import filling

_SHORTEST = 3


@filling("domain", "counted_rings")
class CountedRings(Lifting):
    """The nodes. An edge has further features: how many rings without a chord it is in, of 3, 4 ... `longest` nodes."""

    def __init__(self, shape: Shape, *, longest: RingSize = 6) -> None:
        super().__init__(shape)
        self.sizes = range(_SHORTEST, longest + 1)
        num_counts = 0 if shape.schema.has_edge_states else len(self.sizes)  # States have replaced those features.
        self.schema = replace(self.schema, edge_width=self.edge_width + num_counts)

    def input_widths(self, widths: dict[str, int]) -> dict[str, int]:
        return {NODE: sum(widths.values())}

    def make_rows(self, graph: Graph, x: Tensor) -> tuple[Graph, States]:
        edges = graph.edges
        features = edges.cached(("ring counts", self.sizes), lambda: self._count_rings(graph)).to(x)
        if self.edge_width:
            given = edges.data.get("feat", edges.weights()).reshape(len(features), self.edge_width)
            features = torch.cat([given.to(x), features], 1)
        nodes = torch.arange(len(x), device=x.device)
        relations = {PLAIN: edges.with_features(features)}
        return self.assemble(graph, {NODE: nodes}, relations, [(NODE, nodes, nodes, None)]), {NODE: x}

    def _count_rings(self, graph: Graph) -> Tensor:
        """Returns [edges, sizes of rings]."""
        rings = find_rings(list_neighbours(graph), self.sizes[-1])
        counts = Counter((frozenset(ends), len(ring)) for ring in rings for ends in pairwise((*ring, ring[0])))
        edges = map(frozenset, zip(graph.edges.sources.tolist(), graph.edges.targets.tolist(), strict=True))
        rows = [[counts[ends, size] for size in self.sizes] for ends in edges]
        return torch.tensor(rows).reshape(len(rows), len(self.sizes))
