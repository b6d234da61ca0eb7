"""What may follow a layer: a norm, a virtual node and a skip.

Each is called with states [rows, width], their graph and their node type, and sums through `graph.population`.
"""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from unified.errors import LayerError
from unified.graph import Graph
from unified.slots.filling import States
from unified.slots.maps import perceptron
from unified.slots.norms import BatchNorm

Norm = Literal["none", "layer", "batch", "graph", "pair"]

_EPS = 1e-5


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor, graph: Graph, ntype: str) -> Tensor:  # type: ignore[override]
        return super().forward(x)


def _moments(key: Any, graph: Graph, ntype: str, x: Tensor) -> tuple[Tensor, ...]:
    return graph.mean(key, ntype, torch.cat([x.double(), x.double() ** 2], 1)).chunk(2, 1)


class GraphNorm(nn.Module):
    """Takes a learned share of each graph's mean away, and divides by the root mean square of what is left."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        # Not the paper's 1: a bias before it would then have no gradient but rounding error, which Adam magnifies.
        self.share = nn.Parameter(torch.full((width,), 0.9))

    def forward(self, x: Tensor, graph: Graph, ntype: str) -> Tensor:
        mean, square = _moments(self, graph, ntype, x)
        variance = (square - self.share * (2 - self.share) * mean**2).clamp(min=0)
        return (x - (self.share * mean).to(x)) * (variance + _EPS).rsqrt().to(x) * self.weight + self.bias


class PairNorm(nn.Module):
    """Centres each graph's rows, and scales them to a mean squared length of 1."""

    def __init__(self, width: int) -> None:
        super().__init__()

    def forward(self, x: Tensor, graph: Graph, ntype: str) -> Tensor:
        mean, square = _moments(self, graph, ntype, x)
        return (x - mean.to(x)) * ((square - mean**2).sum(1, keepdim=True).clamp(min=0) + _EPS).rsqrt().to(x)


class VirtualNode(nn.Module):
    """Gives every row an MLP of its graph's mean state, to be added. It keeps no state from layer to layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.map = perceptron(width, width, width)

    def forward(self, x: Tensor, graph: Graph, ntype: str) -> Tensor:
        return self.map(graph.mean(self, ntype, x).to(x))


_NORMS = {"layer": LayerNorm, "batch": BatchNorm, "graph": GraphNorm, "pair": PairNorm}


class Between(nn.Module):
    """norm(x) + virtual node(x) + the layer's input, where that has the width of x. Each type has its own modules.

    The virtual node reads x before the norm, which may take the mean away. A memory passes through unchanged.
    """

    def __init__(self, layer: Any, norm: Norm, skip: bool, virtual_node: bool) -> None:
        super().__init__()
        if (norm != "none" or skip or virtual_node) and (layout := layer.domain.layout) != "scalars":
            raise LayerError(f"norms, skips and a virtual node would break the symmetry of states that hold {layout}")
        self.ntypes = layer.domain.schema.type_positions
        self.has_memory = layer.domain.has_memory
        self.width = layer.domain.width if self.has_memory else layer.width
        self.skip = skip and (self.has_memory or layer.in_width == layer.width)
        self.norms = nn.ModuleList(_NORMS[norm](self.width) for _ in self.ntypes if norm != "none")
        self.virtual = nn.ModuleList(VirtualNode(self.width) for _ in self.ntypes if virtual_node)
        self.global_support = virtual_node or norm in ("graph", "pair")

    def forward(self, graph: Graph, before: States, after: dict[str, Tensor]) -> dict[str, Tensor]:
        if not (self.has_memory and (self.norms or self.virtual or self.skip)):
            return self._apply_operations(graph, before, after)
        inputs = {ntype: before[ntype][:][:, : self.width] for ntype in after}
        result = self._apply_operations(graph, inputs, {ntype: x[:, : self.width] for ntype, x in after.items()})
        return {ntype: torch.cat([result[ntype], x[:, self.width :]], 1) for ntype, x in after.items()}

    def _apply_operations(self, graph: Graph, before: States, after: dict[str, Tensor]) -> dict[str, Tensor]:
        result = {}
        for ntype, x in after.items():
            index = self.ntypes[ntype] if len(self.ntypes) > 1 else 0
            h = self.norms[index](x, graph, ntype) if self.norms else x
            h = h + self.virtual[index](x, graph, ntype) if self.virtual else h
            result[ntype] = h + before[ntype][: len(x)] if self.skip else h
        return result
