"""Edges as examples, and the negatives that link prediction sets against them.

Every rank learns all the edges of the global batch. Their ends are dealt out as seeds to the hosts that own them, so
that each is embedded once, and the ranks then exchange the embeddings.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa
import torch

from sampling.batch import Batch, Pairs
from sampling.data.times import ordered_times
from sampling.distributed.channel import Channel
from sampling.examples.base import Examples, PlanOptions
from sampling.neighbors.blocks import NODE_BITS
from sampling.neighbors.filters import EdgeFilter, Subgraph
from sampling.neighbors.lookup import find_induced_edges
from sampling.spans import find_segment, isin_sorted

_NUMBER, _TABLE, _TIME, _ENDS = 0, 1, 2, slice(3, 5)


@dataclass
class _Group:
    """The global batch's edges between two node types."""

    kinds: tuple[str, str]
    tables: range
    rows: np.ndarray


@dataclass
class EdgeExamples(Examples):
    """Its tables are ordered by the types of their ends."""

    def plan(self, numbers: np.ndarray, subgraph: Subgraph | None, key: int, options: PlanOptions) -> Batch:
        graph, own = self.graph, self.graph.ranks.local_slice(numbers)
        edges = self._gathered(own, options.channel, options.timed)
        times = np.unique(edges[:, _TIME])
        wanted, pairs = [np.arange(graph.num_nodes if options.everyone else 0)], []
        for group in self._groups(edges):
            contexts, mine = (
                np.searchsorted(times, group.rows[:, _TIME]) << 32,
                isin_sorted(group.rows[:, _NUMBER], own),
            )
            firsts = np.array([graph.type_offsets[kind] for kind in group.kinds])
            ends = contexts | (group.rows[:, _ENDS] + firsts).T
            rivals, known = self._rivals(group, mine, subgraph, key, options)
            rivals = [
                (first + nodes) | (contexts[:, None] if options.timed else 0)
                for first, nodes in zip(firsts, rivals, strict=False)
            ]
            wanted += [found.ravel() for found in (ends, *rivals)]
            pairs.append(
                (group, mine, ends[:, mine], [found[mine] if options.timed else found for found in rivals], known)
            )
        seeds = self._dealt(np.unique(np.concatenate(wanted)), options)
        shares = options.channel.gather(np.concatenate(list(seeds.values())))
        order = (everyone := np.concatenate(shares)).argsort()

        def rows(found: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(order[np.searchsorted(everyone[order], found)])

        return Batch(
            own,
            {kind: (found & NODE_BITS) - graph.type_offsets[kind] for kind, found in seeds.items()},
            pairs=[
                Pairs(torch.from_numpy(g.rows[mine, _TABLE]), rows(ends), [*map(rows, r)], known)
                for g, mine, ends, r, known in pairs
            ],
            seeds_per_rank=np.array([len(share) for share in shares]),
            # An edge sees only what is strictly earlier.
            times={kind: times[found >> 32] - 1 for kind, found in seeds.items()} if options.timed else None,
            edge_filter=EdgeFilter({} if options.timed else self._removed(edges), subgraph),
            **self._given(own),
        )

    def inside(self, subgraph: Subgraph) -> np.ndarray:
        graph, found = self.graph, []
        for first, (_, index) in zip(self.index.firsts, self.index.tables, strict=False):
            kind = graph.manifest.relations[index].dst_type
            spans = graph.spans[index].take(graph.local_rows(graph.nodes(kind), subgraph.nodes[kind]))
            found.append(first + find_induced_edges(graph, index, spans, subgraph)[1])
        return self.index.of(np.concatenate(found))

    def identify(self, numbers: np.ndarray) -> dict[str, pa.Array]:
        graph, tables = self.graph, self.index.tables
        relations = [graph.manifest.relations[index] for _, index in tables]
        ends = [
            graph.edge_endpoints(table[1], rows)
            for table, rows in zip(tables, self.index.by_table(numbers), strict=True)
        ]
        relation_of_row = find_segment(self.index.firsts, numbers)
        columns = {}
        for end, name in enumerate(("src", "dst")):
            nodes = np.concatenate([both[end] for both in ends])
            ntypes = np.array([relation.key[2 * end] for relation in relations])
            rows_by_type = {ntype: np.flatnonzero(ntypes[relation_of_row] == ntype) for ntype in np.unique(ntypes)}
            ids = [graph.fetch_ids(graph.nodes(ntype), nodes[rows]) for ntype, rows in rows_by_type.items()]
            id_type = ids[0].type if len({some.type for some in ids}) == 1 else pa.string()
            order = np.concatenate(list(rows_by_type.values())).argsort()
            columns[name] = pa.concat_arrays([some.cast(id_type) for some in ids]).take(order)
        if len(relations) > 1:
            names = [relation.name for relation in relations]
            if len(set(names)) < len(names):
                names = ["__".join(relation.key) for relation in relations]
            columns["relation"] = pa.array(names).take(relation_of_row)
        return columns

    def _gathered(self, own: np.ndarray, channel: Channel, timed: bool = False) -> np.ndarray:
        """A row for each edge of any rank, by rising number."""
        members = self.index
        ends = [
            self.graph.edge_endpoints(t[1], rows) for t, rows in zip(members.tables, members.by_table(own), strict=True)
        ]
        times = ordered_times(self.graph, self.read("time", own)) if timed else 0 * own
        columns = [own, find_segment(members.firsts, own), times, *map(np.concatenate, zip(*ends, strict=True))]
        rows = np.concatenate(channel.gather(np.stack(columns, 1)))
        return rows[rows[:, _NUMBER].argsort()]

    def _groups(self, edges: np.ndarray) -> Iterator[_Group]:
        first = 0
        for kinds, tables in groupby(self.graph.manifest.relations[i].key[::2] for _, i in self.index.tables):
            span = range(first, first := first + len(list(tables)))
            if len(rows := edges[slice(*np.searchsorted(edges[:, _TABLE], [span.start, span.stop]))]):
                yield _Group(kinds, span, rows)

    def _dealt(self, wanted: np.ndarray, options: PlanOptions) -> dict[str, np.ndarray]:
        """This rank's seeds by type, out of all the rows `context << 32 | node`, with nodes numbered through."""
        graph, seeds = self.graph, {}
        wanted = wanted[(wanted & NODE_BITS).argsort(kind="stable")]
        by_type = np.split(wanted, np.searchsorted(wanted & NODE_BITS, list(graph.type_offsets.values())[1:]))
        for (kind, first), rows in zip(graph.type_offsets.items(), by_type, strict=True):
            rows = rows[graph.host_of(graph.nodes(kind), (rows & NODE_BITS) - first) == graph.ranks.host]
            seeds[kind] = rows[self._of_rank(kind, (rows & NODE_BITS) - first, options)]
        return seeds

    def _given(self, own: np.ndarray) -> dict:
        return {"labels": self.read_optional("label", own), "example_features": self.read_optional("feat", own)}

    def _rivals(
        self, group: _Group, mine: np.ndarray, subgraph: Subgraph | None, key: int, options: PlanOptions
    ) -> tuple[list[np.ndarray], list]:
        """For each end, the negatives of all the group's edges; and which are known edges, for this rank's."""
        return [], []

    def _removed(self, edges: np.ndarray) -> dict[int, np.ndarray]:
        return {}
