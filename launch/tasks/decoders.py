"""From the embeddings of an edge's two ends to its outputs. Their leading dimensions broadcast."""

import math

import torch
from torch import Tensor, nn

from launch.errors import ConfigError
from launch.tasks.target import Target
from unified.slots.maps import glorot

_LEAST_SQUARE = 1e-6  # of a distance, since a root has no gradient at 0
MANY_RELATIONS = 32
"""Beyond this many, link prediction has other defaults."""


class Dot(nn.Module):
    """Scores an edge by the dot product u . v of its ends' embeddings."""

    cost = 1
    """The values that it holds for each pair that it scores."""
    reads_features = False
    """Whether it takes in the edge's own features."""

    def __init__(self, width: int, target: Target) -> None:
        super().__init__()

    def forward(self, src: Tensor, dst: Tensor, relations: Tensor, edge_features: Tensor | None = None) -> Tensor:
        """Returns [..., outputs] from the ends [..., width], each pair's relation [...] and any features of it."""
        return torch.einsum("...d,...d->...", src, dst)[..., None]


class Cosine(Dot):
    """The cosine of the angle between u and v, divided by a temperature. A popular node gains nothing by length."""

    temperature = 0.15

    def forward(self, src: Tensor, dst: Tensor, relations: Tensor, edge_features: Tensor | None = None) -> Tensor:
        scaled_src = nn.functional.normalize(src, dim=-1) / self.temperature
        return super().forward(scaled_src, nn.functional.normalize(dst, dim=-1), relations)


class DistMult(Dot):
    """The sum of u * r * v, with a vector r for each relation and output."""

    def __init__(self, width: int, target: Target) -> None:
        super().__init__(width, target)
        # A sum over many relations makes long embeddings. From their huge first scores, training would only learn to
        # score all edges alike.
        deviation = 1 / width if target.kind == "link" and target.relations > MANY_RELATIONS else 1
        self.vectors = nn.Parameter(deviation * torch.randn(target.relations, target.width, width))
        if target.width > 1:  # Each labelled edge gets its own copy of its relation's vectors.
            self.cost = target.width * width

    def forward(self, src: Tensor, dst: Tensor, relations: Tensor, edge_features: Tensor | None = None) -> Tensor:
        # The relation goes with the end that has its shape, so that scoring against negatives is one matrix product.
        scaled_end, other_end = (src, dst) if src.shape[:-1] == relations.shape else (dst, src)
        return torch.einsum("...kd,...d->...k", scaled_end[..., None, :] * self.vectors[relations], other_end)


class Rotation(Dot):
    """-|R u + t - v|, where each relation turns pairs of columns by its angles R, and shifts them by t.

    The turn is that of RotatE (Sun et al., 2019), and the shift that of TransE (Bordes et al., 2013). A symmetric
    relation must be its own inverse, so it turns a fixed quarter of the pairs half round, and does nothing else.
    """

    is_symmetric: Tensor
    half_turns: Tensor

    def __init__(self, width: int, target: Target) -> None:
        super().__init__(width, target)
        if width % 2:
            raise ConfigError(f"task.decoder=rotation turns pairs of columns, and the embeddings have {width}")
        self.angles = nn.Parameter(torch.empty(target.relations, width // 2).uniform_(-math.pi, math.pi))
        self.shifts = nn.Parameter(torch.zeros(target.relations, width))
        is_symmetric = [target.symmetric or index in target.symmetric_relations for index in range(target.relations)]
        self.register_buffer("is_symmetric", torch.tensor(is_symmetric)[:, None], persistent=False)
        quarters = torch.arange(target.relations)[:, None] + torch.arange(width // 2)  # They differ by relation.
        self.register_buffer("half_turns", math.pi * (quarters % 4 == 0))

    def forward(self, src: Tensor, dst: Tensor, relations: Tensor, edge_features: Tensor | None = None) -> Tensor:
        angles = torch.where(self.is_symmetric, self.half_turns, self.angles)
        tables = angles.cos(), angles.sin(), self.shifts.masked_fill(self.is_symmetric, 0)
        cos, sin, shifts = (nn.functional.embedding(relations, table) for table in tables)
        # A turn keeps distances, so either end can be moved to the other: the one that has the relations' shape.
        if src.shape[:-1] == relations.shape:
            return -_measure_distances(_turn(src, cos, sin) + shifts, dst)[..., None]
        return -_measure_distances(_turn(dst - shifts, cos, -sin), src)[..., None]


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Multiplies the complex numbers [real parts, imaginary parts] by cos + i sin."""
    real, imaginary = x.chunk(2, -1)
    return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)


def _measure_distances(a: Tensor, b: Tensor) -> Tensor:
    """Returns |a - b|. Where the two broadcast, |a|^2 - 2 a . b + |b|^2 makes that one matrix product."""
    if a.shape == b.shape:
        return (a - b).square().sum(-1).clamp(min=_LEAST_SQUARE).sqrt()
    a_square, b_square = (x.square().sum(-1, keepdim=True) for x in (a, b))
    left = torch.cat([-2 * a, a_square, torch.ones_like(a_square)], -1)
    right = torch.cat([b, torch.ones_like(b_square), b_square], -1)
    return torch.einsum("...d,...d->...", left, right).clamp(min=_LEAST_SQUARE).sqrt()


class MLP(Dot):
    """W relu(A u + B v + C (u * v) + D e + b_r), for the edge's own features e. On undirected edges, A = B."""

    reads_features = True

    def __init__(self, width: int, target: Target) -> None:
        super().__init__(width, target)
        self.ends = nn.ModuleList(glorot(width, width) for _ in range(1 if target.symmetric else 2))
        self.product = glorot(width, width)
        self.out = glorot(width, target.width, bias=True)
        self.own = glorot(target.own_width, width) if target.own_width else None
        self.bias = nn.Parameter(torch.zeros(target.relations, width))
        self.cost = 4 * width

    def forward(self, src: Tensor, dst: Tensor, relations: Tensor, edge_features: Tensor | None = None) -> Tensor:
        hidden = self.ends[0](src) + self.ends[-1](dst) + self.product(src * dst) + self.bias[relations]
        if self.own is not None and edge_features is not None:
            hidden = hidden + self.own(edge_features)
        return self.out(hidden.relu())


DECODERS: dict[str, type[Dot]] = {"dot": Dot, "cosine": Cosine, "distmult": DistMult, "rotation": Rotation, "mlp": MLP}
