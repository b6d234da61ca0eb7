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


class Complex(Lifting):
    """Each rank is a type. A cell receives from its `boundary`, and from `upper` cells that share a coface with it.

    It starts from the sum of its nodes' features and, for an edge, of the features of the edges between its ends.
    """

    typed = True
    shared = False
    offers = frozenset({"cofaces"})

    def __init__(self, shape: Shape, ranks: int) -> None:
        super().__init__(shape)
        self.ntypes = tuple(f"rank{rank}" for rank in range(ranks))
        self.outputs = ranks
        relations = [
            key for low, high in pairwise(self.ntypes) for key in ((low, "boundary", high), (low, "upper", low))
        ]
        self.schema = Schema(self.ntypes, tuple(relations))

    def higher_cells(self, neighbours: list[set[int]]) -> list[list[Cell]]:
        """Returns the cells of rank 2 and up, in order of their least node."""
        raise NotImplementedError

    def faces(self, cell: Cell) -> list[Cell]:
        return list(combinations(cell, len(cell) - 1))

    def input_widths(self, widths: dict[str, int]) -> dict[str, int]:
        return {ntype: sum(widths.values()) + self.edge_width * (rank == 1) for rank, ntype in enumerate(self.ntypes)}

    def _find_cells(self, graph: Graph) -> tuple[dict[RelationKey, Adjacency], list[Adjacency]]:
        """Returns the relations between cells and, for each rank, which nodes each cell has."""
        simple = simple_edges(graph)
        neighbours = (
            [set(run.tolist()) for run in simple.sources.cpu().split(simple.offsets.diff().tolist())]
            if simple.num_dst
            else []
        )
        edges: list[Cell] = [(u, v) for u, around in enumerate(neighbours) for v in sorted(around) if u < v]
        ranks: list[list[Cell]] = [[(node,) for node in range(len(neighbours))], edges, *self.higher_cells(neighbours)]

        def from_lists(runs: list[Any], count: int) -> Adjacency:
            flat = torch.tensor([member for run in runs for member in run], dtype=torch.long)
            owners = torch.repeat_interleave(torch.tensor(list(map(len, runs)), dtype=torch.long))
            return Adjacency.of(flat, owners, count, len(runs)).to(simple.offsets.device)

        relations: dict[RelationKey, Adjacency] = {}
        for (low, high), (lower, cells) in zip(pairwise(self.ntypes), pairwise(ranks), strict=True):
            places = {cell: place for place, cell in enumerate(lower)}
            boundary = from_lists([[places[face] for face in self.faces(cell)] for cell in cells], len(lower))
            one, other = expand_runs(boundary.offsets[boundary.targets], boundary.offsets.diff()[boundary.targets])
            one, other = one[one != other], other[one != other]
            upper = Adjacency.of(
                boundary.sources[other], boundary.sources[one], len(lower), len(lower), via=boundary.targets[one]
            )
            relations |= {(low, "boundary", high): boundary, (low, "upper", low): upper}
        return relations, [from_lists(cells, len(neighbours)) for cells in ranks]

    def make_rows(self, graph: Graph, x: Tensor) -> tuple[Graph, States]:
        relations, members = graph.edges.cached((type(self), self.extra_repr()), lambda: self._find_cells(graph))
        nodes = dict(zip(self.ntypes, members, strict=True))
        start = {
            ntype: x.new_zeros(cells.num_dst, x.shape[1]).index_add(0, cells.targets, x[cells.sources])
            for ntype, cells in nodes.items()
        }
        if self.edge_width:
            edges = graph.edges
            ends = members[1].sources.view(-1, 2)
            u = edges.sources.minimum(edges.targets)
            v = edges.sources.maximum(edges.targets)
            rows = torch.searchsorted(ends[:, 0] * len(x) + ends[:, 1], (u * len(x) + v)[u != v])
            data = edges.data.get("feat", edges.weights()).reshape(len(u), self.edge_width).to(x)[u != v]
            start[self.ntypes[1]] = torch.cat(
                [start[self.ntypes[1]], x.new_zeros(len(ends), self.edge_width).index_add(0, rows, data)], 1
            )
        anchors = {ntype: cells.sources[cells.offsets[:-1]] for ntype, cells in nodes.items()}
        shares: list[Any] = [
            (ntype, cells.targets, cells.sources, 1 / cells.in_degree[cells.targets].to(x))
            for ntype, cells in nodes.items()
        ]
        return self.assemble(graph, anchors, relations, shares), start


@filling("domain", "simplices")
class Simplices(Complex):
    """The cliques of up to `rank` + 1 nodes."""

    def __init__(self, shape: Shape, *, rank: Annotated[int, Field(ge=1, le=8)] = 2) -> None:
        super().__init__(shape, rank + 1)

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
    """Nodes, edges, and the rings without a chord of up to `longest` nodes."""

    def __init__(self, shape: Shape, *, longest: Annotated[int, Field(ge=3, le=32)] = 6) -> None:
        super().__init__(shape, 3)
        self.longest = longest

    def extra_repr(self) -> str:
        return f"longest={self.longest}"

    def faces(self, cell: Cell) -> list[Cell]:
        return [(min(ends), max(ends)) for ends in pairwise((*cell, cell[0]))] if len(cell) > 2 else super().faces(cell)

    def higher_cells(self, neighbours: list[set[int]]) -> list[list[Cell]]:
        rings: list[Cell] = []
        steps = 0
        for first, around in enumerate(neighbours):
            # Paths without a chord from a ring's least node, each with the nodes that would give it one.
            paths: list[tuple[Cell, set[int]]] = [((first, second), {second}) for second in around if second > first]
            while paths:
                path, barred = paths.pop()
                options = [node for node in neighbours[path[-1]] - barred if node > first]
                rings += [(*path, node) for node in options if node in around and node > path[1]]  # One way round.
                if len(path) + 1 < self.longest:
                    barred = barred | neighbours[path[-1]]
                    paths += [((*path, node), barred) for node in options if node not in around]
                require_few(
                    (steps := steps + 1 + len(options)) + len(rings) * self.longest**2, "paths and links of rings"
                )
        return [rings]
