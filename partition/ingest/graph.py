"""Joins node and edge rows into a graph: ids become numbers, and reverse edges are planned."""

import logging
import re
from collections import ChainMap
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from partition.config import DataConfig
from partition.errors import DataError
from partition.external.budget import Size
from partition.external.workspace import Workspace
from partition.graph import Edges, Graph, Nodes
from partition.ingest.agreement import require_same
from partition.ingest.directory import IdCollector, IdTable
from partition.ingest.edges import ENDS, EdgeTableReader
from partition.ingest.inheritance import inherit_times
from partition.ingest.links import build_link_relations
from partition.ingest.nodes import NodeTableReader
from partition.ingest.rows import RowReader
from partition.ingest.scratch import renumber
from partition.ingest.sets import Membership
from partition.ingest.sources import Source, Sources
from partition.ingest.times import settle_unit
from partition.store.manifest import Schema, TableRecord
from partition.store.reader import Store

log = logging.getLogger(__name__)


class GraphReader:
    """Reads a rank's share of all of a build's tables into scratch files: first `read_nodes`, then `read_edges`.

    They are collectives, as the constructor is. The nodes get the same numbers on any number of ranks.
    """

    def __init__(self, work: Workspace, sources: Sources, data: DataConfig, earlier: Store | None, seed: int) -> None:
        """`earlier` is the store of `data.like`."""
        self.work = work
        self.sources = sources
        self.data = data
        self.seed = seed
        self._earlier = earlier
        self._unit_is_settled = False
        self._id_tables: dict[str, IdTable] = {}
        """Those that `read_nodes` leaves for `read_edges`."""
        require_same(work.team, "data", {source.key: source.list_shapes() for source in sources.list_all()})
        for ntype in [*sources.nodes, *(ntype for key in sources.edges for ntype in key[::2])]:
            if not ntype or ntype[0] in "._" or re.search(r"[/\\\0]", ntype):
                raise DataError(f"the node type {ntype!r} will name a folder: no slashes, and no leading '.' or '_'")
        like = earlier.manifest if earlier else None
        earlier_ntypes = {nodes.name: nodes for nodes in like.node_types} if like else {}
        earlier_relations = {edges.key: edges for edges in like.relations if not edges.reverse_of} if like else {}
        earlier_records = {record.key: record for record in like.tables or []} if like else {}

        def open_reader(source: Source, counterpart: Schema | None, listed: Collection[str] = ()) -> RowReader:
            source = _inherit_spellings(source, data, earlier_records.get(source.key))
            return RowReader(work, source, data, counterpart, listed)

        self._node_readers = {
            ntype: open_reader(source, _find_counterpart(earlier_ntypes, ntype, sources.nodes))
            for ntype, source in sources.nodes.items()
        }
        self._edge_readers = {}
        for key, source in sources.edges.items():
            listed = [end for end, ntype in zip(ENDS, key[::2], strict=True) if ntype in sources.nodes]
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
        earlier_times = self._earlier.manifest.times if self._earlier else None
        settle_unit([column for column in columns if column], earlier_times, self.work.team)
        self._unit_is_settled = True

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
        graph_ids: IdTable | IdCollector = IdCollector(self.work)
        if self._graph_reader:
            graph.graphs, graph_ids = self._read_node_table(graph, "graph", self._graph_reader, None)
        for ntype, reader in self._node_readers.items():
            graph.nodes[ntype], self._id_tables[ntype] = self._read_node_table(graph, ntype, reader, graph_ids)
        members = [nodes for nodes in graph.nodes.values() if "graph" in nodes.columns]
        if isinstance(graph_ids, IdTable):
            graph_ids.remove()
        elif members:  # The graphs have no table, and are those that the nodes name.
            graph.graphs, new_numbers = graph_ids.finish()
            for nodes in members:
                nodes.columns["graph"] = renumber(self.work, nodes.columns["graph"], new_numbers)
        return graph

    def _read_node_table(
        self, graph: Graph, name: str, reader: RowReader, graph_ids: IdTable | IdCollector | None
    ) -> tuple[Nodes, IdTable]:
        """Reads the table of one node type or, with no `graph_ids`, that of the graphs. `graph` gets its record."""
        table_reader = NodeTableReader(reader, graph_ids)
        nodes, id_table = table_reader.read()
        table_reader.add_drawn_split(name, nodes, self.seed, self._earlier)
        graph.tables.append(reader.make_record(nodes.description.times))
        return nodes, id_table

    def read_edges(self, graph: Graph) -> Graph:
        """Adds the edges to what `read_nodes` gave, and the node types that have no table."""
        self._settle_time_unit()
        edges, links = self._look_ids_up(graph)
        inherit_times(self.work, graph, links, edges, self.data)
        edges += links
        if not graph.directed and len(graph.nodes) == len(edges) == len(edges[0].relations) == 1:
            edges[0].mirrored = True
        elif self.data.both_ways:
            edges += [table.reverse() for table in edges]
        _refuse_repeated_relations(edges)
        return graph.model_copy(update={"edges": edges})

    def _look_ids_up(self, graph: Graph) -> tuple[list[Edges], list[Edges]]:
        """Returns the edges of the edge tables, and those of the foreign keys. The id tables end with it."""
        tableless = sorted({ntype for key in self._edge_readers for ntype in key[::2]} - graph.nodes.keys())
        membership = Membership(self.work.team, graph, tableless) if graph.graphs else None
        id_tables = {
            ntype: self._id_tables.pop(ntype) if ntype in self._id_tables else IdTable(self.work, nodes)
            for ntype, nodes in graph.nodes.items()
        }
        collectors = {ntype: IdCollector(self.work) for ntype in tableless}
        edges = []
        for key, reader in self._edge_readers.items():
            table, record = EdgeTableReader(key, reader, ChainMap[str, Any](id_tables, collectors), membership).read()
            edges.append(table)
            graph.tables.append(record)
        links = build_link_relations(self.work, graph, id_tables, membership, self.data)
        while id_tables:
            id_tables.popitem()[1].remove()
        for ntype in tableless:
            graph.nodes[ntype] = self._make_nodes_from_ends(ntype, collectors.pop(ntype), edges)
        return edges, links

    def _make_nodes_from_ends(self, ntype: str, collector: IdCollector, edges: list[Edges]) -> Nodes:
        """Returns the nodes of a type with no table, in the order of their ids, and renumbers the edges to match."""
        nodes, new_numbers = collector.finish()
        if not nodes.count:
            raise DataError(f"there are no nodes of type {ntype!r}: it has no table, and no edge names one")
        if self._node_readers:
            log.info(f"The node type {ntype!r} has no table: its nodes are the {nodes.count:,} ids in the edges")
        for table in edges:
            if table.src_type == ntype:
                table.src = renumber(self.work, table.src, new_numbers)
            if table.dst_type == ntype:
                table.dst = renumber(self.work, table.dst, new_numbers)
        return nodes


def _inherit_spellings(source: Source, data: DataConfig, earlier: TableRecord | None) -> Source:
    """Takes the spellings of times and of "no value" from the same table of `data.like`, where they are unset."""
    config = data.with_defaults(source.config)
    if earlier:
        unset = [key for key in ("missing", "time_unit", "time_format") if getattr(config, key) is None]
        config = config.model_copy(update={key: getattr(earlier, key) for key in unset})
    return replace(source, config=config)


def _find_counterpart(earlier: dict, key: object, current: dict) -> Schema | None:
    """Returns the table of `data.like` with this key. A lone table matches whatever its name."""
    return earlier.get(key) or (next(iter(earlier.values()), None) if len(current) == 1 else None)


def _refuse_repeated_relations(edges: list[Edges]) -> None:
    seen = set()
    for table, relation in ((one, relation) for one in edges for relation in one.relations):
        key = (table.src_type, relation.name, table.dst_type)
        if key in seen and relation.reverse_of:
            raise DataError(f"the relation {relation.name!r} is also the reverse of another; set data.directed=true")
        if key in seen:
            raise DataError(f"the relation {relation.name!r} is in two tables")
        seen.add(key)
