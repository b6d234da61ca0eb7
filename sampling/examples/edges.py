"""Edges as examples. links.py adds the negatives of link prediction.

Every rank learns all the edges of the global batch. Their endpoints are dealt out as seeds to the hosts that own them,
so that each is embedded once, and the ranks then exchange the embeddings.

While a batch is planned, a seed is a *code*: `time index << 32 | homogeneous node number`. The time index counts the
batch's distinct times, so that a node is a seed once for each time at which it is needed. Without times it is 0.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import pyarrow as pa
import scipy  # It loads `sparse` on first use.
import torch

from sampling.batch import Batch, Pairs
from sampling.data.shards import EMPTY
from sampling.data.times import ordered_times
from sampling.distributed.channel import Channel
from sampling.examples.base import Examples, PlanOptions
from sampling.neighbors.bundles import NODE_BITS
from sampling.neighbors.filters import EdgeFilter, Subgraph
from sampling.neighbors.history import History
from sampling.neighbors.lookup import find_induced_edges
from sampling.spans import find_segment, isin_sorted

# The columns of an array with a row for each edge: its number as an example, the index of its table among the
# examples' tables, its ordered time, and its source and destination.
NUMBER = 0
TABLE = 1
TIME = 2
ENDS = slice(3, 5)


@dataclass
class EdgeGroup:
    """The global batch's edges between one pair of node types."""

    ntypes: tuple[str, str]
    """The types of the sources and of the destinations."""
    tables: range
    """Which of the examples' tables join those types."""
    edges: np.ndarray
    """[edges, 5], with the columns `NUMBER`, `TABLE`, `TIME` and `ENDS`."""
    is_on_rank: np.ndarray
    """Whether each edge is an example of this rank."""


@dataclass
class Negatives:
    """The negatives of a group. Each list has an entry for the sources and one for the destinations, or is empty."""

    nodes: list[np.ndarray] = field(default_factory=list)
    """[1, count] if the group's edges share them or, with times, [edges, count]."""
    excluded: list["scipy.sparse.csr_array"] = field(default_factory=list)
    """[this rank's edges, count]: a mask of those that must not count."""


