"""Local operators whose weights read the nodes' positions, or scores that a geometric message has made."""

import torch
from torch import Tensor, nn

from unified import ops
from unified.graph.adjacency import Adjacency
from unified.ops.score import Score
from unified.slots import geometry
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.geometry import RadialBasis
from unified.slots.maps import glorot, matrices, perceptron
from unified.slots.propagation.attention import Attending
from unified.slots.propagation.base import Local, Propagation, Weights, inverse
from unified.slots.registry import Count, Length, Rate, filling
from unified.slots.tensor_maps import TensorKernel, TensorLinear, split_heads, split_tensors
from unified.slots.vector_maps import normalize_scalars


@filling("propagation", "b_spline")
class BSpline(Local):
    """P_k[i, j] = B_k(x_j - x_i) / d_i, for the linear B-splines B_k on a grid from -`extent` to `extent`."""

    linear = defers = True
    bipartite = False
    symmetry = "translation"
    needs = frozenset({"positions"})
    offers = frozenset({"spline_grid"})
    requires = {"channels": "spline_grid"}

    def __init__(self, shape: Shape, *, extent: Length = 5.0) -> None:
        super().__init__(shape)
        self.extent = extent
        self.size = round(shape.channels ** (1 / shape.schema.dimensions))

    def weigh(self, incoming: IncomingEdges, values: Tensor) -> Weights:
        places = ((incoming.displacements() / self.extent).clamp(-1, 1) + 1) * ((self.size - 1) / 2)
        hats = (1 - (places[..., None] - torch.arange(self.size, device=places.device)).abs()).relu()
        products, *others = hats.unbind(1)
        for factors in others:
            products = (products[:, :, None] * factors[:, None]).flatten(1)
        return Weights(products, inverse(incoming.edges.counts, values), unbiased=True)


@filling("propagation", "filtered_attention")
class FilteredAttention(Local):
    """P_k[i, j] = silu(q_i . k_j * silu(W (exponential basis of d) + b)), faded to the `cutoff`, with self-loops.

    Queries and keys are maps of the normalised scalars. There is no softmax.
    """

    bipartite = False
    needs = frozenset({"positions"})
    layouts = frozenset({"vectors"})

    def __init__(self, shape: Shape, *, count: Count = 32, cutoff: Length = 5.0) -> None:
        super().__init__(shape)
        self.features = shape.width
        self.heads = shape.channels
        width = shape.channels * max(shape.width // shape.channels, 1)
        self.basis = RadialBasis("exponential", count, cutoff)
        self.query = glorot(shape.width, width, bias=True)
        self.key = glorot(shape.width, width, bias=True)
        self.filter = perceptron(count, width, function="silu", closed=True)

    def support(self, incoming: IncomingEdges) -> Adjacency:
        return incoming.edges.with_loop_slots

    def weigh(self, incoming: IncomingEdges, values: Tensor) -> Weights:
        lengths = geometry.lengths(incoming.displacements())
        queries = incoming.at_targets(self.query(normalize_scalars(incoming.dst, self.features)))
        keys = incoming.at_sources(self.key(normalize_scalars(incoming.src, self.features)))
        scores = (queries * keys * self.filter(self.basis(lengths))).unflatten(1, (self.heads, -1)).sum(2)
        fade = geometry.cosine_cutoff(lengths, self.basis.cutoff) * incoming.edges.data.get("inverse_probability", 1)
        return Weights(nn.functional.silu(scores) * fade[:, None])


@filling("propagation", "tensor_attention")
class TensorAttention(Attending):
    """The score is the scaled product of the tensors W h_i and k_ij, which is made like the message `tensor_kernel`."""

    symmetry = "rotation"
    needs = frozenset({"positions"})
    layouts = frozenset({"tensors"})
    requires = {"message": "tensor_heads"}

    def __init__(self, shape: Shape, *, hidden: Count = 16, dropout: Rate = 0.0) -> None:
        super().__init__(shape, dropout=dropout)
        width = shape.channels * (shape.message // 9)
        self.bipartite = False
        self.features = shape.width
        self.heads = shape.channels
        self.scale = (9 * width) ** -0.5
        self.query = TensorLinear([shape.width] * 3, [width] * 3)
        self.key = TensorKernel(shape.width, width, hidden)

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        queries = split_heads(torch.cat(self.query(split_tensors(incoming.dst, self.features)), 1), self.heads)
        keys = split_heads(self.key(incoming), self.heads)
        return Score(bias=ops.edge_dot(incoming.edges.by_edge, keys, self.scale * queries))


@filling("propagation", "message_attention")
class MessageAttention(Attending):
    """The score is a_k . f(z), for the scalars z that follow the message, and a smooth leaky relu f."""

    layouts = frozenset({"tensors"})
    offers = frozenset({"head_scores"})
    requires = {"message": "head_scores"}

    def __init__(self, shape: Shape, *, slope: float = 0.2, dropout: Rate = 0.0) -> None:
        super().__init__(shape, dropout=dropout)
        self.slope = slope
        self.width = shape.message
        self.vectors = matrices(shape.channels, shape.message // 9)

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        z = values[..., self.width :]
        return Score(bias=(z * (self.slope + (1 - self.slope) * z.sigmoid()) * self.vectors).sum(2))

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        return self.weigh(incoming, values).apply(incoming.edges, values[..., : self.width], per_edge=True)


@filling("propagation", "vector_attention")
class VectorAttention(Propagation):
    """Each feature has its own softmax, over the in-edges and a self-loop, of an MLP of what follows the message."""

    edgewise = divisible = True
    offers = frozenset({"feature_scores"})
    requires = {"message": "feature_scores"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.map = perceptron(shape.message, shape.message, shape.message)

    def support(self, incoming: IncomingEdges) -> Adjacency:
        return incoming.edges.with_loop_slots

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        values, relations = values.chunk(2, 2)
        shares = ops.edge_softmax(incoming.edges, self.map(relations).flatten(1)).to(values.dtype)
        return ops.aggregate(incoming.edges.by_edge, values * shares.view_as(values))
