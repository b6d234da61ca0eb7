"""Updates that come with attention: gates, norms and feed-forward blocks."""

from typing import Literal

import torch
from torch import Tensor, nn

from unified.ops.affine import Product as MatrixProduct
from unified.ops.affine import affine
from unified.slots.bundled import CopiesByRun
from unified.slots.filling import Destinations, Shape
from unified.slots.maps import Dropout, Function, glorot, perceptron
from unified.slots.norms import BatchNorm
from unified.slots.registry import Count, filling
from unified.slots.update.base import Closing, Update, added, between_layers, require_kept, require_mixed

TransformerNorm = Literal["layer", "batch"]


def _interpolate(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
    """`torch.lerp`, for arguments whose types may differ under autocast."""
    return torch.lerp(start, end.to(start.dtype), share.to(start.dtype))


@filling("update", "feed_forward")
class FeedForward(Update):
    """x = norm(ego + W mixed + b), and then norm(x + MLP(x)), where the `norm` is a `layer` or a `batch` norm.

    With `norm_first`, x = ego + W mixed + b and then x + MLP(norm(x)), and a model's last layer ends in a norm. With
    `degree_scaler`, mixed is first multiplied by u + v log(1 + degree), for learned vectors u and v.
    """

    def __init__(
        self,
        shape: Shape,
        *,
        function: Function = "relu",
        expansion: Count = 2,
        norm: TransformerNorm = "layer",
        norm_first: bool = False,
        degree_scaler: bool = False,
    ) -> None:
        super().__init__(shape)
        width = shape.width
        require_kept(shape, width, "feed_forward")
        self.norm_first = norm_first
        self.out = glorot(shape.mixed, width, bias=True)
        self.feed = perceptron(width, expansion * width, width, function=function)
        num_norms = 1 if norm_first and not shape.last else 2
        self.norms = nn.ModuleList((BatchNorm if norm == "batch" else nn.LayerNorm)(width) for _ in range(num_norms))
        self.dropout = Dropout(shape.dropout)
        self.degree_scaler = nn.Parameter(torch.eye(2, 1).repeat(1, shape.mixed)) if degree_scaler else None

    def apply_at(self, destinations: Destinations, ego: Tensor | None, mixed: Tensor) -> Tensor:
        return self(ego, mixed, destinations)

    def forward(self, ego: Tensor, mixed: Tensor, destinations: Destinations) -> Tensor:
        def normalize(index: int, x: Tensor) -> Tensor:
            norm = self.norms[index]
            return norm(x, destinations.graph, destinations.ntype) if isinstance(norm, BatchNorm) else norm(x)

        if self.degree_scaler is not None:
            constant, slope = self.degree_scaler
            mixed = mixed * (constant + slope * destinations.degrees.to(slope).log1p()[:, None])
        x = ego + self.dropout(self.out(mixed))
        normalized = normalize(0, x)
        x = (x if self.norm_first else normalized) + self.dropout(self.feed(normalized))
        return normalize(1, x) if len(self.norms) > 1 else x


@filling("update", "residual_mlp")
class ResidualMLP(Update):
    """norm(x + MLP(x)), where x = ego + mixed."""

    adds_ego = True

    def __init__(self, shape: Shape, *, function: Function = "relu", expansion: Count = 2) -> None:
        super().__init__(shape)
        require_kept(shape, shape.width, "residual_mlp", optional=True)
        require_mixed(shape, shape.width, "residual_mlp")
        self.feed = perceptron(shape.width, expansion * shape.width, shape.width, function=function)
        self.norm = nn.LayerNorm(shape.width)
        self.dropout = Dropout(shape.dropout)

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        x = added(ego, mixed)
        return self.norm(x + self.dropout(self.feed(x)))


@filling("update", "gated_residual")
class GatedResidual(Update):
    """`activation`, with layer norm, of g ego + (1 - g) mixed, where g = sigmoid(w . [mixed, ego, mixed - ego])."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.width, "gated_residual")
        require_mixed(shape, shape.width, "gated_residual")
        self.gate = glorot(3 * shape.width, 1)
        self.outer = Closing(shape.width, "relu", "layer", shape.dropout, shape.last)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        return self.outer(None, _interpolate(mixed, ego, self.gate(torch.cat([mixed, ego, mixed - ego], 1)).sigmoid()))


@filling("update", "skip_gate")
class SkipGate(Update):
    """a (W gelu(mixed) + b) + (1 - a) ego, for one learned a between 0 and 1."""

    takes_bundles = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.width, "skip_gate")
        self.out = glorot(shape.mixed, shape.width, bias=True)
        self.skip = nn.Parameter(torch.ones(1))
        self.dropout = Dropout(shape.dropout)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        return _interpolate(ego, self.dropout(self.out(nn.functional.gelu(mixed))), self.skip.sigmoid())

    def forward_by_type(self, updates: CopiesByRun, ego: Tensor | None, mixed: Tensor) -> Tensor:
        assert ego is not None
        mapped = updates.linear(nn.functional.gelu(mixed), "out")
        return _interpolate(ego, self.dropout(mapped), updates.spread("skip").sigmoid())


@filling("update", "product")
class Product(Update):
    """relu(W (norm(mixed) * (ego + beta)) + b), which raises the degree of the polynomial that the model is.

    With `beta: null`, it is the sigmoid of a learned vector.
    """

    def __init__(self, shape: Shape, *, beta: float | None = 0.9) -> None:
        super().__init__(shape)
        require_kept(shape, shape.mixed, "product")
        self.beta = beta
        self.beta_logits = nn.Parameter(torch.zeros(shape.mixed)) if beta is None else None
        self.norm = nn.LayerNorm(shape.mixed)
        self.out = glorot(shape.mixed, shape.width, bias=True)
        self.dropout = between_layers(shape)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        beta = self.beta if self.beta_logits is None else self.beta_logits.sigmoid()
        assert beta is not None
        return self.dropout(self.out(self.norm(mixed) * (ego + beta)).relu())


@filling("update", "gated_product")
class GatedProduct(Update):
    """(1 - beta) norm(relu(U ego + c) * x) + beta x, for x = relu(mixed + W ego + b) and a learned vector beta."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.width, "gated_product")
        require_mixed(shape, shape.width, "gated_product")
        self.own = glorot(shape.width, shape.width, bias=True)
        self.factor = glorot(shape.width, shape.width, bias=True)
        self.norm = nn.LayerNorm(shape.width)
        self.beta_logits = nn.Parameter(torch.zeros(shape.width))
        self.rate = 0.0 if shape.last else shape.dropout

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        x = affine([MatrixProduct(ego, self.own.weight)], [mixed], self.own.bias, "relu", self.rate * self.training)
        factor = affine([MatrixProduct(ego, self.factor.weight)], [], self.factor.bias, "relu")
        return _interpolate(self.norm(factor * x), x, self.beta_logits.sigmoid())
