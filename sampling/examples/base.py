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
from sampling.distributed.ranks import Channel
from sampling.examples.members import Members
from sampling.kernels import relabel
from sampling.neighbors.draws import Limits, Scope
from sampling.runs import lengths_of, members_of
from unified.graph.segments import Segments


@dataclass(frozen=True)
class Planning:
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
    members: Members

    def __len__(self) -> int:
        return len(self.members)

    def plan(self, numbers: np.ndarray, scope: Scope | None, key: int, how: Planning) -> Batch:
        """This rank's share, given its host's examples. Collective."""
        raise NotImplementedError

    def inside(self, scope: Scope) -> np.ndarray:
        """This host's examples in a subgraph."""
        raise NotImplementedError

    def read(self, name: str, numbers: np.ndarray) -> np.ndarray:
        """A column, for some rising examples of this host."""
        rows = zip(self.members.tables, self.members.by_table(numbers), strict=True)
        return np.concatenate([self.graph.column(table, name).take(own) for table, own in rows])

    def optional(self, name: str, numbers: np.ndarray) -> Tensor | None:
        found = all(name in self.graph.about(table).columns for table in self.members.tables)
        return torch.from_numpy(self.read(name, numbers)) if found else None

    def identify(self, numbers: np.ndarray) -> dict[str, pa.Array]:
        """Returns the columns that name some rising examples of this host in the user's terms. Collective."""
        return {"id": self.graph.fetch_ids(self.members.tables[0], numbers)}

    def _of_rank(self, kind: str, nodes: np.ndarray, how: Planning) -> np.ndarray:
        """The places of this rank's nodes among its host's."""
        graph, ranks = self.graph, self.graph.ranks
        if not how.whole:
            return ranks.share(np.arange(len(nodes)))
        graphs = graph.node_column(kind, "graph").take(nodes) if graph.manifest.graphs else np.zeros(len(nodes), int)
        return np.flatnonzero(graphs % ranks.local_size == ranks.local_rank)


class NodeExamples(Examples):
    @property
    def kind(self) -> str:
        return self.graph.about(self.members.tables[0]).name

    def plan(self, numbers: np.ndarray, scope: Scope | None, key: int, how: Planning) -> Batch:
        graph, kind = self.graph, self.kind
        if how.everyone:
            seeds = {name: graph.ranks.share(graph.on_host(name)) for name in dict.fromkeys([kind, *graph.kinds])}
            targets = np.flatnonzero(np.isin(seeds[kind], numbers))
            batch = Batch(seeds[kind][targets], seeds, torch.from_numpy(targets))
        else:
            batch = self.around(numbers[self._of_rank(kind, numbers, how)])
        batch.labels, batch.limits = self.optional("label", batch.examples), Limits(scope=scope)
        if how.timed:
            batch.times = {kind: latest_visible(graph, self.read("time", batch.examples), strictly=False)}
        return batch

    def around(self, nodes: np.ndarray) -> Batch:
        """A plan for any nodes of the type, which may repeat."""
        seeds, places = relabel(np.asarray(nodes, np.int64))
        return Batch(nodes, {self.kind: seeds}, torch.from_numpy(places))

    def inside(self, scope: Scope) -> np.ndarray:
        return self.members.of(scope.members[self.kind])


@dataclass
class GraphExamples(Examples):
    summed: bool = False

    def plan(self, numbers: np.ndarray, scope: Scope | None, key: int, how: Planning) -> Batch:
        own = self.graph.ranks.share(numbers)
        sums = feature_sums(self.graph, own) if self.summed else None
        return Batch(own, {}, labels=self.optional("label", own), own_features=self.optional("feat", own), sums=sums)


def feature_sums(graph: ShardedGraph, graphs: np.ndarray) -> Tensor:
    """For some rising graphs of this host, and type after type: the number of nodes, and their features' sum."""
    found = []
    for nodes in graph.manifest.node_types:
        runs = graph.runs_of(nodes.name, graphs)
        found.append((sizes := torch.from_numpy(lengths_of(runs)))[:, None].double())
        if nodes.features:
            rows = graph.node_column(nodes.name, "feat").take(members_of(runs))
            found.append(Segments(sizes).sum(torch.from_numpy(rows).double()))
    return torch.cat(found, 1)


def summed_width(manifest: Manifest) -> int:
    return sum(1 + (nodes.features.width if nodes.features else 0) for nodes in manifest.node_types)
