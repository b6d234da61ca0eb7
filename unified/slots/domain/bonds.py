"""Domains in which the edges between points have states, and are rows that layers compute."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from unified.errors import LayerError, WidthError
from unified.graph import NODE, PLAIN, Graph, Schema
from unified.graph.adjacency import Adjacency
from unified.graph.segments import Segments
from unified.ops.rows import dense
from unified.slots import geometry
from unified.slots.domain.lifted import Lifting
from unified.slots.domain.nodes import Domain
from unified.slots.filling import Shape, States
from unified.slots.line_graph import ANGLE, ATOM, BOND, Angles, LineGraph
from unified.slots.registry import Count, Length, filling
from unified.slots.state import StateParts


@filling("domain", "line_graph")
class AtomsAndBonds(Domain):
    """Atoms, directed bonds and the angles between bonds all have states, and a layer computes one kind of `rows`.

    The atoms' edges are the bonds, and the bonds' edges are the angles: `walks` k -> j -> i, or pairs with a
    `shared_target`. The states of a layer's edges are its edge features. Bonds and angles start from zero.
    """

    lifts = True
    on_blocks = False
    needs = frozenset({"positions"})
    offers = frozenset({"line_graph", "edge_directions"})
    view_options = ("rows",)

    def __init__(self, shape: Shape, *, rows: Literal["atoms", "bonds", "angles"], angles: Angles = "walks") -> None:
        super().__init__(shape)
        if shape.state != shape.width:
            raise WidthError(f"the domain slot's `line_graph` keeps one width, {shape.width}, and not {shape.state}")
        self.rows = rows.removesuffix("s")
        self.angles: Angles = angles
        self.width = shape.width
        self.has_edges = self.rows != ANGLE
        self.schema = Schema((self.rows,), ((self.rows, angles, self.rows),), shape.width, shape.schema.dimensions)

    def forward(self, graph: Graph) -> Graph:
        if graph.lifted.get("rows") != self.rows:
            raise LayerError("this layer runs on a view of a line graph; use a Model, or the domain's `enter_view`")
        return graph

    def next_width(self, width: int, writes_memory: bool) -> int:
        if width != self.width:
            raise WidthError(f"the domain slot's `line_graph` keeps one width, and the update slot gives {width}")
        return width

    def lift(self, graph: Graph, x: States) -> tuple[Graph, States]:
        self._require_plain(graph.schema)
        graph.require_whole("the domain `line_graph`")
        line_graph = LineGraph(graph, self.angles, dense(x[graph.ntype]).dtype)
        relations = {next(iter(graph.relations)): graph.edges}
        lifted = {"by": type(self), "line_graph": line_graph, "gaps": line_graph.vectors}
        return replace(graph, relations=relations, lifted=lifted), x

    def _list_keys(self, graph: Graph) -> dict[str, Any]:
        """Returns the key under which a model holds each kind of state. The bonds' and the angles' are edge states."""
        return {ATOM: graph.ntype, BOND: next(iter(graph.relations)), ANGLE: (BOND, self.angles, BOND)}

    def enter_view(self, graphs: Sequence[Graph], h: States) -> tuple[Sequence[Graph], States]:
        graph = graphs[0]
        line_graph: LineGraph = graph.lifted["line_graph"]
        keys = self._list_keys(graph)
        lifted = graph.lifted | {"rows": self.rows}
        atoms = dense(h[graph.ntype])
        zeros = atoms.new_zeros(1, self.width)
        bonds = h.get(keys[BOND], zeros.expand(len(line_graph), -1))
        if self.rows == ATOM:
            return [replace(graph, lifted=lifted)], {graph.ntype: atoms, keys[BOND]: bonds}

        angles = h.get(keys[ANGLE], zeros.expand(len(line_graph.angles.sources), -1))
        if self.rows == BOND:
            anchors = graph.edges.targets
            edges = line_graph.angles
        else:
            anchors = line_graph.vertices
            edges = Adjacency.of(anchors[:0], anchors[:0], len(anchors), len(anchors))
        segments = graph.segments(graph.ntype)
        if segments.sizes is not None:
            segments = Segments(torch.bincount(segments.index[anchors], minlength=len(segments.sizes)))
        counts = {self.rows: len(anchors)}
        population = replace(graph.population, rows=None, numbers=None)
        relations = {self.schema.relations[0]: edges}
        view = Graph(counts, counts, relations, population, batch={self.rows: segments}, lifted=lifted)
        return [view], {ATOM: atoms, BOND: bonds, keys[ANGLE] if self.rows == BOND else ANGLE: angles}

    def leave_view(self, graph: Graph, h: States, computed: States) -> States:
        keys = {} if self.rows == ATOM else self._list_keys(graph)
        return {**h, **{keys.get(key, key): rows for key, rows in computed.items()}}


@filling("domain", "edge_tensors")
class EdgeTensors(Lifting):
    """Every edge j -> i, with scalars, and with spherical tensors of the degrees 0 to 2 that start from zero.

    The scalars start from silu(W [x_i, x_j, a Bessel basis of its length] + b), faded to nothing at the `cutoff`.
    A node gets the sum of its in-edges' scalars.
    """

    layout = "edge_tensors"
    has_edges = False
    needs = frozenset({"positions"})
    offers = frozenset({"edge_tensors"})

    def __init__(self, shape: Shape, *, count: Count = 8, cutoff: Length = 5.0) -> None:
        super().__init__(shape)
        geometry.require_three_dimensions(shape.schema, "the domain `edge_tensors`")
        self.scalars = shape.width
        self.basis = geometry.RadialBasis("bessel", count, cutoff)

    def state_parts(self, width: int) -> StateParts:
        return StateParts.of({"scalars": (width,), "tensors": (9, width), "envelope": (1,)})

    def input_widths(self, widths: dict[str, int]) -> dict[str, int]:
        return {NODE: 2 * sum(widths.values()) + self.basis.count}

    def make_rows(self, graph: Graph, x: Tensor) -> tuple[Graph, States]:
        bonds = LineGraph(graph, "shared_target", x.dtype)
        j = graph.edges.sources
        i = graph.edges.targets
        none = Adjacency.of(i[:0], i[:0], len(i), len(i))
        to_nodes: list[Any] = [(NODE, torch.arange(len(i), device=i.device), i, None)]
        lifted = self.assemble(graph, {NODE: i}, {PLAIN: none}, to_nodes, line_graph=bonds)
        return lifted, {NODE: torch.cat([x[i], x[j], bonds.expand_lengths(self.basis)], 1)}

    def start(self, graph: Graph, h: Tensor) -> Tensor:
        envelope = geometry.envelope(graph.lifted["line_graph"].lengths / self.basis.cutoff)[:, None]
        scalars = envelope * torch.nn.functional.silu(h)
        return torch.cat([scalars, h.new_zeros(len(h), 9 * self.scalars), envelope], 1)

    def output_width(self, state: int, width: int) -> int:
        return width

    def lower(self, graph: Graph, h: dict[str, Tensor]) -> dict[str, Tensor]:
        return super().lower(graph, {NODE: h[NODE][:, : self.scalars]})
