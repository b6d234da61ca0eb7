"""Domains of hypergraphs, whose edges join any number of nodes."""

from dataclasses import replace

import torch
from torch import Tensor

from unified.errors import WidthError
from unified.graph import NODE, Graph, Schema
from unified.graph.adjacency import Adjacency
from unified.slots.domain.lifted import Lifting, simple_edges
from unified.slots.domain.nodes import Domain
from unified.slots.filling import Destinations, Shape, States
from unified.slots.registry import filling

HYPEREDGE = "hyperedge"
TO_HYPEREDGES = (NODE, "to_hyperedges", HYPEREDGE)
TO_NODES = (HYPEREDGE, "to_nodes", NODE)


def find_members(graph: Graph, self_loops: bool) -> Adjacency:
    """Returns the edges from nodes to their hyperedges. Any that `self_loops` adds come last, in the nodes' order."""
    members = graph.lifted.get("members") or graph.edges.cached(
        "neighbourhoods", lambda: simple_edges(graph).with_loops
    )

    def add_loops() -> Adjacency:
        nodes = torch.arange(members.num_src, device=members.sources.device)
        hyperedges = torch.cat([members.targets, members.num_dst + nodes])
        return Adjacency.of(torch.cat([members.sources, nodes]), hyperedges, len(nodes), members.num_dst + len(nodes))

    return members.cached("looped hyperedges", add_loops) if self_loops else members


@filling("domain", "hyperedges")
class Hyperedges(Domain):
    """Nodes in hyperedges: those of `with_hyperedges` or, by default, each node together with its neighbours.

    With `self_loops`, each node is also a hyperedge by itself.
    """

    offers = frozenset({"hyperedges"})
    lifts = True
    on_blocks = False

    def __init__(self, shape: Shape, *, self_loops: bool = False) -> None:
        super().__init__(shape)
        self.self_loops = self_loops

    def lift(self, graph: Graph, x: States) -> tuple[Graph, States]:
        graph.require_whole("a higher-order domain")
        members = find_members(graph, self.self_loops)
        centres = None
        if "members" not in graph.lifted:
            centres = torch.arange(members.num_src, device=members.sources.device).repeat(1 + self.self_loops)
        return replace(graph, lifted={"by": type(self), "members": members, "centres": centres}), x


@filling("domain", "nodes_and_hyperedges")
class NodesAndHyperedges(Lifting):
    """The hypergraph of `hyperedges`, whose hyperedges have states too. They start from zeros.

    A layer first updates the hyperedges, over the relation `to_hyperedges`, and then the nodes from those new states,
    over `to_nodes`. With `relays`, a hyperedge has no ego and no update, and just passes on what it has gathered.
    """

    typed = in_turn = True
    shared = False

    def __init__(self, shape: Shape, *, self_loops: bool = False, relays: bool = False) -> None:
        super().__init__(shape)
        self.self_loops = self_loops
        self.relays = relays
        self.schema = Schema((NODE, HYPEREDGE), (TO_HYPEREDGES, TO_NODES))

    def visible_shape(self, shape: Shape) -> Shape:
        if shape.state != shape.width:
            raise WidthError(f"the domain slot's two types of rows need the width {shape.width}, not {shape.state}")
        return shape

    def input_widths(self, widths: dict[str, int]) -> dict[str, int]:
        return {NODE: sum(widths.values())}

    def make_rows(self, graph: Graph, x: Tensor) -> tuple[Graph, States]:
        given = find_members(graph, self.self_loops)
        members = given.cached("in order", lambda: _sort_hyperedges(given))
        anchors = {HYPEREDGE: members.sources[members.offsets[:-1]], NODE: torch.arange(len(x), device=x.device)}
        relations = {TO_HYPEREDGES: members, TO_NODES: members.transposed}
        return self.assemble(graph, anchors, relations, []), {NODE: x}  # Types are updated in the anchors' order.

    def derive_states(self, graph: Graph, h0: dict[str, Tensor]) -> dict[str, Tensor]:
        return h0 | {HYPEREDGE: h0[NODE].new_zeros(graph.num_dst[HYPEREDGE], h0[NODE].shape[1])}

    def finish(self, destinations: Destinations, result: Tensor) -> Tensor:
        """Puts the result among the states that the next type reads. A layer's types share one copy of that mapping."""
        assert isinstance(destinations.states, dict)
        destinations.states[destinations.ntype] = result
        return result

    def lower(self, graph: Graph, h: dict[str, Tensor]) -> dict[str, Tensor]:
        return {graph.lifted["ntype"]: h[NODE]}


def _sort_hyperedges(members: Adjacency) -> Adjacency:
    """Drops the empty hyperedges, and orders the rest by a member, so that those of one graph are consecutive."""
    is_filled = members.offsets.diff() > 0
    order = members.sources[members.offsets[:-1][is_filled]].argsort(stable=True)
    numbers = order.argsort()[is_filled.cumsum(0)[members.targets] - 1]
    return Adjacency.of(members.sources, numbers, members.num_src, len(order))
