"""What the propagation `full_attention` can learn of a pair of nodes from the graph's structure or its positions."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from unified import ops
from unified.graph.indexing import gather_rows
from unified.graph.matrices import laplacians
from unified.slots.filling import IncomingEdges, Need, Shape, at_least_float32, if_any_edge_features
from unified.slots.geometry import lengths
from unified.slots.maps import glorot, matrices, perceptron
from unified.slots.pairs import AllPairs, measure_path_lengths, measure_resistances
from unified.slots.registry import Count, Length, Registry


class PairTerm(nn.Module):
    """Gives each pair of rows a number for each head. It is built with the propagation's `Shape`.

    Keyword-only arguments are its options.
    """

    needs: frozenset[Need] = frozenset()

    def __init__(self, shape: Shape) -> None:
        super().__init__()

    def forward(self, incoming: IncomingEdges, pairs: AllPairs) -> Tensor:
        """Returns [pairs, heads or 1]. `incoming` has the graph's own edges."""
        raise NotImplementedError


PAIR_TERMS = Registry("a term for pairs of nodes", PairTerm)


@PAIR_TERMS.register("path_length")
class PathLength(PairTerm):
    """A learned number for each length of the shortest path up to `farthest`, for any other pair, and for a token.

    In head k of K, counted from 1, the numbers start at -`slope` * k / K times the length.
    """

    def __init__(self, shape: Shape, *, farthest: Count = 16, slope: float = 0.0) -> None:
        super().__init__(shape)
        self.farthest = farthest
        slopes = slope * torch.arange(1, shape.channels + 1) / shape.channels
        self.table = nn.Parameter(nn.functional.pad(-torch.arange(farthest + 2)[:, None] * slopes, (0, 0, 0, 1)))

    def forward(self, incoming: IncomingEdges, pairs: AllPairs) -> Tensor:
        path_lengths = measure_path_lengths(pairs, incoming.edges, self.farthest)
        return gather_rows(self.table, path_lengths.masked_fill(pairs.has_token, self.farthest + 2))


@PAIR_TERMS.register("path_edges")
class PathEdges(PairTerm):
    """The mean of w_n . (the features of edge n) along a shortest path of at most `longest` edges.

    It is averaged over all the shortest paths of a pair, and is 0 on a graph without edge features.
    """

    def __init__(self, shape: Shape, *, longest: Count = 5) -> None:
        super().__init__(shape)
        self.needs = if_any_edge_features(shape)
        self.vectors = matrices(longest, shape.channels, shape.schema.edge_width) if self.needs else None

    def forward(self, incoming: IncomingEdges, pairs: AllPairs) -> Tensor:
        if self.vectors is None:
            return incoming.dst.new_zeros(1, 1).expand(len(pairs.has_token), 1)
        edges = incoming.edges
        path_lengths = measure_path_lengths(pairs, edges, len(self.vectors))
        by_position = at_least_float32(incoming.edge_features() @ self.vectors.mT)
        # The walks that are as long as a pair's distance are its shortest paths.
        num_walks = pairs.build_identity(by_position.dtype)
        sums = num_walks.new_zeros(len(num_walks), self.vectors.shape[1], num_walks.shape[2])
        means = sums
        length_matrices = torch.zeros_like(pairs.is_real, dtype=torch.long).masked_scatter(pairs.is_real, path_lengths)
        for length, of_edges in enumerate(by_position, 1):
            sums = ops.aggregate(edges, sums) + ops.aggregate(edges, num_walks, of_edges)
            num_walks = ops.aggregate(edges, num_walks)
            means = torch.where(length_matrices[:, None] == length, sums / (length * num_walks.clamp(min=1)), means)
        return pairs.list_entries(means)


