"""The one graph type that layers take: a whole graph, a batch of small ones, or one hop of a sample.

Edges run from source rows to destination rows. For each node type the destinations are the first sources, so
a whole graph is simply the case in which every source is a destination.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from unified.errors import LayerError
from unified.graph.adjacency import GATE, Adjacency, united
from unified.graph.bundle import Bundle, RelationKey
from unified.graph.indexing import upload
from unified.graph.reduction import GlobalReduction
from unified.graph.segments import Segments

NODE = "node"
PLAIN: RelationKey = (NODE, "edge", NODE)
REVERSE = "rev_"
EXPANDER = "expander"


@dataclass(frozen=True)
class Schema:
    """What a layer must know of its graphs before it sees one."""

    node_types: tuple[str, ...] = (NODE,)
    relations: tuple[RelationKey, ...] = (PLAIN,)
    edge_width: int = 0
    """The width of the edge features. It is 1 where there are only weights, which then serve as features."""
    dimensions: int = 0
    """How many dimensions the nodes' positions have, or 0 if there are none."""
    time_widths: tuple[int, ...] = ()
    """For each node type, the width of `Graph.time_features`, if the graphs have them."""
    edge_recency: tuple[int, float] | None = None
    """If edges have ages, the position of a feature that is 1 / (1 + age / scale), or 0 for no age; and the scale."""
    labelled_type: str | None = None
    """The node type that `Graph.known_labels` is of, if the graphs have those."""
    num_classes: int = 0
    """How many classes those labels have."""
    has_edge_states: bool = False
    """An earlier layer has given the edges states, and `edge_width` is theirs."""

    @property
    def is_plain(self) -> bool:
        """Whether there is one node type and one relation, apart from that relation's reverse and an expander."""
        if len(self.node_types) != 1 or not self.relations:
            return False
        return all(name in (REVERSE + self.relations[0][1], EXPANDER) for _, name, _ in self.relations[1:])

    @cached_property
    def type_positions(self) -> dict[str, int]:
        """Each node type's position in `node_types`."""
        return {ntype: position for position, ntype in enumerate(self.node_types)}

    @cached_property
    def relation_positions(self) -> dict[RelationKey, int]:
        """Each relation's position in `relations`."""
        return {key: position for position, key in enumerate(self.relations)}


