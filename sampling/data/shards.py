"""A store spread over hosts. Each maps the parts that it owns and asks the owners for the rest."""

import copy
import resource
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from partition.errors import DataError
from partition.sparse import SparseRows
from partition.store.manifest import FileRole, NodeType, Relation
from partition.store.reader import Store
from sampling.data.column import Column, open_stacked_column
from sampling.data.lists import LIST_LAYOUTS, ByRelation, NeighborLists, list_spans_by_node, open_lists
from sampling.data.lists_by_node import ListsByNode
from sampling.data.sparse import open_sparse_column
from sampling.data.stack import RelationStack
from sampling.distributed.channel import Channel
from sampling.distributed.ownership import assign_parts
from sampling.distributed.ranks import Ranks
from sampling.distributed.route import Route
from sampling.spans import find_segment, offsets_of
from unified.ops.rows import Rows, row_addresses

Table = tuple[FileRole, int]
"""Names the nodes of one type, the edges of one relation, or the graphs of a set."""

GRAPHS: Table = ("graphs", 0)
LABELS: Table = ("labels", 0)
"""The rows of a run's label table, in a view that has them."""
EMPTY = np.empty(0, np.int64)

MOST_SEPARATE_RELATIONS = 12
"""A store with more relations than this is sampled in all of them at once, and its blocks are bundles."""

_MOST_OPEN_FILES = 1 << 16  # Linux maps no more files than this for a process.