class DistanceKernels(nn.Module):
    """Maps each pair's distance d to normal densities of g d + b, whose centres and deviations are learned.

    g and b are linear in the states of the pair's ends, so that they can depend on the kinds of two atoms.
    """

    def __init__(self, state: int, count: int, reach: float) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.linspace(0, reach, count))
        self.log_deviations = nn.Parameter(torch.full((count,), math.log(2 * reach / count)))
        self.of_ends = glorot(state, 4)
        nn.init.zeros_(self.of_ends.weight)

    def forward(self, pairs: AllPairs, distances: Tensor, h: Tensor) -> Tensor:
        """Returns [pairs, count], with zeros for a pair that has a token or a negative distance."""
        of_sources, of_destinations = at_least_float32(self.of_ends(h)).chunk(2, 1)
        stretch, shift = ops.edge_score(pairs.edges, of_sources.contiguous(), of_destinations.contiguous()).unbind(1)
        adjusted = (1 + stretch) * distances.to(stretch) + shift
        deviations = self.log_deviations.exp()
        densities = (-0.5 * ((adjusted[:, None] - self.centres) / deviations) ** 2).exp()
        has_distance = ~pairs.has_token & (distances >= 0)
        return densities / (math.sqrt(2 * math.pi) * deviations) * has_distance[:, None]


def measure_distances(pairs: AllPairs, pos: Tensor) -> Tensor:
    """Returns the Euclidean distance of each pair."""
    return lengths(ops.at_sources(pairs.edges, pos) - ops.at_targets(pairs.edges, pos))


@PAIR_TERMS.register("resistance")
class Resistance(PairTerm):
    """A perceptron of `kernels` learned Gaussians of the resistance distance, which start between 0 and `reach`."""

    def __init__(self, shape: Shape, *, kernels: Count = 16, reach: Length = 6.0) -> None:
        super().__init__(shape)
        self.kernels = DistanceKernels(shape.state, kernels, reach)
        self.map = perceptron(kernels, kernels, shape.channels, function="gelu")

    def measure(self, incoming: IncomingEdges, pairs: AllPairs) -> Tensor:
        return measure_resistances(incoming.graph)

    def forward(self, incoming: IncomingEdges, pairs: AllPairs) -> Tensor:
        return self.map(self.kernels(pairs, self.measure(incoming, pairs), incoming.dst))


@PAIR_TERMS.register("distance")
class Distance(Resistance):
    """As `resistance`, of the distance between the positions."""

    needs = frozenset({"positions"})

    def measure(self, incoming: IncomingEdges, pairs: AllPairs) -> Tensor:
        return measure_distances(pairs, incoming.graph.positions())


@PAIR_TERMS.register("diffusion")
class Diffusion(PairTerm):
    """The logarithm of the diffusion kernel exp(-`time` L_sym). As a bias, it multiplies the attention by that."""

    def __init__(self, shape: Shape, *, time: Length = 1.0) -> None:
        super().__init__(shape)
        self.time = time

    def forward(self, incoming: IncomingEdges, pairs: AllPairs) -> Tensor:
        def build() -> Tensor:
            by_graph = [(-self.time * matrix).matrix_exp() for matrix in laplacians(incoming.graph, "`diffusion`")]
            return torch.cat([kernel.flatten() for kernel in by_graph]).clamp(min=1e-30).log()[:, None]

        return incoming.edges.cached(("diffusion kernel", self.time), build)


@PAIR_TERMS.register("decay")
class Decay(PairTerm):
    """`rate` to the power relu(the length of the shortest path - s_k), for a learned s_k that is at first `start`.

    It is 0 for a pair that no path of at most `farthest` edges joins.
    """

    def __init__(
        self,
        shape: Shape,
        *,
        rate: Annotated[float, Field(gt=0, le=1)] = 0.6,
        start: float = 2.0,
        farthest: Count = 32,
    ) -> None:
        super().__init__(shape)
        self.rate = rate
        self.farthest = farthest
        self.starts = nn.Parameter(torch.full((shape.channels,), start))

    def forward(self, incoming: IncomingEdges, pairs: AllPairs) -> Tensor:
        path_lengths = measure_path_lengths(pairs, incoming.edges, self.farthest)[:, None]
        return self.rate ** (path_lengths - self.starts).relu() * (path_lengths <= self.farthest)
