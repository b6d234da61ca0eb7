"""Messages between states that hold scalars s and vectors v."""

import torch
from torch import Tensor, nn

from unified import ops
from unified.errors import LayerError, WidthError
from unified.slots import geometry
from unified.slots.filling import IncomingEdges, Shape, if_any_edge_features
from unified.slots.geometry import RadialBasis
from unified.slots.maps import Function, glorot, perceptron
from unified.slots.message.geometric import Geometric
from unified.slots.registry import Count, Length, filling
from unified.slots.vector_maps import VectorPerceptrons, normalize_scalars


class VectorMessage(Geometric):
    layouts = frozenset({"vectors"})

    def __init__(self, shape: Shape, tied: bool = True) -> None:
        super().__init__(shape, tied=tied)
        self.parts = shape.parts
        self.features = shape.width


@filling("message", "filtered_scalars")
class FilteredScalars(VectorMessage):
    """(W s_j + b) * function(V (exponential basis of the edge's length) + c). With `norm`, s is first normalised."""

    offers = frozenset({"only_scalars"})

    def __init__(
        self, shape: Shape, *, norm: bool = True, function: Function = "silu", count: Count = 32, cutoff: Length = 5.0
    ) -> None:
        super().__init__(shape, tied=False)
        self.norm = norm
        self.basis = RadialBasis("exponential", count, cutoff)
        self.map = glorot(shape.width, self.channels * self.width, bias=True)
        self.filter = perceptron(count, self.channels * self.width, function=function, closed=True)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        scalars = normalize_scalars(incoming.src, self.features) if self.norm else incoming.src[:, : self.features]
        filters = self.filter(self.basis(geometry.lengths(incoming.displacements())))
        return self.split(incoming.at_sources(self.map(scalars)) * filters)


@filling("message", "filtered_vectors")
class FilteredVectors(VectorMessage):
    """a v_j + b (x_j - x_i) / d, where [a, b] = (W norm(s_j) + c) * silu(V (exponential basis of d) + c')."""

    def __init__(self, shape: Shape, *, count: Count = 32, cutoff: Length = 5.0) -> None:
        super().__init__(shape)
        self.width = shape.state - shape.width
        self.basis = RadialBasis("exponential", count, cutoff)
        self.map = glorot(shape.width, 2 * shape.width, bias=True)
        self.filter = perceptron(count, 2 * shape.width, function="silu", closed=True)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        gaps = incoming.displacements()
        factors = incoming.at_sources(self.map(normalize_scalars(incoming.src, self.features)))
        keep, along = (factors * self.filter(self.basis(geometry.lengths(gaps))))[:, None].chunk(2, 2)
        vectors = incoming.at_sources(self.parts.split(incoming.src)["vectors"])
        return (keep * vectors + along * geometry.directions(gaps)[..., None]).flatten(1)[:, None]


@filling("message", "vector_perceptrons")
class VectorPerceptronMessage(VectorMessage):
    """`layers` vector perceptrons of both ends' states, and of the edge's length, direction and features."""

    def __init__(self, shape: Shape, *, layers: Count = 3, count: Count = 16, cutoff: Length = 5.0) -> None:
        super().__init__(shape)
        width = shape.width
        self.width = shape.state
        self.needs |= if_any_edge_features(shape)
        self.basis = RadialBasis("gaussians", count, cutoff)
        inputs = (2 * width + count + shape.schema.edge_width, 2 * width + 1)
        self.map = VectorPerceptrons([inputs, *[(width, width)] * layers])

    def forward(self, incoming: IncomingEdges) -> Tensor:
        gaps = incoming.displacements()
        src = self.parts.split(incoming.at_sources(incoming.src))
        dst = self.parts.split(incoming.at_targets(incoming.dst))
        features = [incoming.edge_features()] if "edge_features" in self.needs else []
        scalars, vectors = self.map(
            torch.cat([src["scalars"], self.basis(geometry.lengths(gaps)), *features, dst["scalars"]], 1),
            torch.cat([src["vectors"], geometry.directions(gaps)[..., None], dst["vectors"]], 2),
        )
        return self.parts.join(scalars=scalars, vectors=vectors)[:, None]


@filling("message", "vector_scalar_attention")
class VectorScalarAttention(VectorMessage):
    """[m, a v_j + b r], for the edge's direction r, where [a, b] = silu(W m + c) and m = alpha W norm(s_j) * f(e).

    Each head's alpha is silu(q_i . k_j * f(e)), faded to the `cutoff`, and each f is a dense layer. The edge's state e
    starts from (s_i + s_j) * W (a basis of its length), and gains f(e) times the product of W v_i and W v_j across r.
    """

    def __init__(self, shape: Shape, *, count: Count = 32, cutoff: Length = 5.0) -> None:
        super().__init__(shape)
        width = shape.width
        if width % shape.heads:
            raise LayerError(f"model.heads is {shape.heads}, which does not divide model.hidden, {width}")
        if shape.depth and shape.schema.edge_width != width:
            raise WidthError("the message slot's `vector_scalar_attention` needs the edge states of such a layer")
        self.width = shape.state
        self.heads = shape.heads
        self.basis = RadialBasis("exponential", count, cutoff)
        self.embed = None if shape.depth else glorot(count, width, bias=True)
        self.query, self.key, self.value = (glorot(width, width, bias=True) for _ in range(3))
        self.filters = perceptron(width, 2 * width, function="silu", closed=True)
        self.gates = perceptron(width, 2 * width, function="silu", closed=True)
        if not shape.last:
            self.edge_state_width = width
            self.of_src = glorot(width, width)
            self.of_dst = glorot(width, width)
            self.of_edge = perceptron(width, width, function="silu", closed=True)
        if shape.depth:
            self.needs |= {"edge_features"}

    def forward(self, incoming: IncomingEdges) -> Tensor:
        src = self.parts.split(incoming.src)
        dst = self.parts.split(incoming.dst)
        gaps = incoming.displacements()
        lengths = geometry.lengths(gaps)
        directions = geometry.directions(gaps)[..., None]
        if self.embed is None:
            states = incoming.edge_features()
        else:
            states = ops.edge_score(incoming.edges, src["scalars"], dst["scalars"]) * self.embed(self.basis(lengths))

        normalized = normalize_scalars(incoming.src, self.features)
        of_keys, of_values = self.filters(states).chunk(2, 1)
        queries = incoming.at_targets(self.query(normalized[: len(incoming.dst)]))
        scores = (queries * incoming.at_sources(self.key(normalized)) * of_keys).unflatten(1, (self.heads, -1)).sum(2)
        attention = nn.functional.silu(scores) * geometry.cosine_cutoff(lengths, self.basis.cutoff)[:, None]
        values = (incoming.at_sources(self.value(normalized)) * of_values).unflatten(1, (self.heads, -1))
        scalars = (attention[..., None] * values).flatten(1)
        keep, along = self.gates(scalars)[:, None].chunk(2, 2)
        vectors = keep * incoming.at_sources(src["vectors"]) + along * directions

        if self.edge_state_width:
            ends = incoming.at_sources(self.of_src(src["vectors"])), incoming.at_targets(self.of_dst(dst["vectors"]))
            first, second = (end - (end * directions).sum(1, keepdim=True) * directions for end in ends)
            incoming.update_edge_states(states + self.of_edge(states) * (first * second).sum(1))
        return self.parts.join(scalars=scalars, vectors=vectors)[:, None]
