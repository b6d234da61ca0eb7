"""P, continued: attention over all pairs of nodes, in time linear in their number."""

import torch
from torch import Tensor, nn

from unified.graph import Graph
from unified.ops.rows import Rows, dense
from unified.slots.propagation import Propagation, Shape
from unified.slots.registry import filling, glorot

_TINY = 1e-6


@filling("propagation", "simple_attention")
class SimpleAttention(Propagation):
    """SGFormer's operator: P = D^-1 (I + Q K^T / n), with unit rows in Q and K, and D making rows sum to one.

    It needs only the means over the keys of k v^T and of k, so a sample of the keys can stand in for all n.
    """

    hops = 0
    global_support = True

    def __init__(self, shape: Shape, *, share: float | None = None) -> None:
        super().__init__(shape, share=share)
        self.shape = shape
        self.query = glorot(shape.state, shape.channels * shape.message)
        self.key = glorot(shape.state, shape.channels * shape.message)

    def _unit_rows(self, projection: nn.Linear, h: Tensor) -> Tensor:
        rows = _wide(projection(h)).unflatten(1, (self.shape.channels, self.shape.message))
        return nn.functional.normalize(rows.masked_fill(rows == 0, _TINY), dim=-1)

    def summarize(self, h: Tensor, values: Tensor) -> Tensor:
        """The sum of [k, 1] [v, 1]^T for each head. It holds S = sum k v^T, z = sum k, and the count."""
        keys, values = (nn.functional.pad(x, (0, 1), value=1) for x in (self._unit_rows(self.key, h), _wide(values)))
        return torch.einsum("nkm,nkd->kmd", keys, values)

    def propagate(self, graph: Graph, h: Tensor | Rows, values: Tensor | Rows) -> Tensor:
        h, values = dense(h), dense(values)
        sums = graph.population.total(self, h, values)
        queries = self._unit_rows(self.query, h)
        means = (sums[:, :-1] / sums[:, -1:, -1:].clamp(min=1)).to(queries.dtype)
        heard = torch.einsum("nkm,kmd->nkd", queries, means)
        return ((values + heard[..., :-1]) / (1 + heard[..., -1:]).clamp(min=_TINY)).to(values.dtype)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
