"""Joins node and edge rows into a graph: ids become numbers, and reverse edges are planned."""

import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from partition.config import DataConfig
from partition.errors import DataError
from partition.external.budget import Size
from partition.external.spill import Spill
from partition.external.workspace import Workspace
from partition.graph import Edges, Graph, Nodes
from partition.ingest.encoders import Relations
from partition.ingest.ids import IdMap
from partition.ingest.rows import RowReader, Rows
from partition.ingest.sources import Source, Sources
from partition.ingest.splits import draw_split
from partition.ingest.times import TimeEncoder, settle_unit
from partition.store.manifest import Manifest, NodeType, Schema, Times, split_column
from partition.store.reader import Store

log = logging.getLogger(__name__)

_ENDS = ("src", "dst")


class GraphReader:
    def __init__(self, work: Workspace, sources: Sources, data: DataConfig, earlier: Store | None, seed: int) -> None:
        """`earlier` is the store of `data.like`."""
        self._earlier, self._unit_is_settled = earlier, False
        like = earlier.manifest if earlier else None
        self.work, self.sources, self.data, self.seed = work, sources, data, seed
        for name in [*sources.nodes, *(name for key in sources.edges for name in key[::2])]:
            if not name or name[0] in "._" or re.search(r"[/\\\0]", name):
                raise DataError(f"the node type {name!r} will name a folder: no slashes, and no leading '.' or '_'")
        types: dict[str, Schema] = {nodes.name: nodes for nodes in like.node_types} if like else {}
        relations: dict[object, Schema] = {r.key: r for r in like.relations if not r.reverse_of} if like else {}

        def open_reader(source: Source, counterpart: Schema | None, listed: Collection[str] = ()) -> RowReader:
            return RowReader(work, _spelled_like(source, data, like), data, counterpart, listed)

        self._nodes = {n: open_reader(s, _counterpart(types, n, sources.nodes)) for n, s in sources.nodes.items()}
        self._edges = {}
        for key, source in sources.edges.items():
            listed = [end for end, name in zip(_ENDS, key[::2], strict=True) if name in sources.nodes]
            self._edges[key] = open_reader(source, _counterpart(relations, key, sources.edges), listed)
        self._graphs = sources.graphs and open_reader(sources.graphs, like.graphs if like else None)

    def _settle_time_unit(self) -> None:
        if self._unit_is_settled:
            return
        readers = [*self._nodes.values(), *self._edges.values(), *([self._graphs] if self._graphs else [])]
        columns = [column for reader in readers if (column := reader.measure_times())]
        settle_unit(columns, self._earlier.manifest.times if self._earlier else None)
        self._unit_is_settled = True

    def _describe(self, reader: RowReader, columns: dict[str, Spill]) -> Schema:
        about = reader.describe(list(columns))
        about.times = self._measure_range(reader, [columns["time"]] if "time" in columns else [])
        return about

    def _measure_range(self, reader: RowReader, spills: list[Spill]) -> Times | None:
        chunks = (spill.read(*span) for spill in spills for span in self.work.spans(len(spill), 8))
        extremes = [extreme.item() for chunk in chunks for extreme in (chunk.min(), chunk.max())]
        encoder = reader.encoders.get("time")
        return encoder.describe(min(extremes), max(extremes)) if extremes and isinstance(encoder, TimeEncoder) else None

    def estimate(self) -> Size:
        """Nodes that only edges name are not counted."""
        tables = [*self._nodes.values(), *([self._graphs] if self._graphs else [])]
        ends = [name for key in self._edges for name in key[0 if self.data.both_ways else 2 :: 2]]
        ends = ends[:1] if len(self._edges) == len(set(ends)) == 1 and not self.data.directed else ends
        return Size(
            nodes=sum(reader.count for reader in tables),
            node_bytes=sum(reader.count * reader.row_bytes() for reader in tables),
            edges=sum(reader.count for reader in self._edges.values()),
            edge_bytes=sum(reader.count * reader.row_bytes() for reader in self._edges.values()),
            relation_nodes=sum(self._nodes[name].count for name in ends if name in self._nodes),
        )

    def read_nodes(self) -> Graph:
        self._settle_time_unit()
        graph = Graph(directed=self.data.directed)
        graph.graphs = self._table("graph", self._graphs, None) if self._graphs else None
        members = IdMap(self.work, graph.graphs.ids if graph.graphs else None)
        graph.nodes = {name: self._table(name, reader, members) for name, reader in self._nodes.items()}
        if self._graphs and graph.graphs:
            graph.tables.append(self._graphs.record(graph.graphs.about.times))
        graph.tables += [reader.record(graph.nodes[name].about.times) for name, reader in self._nodes.items()]
        if graph.graphs is None and len(members):
            ids, new = members.sorted()
            graph.graphs = Nodes(ids=ids)
            for nodes in graph.nodes.values():
                nodes.columns |= {c: self._renumbered(spill, new) for c, spill in nodes.columns.items() if c == "graph"}
        return graph

    def _table(self, name: str, reader: RowReader, members: IdMap | None) -> Nodes:
        ids, columns, noun = IdMap(self.work), dict[str, Spill](), "graph" if members is None else "node"
        files: list[tuple[int, str]] = []
        for rows in reader.read():
            count, given = len(ids), rows.columns.pop("id")
            files.append((count, str(rows.table.file)))
            numbers = ids.number(given)
            if len(ids) < count + len(given):
                row = int((numbers != np.arange(count, count + len(given))).argmax())
                where = dict.fromkeys([[file for first, file in files if first <= numbers[row]][-1], files[-1][1]])
                raise DataError(
                    f"the {noun} id {given[row].as_py()!r:.80} is given more than once, in {' and '.join(where)}"
                )
            if members is not None and (graphs := rows.columns.get("graph")) is not None:
                rows.columns["graph"] = numbers = members.find(graphs) if self._graphs else members.number(graphs)
                if (numbers < 0).any():
                    unknown = graphs[int(numbers.argmin())].as_py()
                    raise DataError(
                        f"{rows.table.file} names the graph {unknown!r:.80}, which is not in the graph table"
                    )
            self._append(columns, rows.columns)
        if not len(ids):
            raise DataError(f"{reader.source.config.path} has no rows")
        nodes = Nodes(ids=ids.ids, columns=columns, about=self._describe(reader, columns))
        if "fold" in columns:
            nodes.about.folds = np.flatnonzero(np.bincount(columns["fold"].mapped() + 1)[1:]).tolist()
        elif nodes.about.label and not nodes.about.splits:
            like = reader.like if isinstance(reader.like, NodeType) else None
            codes = draw_split(self.work, ids, columns["label"], self.seed, self._earlier, like)
            nodes.columns[split_column("split")] = self.work.spill().append(codes)
            nodes.about.columns, nodes.about.splits, nodes.about.random_split = list(nodes.columns), ["split"], True
            by_time = "; since they have times, a run splits them by time instead" * ("time" in columns)
            log.info(
                f"{name!r} has no split column: drew a 60/20/20 split of its labels from their ids and the seed "
                f"{self.seed}{by_time}"
            )
        return nodes

    def _append(self, columns: dict[str, Spill], batch: dict[str, np.ndarray]) -> None:
        for name, values in batch.items():
            if name not in columns:
                columns[name] = self.work.spill()
            columns[name].append(values)

    def _renumbered(self, numbers: Spill, new: np.ndarray) -> Spill:
        result = self.work.spill("i4")
        for chunk in self.work.map(lambda span: new.take(numbers.read(*span)), self.work.spans(len(numbers), 16)):
            result.append(chunk)
        numbers.remove()
        return result

    def read_edges(self, graph: Graph) -> Graph:
        """Adds the edges to what `read_nodes` gave, and the node types that have no table."""
        self._settle_time_unit()
        bare = sorted({name for key in self._edges for name in key[::2]} - graph.nodes.keys())
        if graph.graphs and (
            loose := [*bare, *(n for n, nodes in graph.nodes.items() if "graph" not in nodes.columns)]
        ):
            raise DataError(f"in a set of graphs every node needs a graph_id column; set data.nodes.{loose[0]}.graph")
        maps = {name: IdMap(self.work, nodes.ids) for name, nodes in graph.nodes.items()}
        maps |= {name: IdMap(self.work) for name in bare}
        edges, tables = list[Edges](), list(graph.tables)
        for key, reader in self._edges.items():
            found = self._relations(key, reader, graph, maps)
            times = [relation.columns["time"] for relation in found if "time" in relation.columns]
            tables.append(reader.record(self._measure_range(reader, times)))
            edges += found
        for name in bare:
            if not len(maps[name]):
                raise DataError(f"there are no nodes of type {name!r}: it has no table, and no edge names one")
            ids, new = maps.pop(name).sorted()
            if self._nodes:
                log.info(f"The node type {name!r} has no table: its nodes are the {len(ids):,} ids in the edges")
            graph.nodes[name] = Nodes(ids=ids)
            for relation, end in ((relation, end) for relation in edges for end in _ENDS):
                if getattr(relation, f"{end}_type") == name:
                    setattr(relation, end, self._renumbered(getattr(relation, end), new))
        if not graph.directed and len(graph.nodes) == len(edges) == 1:
            edges[0].mirrored = True
        elif self.data.both_ways:
            edges += [_reverse(relation) for relation in edges]
        seen = set()
        for relation in edges:
            if (key := (relation.src_type, relation.name, relation.dst_type)) in seen:
                why = (
                    "is also the reverse of another; set data.directed=true"
                    if relation.reverse_of
                    else "is in two tables"
                )
                raise DataError(f"the relation {relation.name!r} {why}")
            seen.add(key)
        return graph.model_copy(update={"edges": edges, "tables": tables})

    def _relations(
        self, key: tuple[str, str, str], reader: RowReader, graph: Graph, maps: dict[str, IdMap]
    ) -> list[Edges]:
        tables: dict[int, dict[str, Spill]] = {}
        for columns in self._numbered(key, reader, graph, maps):
            if (codes := columns.pop("relation", None)) is None:
                self._append(tables.setdefault(0, {}), columns)
                continue
            order = codes.argsort(kind="stable")
            for code, rows in enumerate(np.split(order, np.bincount(codes).cumsum()[:-1])):
                if len(rows):
                    self._append(tables.setdefault(code, {}), {name: values[rows] for name, values in columns.items()})
        encoder, relations = reader.encoders.get("relation"), []
        names = encoder.vocabulary.words if isinstance(encoder, Relations) and tables else [key[1]]
        for code, spills in sorted(tables.items()) or [(0, {end: self.work.spill("i4") for end in _ENDS})]:
            src, dst = spills.pop("src"), spills.pop("dst")
            about = self._describe(reader, spills) if tables else Schema()
            ends = {"src_type": key[0], "dst_type": key[2], "src": src, "dst": dst}
            relations.append(Edges(name=str(names[code]), **ends, columns=spills, about=about))  # type: ignore[arg-type]
        return relations

    def _numbered(
        self, key: tuple[str, str, str], reader: RowReader, graph: Graph, maps: dict[str, IdMap]
    ) -> Iterator[dict[str, np.ndarray]]:
        """Batches whose ends are row numbers, without the edges that dangle."""
        types, budget = dict(zip(_ENDS, key[::2], strict=True)), self.work.budget
        total, dangling, example = 0, 0, ""
        for rows in reader.read():
            columns = dict(rows.columns)
            for end, name in types.items():
                columns[end] = maps[name].find(columns[end]) if name in graph.nodes else maps[name].number(columns[end])
            if (nodes := sum(map(len, maps.values()))) > budget.size.nodes:
                budget.plan(replace(budget.size, nodes=nodes))
            unknown = (columns["src"] | columns["dst"]) < 0
            total += len(unknown)
            if unknown.any():
                row = int(unknown.argmax())
                end = "src" if columns["src"][row] < 0 else "dst"
                given = rows.columns[end][row].as_py()
                example = example or f"{given!r:.80} in {rows.table.file} is not among the {types[end]!r} ids"
                dangling += int(unknown.sum())
                columns = {name: values[~unknown] for name, values in columns.items()}
            if graph.graphs:
                _check_within_graphs(graph, types, columns, rows)
            yield columns
        if reader.dropped:
            log.warning(f"{reader.dropped:,} of the {total + reader.dropped:,} {key[1]!r} edges lack an end; dropped")
        if dangling:
            found = (
                f"{dangling:,} of the {total:,} {key[1]!r} edges name{'s' * (dangling == 1)} an unknown node: {example}"
            )
            if self.data.dangling == "error":
                raise DataError(f"{found}; data.dangling=drop leaves such edges out")
            log.warning(f"{found}; dropped")


