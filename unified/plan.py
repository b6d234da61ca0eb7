"""Chooses how to compute a channel's contribution, from what its fillings declare and nothing else."""

from torch import Tensor

from unified.graph import Graph
from unified.ops.rows import Rows, dense
from unified.slots.message import Message
from unified.slots.propagation import Propagation

_SPARSE_COST = 16  # a multiply-add along an edge, in multiply-adds of a matrix product on a CPU


def commutes(propagation: Propagation, message: Message) -> bool:
    """Whether P Psi(H) = Psi(P H)."""
    return propagation.fixed and message.linear


def contribute(propagation: Propagation, message: Message, graph: Graph, h: Tensor | Rows) -> Tensor:
    """C = P Psi(H), as [destinations, channels, width]."""
    if propagation.hops == 0:
        h = h[: graph.edges.num_dst]
    if commutes(propagation, message) and (isinstance(h, Rows) or _cheaper_to_aggregate_first(message, graph, h)):
        return message(propagation(graph, h, h))
    h = dense(h)
    return propagation(graph, h, message(h))


def _cheaper_to_aggregate_first(message: Message, graph: Graph, h: Tensor) -> bool:
    edges, before, after = graph.edges, h.shape[1], message.channels * message.width
    sparse = _SPARSE_COST * len(edges.sources)
    return sparse * before + edges.num_dst * before * after <= sparse * after + len(h) * before * after
