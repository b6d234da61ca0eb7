"""Edges as examples. links.py adds the negatives of link prediction.

Every rank learns all the edges of the global batch. Their endpoints are dealt out as seeds to the hosts that own them,
so that each is embedded once, and the ranks then exchange the embeddings.

While a batch is planned, a seed is a *code*: `time index << 32 | homogeneous node number`. The time index counts the
batch's distinct times, so that a node is a seed once for each time at which it is needed. Without times it is 0.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import scipy  # It loads `sparse` on first use.
import torch

from sampling.batch import Batch, Pairs
from sampling.data.shards import EMPTY
from sampling.data.times import ordered_times
from sampling.distributed.channel import Channel
from sampling.examples.base import Examples, PlanOptions
from sampling.examples.mixed import NodeSet, fetch_ids
from sampling.neighbors.bundles import NODE_BITS
from sampling.neighbors.filters import EdgeFilter, Subgraph
from sampling.neighbors.history import History
from sampling.spans import find_segment, isin_sorted, offsets_of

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
    are_by_type: bool = False
    """Whether they are the same for every end of their node type, in all the step's groups."""


@dataclass
class PooledPairs(Pairs):
    """Pairs whose negatives follow from the node type alone, so that a head may score those of a type together."""

    ntypes: tuple[str, ...] = ()
    """The types of the sources and of the destinations."""


