"""The domain of oriented simplices, on which boundaries and Laplacians have signs."""

from dataclasses import replace
from functools import reduce
from itertools import combinations

import torch
from torch import Tensor

from unified.graph import Graph, RelationKey, Schema
from unified.graph.adjacency import Adjacency
from unified.graph.indexing import gather_rows, sum_by_index
from unified.slots.domain.complexes import Rank, Simplices, pair_edges
from unified.slots.filling import Layout, Shape
from unified.slots.registry import filling
from unified.slots.state import StateParts


@filling("domain", "oriented_simplices")
class OrientedSimplices(Simplices):
    """The cliques of up to `rank` + 1 nodes, with states that change sign when a clique's orientation does.

    The relations have weights: `boundary` is B^T, `coboundary` is B, `lower` is B^T B, `upper` is B B^T, and `hodge`
    is the sum of those two. An edge (u, v) starts from the flow h_v - h_u of the encoded nodes, and a higher simplex
    from the product of its edges' flows. Nodes get their own states, and shares of the others' absolute values. So no
    result depends on the orientations, which follow the nodes' numbering. The features of edges are not read.
    """

    layout: Layout = "cochains"
    offers = frozenset({"orientation"})

    def __init__(self, shape: Shape, *, rank: Rank = 2) -> None:
        super().__init__(shape, rank=rank, lower=True)
        downwards = [(high, "coboundary", low) for low, name, high in self.schema.relations if name == "boundary"]
        hodge = [(ntype, "hodge", ntype) for ntype in self.ntypes]
        self.schema = Schema(self.ntypes, (*self.schema.relations, *downwards, *hodge))

    def state_parts(self, width: int) -> StateParts:
        return StateParts.of({"cochains": (width,)})

    def input_widths(self, widths: dict[str, int]) -> dict[str, int]:
        return {self.ntypes[0]: sum(widths.values())}

    def start_features(self, graph: Graph, x: Tensor, nodes: dict[str, Adjacency]) -> dict[str, Tensor]:
        return {self.ntypes[0]: x}

    def derive_states(self, graph: Graph, h0: dict[str, Tensor]) -> dict[str, Tensor]:
        states = dict(h0)
        for rank, ntype in enumerate(self.ntypes[1:], 1):
            corners = graph.lifted["nodes"][ntype].sources.view(-1, rank + 1).T
            at_corners = [gather_rows(h0[self.ntypes[0]], nodes) for nodes in corners]
            states[ntype] = reduce(torch.mul, (later - earlier for earlier, later in combinations(at_corners, 2)))
        return states

    def find_cells(self, graph: Graph) -> tuple[dict[RelationKey, Adjacency], list[Adjacency]]:
        relations, members = super().find_cells(graph)
        for ntype in self.ntypes:
            laplacians = [edges for (src, _, dst), edges in relations.items() if src == dst == ntype]
            relations[ntype, "hodge", ntype] = _add_matrices(laplacians)
        return relations, members

    def build_relations(self, low: str, high: str, boundary: Adjacency) -> dict[RelationKey, Adjacency]:
        # The last face leaves out the first node, and has the sign +1. From there the signs alternate.
        nodes_left_out = boundary.offsets[boundary.targets + 1] - 1 - boundary.by_edge.sources
        signs = 1.0 - 2 * (nodes_left_out % 2)
        upwards = _build_signed(boundary.sources, boundary.targets, signs, boundary.num_src, boundary.num_dst)
        downwards = _build_signed(boundary.targets, boundary.sources, signs, boundary.num_dst, boundary.num_src)
        return {
            (low, "boundary", high): upwards,
            (high, "coboundary", low): downwards,
            (low, "upper", low): _build_laplacian(upwards),
            (high, "lower", high): _build_laplacian(downwards),
        }

    def lower(self, graph: Graph, h: dict[str, Tensor]) -> dict[str, Tensor]:
        return super().lower(graph, h | {ntype: h[ntype].abs() for ntype in self.ntypes[1:]})


def _build_signed(src: Tensor, dst: Tensor, weight: Tensor, num_src: int, num_dst: int) -> Adjacency:
    """Its degrees add up the absolute weights, which do not depend on the orientations."""
    edges = Adjacency.of(src, dst, num_src, num_dst, weight=weight)
    return replace(edges, in_degree=sum_by_index(weight.abs(), dst, num_dst))


def _add_matrices(parts: list[Adjacency]) -> Adjacency:
    """Returns the sum of square matrices, with one edge for each entry that is not zero."""
    count = parts[0].num_dst
    places, index = torch.cat([edges.targets * count + edges.sources for edges in parts]).unique(return_inverse=True)
    entries = sum_by_index(torch.cat([edges.data["weight"] for edges in parts]), index, len(places))
    places = places[entries != 0]
    return _build_signed(places % count, places // count, entries[entries != 0], count, count)


def _build_laplacian(incidence: Adjacency) -> Adjacency:
    """Returns M^T M for the signed matrix M of an incidence, with one edge for each entry that is not zero."""
    one, other = pair_edges(incidence)
    signs = incidence.data["weight"]
    count = incidence.num_src
    looped, diagonal = incidence.sources.unique(return_counts=True)
    src = torch.cat([incidence.sources[other], looped])
    dst = torch.cat([incidence.sources[one], looped])
    return _build_signed(src, dst, torch.cat([signs[one] * signs[other], diagonal.to(signs)]), count, count)
