"""What is learned from, and the seeds that it needs. Edges are in `links`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from partition.store.manifest import Manifest
from sampling.batch import Batch
from sampling.data.shards import ShardedGraph
from sampling.data.times import latest_visible
from sampling.distributed.channel import Channel
from sampling.examples.split_index import SplitIndex
from sampling.kernels import relabel
from sampling.neighbors.filters import EdgeFilter, Subgraph
from sampling.spans import expand_spans, span_lengths
from unified.graph.segments import Segments


@dataclass(frozen=True)
class PlanOptions:
    """What a loader asks of the plans that it is given."""

    channel: Channel
    whole: bool = False
    """Graphs are taken whole, so the seeds of one graph go to one rank."""
    timed: bool = False
    everyone: bool = False
    """Every node is a seed, so that sums over the seeds are sums over the graph."""


@dataclass
class Examples:
    graph: ShardedGraph
    """The store itself, and no view of it."""
    index: SplitIndex

    def __len__(self) -> int:
        return len(self.index)

    def plan(self, numbers: np.ndarray, subgraph: Subgraph | None, key: int, options: PlanOptions) -> Batch:
        """This rank's share, given its host's examples. Collective."""
        raise NotImplementedError

    def inside(self, subgraph: Subgraph) -> np.ndarray:
        """This host's examples in a subgraph."""
        raise NotImplementedError

    def read(self, name: str, numbers: np.ndarray) -> np.ndarray:
        """A column, for some rising examples of this host."""
        rows = zip(self.index.tables, self.index.by_table(numbers), strict=True)
        return np.concatenate([self.graph.column(table, name).take(own) for table, own in rows])

    def read_optional(self, name: str, numbers: np.ndarray) -> Tensor | None:
        found = all(name in self.graph.schema(table).columns for table in self.index.tables)
        return torch.from_numpy(self.read(name, numbers)) if found else None

    def identify(self, numbers: np.ndarray) -> dict[str, pa.Array]:
        """Returns the columns that name some rising examples of this host in the user's terms. Collective."""
        return {"id": self.graph.fetch_ids(self.index.tables[0], numbers)}

    def _of_rank(self, ntype: str, nodes: np.ndarray, options: PlanOptions) -> np.ndarray:
        """The places of this rank's nodes among its host's."""
        graph, ranks = self.graph, self.graph.ranks
        if not options.whole:
            return ranks.local_slice(np.arange(len(nodes)))
        graphs = graph.node_column(ntype, "graph").take(nodes) if graph.manifest.graphs else np.zeros(len(nodes), int)
        return np.flatnonzero(graphs % ranks.local_size == ranks.local_rank)


class NodeExamples(Examples):
    @property
    def ntype(self) -> str:
        return self.graph.schema(self.index.tables[0]).name

    def plan(self, numbers: np.ndarray, subgraph: Subgraph | None, key: int, options: PlanOptions) -> Batch:
        graph, ntype = self.graph, self.ntype
        if options.everyone:
            seeds = {
                name: graph.ranks.local_slice(graph.local_nodes(name)) for name in dict.fromkeys([ntype, *graph.ntypes])
            }
            targets = np.flatnonzero(np.isin(seeds[ntype], numbers))
            batch = Batch(seeds[ntype][targets], seeds, torch.from_numpy(targets))
        else:
            batch = self.plan_nodes(numbers[self._of_rank(ntype, numbers, options)])
        batch.labels, batch.edge_filter = self.read_optional("label", batch.examples), EdgeFilter(subgraph=subgraph)
        if options.timed:
            batch.times = {ntype: latest_visible(graph, self.read("time", batch.examples), strictly=False)}
        return batch

    def plan_nodes(self, nodes: np.ndarray) -> Batch:
        """A plan for any nodes of the type, which may repeat."""
        seeds, places = relabel(np.asarray(nodes, np.int64))
        return Batch(nodes, {self.ntype: seeds}, torch.from_numpy(places))

    def inside(self, subgraph: Subgraph) -> np.ndarray:
        return self.index.of(subgraph.nodes[self.ntype])


@dataclass
class GraphExamples(Examples):
    summed: bool = False

    def plan(self, numbers: np.ndarray, subgraph: Subgraph | None, key: int, options: PlanOptions) -> Batch:
        own = self.graph.ranks.local_slice(numbers)
        sums = sum_graph_features(self.graph, own) if self.summed else None
        return Batch(
            own,
            {},
            labels=self.read_optional("label", own),
            example_features=self.read_optional("feat", own),
            feature_sums=sums,
        )


def sum_graph_features(graph: ShardedGraph, graphs: np.ndarray) -> Tensor:
    """For some rising graphs of this host, and type after type: the number of nodes, and their features' sum."""
    found = []
    for nodes in graph.manifest.node_types:
        runs = graph.graph_node_spans(nodes.name, graphs)
        found.append((sizes := torch.from_numpy(span_lengths(runs)))[:, None].double())
        if nodes.features:
            rows = graph.node_column(nodes.name, "feat").take(expand_spans(runs))
            found.append(Segments(sizes).sum(torch.from_numpy(rows).double()))
    return torch.cat(found, 1)


def feature_sums_width(manifest: Manifest) -> int:
    return sum(1 + (nodes.features.width if nodes.features else 0) for nodes in manifest.node_types)
