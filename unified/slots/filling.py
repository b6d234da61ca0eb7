"""What every filling declares, what it is built from, and what it is called with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from unified import ops
from unified.errors import LayerError
from unified.graph import Graph, RelationKey, Schema
from unified.graph.adjacency import Adjacency
from unified.graph.bundle import Bundle
from unified.graph.losses import add_loss
from unified.graph.paths import Path
from unified.ops.rows import Rows, dense
from unified.slots.state import StateParts

Need = Literal["edge_features", "positions", "types", "source_degrees", "out_degrees", "out_edges", "expander"]
Layout = Literal["scalars", "coordinates", "vectors", "tensors", "parity_tensors", "edge_tensors", "cochains"]
"""The part that a state holds after its scalars, which no filling may treat as mere features.

Cochains are the whole state. They change sign with the orientation of their simplices.
"""
States = Mapping[Any, Tensor | Rows]
"""The states of the nodes by node type and, if a layer has updated them, those of the edges by `RelationKey`."""

ANY_LAYOUT: frozenset[Layout] = frozenset(get_args(Layout))


class Filling(nn.Module):
    """A choice for one slot of the layer equation.

    The attributes below are its declarations. The sampler, the planner and the check of a combination read these,
    and never its name.
    """

    hops = 0
    """How many steps along edges it reads."""
    linear = False
    """It is linear in the states."""
    global_support = False
    """It sums over the whole graph, through `graph.mean` or `graph.population.total`, or reads all pairs of rows."""
    needs: frozenset[Need] = frozenset()
    """What it reads of the graph, besides the in-edges and their weights."""
    symmetry: Literal["euclidean", "rotation", "translation"] = "euclidean"
    """The motions of positions that it respects: all rigid ones, all but reflections, or only translations."""
    equivariant = True
    """Relabelling the nodes only relabels its result. It does not read the order of the nodes or of their edges."""
    on_blocks = True
    """It works on sampled blocks, as well as on whole graphs."""
    layouts: frozenset[Layout] = frozenset({"scalars"})
    """The kinds of state that it understands."""
    offers: frozenset[str] = frozenset()
    """Properties, in words of its author's choice, that the fillings of other slots can require."""
    requires: Mapping[str, str] = {}
    """For some other slots, a property that the filling there must offer."""
    edge_state_width = 0
    """The width of what it gives to `IncomingEdges.update_edge_states`, or 0 if it never calls that."""
    takes_bundles = False
    """It has its slot's methods for all the relations or node types at once. A subclass does not inherit this."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.takes_bundles = vars(cls).get("takes_bundles", False)  # It may change what those methods must mirror.

    def follow(self, earlier: Any) -> None:
        """Is told its counterpart in the layer before, if that is of the same stack and has other weights."""


@dataclass(frozen=True)
class Shape:
    """The sizes that a filling is built for, and its one positional argument.

    Slots are built in the order of the equation, and each sees the widths that those before it have settled.
    """

    state: int
    """The width of H, the layer's input."""
    width: int
    """The width that the layer is asked for: `model.hidden`."""
    initial: int
    """The width of H0."""
    heads: int = 4
    dropout: float = 0.0
    depth: int = 0
    """How many layers of its stage come before it."""
    last: bool = False
    """It is the model's last layer, which has no closing activation."""
    schema: Schema = field(default_factory=Schema)
    parts: StateParts = field(default_factory=StateParts)
    """The named parts of H."""
    groups: tuple[int, ...] = ()
    """How many channels each group has."""
    channels: int = 1
    """How many channels this filling's group has."""
    message: int = 0
    """The width of one channel. A message is told the share of the layer's width that it should fill."""
    mixed: int = 0
    """The width of the mix's result."""
    kept: int = 0
    """The width of the ego term, or 0 if there is none."""
    paths: tuple[Path, ...] = ()
    """Those that this filling's group ranges over. They are given to a propagation and a message."""
    views: tuple[int, ...] = ()
    """In a layer that has paths, how many contributions reach each node type, for a mix that takes them apart."""
    copy: int | None = None
    """In such a layer, which path or node type this filling serves, if each has its own."""


@dataclass(eq=False)
class Destinations:
    """The nodes of one type whose next states a layer is computing. A mix and an ego are called with these."""

    graphs: list[Graph]
    """A block for each of the layer's hops, outermost first."""
    ntype: str
    states: States
    """H, for the sources of the outermost block."""
    initial: States | None
    new_edge_states: dict[RelationKey, Tensor] = field(default_factory=dict)
    shared: dict[Any, Any] = field(default_factory=dict)
    """What a filling keeps for the other node types of the same call of the layer."""
    source_memory: Tensor | None = None
    """Where the domain has a memory, that of the outermost block's sources, [sources, rows, shape.state]."""

    @property
    def graph(self) -> Graph:
        """The innermost block, whose destinations these are."""
        return self.graphs[-1]

    def __len__(self) -> int:
        return self.graph.num_dst[self.ntype]

    @cached_property
    def h(self) -> Tensor:
        """Their own states, [destinations, shape.state]."""
        return self.states[self.ntype][: len(self)]

    @property
    def h0(self) -> Tensor:
        """Their initial states, [destinations, shape.initial]."""
        if self.initial is None:
            raise LayerError("this layer reads the initial states, and h0 was not given")
        return self.initial[self.ntype][: len(self)]

    @property
    def memory(self) -> Tensor:
        """Their memory, [destinations, rows, shape.state]. A filling that reads it requires `memory` of the domain."""
        assert self.source_memory is not None
        return self.source_memory[: len(self)]

    @property
    def degrees(self) -> Tensor:
        """How many in-edges each has in the whole graph, over all relations, before a domain joined all pairs."""
        if "degrees" in self.graph.lifted:
            return self.graph.lifted["degrees"]
        if isinstance(self.graph.relations, Bundle):
            return self.graph.relations.sum_degrees(self.ntype, weighted=False).to(at_least_float32(self.h[:0]))
        counts = [edges.counts for (_, _, dst_type), edges in self.graph.relations.items() if dst_type == self.ntype]
        if self.graph.schema.is_plain:  # Any further relation is the first one's reverse, or an expander.
            return counts[0]
        return sum(counts, self.h.new_zeros(len(self)))

    def compute_once(self, function: Callable[[Any], Any], x: Any) -> Any:
        """Returns `function(x)`. In one call of the layer, all the relations and node types that ask share it."""
        key = function, id(x)
        if key not in self.shared:
            self.shared[key] = function(x), x  # While `x` is kept, nothing else can get its id.
        return self.shared[key][0]

    def add_loss(self, name: str, values: Tensor) -> None:
        """Adds the mean of `values`, of the shape [destinations], to the training loss.

        In a sampled batch the mean is over the seeds of all the ranks, so it does not depend on how many there are.
        """
        if values.shape != (len(self),):
            raise LayerError(f"the loss {name!r} has the shape {tuple(values.shape)}, not ({len(self)},)")
        add_loss(name, values[self.graph.population.counted_rows(self.ntype)])