def _spelled_like(source: Source, data: DataConfig, like: Manifest | None) -> Source:
    """Takes the spellings of times and of "no value" from the same table of `data.like`, where they are unset."""
    config = data.with_defaults(source.config)
    for record in like.tables or [] if like else []:
        if record.key == source.key:
            unset = [key for key in ("missing", "time_unit", "time_format") if getattr(config, key) is None]
            config = config.model_copy(update={key: getattr(record, key) for key in unset})
    return replace(source, config=config)


def _counterpart(earlier: dict, key: object, given: dict) -> Schema | None:
    """The table of `data.like` with this key. A lone table matches whatever its name, as do its relations."""
    return earlier.get(key) or (next(iter(earlier.values()), None) if len(given) == 1 else None)


def _check_within_graphs(graph: Graph, types: dict[str, str], columns: dict[str, np.ndarray], rows: Rows) -> None:
    src, dst = (graph.nodes[name].columns["graph"].mapped()[columns[end]] for end, name in types.items())
    if (src != dst).any():
        row = int((src != dst).argmax())
        u, v = (graph.nodes[name].ids.mapped()[columns[end][row]].as_py() for end, name in types.items())
        raise DataError(
            f"the edge from {u!r} to {v!r} in {rows.table.file} joins two graphs of the set; "
            'node ids run through the whole set, and `graph: ""` ignores the graph_id column'
        )


def _reverse(edges: Edges) -> Edges:
    ends = {"src_type": edges.dst_type, "dst_type": edges.src_type, "src": edges.dst, "dst": edges.src}
    return edges.model_copy(update={**ends, "name": f"rev_{edges.name}", "reverse_of": edges.name})
