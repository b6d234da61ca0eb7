"""Renumbers a placed graph and writes it as a store."""

import secrets
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from partition.arrays import to_arrow
from partition.assign import Placement
from partition.caching import compiled
from partition.external.csc import EdgeList, sort_edges
from partition.external.numbering import Numbering
from partition.external.workspace import Workspace
from partition.files.checksums import ChecksumWriter
from partition.graph import Edges, Graph, Nodes
from partition.store.layout import lists_every_node, number_files
from partition.store.manifest import File, FileRole, Manifest, NodeType, Relation, part_folder
from partition.store.publish import Publication


class _Table(NamedTuple):
    """The columns of one node type or relation, and which of their rows each part has."""

    columns: dict[str, np.ndarray | pa.Array]
    bounds: np.ndarray

    def select(self, part: int) -> pa.RecordBatch:
        rows = {name: values[self.bounds[part] : self.bounds[part + 1]] for name, values in self.columns.items()}
        return pa.record_batch({name: to_arrow(x) if isinstance(x, np.ndarray) else x for name, x in rows.items()})


class _StoreWriter:
    """Writes the files of a store, and collects their sizes and checksums for the manifest."""

    def __init__(self, work: Workspace, graph: Graph, placement: Placement, publication: Publication) -> None:
        self.work = work
        self.graph = graph
        self.num_parts = placement.num_parts
        self.publication = publication
        parts = placement.parts.mapped()
        clusters = placement.clusters.mapped()
        self.graph_numbering = (
            None if placement.graphs is None else Numbering(work, placement.graphs.mapped(), self.num_parts)
        )
        self.numbering = {
            name: Numbering(work, graph.split_by_type(parts)[name], self.num_parts, graph.split_by_type(clusters)[name])
            for name in graph.nodes
        }
        self.tables: dict[FileRole, list[_Table]] = {
            role: [] for role in ("nodes", "clusters", "offsets", "edges", "graphs")
        }
        self.files: dict[str, File] = {}
        self.build_id = secrets.token_hex(4)  # In every name, so that no file of an older store is overwritten.

    def name_file(self, part: int, role: FileRole, index: int) -> str:
        return f"{part_folder(part)}/{role}-{index}.{self.build_id}.arrow"

    def number_files(self, role: FileRole) -> list[int]:
        return number_files(str(table.select(0).schema) for table in self.tables[role])

    def list_files(self) -> Iterator[str]:
        """Yields the name of every file that the store will have."""
        for role in self.tables:
            for index in sorted(set(self.number_files(role))):
                yield from (self.name_file(part, role, index) for part in range(self.num_parts))

    def write_files(self, role: FileRole) -> None:
        files = self.number_files(role)
        for index in sorted(set(files)):
            tables = [table for table, file in zip(self.tables[role], files, strict=True) if file == index]
            self.write_parts(role, index, tables)

    def write_parts(self, role: FileRole, index: int, tables: list[_Table]) -> None:
        """Writes each part's rows of the tables, one table after another."""

        def write_part(part: int) -> tuple[str, File]:
            batches = [table.select(part) for table in tables]
            batch = batches[0] if len(batches) == 1 else pa.Table.from_batches(batches).combine_chunks().to_batches()
            batch = (batch or batches)[0] if isinstance(batch, list) else batch
            name = self.name_file(part, role, index)
            options = pa.ipc.IpcWriteOptions(allow_64bit=True)
            with self.publication.staged(name).create() as file:
                sink = ChecksumWriter(file)
                with pa.ipc.new_file(pa.PythonFile(sink, "w"), batch.schema, options=options) as writer:
                    writer.write_batch(batch)
            return name, File(part=part, role=role, index=index, size=sink.size, crc32=sink.crc32)

        with self.work.watch(f"writing {role}") as report_progress:
            for name, file in self.work.map(write_part, range(self.num_parts)):
                self.files[name] = file
                report_progress((file.part + 1) / self.num_parts)

    def write_relation(self, index: int, edges: Edges) -> Relation:
        """Sorts a relation's edges by destination, and lists the nodes that have any."""
        work = self.work
        sources = self.numbering[edges.src_type]
        targets = self.numbering[edges.dst_type]
        num_dst = len(targets.new_numbers)
        offsets = np.zeros(num_dst + 1, np.int64)
        in_degree = np.zeros(num_dst)
        looped = np.zeros(num_dst, np.uint8)
        cut_and_loops = np.zeros(2, np.int64)
        # Between two node types, equal numbers are no loop.
        counters = (offsets[1:], in_degree, looped if sources is targets else looped[:0], cut_and_loops)

        columns = {"src": work.spill("i4")}
        columns |= {name: work.spill().append(column.read(0, 0)) for name, column in edges.columns.items()}
        edge_list = EdgeList(edges.src, edges.dst, sources.new_numbers.take, targets.new_numbers.take)
        for chunk in sort_edges(work, f"sorting {edges.name}", [edge_list], edges.columns, edges.mirrored):
            weights = chunk.data.get("weight", np.empty(0, np.float32))
            _count_degrees(chunk.src, chunk.dst, weights, sources.bounds, targets.bounds, *counters)
            for name, values in {"src": chunk.src, **chunk.data}.items():
                columns[name].append(values)
        np.cumsum(offsets, out=offsets)

        edge_bounds = offsets[targets.bounds]
        self.tables["edges"].append(_Table({name: spill.mapped() for name, spill in columns.items()}, edge_bounds))
        lists = {name: work.spill() for name in ("offset", "node", "in_degree", "looped")}
        list_bounds = [0]
        for first, last in zip(targets.bounds, targets.bounds[1:], strict=False):
            nodes = first + np.flatnonzero(np.diff(offsets[first : last + 1]))
            if lists_every_node(len(nodes), last - first):
                nodes = np.arange(first, last)
            lists["offset"].append(offsets[np.r_[nodes, last]])
            lists["node"].append(np.r_[nodes, last].astype(np.int32))
            lists["in_degree"].append(np.r_[in_degree[nodes], 0].astype(np.float32))
            lists["looped"].append(np.r_[looped[nodes], 0].astype(np.uint8))
            list_bounds.append(list_bounds[-1] + len(nodes))
        row_bounds = np.array(list_bounds) + np.arange(len(list_bounds))
        self.tables["offsets"].append(_Table({name: spill.mapped() for name, spill in lists.items()}, row_bounds))
        return Relation(
            **dict(edges.description),
            **edges.model_dump(include={"name", "src_type", "dst_type", "reverse_of"}),
            bounds=edge_bounds.tolist(),
            list_bounds=list_bounds,
            cut=cut_and_loops[0],
            self_loops=cut_and_loops[1],
        )

    def write_node_type(self, index: int, name: str, nodes: Nodes) -> NodeType:
        """Writes a node type's clusters and its table."""
        numbering = self.numbering[name]
        columns = dict(nodes.columns)
        if self.graph_numbering is not None:
            columns["graph"] = self.work.spill().append(self.graph_numbering.new_numbers[columns["graph"].mapped()])
        starts = numbering.cluster_starts.mapped()
        clusters = {"start": starts, "node_type": np.full(len(starts), index, np.int32)}
        self.tables["clusters"].append(_Table(clusters, np.searchsorted(starts, numbering.bounds)))
        return self.write_table("nodes", index, name, nodes.model_copy(update={"columns": columns}), numbering)

    def write_table(self, role: FileRole, index: int, name: str, nodes: Nodes, numbering: Numbering) -> NodeType:
        """Writes the ids and columns of a node type, or of the graphs of a set, in the store's order."""
        spills = {column: numbering.reorder(spill) for column, spill in nodes.columns.items()}
        columns = {"id": numbering.reorder_ids(nodes.ids).mapped()}
        columns |= {column: spill.mapped() for column, spill in spills.items()}
        sparse = nodes.sparse_features and numbering.reorder_sparse(nodes.sparse_features)
        if sparse:
            columns["feat"] = sparse.mapped().to_arrow()
        self.tables[role].append(_Table(columns, numbering.bounds))
        return NodeType(**dict(nodes.description), name=name, bounds=numbering.bounds.tolist(), id_type=nodes.ids.type)


