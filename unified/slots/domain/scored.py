"""The domain whose nodes remember what their attention scores were made of, so that later layers can attend alike."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from unified.errors import WidthError
from unified.graph import Graph
from unified.slots.domain.nodes import TypedNodes
from unified.slots.filling import Destinations, Shape, States
from unified.slots.registry import filling


@dataclass(eq=False)
class ScoredDestinations(Destinations):
    scores: Mapping[str, Tensor] = field(default_factory=dict)
    """By type, the sources' parts of the earlier layers' scores, [sources, layers, parts, heads], in order."""
    new_scores: Tensor | None = None
    """The destinations' parts of this layer's, [destinations, at most that many parts, heads]."""


@filling("domain", "typed_nodes_with_scores")
class TypedNodesWithScores(TypedNodes):
    """`typed_nodes` with self-loops, whose states keep each earlier layer's attention scores beside H.

    For each head, a node keeps its part of the score as a source, and its part as a destination in each relation. Those
    give the score of any edge, so the layers need not see the same sample of edges.
    """

    linear = False
    has_memory = True
    offers = frozenset({"earlier_scores"})

    def __init__(self, shape: Shape, *, shared: bool) -> None:
        super().__init__(shape, shared=shared, self_loops=True)
        self.width = shape.width
        self.heads = shape.heads
        self.num_parts = 1 + max(Counter(dst_type for _, _, dst_type in self.schema.relations).values())
        self.in_width = shape.state

    def visible_shape(self, shape: Shape) -> Shape:
        if shape.state < self.width or (shape.state - self.width) % (self.num_parts * self.heads):
            raise WidthError(f"the domain slot's states have width {self.width} and then scores, not {shape.state}")
        return replace(shape, state=self.width, initial=self.width)

    def next_width(self, width: int, writes_memory: bool) -> int:
        if width != self.width:
            raise WidthError(f"the domain slot's scores need an update of the width {self.width}, not {width}")
        return self.in_width + self.num_parts * self.heads

    def scalars_of(self, state: Tensor) -> Tensor:
        return state[:, : self.width].contiguous()

    def build_destinations(
        self, graphs: list[Graph], ntype: str, states: States, initial: States | None
    ) -> Destinations:
        nodes = {key: rows[:] for key, rows in states.items() if isinstance(key, str)}
        sizes = ((self.in_width - self.width) // (self.num_parts * self.heads), self.num_parts, self.heads)
        scores = {key: rows[:, self.width :].unflatten(1, sizes) for key, rows in nodes.items()}
        scalars = {key: self.scalars_of(rows) for key, rows in nodes.items()}
        return ScoredDestinations(graphs, ntype, {**states, **scalars}, initial, scores=scores)

    def finish(self, destinations: Destinations, result: Tensor) -> Tensor:
        assert isinstance(destinations, ScoredDestinations)
        earlier = destinations.scores[destinations.ntype][: len(result)].flatten(1)
        new = result[:, :0] if destinations.new_scores is None else destinations.new_scores.flatten(1)
        padded = torch.nn.functional.pad(new, (0, self.num_parts * self.heads - new.shape[1]))
        return torch.cat([result, earlier, padded], 1)

    def output_width(self, state: int, width: int) -> int:
        return self.width

    def lower(self, graph: Graph, h: dict[str, Tensor]) -> dict[str, Tensor]:
        return {ntype: self.scalars_of(state) for ntype, state in h.items()}
