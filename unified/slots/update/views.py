"""Updates that give the ego term, and each view that the mix has laid side by side, a perceptron of its own."""

import torch
from torch import Tensor, nn

from unified.errors import LayerError
from unified.ops.affine import by_head
from unified.slots.filling import Shape
from unified.slots.maps import Dropout, glorot, matrices
from unified.slots.registry import filling
from unified.slots.update.base import Closing, Update, require_kept


class _ViewLinear(nn.Module):
    """An affine map for each view, from [rows, views, width] to the same shape."""

    def __init__(self, views: int, width: int) -> None:
        super().__init__()
        self.weight = matrices(views, width, width)
        self.bias = nn.Parameter(torch.zeros(views, width))

    def forward(self, x: Tensor) -> Tensor:
        return by_head(x, self.weight) + self.bias


class OfViews(Update):
    """Its tokens are the ego term and the views. It ends with relu(W [tokens] + b), even in the last layer."""

    requires = {"mix": "views"}

    def __init__(self, shape: Shape, name: str) -> None:
        super().__init__(shape)
        require_kept(shape, shape.width, name)
        if shape.copy is None and len(set(shape.views)) > 1:
            raise LayerError(f"the update `{name}` needs weights for each node type; unset the domain's `shared`")
        self.num_views = shape.views[shape.copy or 0]
        self.channels = shape.groups[0]
        self.dropout = Dropout(shape.dropout)

    def build_closing(self, shape: Shape, num_tokens: int) -> None:
        self.out = glorot(num_tokens * shape.width, shape.width)
        self.outer = Closing(shape.width, "relu", dropout=shape.dropout)

    def split(self, mixed: Tensor) -> Tensor:
        """Returns [rows, views, channels, width], without the zeros that stand for other types' views."""
        sizes = (self.num_views, self.channels, self.width)
        return mixed[:, : self.num_views * self.channels * self.width].unflatten(1, sizes)

    def close(self, tokens: Tensor) -> Tensor:
        return self.outer(None, self.out(tokens.flatten(1)))


@filling("update", "view_mlps")
class ViewMLPs(OfViews):
    """relu(W [relu(MLP_0(ego)), relu(MLP_1(x_1)) ...] + b), where x_l = the sum over k of a_lk * C_lk.

    C_lk is channel k of view l, and a_lk is a learned vector.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, "view_mlps")
        self.scales = nn.Parameter(torch.full((self.num_views, self.channels, shape.width), 1 / self.channels))
        self.maps = nn.ModuleList(_ViewLinear(1 + self.num_views, shape.width) for _ in range(2))
        self.build_closing(shape, 1 + self.num_views)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        tokens = torch.cat([ego[:, None], (self.scales * self.split(mixed)).sum(2)], 1)
        for linear in self.maps:
            tokens = self.dropout(linear(tokens).relu())
        return self.close(tokens)


@filling("update", "view_transformer")
class ViewTransformer(OfViews):
    """relu(W [t'] + b), where t' = t + beta * attention over a row's tokens t, for a learned beta that starts at 0.

    The tokens are the ego term and the views, each after its own two linear maps, which layer norm and relu follow.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, "view_transformer")
        width = shape.width
        count = 1 + self.num_views * self.channels
        self.maps = nn.ModuleList(_ViewLinear(count, width) for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm([count, width]) for _ in range(2))
        self.query = glorot(width, -(-width // 4))
        self.key = glorot(width, -(-width // 4))
        self.value = glorot(width, width)
        self.beta = nn.Parameter(torch.zeros(()))
        self.build_closing(shape, count)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        tokens = torch.cat([ego[:, None], self.split(mixed).flatten(1, 2)], 1)
        for linear, norm in zip(self.maps, self.norms, strict=True):
            tokens = self.dropout(norm(linear(tokens)).relu())
        keys = self.key(tokens)
        attention = (self.query(tokens) @ keys.mT / keys.shape[2] ** 0.5).softmax(2)
        return self.close(tokens + self.beta * attention @ self.value(tokens))