@compiled
def _count_degrees(
    src: np.ndarray,
    dst: np.ndarray,
    weights: np.ndarray,
    src_bounds: np.ndarray,
    dst_bounds: np.ndarray,
    counts: np.ndarray,
    in_degree: np.ndarray,
    looped: np.ndarray,
    cut_and_loops: np.ndarray,
) -> None:
    """Adds sorted edges to the counts and the weighted degrees, and counts the cut edges and the loops."""
    part = cut = 0
    for edge in range(len(src)):
        u = src[edge]
        v = dst[edge]
        weight = weights[edge] if len(weights) else 1.0
        while v >= dst_bounds[part + 1]:
            part += 1
        cut += (u < src_bounds[part]) | (u >= src_bounds[part + 1])
        counts[v] += 1
        in_degree[v] += weight
        if u == v and len(looped):
            looped[v] = 1
            cut_and_loops[1] += 1
    cut_and_loops[0] += cut


def write_store(work: Workspace, graph: Graph, placement: Placement, publication: Publication) -> None:
    """Writes every part, and then the manifest that makes the store appear."""
    writer = _StoreWriter(work, graph, placement, publication)
    relations = [writer.write_relation(index, edges) for index, edges in enumerate(graph.edges)]
    node_types = [writer.write_node_type(index, *item) for index, item in enumerate(graph.nodes.items())]
    graphs = None
    if graph.graphs and writer.graph_numbering:
        graphs = writer.write_table("graphs", 0, "graph", graph.graphs, writer.graph_numbering)
    for relation, file in zip(relations, writer.number_files("edges"), strict=True):
        relation.file = file
    for node_type, file in zip(node_types, writer.number_files("nodes"), strict=True):
        node_type.file = file
    with publication.writing(list(writer.list_files())):
        for role in writer.tables:
            writer.write_files(role)
        manifest = Manifest(
            parts=placement.num_parts,
            method=placement.method,
            directed=graph.directed,
            node_types=node_types,
            relations=relations,
            graphs=graphs,
            train_nodes=placement.train,
            files=writer.files,
            tables=graph.tables,
        )
        publication.commit(manifest.model_dump())
