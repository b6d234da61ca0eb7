"""More scores for one softmax over a row's in-edges of all relations."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from unified import ops
from unified.errors import LayerError
from unified.graph.runs import Runs
from unified.ops.affine import by_head, linear
from unified.ops.grouped import grouped_product, spread
from unified.ops.score import Score
from unified.slots.bundled import BundledEdges
from unified.slots.domain.scored import ScoredDestinations
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import glorot, matrices
from unified.slots.propagation.attention import additive, projected
from unified.slots.propagation.typed import AcrossRelations, Additive
from unified.slots.registry import Count, Rate, filling


@filling("propagation", "residual_attention")
class Residual(Additive):
    """(1 - beta) times the weights of `typed_attention`, plus beta times the weights of the layer before."""

    requires = {"channels": "relations", "domain": "earlier_scores"}

    def __init__(
        self, shape: Shape, *, beta: Rate = 0.05, relation_width: Count = 16, slope: float = 0.05, dropout: Rate = 0.0
    ) -> None:
        super().__init__(shape, relation_width=relation_width, slope=slope, dropout=dropout)
        if shape.groups != (shape.heads,):
            raise LayerError("the propagation `residual_attention` needs one group of channels, with `heads`")
        self.beta = beta

    def find_shares(self, relations: Sequence[IncomingEdges], values: Sequence[Tensor]) -> Tensor:
        destinations = relations[0].destinations
        assert isinstance(destinations, ScoredDestinations)
        own = relations[0].send_from_destinations()
        as_destination = [self.score_destinations(incoming, own) for incoming in relations]
        destinations.new_scores = torch.stack([projected(own, self.src[0]), *as_destination], 1)

        # Each layer has, for each relation, the parts of its sources and of its destinations.
        earlier = destinations.scores[destinations.ntype][: len(destinations)]
        layers = [
            [
                (destinations.scores[incoming.key[0]][:, layer, 0], earlier[:, layer, part])
                for part, incoming in enumerate(relations, 1)
            ]
            for layer in range(earlier.shape[1])
        ]
        layers.append([(projected(sent, self.src[0]), dst) for sent, dst in zip(values, as_destination, strict=True)])
        shares, *later = [
            self.softmax_jointly(relations, [additive(src, dst, self.slope) for src, dst in ends]) for ends in layers
        ]
        for of_layer in later:
            shares = (1 - self.beta) * of_layer + self.beta * shares
        return shares


@filling("propagation", "translation_attention")
class Translation(AcrossRelations):
    """The score is (W_r h_j) . tanh(W_r h_i + e_r), which is high where the edge fits TransR."""

    takes_bundles = True

    def __init__(self, shape: Shape, *, dropout: Rate = 0.0) -> None:
        super().__init__(shape, dropout=dropout)
        relations = len(shape.schema.relations)
        self.weight = matrices(relations, shape.channels, shape.width, shape.state)
        self.embedding = matrices(relations, shape.channels, shape.width)

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        weight = incoming.of_relation(self.weight)
        mapped = linear(incoming.dst, weight.flatten(0, 1)).unflatten(1, weight.shape[:2])
        # The sources' W_r goes on the destinations, of which there are fewer.
        queries = by_head((mapped + incoming.of_relation(self.embedding)).tanh(), weight.mT)
        return Score(incoming.src[:, None].expand(-1, len(weight), -1), queries)

    def score_bundle(self, incoming: BundledEdges) -> Tensor:
        def ask(runs: Runs, dst: Tensor, weight: Tensor, embedding: Tensor) -> Tensor:
            mapped = grouped_product(dst[:, None], weight.flatten(1, 2).mT[:, None], runs)
            moved = mapped.view(len(dst), *weight.shape[1:3]) + spread(embedding, runs)
            return grouped_product(moved.tanh(), weight, runs)

        return incoming.score_lists(incoming.nodes.src[:, None], incoming.nodes.dst, ask, self.weight, self.embedding)


@filling("propagation", "typed_edge_attention")
class TypedEdge(AcrossRelations):
    """The score is leaky_relu(a_k . [x_i, x_j, leaky_relu(e_r), f]), for the message's x and f, and a learned e_r."""

    requires = {"channels": "relations", "message": "embedded_edges"}
    takes_bundles = True

    def __init__(self, shape: Shape, *, relation_width: Count = 16, slope: float = 0.2, dropout: Rate = 0.0) -> None:
        super().__init__(shape, dropout=dropout)
        self.slope = slope
        self.embedding = nn.Parameter(torch.randn(len(shape.schema.relations), relation_width))
        self.sizes = [shape.message, shape.message, relation_width, shape.message * bool(shape.schema.edge_width)]
        self.map = glorot(sum(self.sizes), shape.channels)

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        message = incoming.message
        of_dst, of_src, of_relation, of_edge = self.map.weight.split(self.sizes, 1)
        relation = of_relation @ nn.functional.leaky_relu(incoming.of_relation(self.embedding), self.slope)
        src = linear(message.maps[incoming.src_type](incoming.src), of_src)
        dst = linear(message.maps[incoming.dst_type](incoming.dst), of_dst) + relation
        total = ops.edge_score(incoming.edges, src, dst)
        if message.per_edge:
            total = total + linear(message.embed_edges(incoming), of_edge)
        return Score(bias=nn.functional.leaky_relu(total, self.slope))

    def score_bundle(self, incoming: BundledEdges) -> Tensor:
        message = incoming.message
        nodes = incoming.nodes
        lists = incoming.lists
        of_dst, of_src, of_relation, of_edge = self.map.weight.split(self.sizes, 1)
        relation = linear(nn.functional.leaky_relu(self.embedding, self.slope), of_relation)
        src = linear(nodes.by_source_type(message.maps).linear(nodes.src), of_src)
        dst = linear(nodes.by_destination_type(message.maps).linear(nodes.dst), of_dst)
        total = ops.edge_score(lists.edges, src, lists.at_destinations(dst) + spread(relation, lists.runs))
        if message.per_edge:
            total = total + linear(message.embed_edges(incoming), of_edge)
        return nn.functional.leaky_relu(total, self.slope)
