"""What every filling declares, what it is built from, and what it is called with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from unified import ops
from unified.errors import LayerError
from unified.graph import Graph, Schema
from unified.graph.adjacency import Adjacency
from unified.ops.rows import Rows, dense

Need = Literal["edge_features", "positions", "types", "source_degrees", "out_degrees", "out_edges", "expander"]
Layout = Literal["scalars", "coordinates", "vectors", "tensors"]
"""What a state holds after its scalars, which no filling may treat as mere features."""
States = Mapping[str, Tensor | Rows]

ANY_LAYOUT: frozenset[Layout] = frozenset({"scalars", "coordinates", "vectors", "tensors"})


class Filling(nn.Module):
    """Samplers, planners and the check of a combination read these declarations and nothing else."""

    hops = 0
    """How many steps along edges it reads."""
    linear = False
    """In the states."""
    global_support = False
    """It sums over the whole graph, through `Population`, or reads all pairs of rows."""
    needs: frozenset[Need] = frozenset()
    symmetry: Literal["euclidean", "translation"] = "euclidean"
    """The motions of positions that it respects. Every filling is equivariant under relabelling."""
    on_blocks = True
    """It works on sampled blocks, as well as on whole graphs."""
    layouts: frozenset[Layout] = frozenset({"scalars"})
    only_with: Mapping[str, tuple[str, ...]] = {}
    """For some other slots, the only fillings that it makes sense with."""


@dataclass(frozen=True)
class Shape:
    """A filling's one positional argument. A slot sees the widths that the slots before it have settled."""

    state: int
    width: int
    """That of the layer: `model.hidden`."""
    initial: int
    heads: int = 4
    dropout: float = 0.0
    depth: int = 0
    last: bool = False
    schema: Schema = field(default_factory=Schema)
    groups: tuple[int, ...] = ()
    """How many channels each group has."""
    channels: int = 1
    """In this group."""
    message: int = 0
    """A channel's width: for a message, the share that it should fill."""
    mixed: int = 0
    kept: int = 0
    """The width of the ego term; 0 if there is none."""


@dataclass(eq=False)
class Destinations:
    """The destinations of one type."""

    graphs: list[Graph]
    """The layer's hops, outermost first."""
    ntype: str
    states: States
    initial: States | None

    @property
    def graph(self) -> Graph:
        return self.graphs[-1]

    def __len__(self) -> int:
        return self.graph.num_dst[self.ntype]

    @cached_property
    def h(self) -> Tensor:
        return self.states[self.ntype][: len(self)]

    @property
    def h0(self) -> Tensor:
        if self.initial is None:
            raise LayerError("this layer reads the initial states, and h0 was not given")
        return self.initial[self.ntype][: len(self)]


@dataclass(eq=False)
class IncomingEdges:
    """What one propagation and its message work on: a relation into a destinations."""

    destinations: Destinations
    edges: Adjacency
    source: Tensor | Rows
    """The states of the rows that it reads, uncopied."""
    message: Any
    relation: int = 0
    src_type: int = 0
    dst_type: int = 0
    """These three are positions in the schema."""
    deferred: Tensor | None = None
    """If set, the propagation is given the states for messages, and this, the message's matrix, is applied after it."""

    @property
    def graph(self) -> Graph:
        return self.destinations.graph

    @cached_property
    def src(self) -> Tensor:
        return dense(self.source)

    @property
    def dst(self) -> Tensor:
        return self.destinations.h

    def at_sources(self, x: Tensor) -> Tensor:
        """A row of the sources' `x` for each edge."""
        return ops.at_sources(self.edges, x)

    def at_targets(self, x: Tensor) -> Tensor:
        return ops.at_targets(self.edges, x)

    def edge_features(self) -> Tensor:
        values = self.edges.data.get("feat", self.edges.data.get("weight"))
        if values is None:
            raise LayerError("this layer was built for edge features, and the graph has none")
        return values.reshape(len(values), values.shape[1:].numel()).to(self.dst.dtype)

    def displacements(self) -> Tensor:
        """From each edge's destination to its source."""
        pos = self.graph.positions()
        return (self.at_sources(pos) - self.at_targets(pos)).to(self.dst.dtype)


def if_any_edge_features(shape: Shape, wanted: bool = True) -> frozenset[Need]:
    """The needs of a filling that reads edge features where the graph has them."""
    return frozenset({"edge_features"} if wanted and shape.schema.edge_width else ())


def wide(x: Tensor) -> Tensor:
    """In float32 at least."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
