"""The Triton backend: our kernels for sums, dot products and attention, and plain torch for the rest."""

from functools import partial

from unified.ops import fused, gpu
from unified.ops.portable import edge_score, edge_softmax, maximum

__all__ = ["aggregate", "attend", "edge_dot", "edge_score", "edge_softmax", "maximum"]

aggregate = partial(fused.aggregate, gpu)
attend = partial(fused.attend, gpu)
edge_dot = partial(fused.edge_dot, gpu)
