"""A store spread over hosts. Each maps the parts that it owns and asks the owners for the rest."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from partition.arrays import to_numpy
from partition.errors import DataError
from partition.store.manifest import FileRole, NodeType, Relation
from partition.store.reader import Store
from sampling.data.column import Column
from sampling.distributed.channel import Channel
from sampling.distributed.ownership import assign_parts
from sampling.distributed.ranks import Ranks
from sampling.distributed.route import Route
from sampling.spans import find_segment, offsets_of
from unified.ops.rows import Rows, row_addresses

Table = tuple[FileRole, int]
"""The nodes of one type, the edges of one relation, or the graphs of a set."""

GRAPHS: Table = ("graphs", 0)
EMPTY = np.empty(0, np.int64)


class ShardedGraph:
    """Opening it, and every method that takes a channel, is collective."""

    def __init__(self, url: str, ranks: Ranks, verify: bool | None = None) -> None:
        """Unless `verify` is False, no rank returns before every host has checked the checksums of its parts."""
        self.ranks, self.is_multi_host = ranks, len(ranks.hosts) > 1
        with ranks.fail_together():
            self.store = Store(url)
            self.manifest = self.store.manifest
            own = {"fingerprint": self.manifest.fingerprint, "parts": self.store.parts_present()}
        copies = ranks.main.gather_json(own)
        with ranks.fail_together():
            if len({found["fingerprint"] for found in copies}) > 1:
                raise DataError(f"the hosts' copies of the store {url} are of different builds")
            self.owners = np.array(assign_parts(self.manifest.parts, [copies[h[0]]["parts"] for h in ranks.hosts]))
            """Each part's host."""
            self.parts: list[int] = np.flatnonzero(self.owners == ranks.host).tolist()
        with ranks.fail_together():  # A file is downloaded, or checked, once for a host.
            self.store.prepare(self.parts, verify is not False, ranks.local_rank, ranks.local_size)
        with ranks.fail_together():
            self.store.map(self.parts, prepared=True)
        self._peers = np.array([own[ranks.local_rank % len(own)] for own in ranks.hosts])[self.owners]
        self.ntypes = [nodes.name for nodes in self.manifest.node_types]
        starts = offsets_of(np.array([nodes.count for nodes in self.manifest.node_types])).tolist()
        self.type_offsets: dict[str, int] = dict(zip(self.ntypes, starts, strict=False))
        """Where each type begins, when the nodes of all types are numbered through."""
        self.num_nodes: int = starts[-1]
        # A host with no parts has no file from which to learn a column's type, yet must ask for its rows.
        self._layouts = {
            key: value for found in ranks.main.gather_json(self._own_layouts()) for key, value in found.items()
        }
        self._columns: dict[tuple[Table, str], Column] = {}

    def _own_layouts(self) -> dict[str, tuple[tuple[int, ...], str]]:
        layouts = {}
        for file in self.manifest.files.values():
            if [file.part] == self.parts[:1]:
                table = self.store.table(file.part, file.role, file.index)
                for name in set(table.schema.names) - {"id"}:
                    values = to_numpy(table[name])
                    layouts[f"{file.role}/{file.index}/{name}"] = values.shape[1:], values.dtype.str
        return layouts

    def nodes(self, kind: str) -> Table:
        return "nodes", self.ntypes.index(kind)

    def edges(self, relation: int) -> Table:
        return "edges", relation

    def schema(self, table: Table) -> NodeType | Relation:
        return self.manifest.table(*table)

    def column(self, table: Table, name: str) -> Column:
        if (table, name) not in self._columns:
            pieces = {part: to_numpy(self.store.table(part, *table)[name]) for part in self.parts}
            shape, element = self._layouts[f"{table[0]}/{table[1]}/{name}"]
            self._columns[table, name] = Column(self.schema(table).bounds, pieces, tuple(shape), np.dtype(element))
        return self._columns[table, name]

    def node_column(self, kind: str, name: str) -> Column:
        return self.column(self.nodes(kind), name)

    def edge_column(self, relation: int, name: str) -> Column:
        return self.column(self.edges(relation), name)

    @cached_property
    def spans(self) -> list[Column]:
        """For each relation, and each destination, the numbers of its first edge and of the one after its last."""
        columns = []
        for index, relation in enumerate(self.manifest.relations):
            offsets = {part: self._offsets(index, part) for part in self.parts}
            for part, own in offsets.items():  # The sampler reads between them by address.
                if own[[0, -1]].tolist() != relation.bounds[part : part + 2] or (own[1:] < own[:-1]).any():
                    raise DataError(f"part {part} of the store is damaged: its offsets do not match its edges")
            pairs = {p: np.lib.stride_tricks.as_strided(o, (len(o) - 1, 2), o.strides * 2) for p, o in offsets.items()}
            columns.append(Column(self.manifest.node_type(relation.dst_type).bounds, pairs, (2,), np.dtype(np.int64)))
        return columns

    def _offsets(self, relation: int, part: int) -> np.ndarray:
        return to_numpy(self.store.table(part, "offsets", relation)["offset"])

    def with_columns(self, columns: Mapping[tuple[Table, str], Column], spans: list[Column]) -> "ShardedGraph":
        """A view of the same store, with these in place of its own."""
        view = copy.copy(self)
        view._columns, view.spans = self._columns | dict(columns), spans
        return view

    def local_view(self) -> "ShardedGraph":
        """A view that asks no other host, and so has no collective. Any remote row must be in its column's cache."""
        view = self.with_columns({}, self.spans)
        view.is_multi_host = False
        return view

    def edge_endpoints(self, relation: int, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sources and the destinations of some rising edges of this host."""
        schema = self.manifest.relations[relation]
        firsts, cuts = self.manifest.node_type(schema.dst_type).bounds, np.searchsorted(edges, schema.bounds)
        targets = [
            firsts[p] + find_segment(self._offsets(relation, p), edges[cuts[p] : cuts[p + 1]]) for p in self.parts
        ]
        return self.edge_column(relation, "src").take(edges).astype(np.int64), np.concatenate([EMPTY, *targets])

    def local_nodes(self, kind: str) -> np.ndarray:
        bounds = self.manifest.node_type(kind).bounds
        return np.concatenate([EMPTY, *(np.arange(bounds[p], bounds[p + 1]) for p in self.parts)])

    def host_of(self, table: Table, numbers: np.ndarray) -> np.ndarray:
        return self.owners[find_segment(self.schema(table).bounds, numbers)]

    def local_rows(self, table: Table, numbers: np.ndarray) -> np.ndarray:
        """Those of the rows that are on this host."""
        return numbers[self.host_of(table, numbers) == self.ranks.host]

    def graph_node_spans(self, kind: str, graphs: np.ndarray) -> np.ndarray:
        """In a set, the first node and the one after the last, for each of some rising graphs of this host."""
        column, cuts = self.node_column(kind, "graph"), np.searchsorted(graphs, self.schema(GRAPHS).bounds)
        both = np.stack([graphs, graphs + 1], 1).astype(column.element)
        runs = [column.bounds[p] + np.searchsorted(column.pieces[p], both[cuts[p] : cuts[p + 1]]) for p in self.parts]
        return np.concatenate([EMPTY.reshape(0, 2), *runs])

    def graph_spans_by_type(self, graphs: np.ndarray) -> dict[str, np.ndarray]:
        """Those runs for each type. A store that is no set is the graph 0. With no graphs there is one empty run."""
        if self.manifest.graphs and len(graphs):
            return {kind: self.graph_node_spans(kind, graphs) for kind in self.ntypes}
        return {nodes.name: np.array([[0, nodes.count * len(graphs)]]) for nodes in self.manifest.node_types}

    def user_ids(self, table: Table, rows: np.ndarray) -> pa.Array:
        """Those of one or more rising rows of this host."""
        bounds = self.schema(table).bounds
        cuts, parts = np.searchsorted(rows, bounds), np.unique(find_segment(bounds, rows)).tolist()
        return pa.concat_arrays(
            [self.store.table(p, *table)["id"].take(rows[cuts[p] : cuts[p + 1]] - bounds[p]) for p in parts]
        )

    def fetch_ids(self, table: Table, rows: np.ndarray) -> pa.Array:
        """Returns the user's ids of any rows of any host, in the type that outputs give them. Collective."""
        id_type = self.id_type(table)
        wanted = self.ranks.main.union(rows)
        mine = self.ranks.local_slice(self.local_rows(table, wanted))
        ids = self.user_ids(table, mine).cast(id_type) if len(mine) else pa.array([], id_type)
        answer = pa.record_batch({"row": mine, "id": ids})
        messages = self.ranks.main.gather(np.frombuffer(answer.serialize(), np.uint8))
        answers = [pa.ipc.read_record_batch(message.tobytes(), answer.schema) for message in messages]
        known = pa.Table.from_batches(answers).sort_by("row")
        return known["id"].take(np.searchsorted(wanted, rows)).combine_chunks()

    def id_type(self, table: Table) -> pa.DataType:
        """Returns the type in which outputs give the ids of these nodes or graphs."""
        schema = self.schema(table)
        assert isinstance(schema, NodeType)
        stored = pa.type_for_alias(schema.id_type)
        return pa.string() if pa.types.is_large_string(stored) else stored

    def fetch(self, column: Column, nodes: np.ndarray, channel: Channel) -> Rows:
        """Any nodes' rows. Local and cached ones stay in place, and each of the others is sent once."""
        rows = column.rows(nodes)
        if len(self.ranks.hosts) == 1:
            return rows
        remote = np.flatnonzero(rows.addresses == 0)
        wanted, places = np.unique(nodes[remote], return_inverse=True)  # In order, they are found in the cache faster.
        wanted = wanted.astype(np.int64, copy=False)
        addresses = np.zeros(len(wanted), np.int64)
        if column.cache is not None:
            numbers, copies = column.cache
            slots = np.searchsorted(numbers, wanted).clip(max=len(numbers) - 1)
            addresses = np.where(numbers[slots] == wanted, copies.ctypes.data + slots * copies.strides[0], 0)
            rows.owners.append(copies)
        missing = np.flatnonzero(addresses == 0)
        if self.is_multi_host:
            route = Route(wanted[missing], self.peers(column.bounds, wanted[missing]), channel)
            rows.owners.append(received := route.reply(column.take(route.asked)))
            addresses[missing] = row_addresses(received)[route.places]
            column.fetched += len(missing)
        elif len(missing):
            raise RuntimeError("a row of another host is needed, and was not copied ahead")
        rows.addresses[remote] = addresses[places]
        return rows

    def read(self, column: Column, nodes: np.ndarray, channel: Channel) -> np.ndarray:
        """A copy of any nodes' rows."""
        return self.fetch(column, nodes, channel).copy().reshape(len(nodes), *column.shape)

    def peers(self, bounds: Sequence[int] | np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """For each node, the rank of its host that this rank asks."""
        return self._peers[find_segment(bounds, nodes)]
