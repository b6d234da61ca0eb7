"""Transformer blocks over a few tokens that belong to one row, such as its hops. They map [rows, tokens, width]."""

import torch
from torch import Tensor, nn

from unified.slots.maps import Dropout, glorot, matrices, perceptron


class SoftmaxBlock(nn.Module):
    """Self-attention and then a perceptron, each of a layer norm, and each added to its input."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = Dropout(dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.project = glorot(width, 3 * width, bias=True)
        self.out = glorot(width, width, bias=True)
        self.feed = perceptron(width, 2 * width, width, function="gelu")

    def forward(self, tokens: Tensor, is_real: Tensor | None = None) -> Tensor:
        """`is_real`, [rows, tokens], is false for padding, to which nothing attends."""
        projected = self.project(self.norms[0](tokens)).unflatten(2, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        scores = query @ key.mT / key.shape[-1] ** 0.5
        if is_real is not None:
            scores = scores.masked_fill(~is_real[:, None, None], -torch.inf)
        attended = scores.softmax(-1) @ value
        tokens = tokens + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        return tokens + self.dropout(self.feed(self.norms[1](tokens)))


class TanhBlock(nn.Module):
    """As `SoftmaxBlock`, but token k weighs tanh(q . k) b_k / (k + 1) for a learned b, and is its own value.

    Each of the `count` tokens has a perceptron of its own ahead of the queries and keys.
    """

    def __init__(self, width: int, heads: int, dropout: float, count: int) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = Dropout(dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.token_weights = matrices(2, count, width, width)
        self.token_biases = nn.Parameter(torch.zeros(2, count, width))
        self.project = glorot(width, 2 * width)
        self.scales = nn.Parameter(torch.ones(heads, 1, count))
        self.feed = perceptron(width, 2 * width, width, function="gelu")

    def forward(self, tokens: Tensor) -> Tensor:
        normalized = self.norms[0](tokens)
        hidden = (torch.einsum("nkc,kcd->nkd", normalized, self.token_weights[0]) + self.token_biases[0]).relu()
        described = torch.einsum("nkc,kcd->nkd", hidden, self.token_weights[1]) + self.token_biases[1]
        query, key = self.project(described).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        orders = torch.arange(1, tokens.shape[1] + 1, device=tokens.device)
        attention = (query @ key.mT / key.shape[-1] ** 0.5).tanh() * (self.scales / orders)
        attended = attention @ normalized.unflatten(2, (self.heads, -1)).transpose(1, 2)
        tokens = tokens + self.dropout(attended.transpose(1, 2).flatten(2))
        return tokens + self.dropout(self.feed(self.norms[1](tokens)))
