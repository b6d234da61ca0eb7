"""Softmax attention over all the pairs of nodes of each small graph, whose cost is the square of the graph's size."""

import math
from functools import reduce
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, Field
from torch import Tensor, nn

from unified import ops
from unified.errors import LayerError
from unified.graph.indexing import sum_by_index
from unified.ops.score import Score
from unified.slots.domain.lifted import require_few
from unified.slots.filling import IncomingEdges, Shape, at_least_float32, if_any_edge_features
from unified.slots.maps import Heads, glorot
from unified.slots.norms import standardize_rows
from unified.slots.pairs import AllPairs
from unified.slots.propagation.base import Propagation, Weights, inverse
from unified.slots.propagation.fixed import normalized
from unified.slots.propagation.pair_terms import PAIR_TERMS, measure_distances
from unified.slots.registry import Length, Rate, filling

Terms = tuple[Annotated[Any, AfterValidator(PAIR_TERMS.check)], ...]
_FAR = 1e6  # the distance of a graph token from everything


@filling("propagation", "full_attention")
class FullAttention(Propagation):
    """P_k[i, j] = (1 + g) times the softmax, over all the graph's nodes, of s q_i . k_j / sqrt(width) + b.

    b, s and g are the sums of the terms for pairs that `bias`, `scale` and `gate` list; with none, s is 1. Queries and
    keys are maps of H, or with `norm_first` of its layer norm, or of what a GCN of `structure_layers` makes of either.
    With `symmetric`, the keys are the queries. With `degree_scaled`, row i of P is divided by sqrt(1 + d_i).
    """

    global_support = True
    on_blocks = False

    def __init__(
        self,
        shape: Shape,
        *,
        bias: Terms = (),
        scale: Terms = (),
        gate: Terms = (),
        norm_first: bool = False,
        structure_layers: Annotated[int, Field(ge=0, le=64)] = 0,
        symmetric: bool = False,
        degree_scaled: bool = False,
        dropout: Rate = 0.0,
    ) -> None:
        super().__init__(shape)
        self.norm_first = norm_first
        self.degree_scaled = degree_scaled
        self.dropout = nn.Dropout(dropout)
        self.query = Heads(shape.state, shape.channels, shape.message, bias=True)
        self.key = None if symmetric else Heads(shape.state, shape.channels, shape.message)
        self.structure = _StructureExtractor(shape.state, structure_layers) if structure_layers else None
        self.bias = nn.ModuleList(PAIR_TERMS.build(term, shape) for term in bias)
        self.scale = nn.ModuleList(PAIR_TERMS.build(term, shape) for term in scale)
        self.gate = nn.ModuleList(PAIR_TERMS.build(term, shape) for term in gate)
        terms: list[Any] = [*self.bias, *self.scale, *self.gate]
        self.needs = self.needs.union(*(term.needs for term in terms))

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        pairs = AllPairs.of(incoming.graph, "full_attention")
        h = standardize_rows(incoming.dst) if self.norm_first else incoming.dst
        if self.structure is not None:
            h = self.structure(incoming, h)
        query = self.query(h)
        key = query if self.key is None else self.key(h)
        query = query / math.sqrt(query.shape[2])
        bias, scale, gate = (_add_terms(terms, incoming, pairs) for terms in (self.bias, self.scale, self.gate))

        if not len(query):  # A rank that has no graph must still reach every weight on the way back.
            return (query + key + values) * sum(term.sum() for term in (bias, scale, gate) if term is not None)
        result = values.new_zeros(query.shape)
        for _, rows, real in pairs.segments.padded:
            q, k, v = (x[rows].transpose(1, 2) for x in (query, key, values))
            scores = at_least_float32(q @ k.mT)
            if scale is not None:
                scores = scores * pairs.to_squares(scale, rows).to(scores.dtype)
            if bias is not None:
                scores = scores + pairs.to_squares(bias, rows).to(scores.dtype)
            if len(rows) > 1:
                scores = scores.masked_fill(~real[:, None, None], -torch.inf)
            attention = scores.softmax(-1)
            if gate is not None:
                attention = attention * (1 + pairs.to_squares(gate, rows).to(scores.dtype))
            attended = self.dropout(attention).to(v.dtype) @ v
            result = result.index_put((rows[real],), attended.transpose(1, 2)[real].to(result.dtype))
        if self.degree_scaled:
            return result * (1 + incoming.destinations.degrees.to(result)).rsqrt()[:, None, None]
        return result


def _add_terms(terms: nn.ModuleList, incoming: IncomingEdges, pairs: AllPairs) -> Tensor | None:
    return reduce(torch.add, (term(incoming, pairs) for term in terms)) if terms else None