@dataclass(eq=False)
class IncomingEdges:
    """The edges of one relation into some `Destinations`. A propagation and a message are called with these."""

    destinations: Destinations
    key: RelationKey
    edges: Adjacency
    """The edges on which P is not zero: the relation's own, or what `Propagation.support` has made of them."""
    source: Tensor | Rows
    """The sources' states, which may still lie in the store. `src` has them as a tensor."""
    message: Any
    propagation: Any
    """This and `message` are the fillings that serve the relation."""
    relation: int = 0
    src_type: int = 0
    dst_type: int = 0
    """This and the two before it are positions in the schema's `relations` and `node_types`."""
    deferred: Tensor | None = None
    """If set, the propagation is given the states for messages, and this, the message's matrix, is applied after it."""
    path: Path = ()
    """If the channels range over paths, the one whose last step these edges are. `relation` is then its number."""
    position: int = 0
    """How many steps along that path the sources lie."""

    @property
    def graph(self) -> Graph:
        return self.destinations.graph

    @cached_property
    def src(self) -> Tensor:
        """The sources' states, [sources, shape.state]."""
        return dense(self.source)

    @property
    def dst(self) -> Tensor:
        """The destinations' states, [destinations, shape.state]."""
        return self.destinations.h

    @property
    def src_memory(self) -> Tensor:
        """The sources' memory, [sources, rows, shape.state]: see `Destinations.memory`."""
        assert self.destinations.source_memory is not None
        return self.destinations.source_memory[: len(self.source)]

    def of_relation(self, weights: Tensor) -> Tensor:
        """Returns this relation's part of weights that have one for each relation.

        Indexing would give every relation a gradient as large as all of them.
        """
        return self.destinations.compute_once(torch.unbind, weights)[self.relation]

    def send_from(self, h: Tensor, position: int = 0) -> Tensor:
        """Returns the messages of other nodes than the sources, which have these states and this place on the path."""
        return self.message(replace(self, source=h, position=position))

    def send_from_destinations(self) -> Tensor:
        """Returns the messages that the destinations would send along this relation."""
        return self.message(replace(self, source=self.dst, src_type=self.dst_type))

    def at_sources(self, x: Tensor) -> Tensor:
        """Returns, for each edge, its source's row of `x`."""
        return ops.at_sources(self.edges, x)

    def at_targets(self, x: Tensor) -> Tensor:
        """Returns, for each edge, its destination's row of `x`."""
        return ops.at_targets(self.edges, x)

    def edge_features(self) -> Tensor:
        """Returns E, [edges, shape.schema.edge_width]: the edges' latest states, else their features or weights."""
        return read_edge_features(self.edges).to(self.dst.dtype)

    def update_edge_states(self, values: Tensor) -> None:
        """Makes `values`, [edges, edge_state_width], what `edge_features` returns in the layers that follow."""
        widths = [filling.edge_state_width for filling in (self.message, self.propagation)]
        if values.shape != (len(self.edges.sources), max(widths)):
            raise LayerError(
                f"the edge states have the shape {tuple(values.shape)}; they need a row for each of the "
                f"{len(self.edges.sources)} edges, and the width that the filling declares as `edge_state_width`"
            )
        if self.edges is not self.graph.relations.get(self.key, self.edges):
            raise LayerError("edge states belong to the graph's own edges, and this propagation adds or reverses some")
        self.destinations.new_edge_states[self.key] = values

    def displacements(self) -> Tensor:
        """Returns the vector from each edge's destination to its source, [edges, dimensions]."""
        pos = self.graph.positions()
        return (self.at_sources(pos) - self.at_targets(pos)).to(self.dst.dtype)


def read_edge_features(edges: Adjacency) -> Tensor:
    """Returns the edges' features or else their weights, as [edges, width]."""
    values = edges.data.get("feat", edges.data.get("weight"))
    if values is None:
        raise LayerError("this layer was built for edge features, and the graph has none")
    return values.reshape(len(values), values.shape[1:].numel())


def if_any_edge_features(shape: Shape, wanted: bool = True) -> frozenset[Need]:
    """Returns the needs of a filling that reads edge features where the graph has them."""
    return frozenset({"edge_features"} if wanted and shape.schema.edge_width else ())


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
