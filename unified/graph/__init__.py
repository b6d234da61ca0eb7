"""The graph type, conversions to it, and reductions over a whole graph."""

from unified.graph.core import EXPANDER, NODE, PLAIN, REVERSE, Graph, RelationKey, Schema

__all__ = ["EXPANDER", "NODE", "PLAIN", "REVERSE", "Graph", "RelationKey", "Schema"]
