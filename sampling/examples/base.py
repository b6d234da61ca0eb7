"""Nodes and graphs as examples, and the seeds that they need. Edges are in edges.py and links.py."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from partition.store.manifest import Manifest
from sampling.batch import Batch
from sampling.data.shards import ShardedGraph
from sampling.data.times import latest_visible
from sampling.distributed.channel import Channel
from sampling.examples.split_index import JoinedColumn, SplitIndex
from sampling.kernels import relabel
from sampling.neighbors.filters import EdgeFilter, Subgraph
from sampling.neighbors.history import History
from sampling.spans import expand_spans, span_lengths
from unified.graph.segments import Segments


@dataclass(frozen=True)
class PlanOptions:
    """How a loader wants its batches planned."""

    channel: Channel
    """The channel for the loader's collectives."""
    whole_graphs: bool = False
    """Graphs are taken whole, so the seeds of one graph go to one rank."""
    timed: bool = False
    """Each seed gets the latest time that it may see."""
    seeds_every_node: bool = False
    """Every node is a seed, so that sums over the seeds are sums over the graph."""
    history: History | None = None
    """If it is set, it describes the pairs of an edge task."""


@dataclass
class Examples:
    """The examples of one split. A subclass turns those of a step into the start of a batch."""

    graph: ShardedGraph
    """The store itself, and no view of it."""
    index: SplitIndex
    draw_views: Callable[..., Batch] | None = field(default=None, kw_only=True)
    """If it is set, it takes the loader, a planned batch and the step, and replaces the stages sample and fetch."""
    has_local_seeds: ClassVar[bool] = False
    """Whether `plan` gives each rank only seeds of its own host."""

    def __len__(self) -> int:
        return len(self.index)

    def plan(self, numbers: np.ndarray, subgraph: Subgraph | None, key: int, options: PlanOptions) -> Batch:
        """Returns a batch with this rank's share of `numbers`, which are its host's examples of the step. Collective.

        `subgraph` confines the step's edges and negatives, and `key` seeds the negatives.
        """
        raise NotImplementedError

    def find_inside(self, subgraph: Subgraph) -> np.ndarray:
        """Returns this host's examples that lie in a subgraph."""
        raise NotImplementedError

    @property
    def planning_bytes(self) -> int:
        """The most that `plan` holds for one example, if that is more than a few numbers."""
        return 0

    def find_nodes(self, numbers: np.ndarray) -> np.ndarray:
        """In a node task, returns the node of each of some sorted local examples."""
        return numbers

    def read(self, name: str, numbers: np.ndarray) -> np.ndarray:
        """Returns a column's rows for some sorted local examples."""
        if (self.graph, name) not in self._columns:  # Its graph may be replaced by one with scaled features.
            self._columns[self.graph, name] = JoinedColumn(self.graph, self.index.tables, name)
        return self._columns[self.graph, name].take(numbers)

    def read_optional(self, name: str, numbers: np.ndarray) -> Tensor | None:
        """Returns the same as a tensor, or None if the store lacks the column."""
        return torch.from_numpy(self.read(name, numbers)) if name in self._column_names else None

    @cached_property
    def _columns(self) -> dict[tuple[ShardedGraph, str], JoinedColumn]:
        return {}

    @cached_property
    def _column_names(self) -> set[str]:
        return set.intersection(*(set(self.graph.schema(table).columns) for table in self.index.tables))

    def identify(self, numbers: np.ndarray) -> dict[str, pa.Array]:
        """Returns the columns that name some sorted local examples in the user's terms. Collective."""
        return {"id": self.graph.fetch_ids(self.index.tables[0], numbers)}

    def _select_for_rank(self, ntype: str, nodes: np.ndarray, options: PlanOptions) -> np.ndarray:
        """Deals the host's seeds out to its ranks, and returns the indices of this rank's."""
        ranks = self.graph.ranks
        if not options.whole_graphs:
            return ranks.local_slice(np.arange(len(nodes)))
        if self.graph.manifest.graphs:
            graph_of_node = self.graph.node_column(ntype, "graph").take(nodes)
        else:
            graph_of_node = np.zeros(len(nodes), int)
        return np.flatnonzero(graph_of_node % ranks.local_size == ranks.local_rank)


class NodeExamples(Examples):
    """Nodes of one type. Each is its own seed."""

    has_local_seeds = True

    @property
    def ntype(self) -> str:
        return self.graph.schema(self.index.tables[0]).name

    def plan(self, numbers: np.ndarray, subgraph: Subgraph | None, key: int, options: PlanOptions) -> Batch:
        if options.seeds_every_node:
            batch = self._plan_every_node(numbers)
        else:
            batch = self.plan_nodes(numbers[self._select_for_rank(self.ntype, numbers, options)])
        batch.labels = self.read_optional("label", batch.examples)
        batch.edge_filter = EdgeFilter(subgraph=subgraph)
        if options.timed:
            batch.times = {self.ntype: latest_visible(self.graph, self.read("time", batch.examples), strictly=False)}
        return batch

    def plan_nodes(self, nodes: np.ndarray) -> Batch:
        """Returns a batch whose examples are any nodes of the type. One that repeats is a seed only once."""
        seeds, targets = relabel(np.asarray(nodes, np.int64))
        return Batch(examples=nodes, seeds={self.ntype: seeds}, targets=torch.from_numpy(targets))

    def _plan_every_node(self, numbers: np.ndarray) -> Batch:
        graph = self.graph
        ntypes = [self.ntype, *(ntype for ntype in graph.ntypes if ntype != self.ntype)]  # `targets` index the first.
        seeds = {ntype: graph.ranks.local_slice(graph.local_nodes(ntype)) for ntype in ntypes}
        targets = np.flatnonzero(np.isin(seeds[self.ntype], numbers))
        return Batch(examples=seeds[self.ntype][targets], seeds=seeds, targets=torch.from_numpy(targets))

    def find_inside(self, subgraph: Subgraph) -> np.ndarray:
        return self.index.intersect(subgraph.nodes[self.ntype])


@dataclass
class GraphExamples(Examples):
    """Graphs of a set. They have no seeds, since all their nodes are computed."""

    summed: bool = False
    """Batches have `feature_sums`."""

    def plan(self, numbers: np.ndarray, subgraph: Subgraph | None, key: int, options: PlanOptions) -> Batch:
        graphs = self.graph.ranks.local_slice(numbers)
        return Batch(
            examples=graphs,
            seeds={},
            labels=self.read_optional("label", graphs),
            example_features=self.read_optional("feat", graphs),
            feature_sums=sum_graph_features(self.graph, graphs) if self.summed else None,
        )


def sum_graph_features(graph: ShardedGraph, graphs: np.ndarray) -> Tensor:
    """Returns a row for each of some sorted local graphs: type after type, its node count and its features' sum."""
    columns = []
    for node_type in graph.manifest.node_types:
        spans = graph.graph_node_spans(node_type.name, graphs)
        sizes = torch.from_numpy(span_lengths(spans))
        columns.append(sizes[:, None].double())
        if node_type.features:
            features = graph.node_column(node_type.name, "feat").take(expand_spans(spans))
            columns.append(Segments(sizes).sum(torch.from_numpy(features).double()))
    return torch.cat(columns, 1)


def feature_sums_width(manifest: Manifest) -> int:
    """Returns the number of columns that `sum_graph_features` gives."""
    return sum(1 + (nodes.features.width if nodes.features else 0) for nodes in manifest.node_types)
