"""The forms of an attention score that kernels can compute as they go."""

from typing import NamedTuple

from torch import Tensor


class Score(NamedTuple):
    """For an edge e from j to i and a head k: bias[e, k], plus a function of the ends src[j, k] and dst[i, k].

    That is their dot product or, given `vectors`, vectors[k] . leaky_relu(their sum). Either part may be left out.
    """

    src: Tensor | None = None
    dst: Tensor | None = None
    vectors: Tensor | None = None
    bias: Tensor | None = None
    slope: float = 0.2

    @property
    def heads(self) -> int:
        return next(part for part in (self.dst, self.bias) if part is not None).shape[1]
