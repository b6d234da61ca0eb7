"""Edges as examples, and the negatives that link prediction sets against them.

Every rank learns all the edges of the global batch. Their ends are dealt out as seeds to the hosts that own them, so
that each is embedded once, and the ranks then exchange the embeddings.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array

from partition.mixing import random_key
from partition.store.manifest import Manifest, Relation
from sampling.batch import Batch, Pairs
from sampling.data.column import part_of
from sampling.data.shards import NONE, ShardedGraph
from sampling.data.times import ordered_times
from sampling.distributed.ranks import Channel
from sampling.examples.base import Examples, Planning
from sampling.examples.candidates import Candidates
from sampling.kernels import below, shuffled
from sampling.neighbors.blocks import NODE_BITS
from sampling.neighbors.draws import Limits, Scope, edges_between, induced
from sampling.runs import among
from unified.graph import REVERSE

NegativeKind = Literal["uniform", "degree", "in_batch"]
_NUMBER, _TABLE, _TIME, _ENDS = 0, 1, 2, slice(3, 5)


def reverse_of(manifest: Manifest, relation: int) -> int | None:
    """The relation that holds this one's edges the other way round, whether the store added it or the user."""
    keys = [found.key for found in manifest.relations]
    src_type, name, dst_type = keys[relation]
    return keys.index(key) if (key := (dst_type, REVERSE + name, src_type)) in keys else None


