"""Attention that knows of node types and relations."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from unified import ops
from unified.graph import EXPANDER
from unified.graph.adjacency import united
from unified.graph.runs import Runs
from unified.ops.affine import by_head
from unified.ops.grouped import grouped_product, spread
from unified.ops.lists import permute, place_rows
from unified.ops.score import Score
from unified.slots.bundled import BundledEdges, BundleWeights
from unified.slots.filling import IncomingEdges, Shape, if_any_edge_features
from unified.slots.maps import Heads, matrices
from unified.slots.message.base import Message
from unified.slots.propagation.attention import Attending, additive, projected
from unified.slots.propagation.base import Weights
from unified.slots.registry import Count, Rate, filling


class AcrossRelations(Attending):
    """If `joint`, one softmax runs over a row's in-edges of all relations."""

    relational = joint = True
    requires = {"channels": "relations"}

    def across(self, relations: Sequence[IncomingEdges], values: Sequence[Tensor]) -> list[Tensor]:
        if not self.joint:
            return list(map(self.propagate, relations, values))
        shares = self.dropout(self.find_shares(relations, values))
        runs = shares.split([len(incoming.edges.sources) for incoming in relations])
        return [
            Weights(run).apply(incoming.edges, sent, incoming.message.per_edge)
            for run, incoming, sent in zip(runs, relations, values, strict=True)
        ]

    def find_shares(self, relations: Sequence[IncomingEdges], values: Sequence[Tensor]) -> Tensor:
        """Returns the attention weights of one relation's edges after another's, [edges, heads]."""
        return self.softmax_jointly(relations, list(map(self.score, relations, values)))

    def softmax_jointly(self, relations: Sequence[IncomingEdges], scores: Sequence[Score]) -> Tensor:
        """Returns such weights, given each relation's scores."""
        edges, order = united([incoming.edges for incoming in relations])
        logits = [ops.scores(incoming.edges, score) for incoming, score in zip(relations, scores, strict=True)]
        return place_rows(ops.edge_softmax(edges, permute(torch.cat(logits), order)), order)

    def weigh_bundle(self, incoming: BundledEdges) -> BundleWeights:
        return BundleWeights(self.dropout(incoming.softmax(self.score_bundle(incoming))))

    def score_bundle(self, incoming: BundledEdges) -> Tensor:
        """If it `takes_bundles`, returns the scores of all the relations' edges, [edges, heads]."""
        raise NotImplementedError


@filling("propagation", "typed_attention")
class Additive(AcrossRelations):
    """The score is leaky_relu(a . m_j + b . m_i + c . W e_r), where e_r has `relation_width` and may be left out.

    With `joint`, the relations share one softmax, and a and b unless those are `by_relation`. Without, each has
    its own.
    """

    edgewise = False
    takes_bundles = True

    def __init__(
        self,
        shape: Shape,
        *,
        joint: bool = True,
        by_relation: bool = False,
        relation_width: Count | None = None,
        slope: float = 0.2,
        dropout: Rate = 0.0,
    ) -> None:
        super().__init__(shape, dropout=dropout)
        relations = len(shape.schema.relations)
        self.joint = joint
        self.slope = slope
        self.shares_vectors = joint and not by_relation
        num_sets = 1 if self.shares_vectors else relations
        self.src, self.dst = (matrices(num_sets, shape.channels, shape.message) for _ in range(2))
        self.embedding = None if relation_width is None else matrices(relations, relation_width)
        if relation_width is not None:
            self.edge = Heads(relation_width, shape.channels, relation_width)
            self.vectors = matrices(shape.channels, relation_width)

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        src = projected(values, self.src[0 if self.shares_vectors else incoming.relation])
        return additive(src, self.score_destinations(incoming, incoming.send_from_destinations()), self.slope)

    def score_destinations(self, incoming: IncomingEdges, own: Tensor) -> Tensor:
        """Returns b . m_i + c . W e_r, given the destinations' own messages."""
        dst = projected(own, self.dst[0 if self.shares_vectors else incoming.relation])
        if self.embedding is None:
            return dst
        return dst + (self.edge(incoming.of_relation(self.embedding)) * self.vectors).sum(1)

    def takes_bundles_with(self, message: Message) -> bool:
        return self.takes_bundles and self.joint and message.has_matrix

    def score_bundle(self, incoming: BundledEdges) -> Tensor:
        """a . W_r h is (W_r^T a) . h, so no message is needed."""
        nodes = incoming.nodes
        lists = incoming.lists.present
        of_src = self._fold(incoming, self.src, incoming.matrices)
        of_dst = self._fold(incoming, self.dst, incoming.message.stack_own_matrices(incoming))
        by_list = ops.edge_dot(lists.lists_by_relation, nodes.dst[:, None], of_dst)
        if self.embedding is not None:
            by_relation = (self.edge(incoming.of_relations(self.embedding)) * self.vectors).sum(2)
            by_list = by_list + spread(by_relation, lists.runs)
        by_edge = ops.edge_dot(lists.edges_by_relation, nodes.src[:, None], of_src)
        return nn.functional.leaky_relu(by_edge + incoming.at_lists(by_list), self.slope)

    def _fold(self, incoming: BundledEdges, vectors: Tensor, matrices: Tensor) -> Tensor:
        """Returns W_r^T a for each present relation and head, [relations, heads, shape.state]."""
        count = len(matrices)
        own = vectors.expand(count, -1, -1) if self.shares_vectors else incoming.of_relations(vectors)
        by_channel = matrices.unflatten(1, (-1, own.shape[2])).expand(-1, own.shape[1], -1, -1)
        return grouped_product(own, by_channel, Runs.of_lengths([1] * count, own.device))


