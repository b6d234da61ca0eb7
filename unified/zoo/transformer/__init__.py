"""Attention over all pairs of nodes, over a sparse stand-in for them, or over a node's own tokens."""

from unified.zoo.transformer import large_graphs, small_graphs

ARCHITECTURES = [*large_graphs.ARCHITECTURES, *small_graphs.ARCHITECTURES]
