"""Domains whose rows are the graph's own nodes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from unified.errors import LayerError, TypedGraphError
from unified.graph import Graph, Schema
from unified.graph.adjacency import Adjacency
from unified.graph.bundle import Bundle
from unified.slots.filling import ANY_LAYOUT, Destinations, Filling, Layout, Shape, States
from unified.slots.registry import base_of, filling
from unified.slots.state import StateParts

SELF_LOOP = "(self)"


@base_of("domain")
class Domain(Filling):
    """X: what the rows of a state are.

    A model calls `lift` to get the rows and their features, encodes those, and calls `start` for the first state.
    After its layers, `lower` gives a row for each node again. By default the rows are the nodes throughout.
    """

    linear = True
    layouts = ANY_LAYOUT
    layout: Layout = "scalars"
    """What a state holds after its scalars. `state_parts` then gives the shapes."""
    typed = False
    """The rows have several types."""
    shared = True
    """Those types share their ego and update."""
    lifts = False
    """The layers run on another graph, which `lift` makes."""
    in_turn = False
    """It has two types. A layer updates the second and then, from those new states, the first."""
    relays = False
    """That second type has no ego and no update: its state is just the mixed message."""
    has_edges = True
    """Its rows are joined by edges."""
    self_loops = False
    """It adds a relation from each row to itself."""
    has_memory = False
    """A state has further scalars after H, which only the fillings that ask for them see."""
    view_options: tuple[str, ...] = ()
    """The options that say which of several kinds of row a layer computes. A model's stages may differ in these."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.schema = shape.schema
        """That of the graphs that the layers run on."""
        if not self.typed:
            self._require_plain(shape.schema)

    def _require_plain(self, schema: Schema) -> None:
        if not schema.is_plain:
            raise TypedGraphError(schema.node_types, len(schema.relations))

    def forward(self, graph: Graph) -> Graph:
        """Refuses a graph that the layer was not built for."""
        if self.lifts and graph.lifted.get("by") is not type(self):
            raise LayerError(
                "this layer runs on a lifted graph; use a Model, or call layer.domain.lift(graph, x) first"
            )
        if not self.typed:
            self._require_plain(graph.schema)
        return graph

    def input_widths(self, widths: dict[str, int]) -> dict[str, int]:
        """Returns the widths of the lifted rows' features by type, given those of the nodes' features."""
        return widths

    def lift(self, graph: Graph, x: States) -> tuple[Graph, States]:
        """Returns the graph that the layers run on, and its rows' features."""
        return graph, x

    def state_parts(self, width: int) -> StateParts:
        """Returns the named parts of a state that has `width` scalars."""
        return StateParts.of({"scalars": (width,)})

    def state_width(self, width: int) -> int:
        """Returns the width of all those parts together."""
        return self.state_parts(width).width

    def start(self, graph: Graph, h: Tensor) -> Tensor:
        """Returns the first state, given its scalars."""
        return h

    def enter_view(self, graphs: Sequence[Graph], h: States) -> tuple[Sequence[Graph], States]:
        """Returns the graphs and the states that a layer is given, if it computes one of several kinds of row."""
        return graphs, h

    def leave_view(self, graph: Graph, h: States, computed: States) -> States:
        """Returns all the next states, given those before the layer and those that it has computed."""
        return computed

    def derive_states(self, graph: Graph, h0: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns H0 of every type, given that of the leading types, which are those that `input_widths` names."""
        return h0

    def visible_shape(self, shape: Shape) -> Shape:
        """Returns the sizes that the other slots are built for, which leave out any memory."""
        return shape

    def next_width(self, width: int, writes_memory: bool) -> int:
        """Returns the width of the next state with any memory, given that of the update."""
        return width

    def scalars_of(self, state: Tensor) -> Tensor:
        """Returns a state without any memory."""
        return state

    def build_destinations(
        self, graphs: list[Graph], ntype: str, states: States, initial: States | None
    ) -> Destinations:
        """Returns the rows of one type that a layer computes, with any memory set apart from H."""
        return Destinations(graphs, ntype, states, initial)

    def finish(self, destinations: Destinations, result: Tensor) -> Tensor:
        """Returns the next state with any memory, given the update's result."""
        return result

    def output_width(self, state: int, width: int) -> int:
        """Returns the width of what `lower` makes of a state of the width `state`, in a layer of this `width`."""
        return state

    def lower(self, graph: Graph, h: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns a row for each node, given the states of the lifted graph's rows."""
        return h


@filling("domain", "nodes")
class Nodes(Domain):
    """The nodes of a graph with one node type and one relation."""


@filling("domain", "typed_nodes")
class TypedNodes(Domain):
    """The nodes of any types. Each type has its own ego and update, unless they are `shared`.

    With `self_loops`, each type has one more relation, which joins each of its nodes to itself.
    """

    typed = True
    needs = frozenset({"types"})

    def __init__(self, shape: Shape, *, shared: bool = False, self_loops: bool = False) -> None:
        super().__init__(shape)
        self.shared = shared
        self.self_loops = self_loops
        if self_loops:
            self.loops = tuple((ntype, SELF_LOOP, ntype) for ntype in self.schema.node_types)
            self.schema = replace(self.schema, relations=self.schema.relations + self.loops)

    def forward(self, graph: Graph) -> Graph:
        if not self.self_loops:
            return graph
        if isinstance(graph.relations, Bundle):
            return replace(graph, relations=graph.relations.with_loops(self.loops, self.schema.edge_width))
        device = graph.edges.offsets.device
        loops = {
            (ntype, SELF_LOOP, ntype): Adjacency.of_loops(graph.num_src[ntype], count, self.schema.edge_width, device)
            for ntype, count in graph.num_dst.items()
        }
        return replace(graph, relations={**graph.relations, **loops})


@filling("domain", "points")
class Points(Domain):
    """Nodes with positions. After its scalars a state may `carry` coordinates, vectors, or spherical tensors.

    `tensors` have the degrees 1 and 2. `parity_tensors` adds those of the degrees 0 to 2 with the other parity.
    """

    needs = frozenset({"positions"})

    def __init__(
        self,
        shape: Shape,
        *,
        carry: Literal["nothing", "coordinates", "vectors", "tensors", "parity_tensors"] = "nothing",
    ) -> None:
        super().__init__(shape)
        self.layout = "scalars" if carry == "nothing" else carry
        self.scalars = shape.width
        if carry in ("tensors", "parity_tensors") and shape.schema.dimensions not in (0, 3):
            raise LayerError(f"spherical tensors need positions in 3 dimensions, not {shape.schema.dimensions}")

    def state_parts(self, width: int) -> StateParts:
        dimensions = self.schema.dimensions
        tensors: dict[str, tuple[int, ...]] = {"vectors": (3, width), "tensors": (5, width)}
        mirrored = {"pseudoscalars": (1, width), "pseudovectors": (3, width), "pseudotensors": (5, width)}
        carried: dict[Layout, dict[str, tuple[int, ...]]] = {
            "scalars": {},
            "coordinates": {"coordinates": (dimensions,)},
            "vectors": {"vectors": (dimensions, width)},
            "tensors": tensors,
            "parity_tensors": tensors | mirrored,
        }
        return StateParts.of({"scalars": (width,)} | carried[self.layout])

    def start(self, graph: Graph, h: Tensor) -> Tensor:
        if self.layout != "coordinates":
            return torch.nn.functional.pad(h, (0, self.state_width(self.scalars) - self.scalars))
        return torch.cat([h, graph.positions().to(h)], 1)

    def output_width(self, state: int, width: int) -> int:
        return state if self.layout == "scalars" else width

    def lower(self, graph: Graph, h: dict[str, Tensor]) -> dict[str, Tensor]:
        """Keeps the scalars, which do not move with the positions."""
        return h if self.layout == "scalars" else {ntype: rows[:, : self.scalars] for ntype, rows in h.items()}