def _raise_open_file_limit() -> None:
    """Each mapped scratch file keeps a descriptor, and a view has several for each relation. Shells allow 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):  # A system may have a lower limit of its own.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class ShardedGraph:
    """One rank's handle on a store. Opening it is collective, and so is every method that takes a channel."""

    def __init__(self, url: str, ranks: Ranks, verify: bool | None = None) -> None:
        """Unless `verify` is False, no rank returns before every host has checked the checksums of its parts."""
        _raise_open_file_limit()
        self.ranks = ranks
        self.is_multi_host = len(ranks.hosts) > 1
        self.has_all_edges = not self.is_multi_host
        """Whether this host can draw any node's edges by itself."""
        self.is_extended = False
        """Whether this view has added edges, which are in `spans` but not in `lists`."""
        self.derived_columns: frozenset[tuple[Table, str]] = frozenset()
        """In a view, the columns that are not the stored ones."""
        with ranks.fail_together():
            self.store = Store(url)
            self.manifest = self.store.manifest
            local_copy = {"fingerprint": self.manifest.fingerprint, "parts": self.store.parts_present()}
        store_copies = ranks.main.gather_json(local_copy)
        with ranks.fail_together():
            if len({store_copy["fingerprint"] for store_copy in store_copies}) > 1:
                raise DataError(f"the hosts' copies of the store {url} are of different builds")
            parts_present = [store_copies[host_ranks[0]]["parts"] for host_ranks in ranks.hosts]
            self.owners = np.array(assign_parts(self.manifest.parts, parts_present))
            """Each part's host."""
            self.parts: list[int] = np.flatnonzero(self.owners == ranks.host).tolist()
            """The parts of this host."""
        with ranks.fail_together():  # A file is downloaded, or checked, once for a host.
            self.store.prepare(self.parts, verify is not False, ranks.local_rank, ranks.local_size)
        with ranks.fail_together():
            self.store.map(self.parts, prepared=True)
        peer_on_host = np.array([host_ranks[ranks.local_rank % len(host_ranks)] for host_ranks in ranks.hosts])
        self._peer_of_part = peer_on_host[self.owners]

        self.ntypes = [nodes.name for nodes in self.manifest.node_types]
        self._type_indices = {ntype: index for index, ntype in enumerate(self.ntypes)}
        offsets = offsets_of(np.array([nodes.count for nodes in self.manifest.node_types])).tolist()
        self.type_offsets: dict[str, int] = dict(zip(self.ntypes, offsets[:-1], strict=True))
        """Adding its type's offset to a node's number gives its *homogeneous* number, which is unique across types."""
        self.num_nodes: int = offsets[-1]

        # A host with no parts has no file from which to learn a column's type, yet must ask for its rows.
        self._layouts = {}
        for layouts in ranks.main.gather_json(self._read_local_layouts()):
            self._layouts.update(layouts)
        self._columns: dict[tuple[Table, str], Column] = {}
        with ranks.fail_together():
            self.store.check_lists()
        self.lists: Sequence[NeighborLists] = ByRelation(len(self.manifest.relations), partial(open_lists, self.store))
        """For each relation, its nodes' neighbour lists."""
        self.spans = list_spans_by_node(self.lists)
        """For each relation, a column with each destination's span `[start, stop]` of in-edges."""
        self._has_stored_lists = True
        self.lists_by_node: ListsByNode | None = None
        """In a store of many relations, the index that finds all of a node's lists."""
        if len(self.lists) > MOST_SEPARATE_RELATIONS:
            self.lists_by_node = ListsByNode(self.stack, self.owners == ranks.host, ranks)

    def _read_local_layouts(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """Returns the row shape and the dtype of every column, as this host's first part has them."""
        layouts: dict[str, tuple[tuple[int, ...], str]] = {}
        one_of_each_file = {self._name_file(table): table for table in self._list_stored_tables()}
        for file, table in one_of_each_file.items() if self.parts else []:
            for name in [*self.schema(table).columns, *(["src"] if table[0] == "edges" else [])]:
                if not self._is_sparse(table, name):
                    values = self.store.array(self.parts[0], *table, name)
                    layouts[f"{file}/{name}"] = values.shape[1:], values.dtype.str
        return layouts

    def _name_file(self, table: Table) -> str:
        role, index = table
        return f"{role}/{self.store.layout.files[role][index]}"

    def _list_stored_tables(self) -> list[Table]:
        return [*self.node_and_edge_tables(), *([GRAPHS] if self.manifest.graphs else [])]

    def _is_sparse(self, table: Table, name: str) -> bool:
        return table[0] == "nodes" and name == "feat" and bool(self.schema(table).sparse)

    def nodes(self, ntype: str) -> Table:
        """Returns the table of a node type."""
        return "nodes", self._type_indices[ntype]

    def edges(self, relation: int) -> Table:
        """Returns the table of a relation, given its index in the manifest."""
        return "edges", relation

    def node_and_edge_tables(self) -> list[Table]:
        node_tables = [self.nodes(ntype) for ntype in self.ntypes]
        return node_tables + [self.edges(relation) for relation in range(len(self.manifest.relations))]

    def relations_into(self, ntype: str) -> list[int]:
        """Returns the indices of the relations whose destinations are of this type."""
        return self.manifest.relations_into(ntype)

    def schema(self, table: Table) -> NodeType | Relation:
        """Returns the manifest's entry for a table: its name, size, columns and the bounds of its parts."""
        return self.manifest.table(*table)

    def column(self, table: Table, name: str) -> Column:
        if (table, name) in self._columns:
            return self._columns[table, name]
        kind, _, relation = name.partition(":")
        if kind in ("in_degree", "looped"):  # as `relation_column` names them
            lists = self.lists[int(relation)]
            return lists.by_node(lists.in_degree if kind == "in_degree" else lists.looped)
        column = self._open_sparse_features(table) if self._is_sparse(table, name) else self._open_column(table, name)
        self._columns[table, name] = column
        return column

    def _open_column(self, table: Table, name: str) -> Column:
        role, index = table
        shape, dtype = self._layouts[f"{self._name_file(table)}/{name}"]
        return Column(self.schema(table).bounds, self.store.slices(role, index, name), tuple(shape), np.dtype(dtype))

    def _open_stacked(self, role: FileRole, name: str) -> Column | None:
        """Returns a column of all relations' `offsets` or `edges`, if they have it alike and as stored."""
        if role == "offsets":
            is_stored = self._has_stored_lists and self.manifest.version > 1
            return open_stacked_column(self.store.stack(role, name), *LIST_LAYOUTS[name]) if is_stored else None
        layouts = [self._layouts.get(f"{role}/{file}/{name}") for file in set(self.store.layout.files[role])]
        is_derived = any(table[0] == role and derived == name for table, derived in self.derived_columns)
        if is_derived or not layouts or layouts[0] is None or layouts.count(layouts[0]) < len(layouts):
            return None
        shape, dtype = layouts[0]
        return open_stacked_column(self.store.stack(role, name), tuple(shape), np.dtype(dtype))

    def _open_sparse_features(self, table: Table) -> Column:
        schema = self.schema(table)
        assert schema.features is not None
        pieces = {part: SparseRows.from_arrow(self.store.table(part, *table)["feat"]) for part in self.parts}
        return open_sparse_column(schema.bounds, pieces, schema.features.width, np.dtype(schema.features.dtype))

    def node_column(self, ntype: str, name: str) -> Column:
        return self.column(self.nodes(ntype), name)

    def edge_column(self, relation: int, name: str) -> Column:
        return self.column(self.edges(relation), name)

    @cached_property
    def has_integer_times(self) -> bool:
        """Whether no table has a fractional time."""
        timed = [table for table in self._list_stored_tables() if "time" in self.schema(table).columns]
        return all(self.column(table, "time").element.kind == "i" for table in timed)

    @cached_property
    def stack(self) -> RelationStack:
        """All the relations as one, for work that must not take a turn for each."""
        return RelationStack(self.lists, self.store, self.edge_column, self._open_stacked)

    def with_columns(
        self, columns: Mapping[tuple[Table, str], Column], spans: Sequence[Column] | None = None
    ) -> "ShardedGraph":
        """Returns a view of the same store that has these columns, and any `spans`, in place of its own."""
        view = copy.copy(self)
        view._columns = self._columns | dict(columns)
        view.derived_columns = self.derived_columns.union(columns)
        view.spans = self.spans if spans is None else spans
        view.has_integer_times = self.has_integer_times  # Its own times may be ordered ones, which are all integers.
        if any(role == "edges" for (role, _), _ in columns):
            view.__dict__.pop("stack", None)
        return view

    def with_lists(self, columns: Mapping[tuple[Table, str], Column], lists: list[NeighborLists]) -> "ShardedGraph":
        """Returns a view that has these columns, and in which the same neighbour lists have other spans and degrees."""
        view = self.with_columns(columns, list_spans_by_node(lists))
        view._has_stored_lists = False
        view.lists = lists
        view.__dict__.pop("stack", None)
        return view

    def local_view(self) -> "ShardedGraph":
        """Returns a view that asks no other host, and so has no collective. A remote row must be in a cache."""
        view = self.with_columns({})
        view.is_multi_host = False
        return view

    def edge_endpoints(self, relation: int, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sources and the destinations of some sorted local edges."""
        lists = self.lists[relation]
        dst = lists.find_nodes(lists.find_lists_of_edges(edges))
        return self.edge_column(relation, "src").take(edges).astype(np.int64), dst

    def local_nodes(self, ntype: str) -> np.ndarray:
        """Returns all the nodes of a type that are on this host."""
        bounds = self.manifest.node_type(ntype).bounds
        return np.concatenate([EMPTY, *(np.arange(bounds[part], bounds[part + 1]) for part in self.parts)])

    def host_of(self, table: Table, numbers: np.ndarray) -> np.ndarray:
        """Returns the host that owns each row."""
        return self.owners[find_segment(self.schema(table).bounds, numbers)]

    def local_rows(self, table: Table, numbers: np.ndarray) -> np.ndarray:
        """Returns those of the rows that are on this host."""
        return numbers[self.host_of(table, numbers) == self.ranks.host]

    def split_by_type(self, nodes: np.ndarray) -> dict[str, np.ndarray]:
        """Turns sorted homogeneous numbers into each type's own node numbers."""
        pieces = np.split(nodes, np.searchsorted(nodes, list(self.type_offsets.values())[1:]))
        return {ntype: piece - self.type_offsets[ntype] for ntype, piece in zip(self.ntypes, pieces, strict=True)}

    def graph_node_spans(self, ntype: str, graphs: np.ndarray) -> np.ndarray:
        """Returns [graphs, 2]: the span of this type's nodes in each of some sorted local graphs of a set."""
        graph_of_node = self.node_column(ntype, "graph")
        cuts = np.searchsorted(graphs, self.schema(GRAPHS).bounds)
        this_and_next = np.stack([graphs, graphs + 1], 1).astype(graph_of_node.element)
        spans = [EMPTY.reshape(0, 2)]
        for part in self.parts:
            spans_in_part = np.searchsorted(graph_of_node.pieces[part], this_and_next[cuts[part] : cuts[part + 1]])
            spans.append(graph_of_node.bounds[part] + spans_in_part)
        return np.concatenate(spans)

    def graph_spans_by_type(self, graphs: np.ndarray) -> dict[str, np.ndarray]:
        """Returns `graph_node_spans` for every type. A store that is not a set counts as the one graph 0.

        With no graphs, each type has one empty span.
        """
        if self.manifest.graphs and len(graphs):
            return {ntype: self.graph_node_spans(ntype, graphs) for ntype in self.ntypes}
        return {nodes.name: np.array([[0, nodes.count if len(graphs) else 0]]) for nodes in self.manifest.node_types}

    def user_ids(self, table: Table, rows: np.ndarray) -> pa.Array:
        """Returns the user's ids of one or more sorted local rows."""
        bounds = self.schema(table).bounds
        cuts = np.searchsorted(rows, bounds)
        ids = []
        for part in np.unique(find_segment(bounds, rows)).tolist():
            rows_in_part = rows[cuts[part] : cuts[part + 1]] - bounds[part]
            ids.append(self.store.table(part, *table)["id"].take(rows_in_part))
        return pa.concat_arrays(ids)

    def fetch_ids(self, table: Table, rows: np.ndarray) -> pa.Array:
        """Returns the user's ids of any rows of any host, in the type that outputs give them. Collective."""
        id_type = self.id_type(table)
        wanted = self.ranks.main.union(rows)
        rank_rows = self.ranks.local_slice(self.local_rows(table, wanted))
        ids = self.user_ids(table, rank_rows).cast(id_type) if len(rank_rows) else pa.array([], id_type)
        answer = pa.record_batch({"row": rank_rows, "id": ids})
        messages = self.ranks.main.gather(np.frombuffer(answer.serialize(), np.uint8))
        answers = [pa.ipc.read_record_batch(message.tobytes(), answer.schema) for message in messages]
        wanted_ids = pa.Table.from_batches(answers).sort_by("row")["id"]
        return wanted_ids.take(np.searchsorted(wanted, rows)).combine_chunks()

    def id_type(self, table: Table) -> pa.DataType:
        """Returns the type in which outputs give the ids of these nodes or graphs."""
        schema = self.schema(table)
        assert isinstance(schema, NodeType)
        stored = pa.type_for_alias(schema.id_type)
        return pa.string() if pa.types.is_large_string(stored) else stored

    def fetch(self, column: Column, nodes: np.ndarray, channel: Channel) -> Rows:
        """Returns the addresses of any nodes' rows. Local and cached ones stay in place, and others are sent once."""
        rows = column.rows(nodes)
        # This does not ask `is_multi_host`, since a `local_view` still reads the cache.
        if len(self.ranks.hosts) == 1 or column.is_replicated:
            return rows
        remote = np.flatnonzero(rows.addresses == 0)
        wanted, inverse = np.unique(nodes[remote], return_inverse=True)  # Sorted, they are found in the cache faster.
        wanted = wanted.astype(np.int64, copy=False)
        addresses = np.zeros(len(wanted), np.int64)
        if column.cache is not None:
            cached_nodes, cached_rows = column.cache
            slots = np.searchsorted(cached_nodes, wanted).clip(max=len(cached_nodes) - 1)
            is_cached = cached_nodes[slots] == wanted
            addresses = np.where(is_cached, cached_rows.ctypes.data + slots * cached_rows.strides[0], 0)
            rows.owners.append(cached_rows)  # `Rows` keeps alive the arrays that its addresses point into.
        missing = np.flatnonzero(addresses == 0)
        if self.is_multi_host:
            route = Route(wanted[missing], self.peers(column.bounds, wanted[missing]), channel)
            received = route.reply(column.take(route.asked))
            rows.owners.append(received)
            addresses[missing] = row_addresses(received)[route.places]
            column.fetched += len(missing)
        elif len(missing):
            raise RuntimeError("a row of another host is needed, and was not copied ahead")
        rows.addresses[remote] = addresses[inverse]
        return rows

    def read(self, column: Column, nodes: np.ndarray, channel: Channel) -> np.ndarray:
        """Returns a copy of any nodes' rows."""
        return self.fetch(column, nodes, channel).copy().reshape(len(nodes), *column.shape)

    def peers(self, bounds: Sequence[int] | np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """Returns, for each node, which of its host's ranks this rank asks about it."""
        return self._peer_of_part[find_segment(bounds, nodes)]

    def peers_of_homogeneous(self, nodes: np.ndarray) -> np.ndarray:
        """Works like `peers`, for nodes of any types under their homogeneous numbers."""
        return self._peer_of_part[find_segment(self.stack.part_starts, nodes) % self.manifest.parts]
