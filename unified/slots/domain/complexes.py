"""Domains of cells in ranks: nodes, edges, and then cliques or rings."""

from itertools import combinations, pairwise
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from unified.graph import Graph, RelationKey, Schema
from unified.graph.adjacency import Adjacency, expand_runs
from unified.slots.domain.lifted import Lifting, require_few, simple_edges
from unified.slots.filling import Shape, States
from unified.slots.registry import filling

Cell = tuple[int, ...]
"""Its nodes: in rising order or, for a ring, in order round it."""
Rank = Annotated[int, Field(ge=1, le=8)]
RingSize = Annotated[int, Field(ge=3, le=32)]


def list_neighbours(graph: Graph) -> list[set[int]]:
    """Returns each node's neighbours, whichever way the edges point."""
    simple = simple_edges(graph)
    runs = simple.sources.cpu().split(simple.offsets.diff().tolist()) if simple.num_dst else ()
    return [set(run.tolist()) for run in runs]


def find_rings(neighbours: list[set[int]], longest: int) -> list[Cell]:
    """Returns the rings without a chord of up to `longest` nodes, in order of their least node."""
    rings: list[Cell] = []
    steps = 0
    for first, around in enumerate(neighbours):
        # Paths without a chord from a ring's least node, each with the nodes that would give it one.
        paths: list[tuple[Cell, set[int]]] = [((first, second), {second}) for second in around if second > first]
        while paths:
            path, barred = paths.pop()
            options = [node for node in neighbours[path[-1]] - barred if node > first]
            rings += [(*path, node) for node in options if node in around and node > path[1]]  # One way round.
            if len(path) + 1 < longest:
                barred = barred | neighbours[path[-1]]
                paths += [((*path, node), barred) for node in options if node not in around]
            require_few((steps := steps + 1 + len(options)) + len(rings) * longest**2, "paths and links of rings")
    return rings


def pair_edges(incidence: Adjacency) -> tuple[Tensor, Tensor]:
    """Lists the ordered pairs of two different edges that have the same destination."""
    lengths = incidence.offsets.diff()[incidence.targets]
    require_few(lengths.sum(), "links between cells")
    one, other = expand_runs(incidence.offsets[incidence.targets], lengths)
    return one[one != other], other[one != other]


def _join_sources(incidence: Adjacency) -> Adjacency:
    """Joins each two sources that have a destination in common. The column `via` is that destination."""
    one, other = pair_edges(incidence)
    count = incidence.num_src
    return Adjacency.of(incidence.sources[other], incidence.sources[one], count, count, via=incidence.targets[one])