@dataclass
class EdgeExamples(Examples):
    """Edges of some relations. The index's tables must be grouped by the types of their endpoints."""

    has_local_seeds = True

    @cached_property
    def relations(self) -> np.ndarray:
        """The relation of each of the index's tables."""
        return np.array([relation for _, relation in self.index.tables])

    @cached_property
    def _type_offsets(self) -> np.ndarray:
        """[tables, 2]: what gives a table's sources, and its destinations, their homogeneous numbers."""
        stack = self.graph.stack
        return stack.first_nodes[np.stack([stack.src_types, stack.dst_types], 1)[self.relations]]

    @cached_property
    def _group_bounds(self) -> np.ndarray:
        """The first table of each pair of node types, and then the number of tables."""
        stack = self.graph.stack
        type_pairs = stack.src_types[self.relations] << 32 | stack.dst_types[self.relations]
        return np.flatnonzero(np.diff(type_pairs, prepend=-1, append=-1))

    def plan(self, numbers: np.ndarray, subgraph: Subgraph | None, key: int, options: PlanOptions) -> Batch:
        graph = self.graph
        examples = graph.ranks.local_slice(numbers)
        edges = self._gather_edges(examples, options.channel, options.timed)
        times = np.unique(edges[:, TIME])
        is_on_rank = isin_sorted(edges[:, NUMBER], examples)
        groups = self._group_by_types(edges, is_on_rank)

        # Find the seeds of the global batch: the endpoints and the negatives.
        all_negatives = self._choose_negatives(groups, subgraph, key, options) if groups else []
        time_bits = np.searchsorted(times, edges[:, TIME]) << 32
        end_codes = time_bits | (edges[:, ENDS] + self._type_offsets[edges[:, TABLE]]).T
        negative_codes, choices = self._encode_negatives(groups, all_negatives, times if options.timed else None)
        all_codes = [np.arange(graph.num_nodes) if options.seeds_every_node else EMPTY, end_codes, *negative_codes]

        # Deal them out, and learn where each will be when the ranks have concatenated their embeddings.
        seed_codes = self._deal_seeds(np.unique(np.concatenate(all_codes, axis=None)), options)
        codes_by_rank = options.channel.gather(np.concatenate(list(seed_codes.values())))
        concatenated = np.concatenate(codes_by_rank)
        order = concatenated.argsort()
        sorted_codes = concatenated[order]

        def find_rows(codes: np.ndarray) -> np.ndarray:
            return order[np.searchsorted(sorted_codes, codes)]

        tables = edges[is_on_rank, TABLE]
        ends = find_rows(end_codes[:, is_on_rank])
        negative_rows = [torch.from_numpy(find_rows(codes)) for codes in negative_codes]
        spans = np.searchsorted(tables, [(group.tables.start, group.tables.stop) for group in groups]).tolist()
        pairs: list[Pairs] = []
        for group, negatives, chosen, (start, stop) in zip(groups, all_negatives, choices, spans, strict=True):
            rows = [negative_rows[index] for index in chosen]
            if options.timed:
                rows = [of_end[torch.from_numpy(group.is_on_rank)] for of_end in rows]
            own = torch.from_numpy(tables[start:stop]), torch.from_numpy(ends[:, start:stop].copy())
            if negatives.are_by_type:
                pairs.append(PooledPairs(*own, rows, negatives.excluded, ntypes=group.ntypes))
            else:
                pairs.append(Pairs(*own, rows, negatives.excluded))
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
        stack = self.graph.stack
        nodes = NodeSet(self.graph, subgraph.nodes)
        relations, spans = nodes.find_in_edges(self.relations)
        counts, edges = nodes.select_edges(relations, spans)
        shifts = np.zeros(len(stack.src_types), np.int64)
        shifts[self.relations] = self.index.table_offsets[:-1] - stack.first_edges[self.relations]
        return self.index.intersect(np.sort(edges + shifts[relations].repeat(counts)))

    def identify(self, numbers: np.ndarray) -> dict[str, pa.Array]:
        src, dst = self.read_homogeneous_endpoints(numbers)
        src_id_type, dst_id_type = self._id_types
        columns = {"src": fetch_ids(self.graph, src, src_id_type), "dst": fetch_ids(self.graph, dst, dst_id_type)}
        if len(self.relations) > 1:
            columns["relation"] = self._relation_names.take(find_segment(self.index.table_offsets, numbers))
        return columns

    @cached_property
    def _id_types(self) -> list[pa.DataType]:
        """The type of the sources' ids and that of the destinations'. It is text where node types differ."""
        graph = self.graph
        id_types = []
        for type_ids in (graph.stack.src_types, graph.stack.dst_types):
            distinct = {graph.id_type(graph.nodes(graph.ntypes[each])) for each in np.unique(type_ids[self.relations])}
            id_types.append(distinct.pop() if len(distinct) == 1 else pa.string())
        return id_types

    @cached_property
    def _relation_names(self) -> pa.Array:
        relations = [self.graph.manifest.relations[index] for index in self.relations]
        names = [relation.name for relation in relations]
        return pa.array(names if len(set(names)) == len(names) else ["__".join(each.key) for each in relations])

    def read_endpoints(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sources and the destinations of some local examples."""
        stack = self.graph.stack
        tables = find_segment(self.index.table_offsets, numbers)
        rows = numbers - self.index.table_offsets[tables]
        _, src, dst = stack.find_endpoints(stack.first_edges[self.relations[tables]] + rows)
        return src, dst

    def read_homogeneous_endpoints(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the same as [2, examples], in the numbers that run through all the node types."""
        tables = find_segment(self.index.table_offsets, numbers)
        return np.stack(self.read_endpoints(numbers)) + self._type_offsets[tables].T

    def _gather_edges(self, examples: np.ndarray, channel: Channel, timed: bool = False) -> np.ndarray:
        """Returns [edges, 5] for the examples of all the ranks, sorted by number. Collective."""
        tables = find_segment(self.index.table_offsets, examples)
        times = ordered_times(self.graph, self.read("time", examples)) if timed else np.zeros_like(examples)
        src, dst = self.read_endpoints(examples)
        edges = np.concatenate(channel.gather(np.stack([examples, tables, times, src, dst], 1)))
        return edges[edges[:, NUMBER].argsort()]

    def _group_by_types(self, edges: np.ndarray, is_on_rank: np.ndarray) -> list[EdgeGroup]:
        cuts = np.searchsorted(edges[:, TABLE], self._group_bounds)
        groups = []
        for position in np.flatnonzero(np.diff(cuts)).tolist():
            tables = range(*self._group_bounds[position : position + 2])
            rows = slice(*cuts[position : position + 2])
            relation = self.graph.manifest.relations[self.relations[tables.start]]
            groups.append(EdgeGroup((relation.src_type, relation.dst_type), tables, edges[rows], is_on_rank[rows]))
        return groups

    def _encode_negatives(
        self, groups: list[EdgeGroup], all_negatives: list[Negatives], times: np.ndarray | None
    ) -> tuple[list[np.ndarray], list[list[int]]]:
        """Returns the codes of each distinct array of negatives, and which of those each end of each group takes."""
        all_codes: list[np.ndarray] = []
        by_type: dict[str, int] = {}
        choices: list[list[int]] = []
        for group, negatives in zip(groups, all_negatives, strict=True):
            choices.append([])
            for ntype, nodes in zip(group.ntypes, negatives.nodes, strict=False):
                index = by_type.setdefault(ntype, len(all_codes)) if negatives.are_by_type else len(all_codes)
                choices[-1].append(index)
                if index == len(all_codes):
                    time_bits = 0 if times is None else np.searchsorted(times, group.edges[:, TIME, None]) << 32
                    all_codes.append(time_bits | (self.graph.type_offsets[ntype] + nodes))
        return all_codes, choices

    def _deal_seeds(self, codes: np.ndarray, options: PlanOptions) -> dict[str, np.ndarray]:
        """Returns this rank's share of the global batch's seed codes, by type."""
        graph = self.graph
        codes = codes[(codes & NODE_BITS).argsort(kind="stable")]
        codes = codes[graph.owners[graph.stack.find_parts(codes & NODE_BITS)] == graph.ranks.host]
        nodes_by_type = graph.split_by_type(codes & NODE_BITS)
        offsets = offsets_of(np.array([len(nodes) for nodes in nodes_by_type.values()]))
        return {
            ntype: codes[start:stop][self._select_for_rank(ntype, nodes, options)]
            for (ntype, nodes), (start, stop) in zip(nodes_by_type.items(), pairwise(offsets), strict=True)
        }

    def _read_edge_data(self, batch: Batch) -> None:
        """Sets the labels and the features of the batch's examples."""
        batch.labels = self.read_optional("label", batch.examples)
        batch.example_features = self.read_optional("feat", batch.examples)

    def _choose_negatives(
        self, groups: list[EdgeGroup], subgraph: Subgraph | None, key: int, options: PlanOptions
    ) -> list[Negatives]:
        """Returns the negatives of each group's edges, which must be the same on every rank. Collective."""
        return [Negatives() for _ in groups]

    def _find_edges_to_remove(self, edges: np.ndarray) -> Mapping[int, np.ndarray]:
        """Returns, by relation, the sorted local edges that would give the global batch's `edges` away.

        Every rank must name the same relations.
        """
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