@dataclass(eq=False)
class Graph:
    """A whole graph, a batch of small graphs, or a block. Build one with `from_edges`, `of` or `as_graph`."""

    num_src: dict[str, int]
    num_dst: dict[str, int]
    """This and `num_src` count the rows by node type."""
    relations: Mapping[RelationKey, Adjacency]
    """A dict or, in a sampled block of many relations, a `Bundle`."""
    population: GlobalReduction = field(default_factory=GlobalReduction)
    """Computes sums over the whole graph, of which this may be one rank's share."""
    undirected: bool = False
    """Every edge has a mirror image in its own relation."""
    pos: Tensor | None = None
    """The sources' positions."""
    time_features: dict[str, Tensor] = field(default_factory=dict)
    """In the outermost block of a temporal sample, further inputs of the sources, as of their examples' times."""
    known_labels: Tensor | None = None
    """In the outermost block, the labels of the sources of `Schema.labelled_type` that the model is shown: [sources],
    with -1 for the unknown; or for sets of classes [sources, classes], with 1 for yes, -1 for no and 0 for unknown."""
    batch: dict[str, Segments] = field(default_factory=dict)
    """In a batch of small graphs, how each type's rows divide among them."""
    lifted: dict[str, Any] = field(default_factory=dict)
    """What a domain's lifting made, apart from rows and relations."""
    terms: Mapping[Any, Sequence[Tensor]] = field(default_factory=dict)
    """The destinations' terms of each polynomial filter that has been applied ahead of time."""
    hop_features: bool = False
    """Those terms are of the states themselves, even where it would be cheaper to send the messages first."""

    @classmethod
    def from_edges(
        cls,
        src: Tensor,
        dst: Tensor,
        num_nodes: int,
        weight: Tensor | None = None,
        *,
        feat: Tensor | None = None,
        pos: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> "Graph":
        """Builds a whole graph with one node type and one relation. No reverse edges are added.

        Args:
            src: The node that each edge's message comes from, [edges].
            dst: The node that it goes to, [edges].
            num_nodes: How many nodes there are.
            weight: The edges' weights, [edges].
            feat: The edges' features, [edges, width].
            pos: The nodes' positions, [nodes, dimensions].
            batch: In a batch of graphs, each node's graph, [nodes], in rising order.

        >>> Graph.from_edges(torch.tensor([0, 1]), torch.tensor([2, 2]), 3).edges.in_degree
        tensor([0., 0., 2.])
        """
        edges = Adjacency.of(src, dst, num_nodes, num_nodes, weight=weight, feat=feat)
        return cls.of({NODE: num_nodes}, {PLAIN: edges}, pos, None if batch is None else {NODE: batch})

    @classmethod
    def of(
        cls,
        counts: Mapping[str, int],
        relations: Mapping[RelationKey, Adjacency],
        pos: Tensor | None = None,
        batch: Mapping[str, Tensor] | None = None,
    ) -> "Graph":
        """Builds a whole graph from the number of nodes of each type, and the edges of each relation."""
        if pos is not None and (pos.ndim != 2 or len(pos) != sum(counts.values())):
            raise LayerError(f"positions have the shape {tuple(pos.shape)}, not ({sum(counts.values())}, dimensions)")
        for ntype, index in (batch or {}).items():
            if len(index) != counts[ntype] or (index.diff() < 0).any():
                raise LayerError("`batch` gives each node's graph, and the nodes of a graph must be consecutive")
        for (src_type, name, dst_type), edges in relations.items() if batch else []:
            if batch and (batch[src_type][edges.sources] != batch[dst_type][edges.targets]).any():
                raise LayerError(f"an edge of {name!r} joins two graphs of the batch")
        graphs = max((int(index[-1]) + 1 for index in (batch or {}).values() if len(index)), default=1)
        segments = {ntype: Segments(torch.bincount(index, minlength=graphs)) for ntype, index in (batch or {}).items()}
        return cls(dict(counts), dict(counts), dict(relations), pos=pos, batch=segments)

    @property
    def schema(self) -> Schema:
        data = next((edges.data for edges in self.relations.values()), {})
        edge_width = data["feat"].shape[1:].numel() if "feat" in data else int("weight" in data)
        return Schema(
            tuple(self.num_src), tuple(self.relations), edge_width, 0 if self.pos is None else self.pos.shape[1]
        )

    @property
    def ntype(self) -> str:
        """The node type of a plain graph."""
        return next(iter(self.num_src))

    @property
    def edges(self) -> Adjacency:
        """The relation of a plain graph."""
        return next(iter(self.relations.values()))

    @property
    def is_whole(self) -> bool:
        """Whether it has all its nodes' edges, and is no sampled block."""
        relations = [self.relations.edges] if isinstance(self.relations, Bundle) else self.relations.values()
        return self.num_src == self.num_dst and all(edges.inverse_probability is None for edges in relations)

    def require_whole(self, what: str) -> None:
        if not self.is_whole:
            raise LayerError(f"{what} works on whole graphs, and takes no sampled blocks")

    def positions(self, what: str = "this layer") -> Tensor:
        if self.pos is None:
            raise LayerError(f"{what} needs the nodes' positions, and the graph has none")
        return self.pos

    def relation(self, key: RelationKey) -> Adjacency:
        """Returns a relation's edges. One that the graph lacks has none."""
        if key in self.relations:
            return self.relations[key]
        if key[1] == EXPANDER:
            raise LayerError(f"this layer needs the relation {EXPANDER!r} (see with_expander), and the graph has none")
        none = self.edges.sources[:0]
        return Adjacency.of(none, none, self.num_src[key[0]], self.num_dst[key[2]])

    def with_edge_features(self, features: Mapping[RelationKey, Tensor]) -> "Graph":
        """Returns the same whole graph, with these for the features of some relations' edges."""
        self.require_whole("a layer that is given edge states")
        relations = dict(self.relations)
        relations |= {key: self.relation(key).with_features(rows) for key, rows in features.items()}
        for src_type, name, dst_type in features:
            reverse = (dst_type, REVERSE + name, src_type)
            if reverse in relations and reverse not in features:
                relations[reverse] = relations[src_type, name, dst_type].transposed
        return replace(self, relations=relations, undirected=False)  # An edge and its mirror image may now differ.

    def without_edges(self, counts: Mapping[str, int]) -> "Graph":
        """Returns a block with no edges, whose rows are the leading `counts` of each type."""
        if isinstance(self.relations, Bundle):
            bundle = self.relations.without_edges(counts)
            return replace(self, num_src=dict(counts), num_dst=dict(counts), relations=bundle)
        none = self.edges.sources[:0]
        relations = {
            key: Adjacency.of(none, none, counts.get(key[0], 0), counts.get(key[2], 0)) for key in self.relations
        }
        return replace(self, num_src=dict(counts), num_dst=dict(counts), relations=relations)

    def segments(self, ntype: str) -> Segments:
        """Returns which graph of the batch each row of this type is in."""
        return self.batch.get(ntype) or Segments()

    def small_graphs(self, limit: int, what: str) -> Segments:
        """As `segments` with the sizes set, for work on a plain graph that takes at most `limit` nodes in each."""
        segments = self.segments(self.ntype)
        if segments.sizes is None:
            move = partial(upload, device=self.edges.offsets.device)
            segments = Segments(torch.tensor([self.num_dst[self.ntype]])).moved(move)
        largest = int(segments.host_sizes.max()) if len(segments.host_sizes) else 0
        if largest > limit:
            raise LayerError(f"{what} takes graphs of at most {limit:,} nodes, and one has {largest:,}")
        return segments

    @property
    def reverse(self) -> Adjacency:
        """The destinations' out-edges, as in-edges."""
        src_type, name, dst_type = next(iter(self.relations))
        if (stored := self.relations.get((dst_type, REVERSE + name, src_type))) is not None:
            return stored
        if not (self.undirected or self.is_whole):
            raise LayerError(
                f"this layer reads out-edges too, so a block of a directed graph needs the relation {REVERSE + name!r}"
            )
        return self.edges if self.undirected else self.edges.transposed

    @property
    def symmetrized(self) -> Adjacency:
        """(A + A^T) / 2. `data["sign"]` is 1 on the in-edges and -1 on the out-edges."""
        if self.undirected:
            return self.edges

        def build() -> Adjacency:
            forth = self.edges
            back = self.reverse
            both, order = united([forth, back])
            data = {
                "weight": torch.cat([forth.weights(), back.weights()])[order] / 2,
                "sign": 1 - 2 * (order >= len(forth.sources)),
            }
            if GATE in forth.data:
                data[GATE] = torch.cat([forth.data[GATE], back.data[GATE]])[order]
            return replace(both, in_degree=(forth.in_degree + back.in_degree) / 2, looped=forth.looped, data=data)

        return self.edges.cached("symmetrized", build)

    def mean(self, key: Any, ntype: str, x: Tensor) -> Tensor:
        """Returns the mean of `x`, [destinations, width], over each row's whole graph, in float64.

        The result broadcasts over the rows. `key` tells this mean from the others of the layer: pass the filling.
        """
        segments = self.segments(ntype)
        sums = self.population.total(
            key, ntype, lambda rows: segments.sum(torch.nn.functional.pad(x[rows].double(), (0, 1), value=1))
        )
        return segments.spread(sums[:, :-1] / sums[:, -1:].clamp(min=1))

    def to(self, device: torch.device) -> "Graph":
        if isinstance(self.relations, Bundle):
            return self.moved(lambda tensor: tensor.to(device))
        relations = {key: edges.to(device) for key, edges in self.relations.items()}
        return replace(replace(self, relations={}).moved(lambda tensor: tensor.to(device)), relations=relations)

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Graph":
        if isinstance(self.relations, Bundle):
            relations: Mapping[RelationKey, Adjacency] = self.relations.moved(move)
        else:
            relations = {key: edges.moved(move) for key, edges in self.relations.items()}
        return replace(
            self,
            relations=relations,
            pos=None if self.pos is None else move(self.pos),
            time_features={ntype: move(rows) for ntype, rows in self.time_features.items()},
            known_labels=None if self.known_labels is None else move(self.known_labels),
            terms={key: list(map(move, terms)) for key, terms in self.terms.items()},
            batch={ntype: segments.moved(move) for ntype, segments in self.batch.items()},
        )
