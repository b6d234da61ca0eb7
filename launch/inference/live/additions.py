"""Turns a request's nodes and edges into what a build would have stored for them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from launch.inference.live.ids import IdIndex
from launch.inference.trained import TrainedModel
from launch.models.scaling import scale_edge_features
from launch.tasks.mirrors import with_reverses
from partition.errors import DataError
from partition.ingest.cells import DOUBTFUL_ID
from partition.ingest.links import Keys
from partition.ingest.records import Record, RecordEncoder
from partition.ingest.times import choose_no_time
from partition.store.manifest import EXPANDER
from sampling.data.extension import Additions, Columns, append_rows
from sampling.data.shards import EMPTY, Table
from sampling.data.times import find_time_range, timed_tables, to_real_times


class NewNode(NamedTuple):
    id: str
    ntype: str
    columns: Record


class NewEdge(NamedTuple):
    src: str
    dst: str
    relation: str | None
    columns: Record


class AdditionsReader:
    """Encodes the columns that a model reads. With `timed`, those include the times."""

    def __init__(self, trained: TrainedModel, timed: bool) -> None:
        self._trained = trained
        self._store = store = trained.visibility.store
        manifest = store.manifest
        self.indexes = {ntype: IdIndex(store, ntype) for ntype in store.ntypes}
        self.relations = [
            index
            for index, relation in enumerate(manifest.relations)
            if not relation.reverse_of and relation.name != EXPANDER
        ]
        """The relations that a request may add edges to."""
        self._unread = set(with_reverses(trained.visibility.unread_relations, manifest))
        self._timed = timed
        inputs = trained.meta.time_inputs
        self._labelled = inputs.labelled_relations if inputs and timed else []
        needs = trained.traits.needs
        node_columns = ["feat", *["pos"] * needs.positions, *["time"] * timed]
        self._node_encoders = {
            nodes.name: RecordEncoder(manifest, nodes, node_columns) for nodes in manifest.node_types
        }
        self._edge_encoders = {}
        for index in self.relations:
            is_labelled = index in self._labelled or manifest.transpose_of(index) in self._labelled
            columns = [*needs.edge_data, *["time"] * timed, *["label"] * is_labelled]
            if index in self._unread:
                columns = []
            self._edge_encoders[index] = RecordEncoder(manifest, manifest.relations[index], columns)
        self._last_time: float = 0
        if timed and (tables := timed_tables(store)):
            last = find_time_range(store, tables)[1]
            self._last_time = last if store.has_integer_times else to_real_times(store, np.array(last)).item()

    def make_example(self, ids: Mapping[str, Sequence[str]]) -> tuple[list[NewNode], list[NewEdge]]:
        """Returns a node of each type, with edges both ways between it and the stored nodes that have these ids."""
        name = "\0example"
        nodes = [NewNode(name, ntype, encoder.make_example()) for ntype, encoder in self._node_encoders.items()]
        edges = []
        for index, encoder in self._edge_encoders.items():
            key = self._store.manifest.relations[index].key
            ends = [(name, dst) for dst in ids[key[2]]] + [(src, name) for src in ids[key[0]][:1]]
            edges += [NewEdge(src, dst, "__".join(key), encoder.make_example()) for src, dst in ends]
        return nodes, edges

    def read(self, nodes: Sequence[NewNode], edges: Sequence[NewEdge]) -> tuple[Additions, Mapping[int, Columns]]:
        """Returns the additions that carry messages and, by relation, the ends of all the new edges, hidden or not."""
        ids, node_columns, links = self._read_nodes(nodes)
        edge_columns = self._read_edges(edges, ids)
        link_edges = self._follow_links(links, ids)
        if self._timed:
            self._fill_times(node_columns, edge_columns, link_edges)
        for index, columns in link_edges.items():
            if index in edge_columns:
                columns = {name: np.concatenate([edge_columns[index][name], rows]) for name, rows in columns.items()}
            edge_columns[index] = columns
        manifest = self._store.manifest
        for index, columns in list(edge_columns.items()):
            transpose = manifest.transpose_of(index)
            if transpose == index:
                edge_columns[index] = _add_mirror_images(columns)
            elif transpose is not None:
                edge_columns[transpose] = _reverse(columns)
        visible = {index: columns for index, columns in edge_columns.items() if index not in self._unread}
        return Additions(ids, node_columns, visible), edge_columns

    def find_nodes(self, ntype: str, ids: Sequence[str], new_ids: Mapping[str, list[str]]) -> np.ndarray:
        """Returns the number of each of these stored or new nodes, or -1 for an id that is neither."""
        nodes = self.indexes[ntype].find_nodes(ids)
        numbers = {name: number for number, name in enumerate(new_ids[ntype], self._count_nodes(ntype))}
        for position in np.flatnonzero(nodes < 0).tolist():
            nodes[position] = numbers.get(ids[position], -1)
        return nodes

    def _count_nodes(self, ntype: str) -> int:
        return self._store.manifest.node_type(ntype).count

    def _read_nodes(
        self, nodes: Sequence[NewNode]
    ) -> tuple[dict[str, list[str]], dict[str, Columns], dict[tuple[str, str], Keys]]:
        """Returns the ids and the columns by type, and the foreign keys by type and column."""
        by_type: dict[str, list[NewNode]] = {ntype: [] for ntype in self._store.ntypes}
        for node in nodes:
            if node.ntype not in by_type:
                raise DataError(f"nodes: {node.ntype!r:.80} is no node type; the types are {', '.join(by_type):.500}")
            by_type[node.ntype].append(node)
        all_ids = {ntype: [node.id for node in members] for ntype, members in by_type.items()}
        columns = {}
        links: dict[tuple[str, str], Keys] = {}
        for ntype, ids in all_ids.items():
            if not ids:
                continue
            name, count = Counter(ids).most_common(1)[0]
            if count > 1:
                raise DataError(f"nodes: the {ntype!r} id {name!r:.80} is given more than once")
            if len(stored := np.flatnonzero(self.indexes[ntype].find_nodes(ids) >= 0)):
                raise DataError(
                    f"nodes: the store has the {ntype!r} id {ids[stored[0]]!r:.80} already; "
                    "leave it out of `nodes`, and send only its new edges"
                )
            records = [node.columns for node in by_type[ntype]]
            names = [f"node {name!r:.80}" for name in ids]
            encoded = self._node_encoders[ntype].encode(f"the {ntype!r} nodes", records, names.__getitem__)
            columns[ntype] = encoded.columns
            links |= {(ntype, column): keys for column, keys in encoded.links.items()}
        return all_ids, columns, links

    def find_relation(self, name: str | None, among: Sequence[int], key: str) -> int:
        """Returns the one of these relations that has this name, or the only one. `key` is the request's."""
        relations = self._store.manifest.relations
        matches = [index for index in among if name in (None, relations[index].name, "__".join(relations[index].key))]
        if len(matches) != 1:
            names = ", ".join("__".join(relations[index].key) for index in among)
            problem = "there are several relations" if name is None else f"{name!r:.80} does not name one relation"
            raise DataError(f"{key}: {problem}; set `relation` to one of {names:.500}, or to its middle part")
        return matches[0]

    def _read_edges(self, edges: Sequence[NewEdge], new_ids: Mapping[str, list[str]]) -> dict[int, Columns]:
        names = dict.fromkeys(edge.relation for edge in edges)
        indices = {name: self.find_relation(name, self.relations, "edges") for name in names}
        by_relation = defaultdict(list)
        for edge in edges:
            by_relation[indices[edge.relation]].append(edge)
        return {index: self._read_relation(index, members, new_ids) for index, members in by_relation.items()}

    def _read_relation(self, index: int, edges: list[NewEdge], new_ids: Mapping[str, list[str]]) -> Columns:
        relation = self._store.manifest.relations[index]
        name = f"the {relation.name!r} edges"

        def name_row(row: int) -> str:
            return f"the edge from {edges[row].src!r:.80} to {edges[row].dst!r:.80}"

        ends = {
            "src": self._find_ends(relation.src_type, [edge.src for edge in edges], new_ids, name),
            "dst": self._find_ends(relation.dst_type, [edge.dst for edge in edges], new_ids, name),
        }
        encoded = self._edge_encoders[index].encode(name, [edge.columns for edge in edges], name_row)
        columns = encoded.columns
        if "feat" in columns and relation.features:
            columns["feat"] = scale_edge_features(columns["feat"], relation.features, self._trained.table_scalers)
        if self._store.manifest.undirected:  # Columns that the model does not read also keep two rows from pairing off.
            columns["group"] = self._edge_encoders[index].group_equal([edge.columns for edge in edges])
        inputs = self._trained.meta.time_inputs
        if self._labelled and inputs and inputs.labels:
            columns["known_label"] = np.zeros((len(edges), inputs.labels.width), np.float32)
            if "label" in columns:
                columns["known_label"] = inputs.labels.encode(columns.pop("label"), encoded.classes)
        return ends | columns

    def _find_ends(self, ntype: str, ids: list[str], new_ids: Mapping[str, list[str]], where: str) -> np.ndarray:
        nodes = self.find_nodes(ntype, ids, new_ids)
        if (nodes < 0).any():
            raise DataError(
                f"{where}: the {ntype!r} id {ids[int(nodes.argmin())]!r:.80} is neither in the store nor in `nodes`"
            )
        return nodes

    def _follow_links(
        self, links: Mapping[tuple[str, str], Keys], new_ids: Mapping[str, list[str]]
    ) -> dict[int, Columns]:
        """Returns the edges that the new nodes' foreign keys make."""
        edges = {}
        for index in self.relations:
            src_type, column, dst_type = self._store.manifest.relations[index].key
            if (keys := links.get((src_type, column))) is None:
                continue
            ids = keys.ids.to_pylist()
            is_null = np.isin(ids, DOUBTFUL_ID) & (self.find_nodes(dst_type, ids, new_ids) < 0)
            ids = [name for name, is_left_out in zip(ids, is_null, strict=True) if not is_left_out]
            if ids:
                src = self._count_nodes(src_type) + np.flatnonzero(keys.is_filled)[~is_null]
                dst = self._find_ends(dst_type, ids, new_ids, f"the {src_type!r} nodes, column {column!r}")
                edges[index] = {"src": src, "dst": dst}
        return edges

    def _fill_times(self, nodes: dict[str, Columns], edges: dict[int, Columns], links: dict[int, Columns]) -> None:
        """Gives a row without a time the latest of the rows that it points to, or else the latest time of all.

        A link then takes the time of its row.
        """
        store = self._store
        tables = {store.nodes(ntype): columns for ntype, columns in nodes.items()}
        tables |= {store.edges(index): columns for index, columns in edges.items()}
        tables = {table: columns for table, columns in tables.items() if "time" in columns}
        for table, columns in tables.items():
            columns["time"] = self._cast_times(table, columns["time"])
        lacks_own = {ntype: _is_missing(columns["time"]) for ntype, columns in nodes.items() if "time" in columns}
        last_time = max([self._last_time, *(columns["time"].max().item() for columns in tables.values())])

        self._inherit_times(nodes, links, lacks_own)
        for columns in tables.values():
            columns["time"][_is_missing(columns["time"])] = last_time
        self._inherit_times(nodes, links, lacks_own)
        for index, columns in links.items():
            relation = store.manifest.relations[index]
            if "time" in relation.columns:
                rows = columns["src"] - self._count_nodes(relation.src_type)
                columns["time"] = nodes[relation.src_type]["time"][rows]

    def _cast_times(self, table: Table, times: np.ndarray) -> np.ndarray:
        element = self._store.column(table, "time").element
        is_given = ~_is_missing(times)
        if element.kind == "i" and times.dtype.kind == "f":
            name = self._store.schema(table).name
            raise DataError(f"the times of {name!r} are whole numbers, and the request has others")
        cast = np.full(len(times), choose_no_time(element))
        cast[is_given] = times[is_given]
        return cast

    def _inherit_times(
        self, nodes: dict[str, Columns], links: dict[int, Columns], lacks_own: dict[str, np.ndarray]
    ) -> None:
        """Follows the links until no time rises, since one new row may point to another."""
        store = self._store
        has_risen = True
        while has_risen:
            has_risen = False
            for index, ends in links.items():
                src_type, _, dst_type = store.manifest.relations[index].key
                if src_type not in lacks_own or "time" not in store.manifest.node_type(dst_type).columns:
                    continue
                new_times = nodes[dst_type]["time"] if dst_type in nodes else EMPTY
                offered = append_rows(store.node_column(dst_type, "time"), new_times).take(ends["dst"])
                times = nodes[src_type]["time"]
                rows = ends["src"] - self._count_nodes(src_type)
                rises = lacks_own[src_type][rows] & ~_is_missing(offered)
                rises[rises] = offered[rises].astype(times.dtype) > times[rows[rises]]
                times[rows[rises]] = offered[rises]
                has_risen |= bool(rises.any())


def _is_missing(times: np.ndarray) -> np.ndarray:
    return times == choose_no_time(times.dtype)


def _reverse(edges: Columns) -> Columns:
    return edges | {"src": edges["dst"], "dst": edges["src"]}


def _add_mirror_images(edges: Columns) -> Columns:
    """Each edge pairs off with one reverse of equal data, as in `sort_edges`. The others, but for loops, gain one."""
    data = [rows for name, rows in edges.items() if name not in ("src", "dst")]
    keys = [
        (src, dst, *(rows[row].tobytes() for rows in data))
        for row, (src, dst) in enumerate(zip(edges["src"].tolist(), edges["dst"].tolist(), strict=True))
    ]
    num_unclaimed = Counter(keys)
    is_unpaired = np.zeros(len(keys), bool)
    for row, (src, dst, *rest) in enumerate(keys):
        is_unpaired[row] = num_unclaimed[dst, src, *rest] <= 0
        num_unclaimed[dst, src, *rest] -= 1
    images = _reverse(edges)
    return {name: np.concatenate([rows, images[name][is_unpaired]]) for name, rows in edges.items()}
