"""All the ordered pairs of rows of a batch of small graphs, and what the graphs' structure says of each pair."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unified import ops
from unified.graph import Graph
from unified.graph.adjacency import Adjacency, offsets_of
from unified.graph.indexing import gather_rows
from unified.graph.matrices import MAX_NODES, adjacency_matrices
from unified.graph.segments import Segments


@dataclass(eq=False)
class AllPairs:
    """Lists each pair (i, j) of one graph as the edge from j to i of a complete graph, by i and then by j.

    Values for the pairs are [pairs, channels]. The same values as *matrices* are [rows, channels, largest graph], with
    j's place in its graph along the last axis, so that a sum over the graph's own edges multiplies them by A.
    """

    segments: Segments
    edges: Adjacency
    """Those of the complete graphs."""
    places: Tensor
    """Each row's position in its own graph."""
    is_real: Tensor
    """[rows, largest graph]: which entries of the matrices are not padding."""
    has_token: Tensor
    """For each pair, whether either end is a graph token."""

    @classmethod
    def of(cls, graph: Graph, what: str) -> "AllPairs":
        """Returns those of a whole graph, which keeps them. An error names `what` has asked."""
        graph.require_whole(what)
        is_token = graph.lifted.get("is_token")
        segments = graph.small_graphs(MAX_NODES + (is_token is not None), what)

        def build() -> AllPairs:
            assert segments.sizes is not None
            dst, src = segments.all_pairs()
            sizes = segments.sizes[segments.index]
            edges = Adjacency(
                offsets_of(sizes), src, len(sizes), sizes.float(), torch.ones_like(sizes, dtype=torch.bool)
            )
            places = torch.arange(len(sizes), device=sizes.device) - offsets_of(segments.sizes)[segments.index]
            columns = torch.arange(max([1, *segments.host_sizes.tolist()]), device=sizes.device)
            has_token = torch.zeros_like(src, dtype=torch.bool) if is_token is None else is_token[src] | is_token[dst]
            return cls(segments, edges, places, columns < sizes[:, None], has_token)

        return graph.edges.cached("all pairs", build)

    def number_edges(self, edges: Adjacency) -> Tensor:
        """Returns the pair that each of the graph's own edges joins."""
        return self.edges.offsets[edges.targets] + self.places[edges.sources]

    def build_identity(self, dtype: torch.dtype) -> Tensor:
        """Returns the identity matrices, with one channel."""
        return nn.functional.one_hot(self.places, self.is_real.shape[1]).to(dtype)[:, None]

    def list_entries(self, matrices: Tensor) -> Tensor:
        """Turns matrices into values for the pairs."""
        return matrices.transpose(1, 2)[self.is_real]

    def to_squares(self, values: Tensor, rows: Tensor) -> Tensor:
        """Lays the pairs' values out as [graphs, channels, size, size], for the `rows` of a bucket of `padded`."""
        num_graphs, size = rows.shape
        if len(self.segments.padded) > 1 or len(values) != num_graphs * size * size:
            pairs = self.edges.offsets[rows][..., None] + self.places[rows][:, None]
            values = gather_rows(values, pairs.flatten())
        return values.unflatten(0, (num_graphs, size, size)).permute(0, 3, 1, 2)


def measure_path_lengths(pairs: AllPairs, edges: Adjacency, farthest: int) -> Tensor:
    """Returns how many edges the shortest path from j to i has, or `farthest` + 1 if it has more or there is none."""

    def search() -> Tensor:
        frontier = pairs.build_identity(torch.bool)
        lengths = torch.where(frontier, 0, farthest + 1)
        for length in range(1, farthest + 1):
            frontier = (ops.aggregate(edges, frontier.float()) > 0) & (lengths > farthest)
            if not frontier.any():
                break
            lengths.masked_fill_(frontier, length)
        return pairs.list_entries(lengths)[:, 0]

    return edges.cached(("path lengths", farthest), search)


def compute_walk_probabilities(pairs: AllPairs, edges: Adjacency, count: int) -> Tensor:
    """Returns [pairs, count]: the entries of the powers 0 to `count` - 1 of D^-1 A."""
    scale = torch.where(edges.in_degree > 0, edges.in_degree.double(), torch.inf).reciprocal()
    powers = [pairs.build_identity(torch.float64)]
    for _ in range(count - 1):
        powers.append(ops.aggregate(edges, powers[-1], edges.data.get("weight"), scale))
    return pairs.list_entries(torch.cat(powers, 1))


def measure_resistances(graph: Graph) -> Tensor:
    """Returns each pair's resistance distance, with a unit resistor for an edge and its mirror image.

    It is -1 for a pair that no path joins.
    """

    def measure_each() -> Iterator[Tensor]:
        yield graph.edges.in_degree[:0].double()
        for matrix in adjacency_matrices(graph, graph.edges, "the resistance distance", weighted=False):
            conductances = (matrix + matrix.T) / 2
            values, vectors = torch.linalg.eigh(conductances.sum(1).diag() - conductances)
            is_zero = values < 1e-9
            inverse = (vectors / values.masked_fill(is_zero, torch.inf)) @ vectors.T
            is_joined = (vectors * is_zero) @ vectors.T > 0.5 / max(len(matrix), 1)
            resistances = inverse.diagonal()[:, None] + inverse.diagonal() - 2 * inverse
            yield torch.where(is_joined, resistances.clamp(min=0), -1).flatten()

    return graph.edges.cached("resistances", lambda: torch.cat(list(measure_each())))
