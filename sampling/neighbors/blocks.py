"""Grows blocks around seeds, hop by hop. Every destination, seeds included, is drawn afresh at each hop.

Where seeds must not share their neighbours, as in temporal and shaDow sampling, a block's row is a *copy* of a node.
It is written `context << 32 | node`, where the context stands for the seed's time, or for the seed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from partition.mixing import random_key
from partition.store.manifest import relation_column
from sampling.data.known_labels import KNOWN_LABEL
from sampling.data.shards import EMPTY
from sampling.data.time_inputs import list_timed_relations
from sampling.kernels import relabel
from sampling.neighbors.bundled_draws import BundledEdgeSampler
from sampling.neighbors.bundles import NODE_BITS, assemble_bundle, join_types
from sampling.neighbors.draws import ALL, EdgeRequest, EdgeSampler, SampledEdges
from sampling.neighbors.filters import Subgraph
from sampling.neighbors.history import History
from sampling.neighbors.needs import Needs
from sampling.spans import expand_spans, span_lengths
from unified import Adjacency, Graph
from unified.graph import RelationKey
from unified.graph.segments import Segments

Fanout = int | Sequence[int]
"""How many neighbours to draw at one hop: one number for all relations, or a number for each."""
Frontier = dict[str, np.ndarray]
"""For each node type, the nodes, or copies of nodes, that sampling has reached."""


@dataclass(frozen=True)
class BlockSampler:
    """Assembles the edges that `edge_sampler` draws into blocks. Every method is collective."""

    edge_sampler: EdgeSampler
    needs: Needs
    copies: bool = False
    """Rows are copies of nodes, and not plain nodes."""
    tags: np.ndarray | None = None
    """The tag that the edge sampler is given for each context. By default, it is the context itself."""
    local_seeds: Frontier | None = None
    """Seeds that are known to be on this host, so that their own hop takes no exchange."""
    prunes: bool = False
    """A block leaves out the node types that no relation can have reached yet, and the relations into them. In a
    database of many tables, most of a step would otherwise go on empty ones."""
    may_bundle: bool = False
    """In a store of many relations, blocks have them as one `Bundle`, wherever the draws and the needs allow it."""

    def expand(self, frontier: Frontier, fanouts: Sequence[Fanout], key: int = 0) -> tuple[list[Graph], Frontier]:
        """Samples a block for each fanout around some distinct seeds, with the seeds' own fanout first.

        Returns the blocks in the order in which a model reads them, outermost first, and the outermost one's sources.
        """
        needs_source_degrees = self.needs.source_degrees or self.needs.out_degrees
        must_recount_degrees = needs_source_degrees and self.edge_sampler.edge_filter.alters_degrees
        inputs_may_repeat = self.needs.in_place and not must_recount_degrees
        blocks: list[Graph] = []
        for hop, fanout in enumerate(fanouts):
            is_outermost = hop == len(fanouts) - 1
            distinct = not (is_outermost and inputs_may_repeat)
            block, frontier = self.sample_block(frontier, fanout, random_key(key, hop), distinct)
            blocks.insert(0, block)
            if not is_outermost and all(later == ALL for later in fanouts[hop:]) and not self._has_grown(block):
                # All neighbours were taken and none was new, so every further block would be this one again.
                return [block] * (len(fanouts) - len(blocks)) + blocks, frontier
        return blocks, frontier

    def sample_temporal_blocks(
        self, seeds: Frontier, times: Frontier, fanouts: Sequence[Fanout], key: int
    ) -> tuple[list[Graph], Frontier]:
        """Works like `expand`, but no seed sees anything later than its time. Seeds of one time share their copies."""
        distinct_times = np.unique(np.concatenate(list(times.values())))
        copies = {ntype: np.searchsorted(distinct_times, times[ntype]) << 32 | nodes for ntype, nodes in seeds.items()}
        edge_sampler = replace(self.edge_sampler, edge_filter=replace(self.edge_sampler.edge_filter, timed=True))
        if self.needs.most_recent:
            edge_sampler = replace(edge_sampler, most_recent=list_timed_relations(edge_sampler.graph.manifest))
        if self._describes_edges:
            edge_sampler = replace(edge_sampler, data=(*edge_sampler.data, "time", "known_label"))
        graph = edge_sampler.graph
        prunes = bool(self.needs.time_inputs) and not self.needs.out_degrees and all(map(graph.relations_into, seeds))
        sampler = BlockSampler(
            edge_sampler, self.needs, copies=True, tags=distinct_times, prunes=prunes, may_bundle=self.may_bundle
        )
        blocks, sources = sampler.expand(copies, fanouts, key)
        if self.needs.time_inputs:
            history = History(graph, self.needs.time_inputs, edge_sampler.channel)
            described = {
                ntype: torch.from_numpy(history.describe_nodes(ntype, rows & NODE_BITS, distinct_times[rows >> 32]))
                for ntype, rows in sources.items()
            }
            blocks[0] = replace(blocks[0], time_features=described)
        return blocks, _strip_contexts(dict.fromkeys(graph.ntypes, EMPTY) | sources)

    def sample_shadow_blocks(
        self, seeds: Frontier, subgraph_fanouts: Sequence[Fanout], fanouts: Sequence[Fanout], key: int
    ) -> tuple[list[Graph], Frontier]:
        """Works like `expand`, but inside the subgraph that each seed's own sample by `subgraph_fanouts` induces."""
        graph = self.edge_sampler.graph
        roots = {ntype: (graph.type_offsets[ntype] + nodes) << 32 | nodes for ntype, nodes in seeds.items()}
        node_sampler = BlockSampler(replace(self.edge_sampler, data=()), Needs(), copies=True)
        _, reached = node_sampler.expand(roots, subgraph_fanouts, key)

        # A host that lists a node's edges must know the subgraphs of the ranks that ask it.
        merge = self.edge_sampler.channel.union if graph.is_multi_host and not graph.has_all_edges else np.sort
        subgraph = Subgraph({ntype: merge(reached.get(ntype, EMPTY)) for ntype in graph.ntypes})
        edge_sampler = replace(self.edge_sampler, edge_filter=replace(self.edge_sampler.edge_filter, subgraph=subgraph))
        blocks, sources = replace(self, edge_sampler=edge_sampler, copies=True).expand(roots, fanouts)
        return blocks, _strip_contexts(sources)

    def build_graph_batch(self, node_spans: Mapping[str, np.ndarray]) -> tuple[Graph, Frontier]:
        """Returns a batch of whole graphs and its nodes, given [graphs, 2] spans of the nodes of each type."""
        nodes = {ntype: expand_spans(spans) for ntype, spans in node_spans.items()}
        block, nodes = replace(self, may_bundle=False).sample_block(nodes, ALL, key=0, distinct=True)
        relations = {key: replace(edges, inverse_probability=None) for key, edges in block.relations.items()}
        segments = {ntype: Segments(torch.from_numpy(span_lengths(spans))) for ntype, spans in node_spans.items()}
        return replace(block, relations=relations, batch=segments), nodes

    def sample_block(self, frontier: Frontier, fanout: Fanout, key: int, distinct: bool) -> tuple[Graph, Frontier]:
        """Returns one block whose destinations are the frontier, and its sources, which start with the frontier.

        Unless the sources must be `distinct`, every edge gets a source row of its own, which saves relabelling.
        """
        graph = self.edge_sampler.graph
        is_local = frontier is self.local_seeds
        frontier = {ntype: frontier.get(ntype, EMPTY) for ntype in graph.ntypes if ntype in frontier or not self.prunes}
        sample_relations = self._sample_bundle if self.bundles else self._sample_each_relation
        relations, sources = sample_relations(frontier, fanout, key, distinct, is_local)
        block = Graph(_count_rows(sources), _count_rows(frontier), relations, undirected=graph.manifest.undirected)
        if self.needs.positions:
            block.pos = torch.from_numpy(self._read_column(block.ntype, "pos", sources[block.ntype]))
        if (labelled := self.needs.labelled_type) is not None:
            block.known_labels = torch.from_numpy(self._read_column(labelled, KNOWN_LABEL, sources[labelled]))
        return block, sources

    @cached_property
    def bundles(self) -> bool:
        """Whether its blocks have a `Bundle`. One has no place for the degrees of sources, or for ages by relation."""
        if not self.may_bundle or self.needs.source_degrees or self.needs.out_degrees or self._describes_edges:
            return False
        return self._bundled_sampler.can_draw()

    @cached_property
    def _bundled_sampler(self) -> BundledEdgeSampler:
        return BundledEdgeSampler(self.edge_sampler)

    def _sample_bundle(
        self, frontier: Frontier, fanout: Fanout, key: int, distinct: bool, is_local: bool
    ) -> tuple[Mapping[RelationKey, Adjacency], Frontier]:
        graph = self.edge_sampler.graph
        destinations = join_types(graph, frontier)
        nodes, tags = self._split_copies(destinations)
        fanouts = np.broadcast_to(fanout, len(graph.lists))
        draw = self._bundled_sampler.draw(nodes, tags, fanouts, key, is_local)
        return assemble_bundle(graph, _count_rows(frontier), destinations, draw, distinct)

    def _sample_each_relation(
        self, frontier: Frontier, fanout: Fanout, key: int, distinct: bool, is_local: bool
    ) -> tuple[Mapping[RelationKey, Adjacency], Frontier]:
        relations = self.edge_sampler.graph.manifest.relations
        draws = self._draw_edges(frontier, fanout, key, is_local)
        sources, source_rows = self._number_sources(frontier, draws, distinct)

        source_degrees = {}
        if self.needs.source_degrees:
            within_one_type = [i for i in draws if relations[i].src_type == relations[i].dst_type]
            source_degrees = self._read_degrees(within_one_type, sources)
        num_src = _count_rows(sources)
        adjacencies = {
            relation.key: _build_adjacency(draws[i], source_rows[i], num_src[relation.src_type], source_degrees.get(i))
            for i, relation in enumerate(relations)
            if i in draws
        }
        if self.needs.out_degrees:
            self._set_out_degrees(list(adjacencies.values()), sources)
        return adjacencies, sources

    def _draw_edges(self, frontier: Frontier, fanout: Fanout, key: int, is_local: bool) -> dict[int, SampledEdges]:
        """Returns the frontier's sampled in-edges, for each relation into one of its types."""
        graph = self.edge_sampler.graph
        requests = []
        for index, relation in enumerate(graph.manifest.relations):
            if relation.dst_type not in frontier:
                continue
            # In LABOR, a source has the same random number in every relation that it sends along.
            stream = graph.ntypes.index(relation.src_type) if self.edge_sampler.by_source else index
            count = fanout if isinstance(fanout, int) else fanout[index]
            requests.append(self._build_request(index, frontier[relation.dst_type], count, random_key(key, stream)))
        answers = self.edge_sampler.draw(requests, is_local)
        draws = {request.relation: draw for request, draw in zip(requests, answers, strict=True)}
        if self.copies:  # A source inherits the context of its destination.
            for index, draw in draws.items():
                contexts = frontier[graph.manifest.relations[index].dst_type] & ~NODE_BITS
                draw.edges["src"] = contexts.repeat(np.diff(draw.offsets)) | draw.edges["src"]
        if self._describes_edges and self.needs.time_inputs and self.tags is not None:
            history = History(graph, self.needs.time_inputs, self.edge_sampler.channel)
            for index, draw in draws.items():
                draw.edges["feat"] = history.describe_edges(index, draw.edges, self.tags[draw.edges["src"] >> 32])
        return draws

    @property
    def _describes_edges(self) -> bool:
        """Whether the model reads edge features, and ages are among them."""
        return self.needs.time_inputs is not None and "feat" in self.needs.edge_data

    def _number_sources(
        self, frontier: Frontier, draws: dict[int, SampledEdges], distinct: bool
    ) -> tuple[Frontier, dict[int, np.ndarray]]:
        """Takes `src` out of the draws. Returns the block's sources and, by relation, each edge's row among them."""
        relations = self.edge_sampler.graph.manifest.relations
        sources: Frontier = {}
        source_rows: dict[int, np.ndarray] = {}
        for ntype in self.edge_sampler.graph.ntypes:
            outgoing = [index for index in draws if relations[index].src_type == ntype]
            if ntype not in frontier and not outgoing:
                continue
            pieces = [frontier.get(ntype, EMPTY), *(draws[index].edges.pop("src") for index in outgoing)]
            if distinct:
                sources[ntype], rows = relabel(*pieces)
            else:
                sources[ntype] = np.concatenate(pieces)
                rows = np.arange(len(sources[ntype]))
            _, *rows_by_relation = np.split(rows, np.cumsum([len(piece) for piece in pieces])[:-1])
            source_rows.update(zip(outgoing, rows_by_relation, strict=True))
        return sources, source_rows

    def _has_grown(self, block: Graph) -> bool:
        """Returns whether the block reached a new node, on any rank that this one must keep in step with."""
        has_grown = block.num_src != block.num_dst
        return self.edge_sampler.channel.any(has_grown) if self.edge_sampler.graph.is_multi_host else has_grown

    def _build_request(self, relation: int, rows: np.ndarray, fanout: int, key: int = 0) -> EdgeRequest:
        nodes, tags = self._split_copies(rows)
        return EdgeRequest(relation, nodes, fanout, key, tags)

    def _split_copies(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the rows' nodes and, if they are copies, their tags."""
        if not self.copies:
            return rows, None
        contexts = rows >> 32
        return rows & NODE_BITS, contexts if self.tags is None else self.tags[contexts]

    def _read_column(self, ntype: str, name: str, rows: np.ndarray) -> np.ndarray:
        graph = self.edge_sampler.graph
        nodes = rows & NODE_BITS if self.copies else rows
        return graph.read(graph.node_column(ntype, name), nodes, self.edge_sampler.channel)

    def _read_degrees(self, indices: Sequence[int], rows: Frontier) -> dict[int, dict[str, np.ndarray]]:
        """Returns what `SampledEdges.nodes` would, for these relations and the rows of each one's destination type."""
        relations = self.edge_sampler.graph.manifest.relations
        if self.edge_sampler.edge_filter.alters_degrees:
            requests = [self._build_request(index, rows[relations[index].dst_type], fanout=0) for index in indices]
            return {index: draw.nodes for index, draw in zip(indices, self.edge_sampler.draw(requests), strict=True)}
        degrees = {}
        for index in indices:
            ntype = relations[index].dst_type
            degrees[index] = {"degree": self._read_column(ntype, relation_column("in_degree", index), rows[ntype])}
            if relations[index].self_loops:
                degrees[index]["looped"] = self._read_column(ntype, relation_column("looped", index), rows[ntype])
        return degrees

    def _set_out_degrees(self, adjacencies: list[Adjacency], sources: Frontier) -> None:
        """Reads each relation's out-degrees, as the in-degrees of the one that holds its edges the other way round."""
        in_degrees = self._read_degrees(range(len(adjacencies)), sources)
        for index, adjacency in enumerate(adjacencies):
            transpose = self.edge_sampler.graph.manifest.transpose_of(index)
            assert transpose is not None
            adjacency.out_degree = torch.from_numpy(_get_degree(in_degrees[transpose]))


def _build_adjacency(
    draw: SampledEdges, source_rows: np.ndarray, num_src: int, source_degrees: dict[str, np.ndarray] | None
) -> Adjacency:
    """Wraps a draw in tensors. Degrees are those of all the sources if they are given, and else the destinations'."""
    node_columns = source_degrees or draw.nodes
    degree = _get_degree(node_columns)
    looped = node_columns["looped"] > 0 if "looped" in node_columns else np.zeros(len(degree), bool)
    data = {name: torch.from_numpy(values) for name, values in draw.edges.items()}
    return Adjacency(
        offsets=torch.from_numpy(draw.offsets),
        sources=torch.as_tensor(source_rows),
        num_src=num_src,
        in_degree=torch.from_numpy(degree),
        looped=torch.from_numpy(looped),
        inverse_probability=torch.from_numpy(draw.nodes["inverse_probability"]),
        edge_inverse_probability=data.pop("inverse_probability", None),
        totals=torch.from_numpy(draw.nodes["count"]),
        data=data,
    )


def _get_degree(node_columns: dict[str, np.ndarray]) -> np.ndarray:
    """Returns the weighted degree, which a draw leaves out where it equals the count of edges."""
    return node_columns["degree"] if "degree" in node_columns else node_columns["count"]


def _count_rows(rows: Frontier) -> dict[str, int]:
    return {ntype: len(of_type) for ntype, of_type in rows.items()}


def _strip_contexts(rows: Frontier) -> Frontier:
    return {ntype: copies & NODE_BITS for ntype, copies in rows.items()}