class _StructureExtractor(nn.Module):
    """Describes the subtree under each node: a linear map of H and of each layer of a GCN on it."""

    def __init__(self, width: int, num_layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(glorot(width, width, bias=True) for _ in range(num_layers))
        self.out = glorot((num_layers + 1) * width, width)

    def forward(self, incoming: IncomingEdges, h: Tensor) -> Tensor:
        weights = normalized(incoming.edges, h, self_loops=True)
        states = [h]
        for layer in self.layers:
            states.append(layer(weights.apply(incoming.edges, states[-1])).relu())
        return self.out(torch.cat(states, 1))


@filling("propagation", "molecule_attention")
class MoleculeAttention(FullAttention):
    """A mixture of `full_attention`, of the softmax of minus the distances, and of the mean over a node's neighbours.

    The last two weigh `distance` and `adjacency`, and the first takes what is left of 1. The mean includes the node
    itself. A graph token has no neighbours, and is far from everything.
    """

    needs = frozenset({"positions"})

    def __init__(
        self, shape: Shape, *, distance: Rate = 0.33, adjacency: Rate = 0.33, norm_first: bool = False
    ) -> None:
        super().__init__(shape, norm_first=norm_first)
        if distance + adjacency > 1:
            raise LayerError("the `distance` and the `adjacency` of `molecule_attention` add up to more than 1")
        self.distance = distance
        self.adjacency = adjacency

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        graph = incoming.graph
        pairs = AllPairs.of(graph, "molecule_attention")
        distances = measure_distances(pairs, graph.positions()).masked_fill(pairs.has_token, _FAR)
        by_distance = ops.aggregate(pairs.edges, values, ops.edge_softmax(pairs.edges, -distances[:, None])[:, 0])
        edges = incoming.edges.with_loops
        scale = inverse(edges.in_degree, values)
        if "is_token" in graph.lifted:
            scale = scale.masked_fill(graph.lifted["is_token"], 0)
        by_adjacency = Weights(edges.data.get("weight"), scale).apply(edges, values)
        attended = (1 - self.distance - self.adjacency) * super().propagate(incoming, values)
        return attended + self.distance * by_distance + self.adjacency * by_adjacency


@filling("propagation", "split_attention")
class SplitAttention(Propagation):
    """A softmax over all the graph's nodes, with one set of queries and keys for its edges and one for other pairs.

    An edge scores q_i . (k_j * W e) / sqrt(width), with e where the graph has edge features, and the scores of parallel
    edges are added. Any other pair scores q'_i . k'_j / sqrt(width) + log(`gamma`).
    """

    global_support = True
    on_blocks = False

    def __init__(self, shape: Shape, *, gamma: Length = 0.1, dropout: Rate = 0.0) -> None:
        super().__init__(shape)
        size = (shape.channels, shape.message)
        self.gamma = gamma
        self.dropout = nn.Dropout(dropout)
        self.query = Heads(shape.state, *size)
        self.key = Heads(shape.state, *size)
        self.far_query = Heads(shape.state, *size)
        self.far_key = Heads(shape.state, *size)
        self.needs = if_any_edge_features(shape)
        self.edge = Heads(shape.schema.edge_width, *size, bias=True) if self.needs else None

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        pairs = AllPairs.of(incoming.graph, "split_attention")
        h = incoming.dst
        scale = values.shape[2] ** -0.5
        keys = incoming.at_sources(self.key(h))
        if self.edge is not None:
            keys = keys * self.edge(incoming.edge_features())
        of_edges = scale * ops.edge_dot(incoming.edges.by_edge, keys, self.query(h))
        of_others = scale * ops.edge_dot(pairs.edges, self.far_key(h), self.far_query(h)) + math.log(self.gamma)
        joined = pairs.number_edges(incoming.edges)
        scores = of_others.index_fill(0, joined, 0) + sum_by_index(of_edges, joined, len(of_others))
        return ops.attend(pairs.edges, Score(bias=scores), values, self.dropout.p * self.training)


@filling("propagation", "triangular_attention")
class TriangularAttention(Propagation):
    """The pair (i, j) takes m_il * (W h_lj) from each node l, under a softmax over l of q_il . k_lj / sqrt(width).

    With `norm_first`, a layer norm of H stands for H. Its cost is the cube of a graph's size.
    """

    global_support = True
    on_blocks = False
    offers = frozenset({"transformer_attention"})
    requires = {"domain": "ordered_pairs"}

    def __init__(self, shape: Shape, *, norm_first: bool = False) -> None:
        super().__init__(shape)
        size = (shape.channels, shape.message)
        self.norm_first = norm_first
        self.query = Heads(shape.state, *size, bias=True)
        self.key = Heads(shape.state, *size, bias=True)
        self.right_value = Heads(shape.state, *size, bias=True)

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        sizes = incoming.graph.lifted["sizes"]
        require_few(sum(size**3 for size in sizes), "triples")
        h = standardize_rows(incoming.dst) if self.norm_first else incoming.dst
        query = self.query(h) / math.sqrt(values.shape[2])
        parts = [x.split([size**2 for size in sizes]) for x in (query, self.key(h), values, self.right_value(h))]
        results = []
        for size, *of_graph in zip(sizes, *parts, strict=True):
            # As [heads, width, i, l] and [heads, width, l, j], so that the products run along the nodes.
            q, k, left, right = (x.unflatten(0, (size, size)).permute(2, 3, 0, 1).contiguous() for x in of_graph)
            attention = torch.einsum("hdil,hdlj->hijl", q, k).softmax(3)
            products = attention[:, None] * left[:, :, :, None] * right.mT.contiguous()[:, :, None]
            results.append(products.sum(4).permute(2, 3, 0, 1).flatten(0, 1))
        return torch.cat(results)
