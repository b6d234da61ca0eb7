"""The forms of an attention score that kernels can compute as they go."""

from typing import NamedTuple

from torch import Tensor


class Score(NamedTuple):
    """Describes the attention logit of an edge e from j to i, for a head k.

        src[j, k] . dst[i, k] + bias[e, k]                              as in a Transformer
        vectors[k] . leaky_relu(src[j, k] + dst[i, k]) + bias[e, k]     given `vectors`, as in GAT and GATv2

    Either the two ends or the bias may be left out.
    """

    src: Tensor | None = None
    """[num_src, heads, width]."""
    dst: Tensor | None = None
    """[num_dst, heads, width]."""
    vectors: Tensor | None = None
    """[heads, width]."""
    bias: Tensor | None = None
    """[num_edges, heads]."""
    slope: float = 0.2
    """The negative slope of leaky_relu."""

    @property
    def heads(self) -> int:
        return next(part for part in (self.dst, self.bias) if part is not None).shape[1]
