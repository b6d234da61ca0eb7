"""Operators that follow paths one step after another, so that inference can take each step in a pass of its own."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field
from torch import Tensor

from unified import ops
from unified.graph import Graph, RelationKey
from unified.graph.adjacency import Adjacency
from unified.ops.affine import by_head
from unified.ops.score import Score
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import matrices
from unified.slots.propagation.base import Propagation, Weights, inverse
from unified.slots.registry import Rate, filling


class Stepwise(Propagation):
    """Computes term k, for the nodes of some types, from their sources' term k - 1. Term 0 is made of the messages.

    A subclass sets `steps`, and gives `types_at` and `step`. Terms are [rows, channels or 1, any width].
    """

    divisible = follows_paths = True
    steps: int
    """How many steps it takes. The copy for another path of the layer may take more, up to `hops`."""
    keeps_every_term = False
    """`finish` is given the terms from 1 on, and not just the last."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.schema = shape.schema

    def types_at(self, k: int) -> Sequence[str]:
        """Returns the node types that have a term k."""
        raise NotImplementedError

    def relations_at(self, k: int) -> Collection[RelationKey]:
        """Returns the relations that step k reads."""
        return self.schema.relations

    def start(self, values: Tensor) -> Tensor:
        """Returns term 0, given the messages."""
        return values

    def step(self, k: int, incoming: IncomingEdges, last: Mapping[str, Tensor]) -> Tensor:
        """Returns term k for `incoming.destinations`, given term k - 1 of the sources of `incoming.graph`."""
        raise NotImplementedError

    def finish(self, terms: Sequence[Tensor], values: Tensor) -> Sequence[Tensor]:
        """Returns the contributions, given the destinations' terms and the messages."""
        return terms

    def runs(self, incoming: IncomingEdges, values: Tensor) -> Sequence[Tensor]:
        destinations = incoming.destinations
        if self in incoming.graph.terms:
            return self.finish(incoming.graph.terms[self], values)
        if self not in destinations.shared:
            destinations.shared[self] = self._walk(incoming, values)
        kept = destinations.shared[self][1 if self.keeps_every_term else -1 :]
        return self.finish([term[destinations.ntype][: len(destinations)] for term in kept], values)

    def _walk(self, incoming: IncomingEdges, values: Tensor) -> list[dict[str, Tensor]]:
        """Returns all the terms, each by node type."""
        graphs = incoming.destinations.graphs[-self.steps :]
        first = {}
        for ntype, count in _select(graphs[0].num_src, self.types_at(0)).items():
            is_sent = ntype == self.schema.node_types[incoming.src_type]
            sent = values[:count] if is_sent else incoming.send_from(incoming.destinations.states[ntype][:count])
            first[ntype] = self.start(sent)
        terms = [first]
        for k, graph in enumerate(graphs, 1):
            ntypes = _select(graph.num_dst, self.types_at(k))
            terms.append({ntype: self.step(k, _redirect(incoming, graph, ntype), terms[-1]) for ntype in ntypes})
        return terms


def _select(counts: Mapping[str, int], ntypes: Sequence[str]) -> dict[str, int]:
    """A block may lack the types that no seed has reached."""
    return {ntype: counts[ntype] for ntype in ntypes if ntype in counts}


def _redirect(incoming: IncomingEdges, graph: Graph, ntype: str) -> IncomingEdges:
    """Returns the same fillings, for one type's destinations in another block."""
    return replace(incoming, destinations=replace(incoming.destinations, graphs=[graph], ntype=ntype))


def sum_sources(edges: Adjacency, values: Tensor) -> Tensor:
    """Returns A times the values."""
    return Weights(edges.data.get("weight"), unbiased=True).apply(edges, values)


def average_sources(edges: Adjacency, values: Tensor) -> Tensor:
    """Returns D^-1 A times the values."""
    scale = inverse(edges.in_degree[: edges.num_dst], values)
    return Weights(edges.data.get("weight"), scale, unbiased=True).apply(edges, values)


class AlongOnePath(Stepwise):
    """Follows the meta-path that this copy serves, `repeats` times if it leads back to the type that it starts from."""

    requires = {"channels": "meta_paths"}

    def __init__(self, shape: Shape, repeats: int = 1) -> None:
        super().__init__(shape)
        self.path = shape.paths[shape.copy or 0]
        self.is_round_trip = self.path[0][0] == self.path[-1][2]
        self.route = self.path * (repeats if self.is_round_trip else 1)
        self.steps = len(self.route)
        self.hops = repeats * max(map(len, shape.paths))

    def types_at(self, k: int) -> Sequence[str]:
        return [self.route[k - 1][2] if k else self.route[0][0]]

    def relations_at(self, k: int) -> Collection[RelationKey]:
        return [self.route[k - 1]]


@filling("propagation", "path_mean")
class PathMean(AlongOnePath):
    """P = M, the product of D^-1 A over a meta-path's relations.

    Along a path that returns to its type, Z becomes (1 - restart) M Z + restart Z_0, `repeats` times, from the messages
    Z_0. That is personalised PageRank.
    """

    linear = True

    def __init__(self, shape: Shape, *, repeats: Annotated[int, Field(ge=1, le=16)] = 1, restart: Rate = 0.0) -> None:
        super().__init__(shape, repeats)
        self.restart = restart if self.is_round_trip else 0.0

    def step(self, k: int, incoming: IncomingEdges, last: Mapping[str, Tensor]) -> Tensor:
        relation = self.route[k - 1]
        term = average_sources(incoming.graph.relation(relation), last[relation[0]])
        if k % len(self.path) or not self.restart:
            return term
        return (1 - self.restart) * term + self.restart * incoming.send_from(incoming.dst)


@filling("propagation", "route_attention")
class RouteAttention(AlongOnePath):
    """Each node inside a meta-path adds its own message to the sum of its sources', which gives f.

    The last step is a softmax of m_i . (W_k f_j) / sqrt(width), where m_i is the destination's own message.
    """

    mixes_columns = reads_positions = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.key = matrices(shape.channels, shape.message, shape.message)

    def step(self, k: int, incoming: IncomingEdges, last: Mapping[str, Tensor]) -> Tensor:
        relation = self.route[k - 1]
        edges = incoming.graph.relation(relation)
        values = last[relation[0]]
        own = incoming.send_from(incoming.dst, position=k)
        if k < self.steps:
            return own + sum_sources(edges, values)
        heads, width, _ = self.key.shape
        # W_k goes on the queries, of which there are fewer.
        queries = by_head(own.expand(-1, heads, -1), self.key.mT / width**0.5)
        return ops.attend(edges, Score(values.expand(-1, heads, -1), queries), values)
