"""Domains whose rows are the graph's own nodes."""

from typing import Literal

import torch
from torch import Tensor

from unified.errors import LayerError
from unified.graph import Graph, Schema
from unified.slots.filling import ANY_LAYOUT, Filling, Layout, Shape, States
from unified.slots.registry import base_of, filling


@base_of("domain")
class Domain(Filling):
    """A model calls `lift`, encodes the rows, and calls `start`; after its layers, `lower` gives rows for the nodes."""

    linear, layouts = True, ANY_LAYOUT
    layout: Layout = "scalars"
    typed = False
    """The rows have several types."""
    shared = True
    """Those types share their ego and update."""
    lifts = False
    joined = True
    """Its rows have edges."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.schema = shape.schema
        """That of the graphs that the layers run on."""
        if not self.typed:
            self._require_plain(shape.schema)

    def _require_plain(self, schema: Schema) -> None:
        names = [name for _, name, _ in schema.relations]
        if not schema.is_plain:
            raise LayerError(
                "this layer's domain takes one node type and one relation, but the graph has the types "
                f"{', '.join(schema.node_types)} and {len(names)} relations; a layer such as rgcn takes it"
            )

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
        """Those of the lifted rows, given those of the nodes' features."""
        return widths

    def lift(self, graph: Graph, x: States) -> tuple[Graph, States]:
        return graph, x

    def state_width(self, width: int) -> int:
        return width

    def start(self, graph: Graph, h: Tensor) -> Tensor:
        """The first state, from encoded scalars."""
        return h

    def output_width(self, state: int, width: int) -> int:
        return state

    def lower(self, graph: Graph, h: dict[str, Tensor]) -> dict[str, Tensor]:
        return h


@filling("domain", "nodes")
class Nodes(Domain):
    """The nodes of a graph with one node type and one relation."""


@filling("domain", "typed_nodes")
class TypedNodes(Domain):
    """The nodes of any types. Each type has its own ego and update, unless they are `shared`."""

    typed, needs = True, frozenset({"types"})

    def __init__(self, shape: Shape, *, shared: bool = False) -> None:
        super().__init__(shape)
        self.shared = shared


@filling("domain", "points")
class Points(Domain):
    """Nodes with positions. After its scalars a state may `carry` coordinates, vectors, or spherical tensors."""

    needs = frozenset({"positions"})

    def __init__(
        self, shape: Shape, *, carry: Literal["nothing", "coordinates", "vectors", "tensors"] = "nothing"
    ) -> None:
        super().__init__(shape)
        self.layout, self.scalars = "scalars" if carry == "nothing" else carry, shape.width
        if carry == "tensors" and shape.schema.dimensions not in (0, 3):
            raise LayerError(f"spherical tensors need positions in 3 dimensions, not {shape.schema.dimensions}")

    def state_width(self, width: int) -> int:
        dimensions = self.schema.dimensions
        return (
            width
            + {"scalars": 0, "coordinates": dimensions, "vectors": dimensions * width, "tensors": 8 * width}[
                self.layout
            ]
        )

    def start(self, graph: Graph, h: Tensor) -> Tensor:
        if self.layout != "coordinates":
            return torch.nn.functional.pad(h, (0, self.state_width(self.scalars) - self.scalars))
        return torch.cat([h, graph.positions().to(h)], 1)

    def output_width(self, state: int, width: int) -> int:
        return state if self.layout == "scalars" else width

    def lower(self, graph: Graph, h: dict[str, Tensor]) -> dict[str, Tensor]:
        """The scalars, which are invariant."""
        return h if self.layout == "scalars" else {ntype: rows[:, : self.scalars] for ntype, rows in h.items()}