@dataclass
class EdgeExamples(Examples):
    """Edges of some relations. The index's tables must be grouped by the types of their endpoints."""

    has_local_seeds = True

    def plan(self, numbers: np.ndarray, subgraph: Subgraph | None, key: int, options: PlanOptions) -> Batch:
        graph = self.graph
        examples = graph.ranks.local_slice(numbers)
        edges = self._gather_edges(examples, options.channel, options.timed)
        times = np.unique(edges[:, TIME])

        # Find the seeds of the global batch: the endpoints and the negatives.
        all_codes = [np.arange(graph.num_nodes) if options.seeds_every_node else EMPTY]
        coded_groups = []
        for group in self._group_by_types(edges, examples):
            negatives = self._choose_negatives(group, subgraph, key, options)
            end_codes, negative_codes = self._encode(group, negatives.nodes, times, options.timed)
            all_codes += [codes.ravel() for codes in (end_codes, *negative_codes)]
            coded_groups.append((group, end_codes, negative_codes, negatives))

        # Deal them out, and learn where each will be when the ranks have concatenated their embeddings.
        seed_codes = self._deal_seeds(np.unique(np.concatenate(all_codes)), options)
        codes_by_rank = options.channel.gather(np.concatenate(list(seed_codes.values())))
        concatenated = np.concatenate(codes_by_rank)
        order = concatenated.argsort()
        sorted_codes = concatenated[order]

        def find_rows(codes: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(order[np.searchsorted(sorted_codes, codes)])

        pairs = []
        for group, end_codes, negative_codes, negatives in coded_groups:
            if options.timed:
                negative_codes = [codes[group.is_on_rank] for codes in negative_codes]
            relations = torch.from_numpy(group.edges[group.is_on_rank, TABLE])
            ends = find_rows(end_codes[:, group.is_on_rank])
            pairs.append(Pairs(relations, ends, [find_rows(codes) for codes in negative_codes], negatives.excluded))
            if options.timed and options.history:
                _add_history(pairs[-1], group, negatives, options.history)

        seeds = {ntype: (codes & NODE_BITS) - graph.type_offsets[ntype] for ntype, codes in seed_codes.items()}
        batch = Batch(examples, seeds, pairs=pairs, seeds_per_rank=np.array([len(codes) for codes in codes_by_rank]))
        if options.timed:  # An edge sees only what is strictly earlier, so it need not be removed.
            batch.times = {ntype: times[codes >> 32] - 1 for ntype, codes in seed_codes.items()}
            batch.edge_filter = EdgeFilter(subgraph=subgraph)
        else:
            batch.edge_filter = EdgeFilter(removed=self._find_edges_to_remove(edges), subgraph=subgraph)
        self._read_edge_data(batch)
        return batch

    def find_inside(self, subgraph: Subgraph) -> np.ndarray:
        graph = self.graph
        numbers = []
        for offset, (_, relation) in zip(self.index.table_offsets, self.index.tables, strict=False):
            dst_type = graph.manifest.relations[relation].dst_type
            dst = graph.local_rows(graph.nodes(dst_type), subgraph.nodes[dst_type])
            _, edges = find_induced_edges(graph, relation, graph.spans[relation].take(dst), subgraph)
            numbers.append(offset + edges)
        return self.index.intersect(np.concatenate(numbers))

    def identify(self, numbers: np.ndarray) -> dict[str, pa.Array]:
        relations = [self.graph.manifest.relations[index] for _, index in self.index.tables]
        relation_of_edge = find_segment(self.index.table_offsets, numbers)
        src, dst = self._read_endpoints(numbers)
        columns = {
            "src": self._fetch_ids(src, [relation.src_type for relation in relations], relation_of_edge),
            "dst": self._fetch_ids(dst, [relation.dst_type for relation in relations], relation_of_edge),
        }
        if len(relations) > 1:
            names = [relation.name for relation in relations]
            if len(set(names)) < len(names):
                names = ["__".join(relation.key) for relation in relations]
            columns["relation"] = pa.array(names).take(relation_of_edge)
        return columns

    def _fetch_ids(self, nodes: np.ndarray, ntypes: list[str], relation_of_edge: np.ndarray) -> pa.Array:
        """Returns the user's ids of one end of some edges, given that end's type in each relation. Collective."""
        type_of_node = np.array(ntypes)[relation_of_edge]
        rows_by_type = {ntype: np.flatnonzero(type_of_node == ntype) for ntype in sorted(set(ntypes))}
        pieces = [self.graph.fetch_ids(self.graph.nodes(ntype), nodes[rows]) for ntype, rows in rows_by_type.items()]
        id_type = pieces[0].type if len({ids.type for ids in pieces}) == 1 else pa.string()
        order = np.concatenate(list(rows_by_type.values())).argsort()
        return pa.concat_arrays([ids.cast(id_type) for ids in pieces]).take(order)

    def _read_endpoints(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sources and the destinations of some sorted local examples."""
        rows_by_table = zip(self.index.tables, self.index.by_table(numbers), strict=True)
        endpoints = [self.graph.edge_endpoints(relation, rows) for (_, relation), rows in rows_by_table]
        return np.concatenate([src for src, _ in endpoints]), np.concatenate([dst for _, dst in endpoints])

    def _gather_edges(self, examples: np.ndarray, channel: Channel, timed: bool = False) -> np.ndarray:
        """Returns [edges, 5] for the examples of all the ranks, sorted by number. Collective."""
        tables = find_segment(self.index.table_offsets, examples)
        times = ordered_times(self.graph, self.read("time", examples)) if timed else np.zeros_like(examples)
        src, dst = self._read_endpoints(examples)
        edges = np.concatenate(channel.gather(np.stack([examples, tables, times, src, dst], 1)))
        return edges[edges[:, NUMBER].argsort()]

    def _group_by_types(self, edges: np.ndarray, rank_examples: np.ndarray) -> Iterator[EdgeGroup]:
        relations = [self.graph.manifest.relations[index] for _, index in self.index.tables]
        tables = range(0)
        for ntypes, same_types in groupby((relation.src_type, relation.dst_type) for relation in relations):
            tables = range(tables.stop, tables.stop + len(list(same_types)))
            start, stop = np.searchsorted(edges[:, TABLE], [tables.start, tables.stop])
            if start < stop:
                is_on_rank = isin_sorted(edges[start:stop, NUMBER], rank_examples)
                yield EdgeGroup(ntypes, tables, edges[start:stop], is_on_rank)

    def _encode(
        self, group: EdgeGroup, negatives: list[np.ndarray], times: np.ndarray, timed: bool
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Returns the codes of a group's endpoints, [2, edges], and those of each end's negatives."""
        time_bits = np.searchsorted(times, group.edges[:, TIME]) << 32
        type_offsets = np.array([self.graph.type_offsets[ntype] for ntype in group.ntypes])
        end_codes = time_bits | (group.edges[:, ENDS] + type_offsets).T
        negative_codes = [type_offsets[end] + nodes for end, nodes in enumerate(negatives)]
        if timed:
            negative_codes = [time_bits[:, None] | codes for codes in negative_codes]
        return end_codes, negative_codes

    def _deal_seeds(self, codes: np.ndarray, options: PlanOptions) -> dict[str, np.ndarray]:
        """Returns this rank's share of the global batch's seed codes, by type."""
        graph = self.graph
        codes = codes[(codes & NODE_BITS).argsort(kind="stable")]
        seeds = {}
        start = 0
        for ntype, nodes in graph.split_by_type(codes & NODE_BITS).items():
            type_codes = codes[start : start + len(nodes)]
            start += len(nodes)
            is_local = graph.host_of(graph.nodes(ntype), nodes) == graph.ranks.host
            seeds[ntype] = type_codes[is_local][self._select_for_rank(ntype, nodes[is_local], options)]
        return seeds

    def _read_edge_data(self, batch: Batch) -> None:
        """Sets the labels and the features of the batch's examples."""
        batch.labels = self.read_optional("label", batch.examples)
        batch.example_features = self.read_optional("feat", batch.examples)

    def _choose_negatives(
        self, group: EdgeGroup, subgraph: Subgraph | None, key: int, options: PlanOptions
    ) -> Negatives:
        """Returns the negatives of all the group's edges, which must be the same on every rank. Collective."""
        return Negatives()

    def _find_edges_to_remove(self, edges: np.ndarray) -> dict[int, np.ndarray]:
        """Returns, for each relation, the sorted local edges that would give the global batch's `edges` away."""
        return {}


def _add_history(pairs: Pairs, group: EdgeGroup, negatives: Negatives, history: History) -> None:
    """Describes this rank's edges of a group, and their negatives, by what is strictly earlier. Collective."""
    edges = group.edges[group.is_on_rank]
    src, dst = edges[:, ENDS].T
    latest = edges[:, TIME] - 1
    pairs.history = torch.from_numpy(history.describe_pairs(group.ntypes, src, dst, latest))
    for end, nodes in enumerate(negatives.nodes):
        ends = [src[:, None], dst[:, None]]
        ends[end] = nodes[group.is_on_rank]
        described = history.describe_pairs(group.ntypes, ends[0], ends[1], latest[:, None])
        pairs.negative_history.append(torch.from_numpy(described))
