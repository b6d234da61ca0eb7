"""Our networks on DGL's layers. The peers' environments import this too, so it imports nothing of ours."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


class _Relational(nn.Module):
    """On a CPU this is faster than `RelGraphConv`, which multiplies once for each edge."""

    def __init__(self, layers: Any, before: int, after: int, relations: list[str]) -> None:
        super().__init__()
        options = {"norm": "right", "bias": False, "allow_zero_in_degree": True}
        self.convs = nn.ModuleDict({name: layers.GraphConv(before, after, **options) for name in relations})
        self.own = nn.Linear(before, after)

    def forward(self, block: Any, h: Tensor) -> Tensor:
        total = self.own(h[: block.num_dst_nodes()])
        for name, conv in self.convs.items():
            total += conv(block[name], (h, h[: len(total)]))
        return total


class PeerModel(nn.Module):
    """DGL's GCN and GAT add no self-loops, which spares them some of our work."""

    def __init__(self, name: str, widths: list[int], classes: int, dropout: float, heads: int, relations: list[str]):
        from dgl import nn as layers

        super().__init__()
        make = {
            "sage": lambda before, after: layers.SAGEConv(before, after, "mean"),
            "gcn": lambda before, after: layers.GraphConv(before, after, allow_zero_in_degree=True),
            "gat": lambda before, after: layers.GATConv(before, after // heads, heads, allow_zero_in_degree=True),
            "rgcn": lambda before, after: _Relational(layers, before, after, relations),
        }[name]
        self.convs = nn.ModuleList(make(*pair) for pair in pairwise(widths))
        self.function = nn.ELU(inplace=True) if name == "gat" else nn.ReLU(inplace=True)
        self.dropout = nn.Dropout(dropout)
        self.readout = nn.Linear(widths[-1], classes) if classes else nn.Identity()

    def forward(self, blocks: list[Any], h: Tensor) -> Tensor:
        for depth, (conv, block) in enumerate(zip(self.convs, blocks, strict=True), 1):
            h = conv(block, h).flatten(1)
            if depth < len(blocks):
                h = self.dropout(self.function(h))
        return self.readout(h)


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, blocks: Any, x: Tensor, labels: Tensor) -> float:
    return descend(optimizer, nn.functional.cross_entropy(model(blocks, x), labels))


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()