@filling("propagation", "typed_dot_attention")
class Dot(AcrossRelations):
    """The score is mu_r q_i . (k_j W_r) / sqrt(width), with the maps to q and k chosen by node type."""

    ignores_messages = takes_bundles = True

    def __init__(self, shape: Shape, *, dropout: Rate = 0.0) -> None:
        super().__init__(shape, dropout=dropout)
        size = (shape.channels, shape.message)
        relations = len(shape.schema.relations)
        self.query, self.key = (
            nn.ModuleList(Heads(shape.state, *size, bias=True) for _ in shape.schema.node_types) for _ in range(2)
        )
        self.relation = matrices(relations, *size, shape.message)
        self.prior = nn.Parameter(torch.ones(relations, shape.channels))

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        keys = incoming.destinations.compute_once(self.key[incoming.src_type], incoming.src)
        queries = incoming.destinations.compute_once(self.query[incoming.dst_type], incoming.dst)
        # W_r goes on the queries, of which there are fewer.
        scale = incoming.of_relation(self.prior)[:, None, None] / self.relation.shape[2] ** 0.5
        return Score(keys, by_head(queries, incoming.of_relation(self.relation) * scale))

    def score_bundle(self, incoming: BundledEdges) -> Tensor:
        nodes = incoming.nodes
        size = self.relation.shape[1:3]
        keys = nodes.by_source_type(self.key).linear(nodes.src).unflatten(1, size)
        queries = nodes.by_destination_type(self.query).linear(nodes.dst).unflatten(1, size)

        def ask(runs: Runs, rows: Tensor, maps: Tensor) -> Tensor:
            return grouped_product(rows, maps.mT, runs)

        scores = incoming.score_lists(keys, queries, ask, self.relation)
        return scores * spread(self.prior / size[1] ** 0.5, incoming.lists.edge_runs)


@filling("propagation", "expander_attention")
class Expander(AcrossRelations):
    """The score is q_i . (k_j * e_r) / sqrt(width), over the graph's edges and those of an expander.

    With `edges`, a linear map of an edge's features is added to e_r, where the graph has any.
    """

    needs = frozenset({EXPANDER})  # type: ignore[arg-type]

    def __init__(self, shape: Shape, *, edges: bool = False, dropout: Rate = 0.0) -> None:
        super().__init__(shape, dropout=dropout)
        size = (shape.channels, shape.message)
        self.query = Heads(shape.state, *size)
        self.key = Heads(shape.state, *size)
        self.embedding = nn.Parameter(torch.ones(len(shape.schema.relations), *size))
        self.needs |= if_any_edge_features(shape, edges)
        self.edge = Heads(shape.schema.edge_width, *size) if "edge_features" in self.needs else None

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        key = self.key(incoming.src)
        query = self.query(incoming.dst)
        bias = None
        if self.edge is not None and incoming.key[1] != EXPANDER:
            scaled_keys = incoming.at_sources(key) * self.edge(incoming.edge_features())
            bias = ops.edge_dot(incoming.edges.by_edge, scaled_keys, query) / query.shape[2] ** 0.5
        return Score(key, query * incoming.of_relation(self.embedding) / query.shape[2] ** 0.5, bias=bias)