def orient_pairs(
    given: Relation, wanted: Relation, src: np.ndarray, dst: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the ways in which pairs of the `given` relation can be edges of the `wanted` one, by their types."""
    forwards = [(src, dst)] if given.key[::2] == wanted.key[::2] else []
    backwards = [(dst, src)] if given.key[::2] == wanted.key[::-2] else []
    return forwards + backwards


@dataclass
class _Group:
    """The global batch's edges between two node types."""

    kinds: tuple[str, str]
    tables: range
    rows: np.ndarray


@dataclass
class EdgeExamples(Examples):
    """Its tables are ordered by the types of their ends."""

    def plan(self, numbers: np.ndarray, scope: Scope | None, key: int, how: Planning) -> Batch:
        graph, own = self.graph, self.graph.ranks.share(numbers)
        edges = self._gathered(own, how.channel, how.timed)
        times = np.unique(edges[:, _TIME])
        wanted, pairs = [np.arange(graph.count if how.everyone else 0)], []
        for group in self._groups(edges):
            contexts, mine = np.searchsorted(times, group.rows[:, _TIME]) << 32, among(group.rows[:, _NUMBER], own)
            firsts = np.array([graph.first_of[kind] for kind in group.kinds])
            ends = contexts | (group.rows[:, _ENDS] + firsts).T
            rivals, known = self._rivals(group, mine, scope, key, how)
            rivals = [
                (first + nodes) | (contexts[:, None] if how.timed else 0)
                for first, nodes in zip(firsts, rivals, strict=False)
            ]
            wanted += [found.ravel() for found in (ends, *rivals)]
            pairs.append((group, mine, ends[:, mine], [found[mine] if how.timed else found for found in rivals], known))
        seeds = self._dealt(np.unique(np.concatenate(wanted)), how)
        shares = how.channel.gather(np.concatenate(list(seeds.values())))
        order = (everyone := np.concatenate(shares)).argsort()

        def rows(found: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(order[np.searchsorted(everyone[order], found)])

        return Batch(
            own,
            {kind: (found & NODE_BITS) - graph.first_of[kind] for kind, found in seeds.items()},
            pairs=[
                Pairs(torch.from_numpy(g.rows[mine, _TABLE]), rows(ends), [*map(rows, r)], known)
                for g, mine, ends, r, known in pairs
            ],
            shares=np.array([len(share) for share in shares]),
            # An edge sees only what is strictly earlier.
            times={kind: times[found >> 32] - 1 for kind, found in seeds.items()} if how.timed else None,
            limits=Limits({} if how.timed else self._removed(edges), scope),
            **self._given(own),
        )

    def inside(self, scope: Scope) -> np.ndarray:
        graph, found = self.graph, []
        for first, (_, index) in zip(self.members.firsts, self.members.tables, strict=False):
            kind = graph.manifest.relations[index].dst_type
            spans = graph.spans[index].take(graph.here(graph.nodes(kind), scope.members[kind]))
            found.append(first + induced(graph, index, spans, scope)[1])
        return self.members.of(np.concatenate(found))

    def identify(self, numbers: np.ndarray) -> dict[str, pa.Array]:
        graph, tables = self.graph, self.members.tables
        relations = [graph.manifest.relations[index] for _, index in tables]
        ends = [graph.ends(table[1], rows) for table, rows in zip(tables, self.members.by_table(numbers), strict=True)]
        relation_of_row = part_of(self.members.firsts, numbers)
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
        members = self.members
        ends = [self.graph.ends(t[1], rows) for t, rows in zip(members.tables, members.by_table(own), strict=True)]
        times = ordered_times(self.graph, self.read("time", own)) if timed else 0 * own
        columns = [own, part_of(members.firsts, own), times, *map(np.concatenate, zip(*ends, strict=True))]
        rows = np.concatenate(channel.gather(np.stack(columns, 1)))
        return rows[rows[:, _NUMBER].argsort()]

    def _groups(self, edges: np.ndarray) -> Iterator[_Group]:
        first = 0
        for kinds, tables in groupby(self.graph.manifest.relations[i].key[::2] for _, i in self.members.tables):
            span = range(first, first := first + len(list(tables)))
            if len(rows := edges[slice(*np.searchsorted(edges[:, _TABLE], [span.start, span.stop]))]):
                yield _Group(kinds, span, rows)

    def _dealt(self, wanted: np.ndarray, how: Planning) -> dict[str, np.ndarray]:
        """This rank's seeds by type, out of all the rows `context << 32 | node`, with nodes numbered through."""
        graph, seeds = self.graph, {}
        wanted = wanted[(wanted & NODE_BITS).argsort(kind="stable")]
        by_type = np.split(wanted, np.searchsorted(wanted & NODE_BITS, list(graph.first_of.values())[1:]))
        for (kind, first), rows in zip(graph.first_of.items(), by_type, strict=True):
            rows = rows[graph.host_of(graph.nodes(kind), (rows & NODE_BITS) - first) == graph.ranks.host]
            seeds[kind] = rows[self._of_rank(kind, (rows & NODE_BITS) - first, how)]
        return seeds

    def _given(self, own: np.ndarray) -> dict:
        return {"labels": self.optional("label", own), "own_features": self.optional("feat", own)}

    def _rivals(
        self, group: _Group, mine: np.ndarray, scope: Scope | None, key: int, how: Planning
    ) -> tuple[list[np.ndarray], list]:
        """For each end, the negatives of all the group's edges; and which are known edges, for this rank's."""
        return [], []

    def _removed(self, edges: np.ndarray) -> dict[int, np.ndarray]:
        return {}


class _Links(EdgeExamples):
    """Edges to be predicted, of which nothing but the ends is given."""

    def _given(self, own: np.ndarray) -> dict:
        return {}


@dataclass
class TrainingLinks(_Links):
    """A step's edges leave its graph. They share their negatives, unless each has a time of its own."""

    messages: ShardedGraph
    """The view that holds no held-out edge."""
    negatives: NegativeKind
    count: int
    companions: Mapping[int, list[int]]
    """For each target relation, the relations whose edges between the same two nodes would give a target away."""

    def _rivals(
        self, group: _Group, mine: np.ndarray, scope: Scope | None, key: int, how: Planning
    ) -> tuple[list[np.ndarray], list]:
        negatives = self._draw_negatives(group, scope, key, how)
        if not how.timed:
            return negatives, []
        times = group.rows[mine, _TIME]
        ends = zip(group.kinds, negatives, strict=True)
        return negatives, [self._find_later(ntype, nodes[mine], times, how.channel) for ntype, nodes in ends]

    def _find_later(self, ntype: str, negatives: np.ndarray, times: np.ndarray, channel: Channel) -> csr_array:
        """Marks each edge's negatives that do not exist yet at its time. They count for nothing. Collective."""
        graph = self.graph
        if "time" not in graph.manifest.node_type(ntype).columns:
            return csr_array(negatives.shape, dtype=bool)
        created = ordered_times(graph, graph.read(graph.node_column(ntype, "time"), negatives.ravel(), channel))
        return csr_array(created.reshape(negatives.shape) > times[:, None])

    def _draw_negatives(self, group: _Group, scope: Scope | None, key: int, how: Planning) -> list[np.ndarray]:
        graph, owners = self.graph, group.rows[:, _NUMBER, None] if how.timed else np.zeros((1, 1), np.int64)
        draws = owners * self.count + np.arange(self.count)
        if self.negatives == "uniform":
            keys = [random_key(key, graph.kinds.index(kind)) for kind in group.kinds]
            sizes = [len(scope.members[k]) if scope else graph.manifest.node_type(k).count for k in group.kinds]
            places = [below(size, own, draws) for size, own in zip(sizes, keys, strict=True)]
            return [scope.members[k][own] if scope else own for k, own in zip(group.kinds, places, strict=True)]
        ends = group.rows[:, _ENDS]  # In a subgraph these are a sample by degree already.
        if self.negatives == "degree" and scope is None:
            first, last = self.members.starts[[group.tables.start, group.tables.stop]]
            numbers = self.members.at(np.sort(first + below(last - first, key, np.arange(draws.size))))[1]
            ends = self._gathered(graph.ranks.share(numbers), how.channel)[:, _ENDS]
        pools = [ends.ravel()] * 2 if graph.manifest.undirected else list(ends.T)
        if how.timed:
            return [pool[below(len(pool), key + 1, draws)] for pool in pools]
        return [pool[None, shuffled(0, min(self.count, len(pool)), len(pool), key)] for pool in pools]

    def _removed(self, edges: np.ndarray) -> dict[int, np.ndarray]:
        """Returns the edges that join the ends of any of the step's targets, in either direction, by relation."""
        relations = self.graph.manifest.relations
        removed: dict[int, list[np.ndarray]] = {}
        for table, (_, target) in enumerate(self.members.tables):
            ends = edges[edges[:, _TABLE] == table, _ENDS].T
            for index in self.companions[target]:
                pairs = orient_pairs(relations[target], relations[index], *ends) if ends.size else []
                removed.setdefault(index, [NONE]).extend(edges_between(self.messages, index, *pair) for pair in pairs)
        return {index: np.unique(np.concatenate(found)) for index, found in removed.items()}


@dataclass
class RankedLinks(_Links):
    """Held-out edges, each end of which is ranked among candidates."""

    candidates: Candidates

    def _rivals(
        self, group: _Group, mine: np.ndarray, scope: Scope | None, key: int, how: Planning
    ) -> tuple[list[np.ndarray], list]:
        own, rivals, known = group.rows[mine], [], []
        relations = np.array([index for _, index in self.members.tables])[own[:, _TABLE]]
        for end, kind in enumerate(group.kinds):
            pool = self.candidates.pools[kind]
            edges = self.candidates.known(kind, end, relations, own[:, _ENDS], own[:, _TIME])
            if how.timed:
                picks = self.candidates.picks(kind, group.rows[:, _NUMBER], group.rows[:, _TIME])
                rivals.append(pool[picks])
                known.append(edges[np.arange(len(own))[:, None], picks[mine]] if len(own) else edges[:, :0])
            else:
                rivals.append(pool[None])
                known.append(edges)
        return rivals, known
