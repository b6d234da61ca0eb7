"""Joins node and edge rows into a graph: ids become numbers, and reverse edges are planned."""

import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from partition.config import DataConfig
from partition.errors import DataError
from partition.external.budget import Size
from partition.external.sparse import FeatureWriter, SparseSpill
from partition.external.spill import Spill
from partition.external.workspace import Workspace
from partition.graph import Edges, EdgeType, ForeignKey, Graph, Nodes
from partition.ingest.encoders import RelationEncoder
from partition.ingest.ids import IdMap
from partition.ingest.links import LINK, build_link_relations, inherit_times
from partition.ingest.rows import RowReader, Rows
from partition.ingest.sources import Source, Sources
from partition.ingest.splits import draw_split
from partition.ingest.times import TimeEncoder, choose_no_time, settle_unit
from partition.store.manifest import Manifest, NodeType, Schema, Times, split_column
from partition.store.reader import Store

log = logging.getLogger(__name__)

_ENDS = ("src", "dst")


class GraphReader:
    """Reads all of a build's tables into scratch files: first `read_nodes`, then `read_edges`."""

    def __init__(self, work: Workspace, sources: Sources, data: DataConfig, earlier: Store | None, seed: int) -> None:
        """`earlier` is the store of `data.like`."""
        self.work = work
        self.sources = sources
        self.data = data
        self.seed = seed
        self._earlier = earlier
        self._unit_is_settled = False
        for ntype in [*sources.nodes, *(ntype for key in sources.edges for ntype in key[::2])]:
            if not ntype or ntype[0] in "._" or re.search(r"[/\\\0]", ntype):
                raise DataError(f"the node type {ntype!r} will name a folder: no slashes, and no leading '.' or '_'")
        like = earlier.manifest if earlier else None
        earlier_ntypes = {nodes.name: nodes for nodes in like.node_types} if like else {}
        earlier_relations = {edges.key: edges for edges in like.relations if not edges.reverse_of} if like else {}

        def open_reader(source: Source, counterpart: Schema | None, listed: Collection[str] = ()) -> RowReader:
            return RowReader(work, _inherit_spellings(source, data, like), data, counterpart, listed)

        self._node_readers = {
            ntype: open_reader(source, _find_counterpart(earlier_ntypes, ntype, sources.nodes))
            for ntype, source in sources.nodes.items()
        }
        self._edge_readers = {}
        for key, source in sources.edges.items():
            listed = [end for end, ntype in zip(_ENDS, key[::2], strict=True) if ntype in sources.nodes]
            self._edge_readers[key] = open_reader(
                source, _find_counterpart(earlier_relations, key, sources.edges), listed
            )
        self._graph_reader = sources.graphs and open_reader(sources.graphs, like.graphs if like else None)
        self._check_link_targets()

    def _check_link_targets(self) -> None:
        for source in self.sources.nodes.values():
            for column, ntype in source.links.items():
                if ntype not in self._node_readers:
                    raise DataError(
                        f"{source.key}.links points {column!r} to {ntype!r}, but the node tables are "
                        f"{', '.join(self._node_readers):.400}"
                    )
                target = self._node_readers[ntype].source
                if target.config.id == "":
                    raise DataError(f"{source.key}.links points to {ntype!r}, which has no ids; set {target.key}.id")

    def _settle_time_unit(self) -> None:
        """Brings the times of all tables into one unit, once, before any is read."""
        if self._unit_is_settled:
            return
        readers = [*self._node_readers.values(), *self._edge_readers.values()]
        if self._graph_reader:
            readers.append(self._graph_reader)
        columns = [reader.measure_times() for reader in readers]
        settle_unit([column for column in columns if column], self._earlier.manifest.times if self._earlier else None)
        self._unit_is_settled = True

    def _describe(self, reader: RowReader, columns: dict[str, Spill]) -> Schema:
        description = reader.describe(list(columns))
        description.times = self._measure_range(reader, [columns["time"]] if "time" in columns else [])
        return description

    def _measure_range(self, reader: RowReader, spills: list[Spill]) -> Times | None:
        """Returns the unit and the range of the times in these columns, or None if there are none."""
        chunks = (spill.read(*span) for spill in spills for span in self.work.spans(len(spill), 8))
        chunks = (chunk[chunk != choose_no_time(chunk.dtype)] for chunk in chunks)
        extremes = [extreme.item() for chunk in chunks if len(chunk) for extreme in (chunk.min(), chunk.max())]
        encoder = reader.encoders.get("time")
        return encoder.describe(min(extremes), max(extremes)) if extremes and isinstance(encoder, TimeEncoder) else None

    def estimate(self) -> Size:
        """Estimates the graph's size without reading it. Nodes that only edges name are not counted."""
        tables = [*self._node_readers.values(), *([self._graph_reader] if self._graph_reader else [])]
        # The destination type of each relation that will be stored, reverse ones included.
        dst_types = []
        links = [(ntype, *link) for ntype, source in self.sources.nodes.items() for link in source.links.items()]
        num_keys = sum(self._node_readers[ntype].num_rows for ntype, _, _ in links)
        for src_type, _, dst_type in [*self._edge_readers, *links]:
            dst_types += [src_type, dst_type] if self.data.both_ways else [dst_type]
        if len(self._edge_readers) + len(links) == len(set(dst_types)) == 1 and not self.data.directed:
            dst_types = dst_types[:1]  # Its reverses go into the same relation.
        row_bytes = sum(reader.num_rows * reader.estimate_row_bytes() for reader in self._edge_readers.values())
        return Size(
            nodes=sum(reader.num_rows for reader in tables),
            node_bytes=sum(reader.num_rows * reader.estimate_row_bytes() for reader in tables),
            edges=num_keys + sum(reader.num_rows for reader in self._edge_readers.values()),
            edge_bytes=8 * num_keys + row_bytes,
            relation_nodes=sum(self._node_readers[name].num_rows for name in dst_types if name in self._node_readers),
        )

    def read_nodes(self) -> Graph:
        """Reads the node tables, and the graph table of a set."""
        self._settle_time_unit()
        graph = Graph(directed=self.data.directed)
        if self._graph_reader:
            graph.graphs = self._read_nodes_of("graph", self._graph_reader, None)
        graph_ids = IdMap(self.work, graph.graphs.ids if graph.graphs else None)
        for ntype, reader in self._node_readers.items():
            graph.nodes[ntype] = self._read_nodes_of(ntype, reader, graph_ids)
        if self._graph_reader and graph.graphs:
            graph.tables.append(self._graph_reader.make_record(graph.graphs.description.times))
        for ntype, reader in self._node_readers.items():
            graph.tables.append(reader.make_record(graph.nodes[ntype].description.times))
        if graph.graphs is None and len(graph_ids):  # The graphs have no table, and are those that the nodes name.
            ids, new_rows = graph_ids.sort()
            graph.graphs = Nodes(ids=ids, bounds=[0, len(ids)])
            for nodes in graph.nodes.values():
                if "graph" in nodes.columns:
                    nodes.columns["graph"] = self._renumber(nodes.columns["graph"], new_rows)
        return graph

    def _read_nodes_of(self, name: str, reader: RowReader, graph_ids: IdMap | None) -> Nodes:
        """Reads the table of one node type or, with no `graph_ids`, that of the graphs of a set."""
        ids = IdMap(self.work)
        columns: dict[str, Spill] = {}
        batch_starts: list[tuple[int, str]] = []  # Each batch's first row and its file, for the message.
        foreign_keys = [
            ForeignKey(column=column, target=target, rows=self.work.spill("i4"), ids=self.work.ids(text=True))
            for column, target in reader.source.links.items()
        ]
        feature_writer = FeatureWriter(self.work)
        for rows in reader.read():
            first_row = len(ids)
            batch_ids = rows.columns.pop("id", None)
            for foreign_key in foreign_keys:
                keys = rows.columns.pop(LINK + foreign_key.column)
                foreign_key.rows.append((first_row + np.flatnonzero(keys.is_filled)).astype(np.int32))
                foreign_key.ids.append(keys.ids)
            if batch_ids is None:
                batch_ids = pa.array(first_row + np.arange(len(keys.is_filled)))
            batch_starts.append((first_row, str(rows.table.file)))
            numbers = ids.add(batch_ids)
            if len(ids) < first_row + len(batch_ids):
                repeat = int((numbers != np.arange(first_row, first_row + len(batch_ids))).argmax())
                earlier_file = [file for start, file in batch_starts if start <= numbers[repeat]][-1]
                files = " and ".join(dict.fromkeys([earlier_file, str(rows.table.file)]))
                noun = "graph" if graph_ids is None else "node"
                raise DataError(f"the {noun} id {batch_ids[repeat].as_py()!r:.80} is given more than once, in {files}")
            if graph_ids is not None and "graph" in rows.columns:
                rows.columns["graph"] = self._number_graphs(rows, graph_ids)
            if graph_ids is not None and "feat" in rows.columns:
                feature_writer.append(rows.columns.pop("feat"))
            self._append(columns, rows.columns)
        if not len(ids):
            raise DataError(f"{reader.source.config.origin} has no rows")
        features = feature_writer.finish()
        if isinstance(features, Spill):
            columns["feat"] = features
        nodes = Nodes(ids=ids.ids, bounds=[0, len(ids)], columns=columns, description=self._describe(reader, columns))
        if isinstance(features, SparseSpill):
            nodes.sparse_features = features
            nodes.description.columns = nodes.list_columns()
            nodes.description.sparse = True
        nodes.foreign_keys = foreign_keys
        if "fold" in columns:
            fold_sizes = np.bincount(columns["fold"].mapped() + 1)[1:]
            nodes.description.folds = np.flatnonzero(fold_sizes).tolist()
        elif nodes.description.label and not nodes.description.splits:
            self._add_drawn_split(name, nodes, ids, reader.like)
        return nodes

    def _number_graphs(self, rows: Rows, graph_ids: IdMap) -> np.ndarray:
        """Returns the row of each node's graph. Only where the graphs have no table may a node name a new one."""
        ids = rows.columns["graph"]
        numbers = graph_ids.find(ids) if self._graph_reader else graph_ids.add(ids)
        if (numbers < 0).any():
            unknown = ids[int(numbers.argmin())].as_py()
            raise DataError(f"{rows.table.file} names the graph {unknown!r:.80}, which is not in the graph table")
        return numbers

    def _add_drawn_split(self, name: str, nodes: Nodes, ids: IdMap, like: Schema | None) -> None:
        earlier_nodes = like if isinstance(like, NodeType) else None
        origin = self._earlier.manifest.split_origin(earlier_nodes) if self._earlier and earlier_nodes else None
        seed = origin if isinstance(origin, int) else self.seed
        nodes.description.split_origin = seed if origin is None else origin
        codes = draw_split(self.work, ids, nodes.columns["label"], seed, self._earlier, earlier_nodes)
        nodes.columns[split_column("split")] = self.work.spill().append(codes)
        nodes.description.columns = nodes.list_columns()
        nodes.description.splits = ["split"]
        nodes.description.random_split = True
        by_time = "; since they have times, a run splits them by time instead" if "time" in nodes.columns else ""
        log.info(
            f"{name!r} has no split column: drew a 60/20/20 split of its labels from their ids and the seed "
            f"{seed}{by_time}"
        )

    def _append(self, columns: dict[str, Spill], batch: dict[str, np.ndarray]) -> None:
        for name, values in batch.items():
            if name not in columns:
                columns[name] = self.work.spill()
            columns[name].append(values)

    def _renumber(self, numbers: Spill, new_rows: np.ndarray) -> Spill:
        result = self.work.spill("i4")
        for chunk in self.work.map(lambda span: new_rows.take(numbers.read(*span)), self.work.spans(len(numbers), 16)):
            result.append(chunk)
        numbers.remove()
        return result

    def read_edges(self, graph: Graph) -> Graph:
        """Adds the edges to what `read_nodes` gave, and the node types that have no table."""
        self._settle_time_unit()
        tableless = sorted({ntype for key in self._edge_readers for ntype in key[::2]} - graph.nodes.keys())
        if graph.graphs:
            _require_graph_ids(graph, tableless)
        id_maps = {ntype: IdMap(self.work, nodes.ids) for ntype, nodes in graph.nodes.items()}
        id_maps |= {ntype: IdMap(self.work) for ntype in tableless}
        edges: list[Edges] = []
        for key, reader in self._edge_readers.items():
            table = self._read_edge_table(key, reader, graph, id_maps)
            times = [table.columns["time"]] if "time" in table.columns else []
            graph.tables.append(reader.make_record(self._measure_range(reader, times)))
            edges.append(table)
        links = build_link_relations(self.work, graph, id_maps, self.data)
        for ntype in tableless:
            graph.nodes[ntype] = self._make_nodes_from_ends(ntype, id_maps.pop(ntype), edges)
        id_maps.clear()  # The times take their memory.
        inherit_times(self.work, graph, links, edges, self.data)
        for link in links if graph.graphs else []:
            for span in self.work.spans(len(link.src), 32):
                ends = {"src": link.src.read(*span), "dst": link.dst.read(*span)}
                types = {"src": link.src_type, "dst": link.dst_type}
                _check_within_graphs(graph, types, ends, f"the column {link.relations[0].name!r}")
        edges += links
        if not graph.directed and len(graph.nodes) == len(edges) == len(edges[0].relations) == 1:
            edges[0].mirrored = True
        elif self.data.both_ways:
            edges += [table.reverse() for table in edges]
        _refuse_repeated_relations(edges)
        return graph.model_copy(update={"edges": edges})

    def _make_nodes_from_ends(self, ntype: str, id_map: IdMap, edges: list[Edges]) -> Nodes:
        """Returns the nodes of a type with no table, in the order of their ids, and renumbers the edges to match."""
        if not len(id_map):
            raise DataError(f"there are no nodes of type {ntype!r}: it has no table, and no edge names one")
        ids, new_rows = id_map.sort()
        if self._node_readers:
            log.info(f"The node type {ntype!r} has no table: its nodes are the {len(ids):,} ids in the edges")
        for relation in edges:
            if relation.src_type == ntype:
                relation.src = self._renumber(relation.src, new_rows)
            if relation.dst_type == ntype:
                relation.dst = self._renumber(relation.dst, new_rows)
        return Nodes(ids=ids, bounds=[0, len(ids)])

    def _read_edge_table(
        self, key: tuple[str, str, str], reader: RowReader, graph: Graph, id_maps: dict[str, IdMap]
    ) -> Edges:
        """Reads one edge table, which a `relation` column may divide into several relations."""
        src_type, table_name, dst_type = key
        columns: dict[str, Spill] = {}
        for batch in self._number_ends(key, reader, graph, id_maps):
            self._append(columns, batch)
        src, dst = (columns.pop(end, self.work.spill("i4")) for end in _ENDS)
        codes = columns.pop("relation", None)
        edges = Edges(src_type=src_type, dst_type=dst_type, relations=[EdgeType(name=table_name)], src=src, dst=dst)
        encoder = reader.encoders.get("relation")
        if not len(src) and (codes is not None or not reader.num_rows or not columns):
            return edges
        edges.columns = columns
        description = self._describe(reader, columns)
        if codes is None or not isinstance(encoder, RelationEncoder):
            edges.relations[0].description = description
            return edges
        names = encoder.vocabulary.words
        used = np.flatnonzero(np.bincount(codes.mapped()))
        edges.codes = self._renumber(codes, np.searchsorted(used, np.arange(len(names))).astype(np.int32))
        edges.relations = [EdgeType(name=str(names[code]), description=description.model_copy()) for code in used]
        if description.times:
            times = columns["time"].mapped()
            firsts = np.full(len(used), times.max())
            lasts = np.full(len(used), times.min())
            np.minimum.at(firsts, edges.codes.mapped(), times)
            np.maximum.at(lasts, edges.codes.mapped(), times)
            for relation, first, last in zip(edges.relations, firsts.tolist(), lasts.tolist(), strict=True):
                relation.description.times = description.times.model_copy(update={"first": first, "last": last})
        return edges

    def _number_ends(
        self, key: tuple[str, str, str], reader: RowReader, graph: Graph, id_maps: dict[str, IdMap]
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yields batches whose ends are row numbers, without the edges that name an unknown node."""
        types = dict(zip(_ENDS, key[::2], strict=True))
        budget = self.work.budget
        num_edges = 0
        num_dangling = 0
        example = ""
        for rows in reader.read():
            columns = dict(rows.columns)
            for end, ntype in types.items():
                if ntype in graph.nodes:
                    columns[end] = id_maps[ntype].find(columns[end])
                else:
                    columns[end] = id_maps[ntype].add(columns[end])
            num_nodes = sum(map(len, id_maps.values()))
            if num_nodes > budget.size.nodes:
                budget.plan(replace(budget.size, nodes=num_nodes))
            dangles = (columns["src"] | columns["dst"]) < 0
            num_edges += len(dangles)
            if dangles.any():
                row = int(dangles.argmax())
                end = "src" if columns["src"][row] < 0 else "dst"
                unknown_id = rows.columns[end][row].as_py()
                example = example or f"{unknown_id!r:.80} in {rows.table.file} is not among the {types[end]!r} ids"
                num_dangling += int(dangles.sum())
                columns = {name: values[~dangles] for name, values in columns.items()}
            if graph.graphs:
                _check_within_graphs(graph, types, columns, str(rows.table.file))
            yield columns
        if reader.num_dropped:
            num_rows = num_edges + reader.num_dropped
            log.warning(f"{reader.num_dropped:,} of the {num_rows:,} {key[1]!r} edges lack an end; dropped")
        if num_dangling:
            verb = "names" if num_dangling == 1 else "name"
            message = f"{num_dangling:,} of the {num_edges:,} {key[1]!r} edges {verb} an unknown node: {example}"
            if self.data.dangling == "error":
                raise DataError(f"{message}; data.dangling=drop leaves such edges out")
            log.warning(f"{message}; dropped")


def _inherit_spellings(source: Source, data: DataConfig, like: Manifest | None) -> Source:
    """Takes the spellings of times and of "no value" from the same table of `data.like`, where they are unset."""
    config = data.with_defaults(source.config)
    records = like.tables if like else None
    for record in records or []:
        if record.key == source.key:
            unset = [key for key in ("missing", "time_unit", "time_format") if getattr(config, key) is None]
            config = config.model_copy(update={key: getattr(record, key) for key in unset})
    return replace(source, config=config)


def _find_counterpart(earlier: dict, key: object, current: dict) -> Schema | None:
    """Returns the table of `data.like` with this key. A lone table matches whatever its name."""
    return earlier.get(key) or (next(iter(earlier.values()), None) if len(current) == 1 else None)


def _check_within_graphs(graph: Graph, types: dict[str, str], columns: dict[str, np.ndarray], where: str) -> None:
    src, dst = (graph.nodes[name].columns["graph"].mapped()[columns[end]] for end, name in types.items())
    if (src != dst).any():
        row = int((src != dst).argmax())
        u, v = (graph.nodes[name].ids.mapped()[columns[end][row]].as_py() for end, name in types.items())
        raise DataError(
            f"the edge from {u!r} to {v!r} in {where} joins two graphs of the set; "
            'node ids run through the whole set, and `graph: ""` ignores the graph_id column'
        )


def _require_graph_ids(graph: Graph, tableless: list[str]) -> None:
    lacking = tableless + [ntype for ntype, nodes in graph.nodes.items() if "graph" not in nodes.columns]
    if lacking:
        raise DataError(f"in a set of graphs every node needs a graph_id column; set data.nodes.{lacking[0]}.graph")


def _refuse_repeated_relations(edges: list[Edges]) -> None:
    seen = set()
    for table, relation in ((one, relation) for one in edges for relation in one.relations):
        key = (table.src_type, relation.name, table.dst_type)
        if key in seen and relation.reverse_of:
            raise DataError(f"the relation {relation.name!r} is also the reverse of another; set data.directed=true")
        if key in seen:
            raise DataError(f"the relation {relation.name!r} is in two tables")
        seen.add(key)