class Complex(Lifting):
    """Each rank is a type. A cell receives from its `boundary`, and from `upper` cells that share a coface with it.

    With `lower`, it also receives from the cells that share a face with it. It starts from the sum of its nodes'
    features and, for an edge, of the features of the edges between its ends.
    """

    typed = True
    shared = False
    offers = frozenset({"cofaces"})

    def __init__(self, shape: Shape, ranks: int, lower: bool) -> None:
        super().__init__(shape)
        self.ntypes = tuple(f"rank{rank}" for rank in range(ranks))
        self.outputs = ranks
        relations = [
            key for low, high in pairwise(self.ntypes) for key in ((low, "boundary", high), (low, "upper", low))
        ]
        if lower:
            relations += [(ntype, "lower", ntype) for ntype in self.ntypes[1:]]
        self.schema = Schema(self.ntypes, tuple(relations))

    def higher_cells(self, neighbours: list[set[int]]) -> list[list[Cell]]:
        """Returns the cells of rank 2 and up, in order of their least node."""
        raise NotImplementedError

    def faces(self, cell: Cell) -> list[Cell]:
        return list(combinations(cell, len(cell) - 1))

    def input_widths(self, widths: dict[str, int]) -> dict[str, int]:
        return {ntype: sum(widths.values()) + self.edge_width * (rank == 1) for rank, ntype in enumerate(self.ntypes)}

    def find_cells(self, graph: Graph) -> tuple[dict[RelationKey, Adjacency], list[Adjacency]]:
        """Returns the relations between cells and, for each rank, which nodes each cell has."""
        neighbours = list_neighbours(graph)
        edges: list[Cell] = [(u, v) for u, around in enumerate(neighbours) for v in sorted(around) if u < v]
        ranks: list[list[Cell]] = [[(node,) for node in range(len(neighbours))], edges, *self.higher_cells(neighbours)]

        def from_lists(runs: list[Any], count: int) -> Adjacency:
            flat = torch.tensor([member for run in runs for member in run], dtype=torch.long)
            owners = torch.repeat_interleave(torch.tensor(list(map(len, runs)), dtype=torch.long))
            return Adjacency.of(flat, owners, count, len(runs)).to(graph.edges.offsets.device)

        relations: dict[RelationKey, Adjacency] = {}
        for (low, high), (lower, cells) in zip(pairwise(self.ntypes), pairwise(ranks), strict=True):
            places = {cell: place for place, cell in enumerate(lower)}
            boundary = from_lists([[places[face] for face in self.faces(cell)] for cell in cells], len(lower))
            relations |= self.build_relations(low, high, boundary)
        return relations, [from_lists(cells, len(neighbours)) for cells in ranks]

    def build_relations(self, low: str, high: str, boundary: Adjacency) -> dict[RelationKey, Adjacency]:
        """Returns the relations that follow from the `boundary` of the rank `high`."""
        relations = {(low, "boundary", high): boundary, (low, "upper", low): _join_sources(boundary)}
        if (high, "lower", high) in self.schema.relations:
            relations[high, "lower", high] = _join_sources(boundary.transposed)
        return relations

    def start_features(self, graph: Graph, x: Tensor, nodes: dict[str, Adjacency]) -> dict[str, Tensor]:
        """Returns the features of the cells, given those of the nodes and which `nodes` each cell has."""
        start = {
            ntype: x.new_zeros(cells.num_dst, x.shape[1]).index_add(0, cells.targets, x[cells.sources])
            for ntype, cells in nodes.items()
        }
        if self.edge_width:
            edges = graph.edges
            ends = nodes[self.ntypes[1]].sources.view(-1, 2)
            u = edges.sources.minimum(edges.targets)
            v = edges.sources.maximum(edges.targets)
            rows = torch.searchsorted(ends[:, 0] * len(x) + ends[:, 1], (u * len(x) + v)[u != v])
            data = edges.data.get("feat", edges.weights()).reshape(len(u), self.edge_width).to(x)[u != v]
            start[self.ntypes[1]] = torch.cat(
                [start[self.ntypes[1]], x.new_zeros(len(ends), self.edge_width).index_add(0, rows, data)], 1
            )
        return start

    def make_rows(self, graph: Graph, x: Tensor) -> tuple[Graph, States]:
        key = (type(self), self.extra_repr(), self.schema)
        relations, members = graph.edges.cached(key, lambda: self.find_cells(graph))
        nodes = dict(zip(self.ntypes, members, strict=True))
        anchors = {ntype: cells.sources[cells.offsets[:-1]] for ntype, cells in nodes.items()}
        shares: list[Any] = [
            (ntype, cells.targets, cells.sources, 1 / cells.in_degree[cells.targets].to(x))
            for ntype, cells in nodes.items()
        ]
        return self.assemble(graph, anchors, relations, shares, nodes=nodes), self.start_features(graph, x, nodes)


@filling("domain", "simplices")
class Simplices(Complex):
    """The cliques of up to `rank` + 1 nodes. Their relations are `boundary`, `upper` and, if asked for, `lower`."""

    def __init__(self, shape: Shape, *, rank: Rank = 2, lower: bool = False) -> None:
        super().__init__(shape, rank + 1, lower)

    def extra_repr(self) -> str:
        return f"rank={len(self.ntypes) - 1}"

    def higher_cells(self, neighbours: list[set[int]]) -> list[list[Cell]]:
        later = [{other for other in around if other > node} for node, around in enumerate(neighbours)]
        ranks: list[list[Cell]] = [[(u, v) for u, around in enumerate(later) for v in sorted(around)]]
        for _ in self.ntypes[2:]:
            ranks.append([])
            for clique in ranks[-2]:
                ranks[-1] += [(*clique, node) for node in sorted(set.intersection(*(later[u] for u in clique)))]
                require_few(len(ranks[-1]) * len(clique) ** 2, "links between cliques")
        return ranks[1:]


@filling("domain", "cells")
class Cells(Complex):
    """Nodes, edges, and the rings without a chord of up to `longest` nodes, with the relations of `simplices`."""

    def __init__(self, shape: Shape, *, longest: RingSize = 6, lower: bool = False) -> None:
        super().__init__(shape, 3, lower)
        self.longest = longest

    def extra_repr(self) -> str:
        return f"longest={self.longest}"

    def faces(self, cell: Cell) -> list[Cell]:
        return [(min(ends), max(ends)) for ends in pairwise((*cell, cell[0]))] if len(cell) > 2 else super().faces(cell)

    def higher_cells(self, neighbours: list[set[int]]) -> list[list[Cell]]:
        return [find_rings(neighbours, self.longest)]
