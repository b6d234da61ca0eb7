"""Renumbers a placed graph and writes it as a store."""

import secrets
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from partition.arrays import to_arrow
from partition.assign import Placement
from partition.caching import compiled
from partition.external.csc import EdgeList, sorted_edges
from partition.external.numbering import Numbering
from partition.external.spill import Spill
from partition.external.workspace import Workspace
from partition.files.checksums import ChecksumWriter
from partition.graph import Edges, Graph, Nodes
from partition.store.manifest import File, FileRole, Manifest, NodeType, Relation, part_folder, relation_column
from partition.store.publish import Publication


class _Writer:
    def __init__(self, work: Workspace, graph: Graph, placement: Placement, publication: Publication) -> None:
        self.work, self.graph, self.count, self.publication = work, graph, placement.count, publication
        parts, clusters = placement.parts.mapped(), placement.clusters.mapped()
        self.graphs = None if placement.graphs is None else Numbering(work, placement.graphs.mapped(), self.count)
        self.numbering = {
            name: Numbering(work, graph.by_type(parts)[name], self.count, graph.by_type(clusters)[name])
            for name in graph.nodes
        }
        self.degrees: dict[str, dict[str, Spill]] = {name: {} for name in graph.nodes}
        self.files: dict[str, File] = {}
        self.build = secrets.token_hex(4)  # In every name, so that no file of an older store is overwritten.

    def name(self, part: int, role: FileRole, index: int) -> str:
        return f"{part_folder(part)}/{role}-{index}.{self.build}.arrow"

    def names(self) -> Iterator[str]:
        types, relations = len(self.graph.nodes), len(self.graph.edges)
        roles: dict[FileRole, int] = {"nodes": types, "clusters": types, "offsets": relations, "edges": relations}
        roles["graphs"] = self.graphs is not None
        for part in range(self.count):
            for role, count in roles.items():
                yield from (self.name(part, role, index) for index in range(count))

    def cut_up(
        self, role: FileRole, index: int, columns: dict[str, np.ndarray | pa.Array], bounds: np.ndarray, more: int = 0
    ) -> None:
        """Writes each part's rows of the columns, and `more` rows after them."""

        def write(part: int) -> tuple[str, File]:
            own = {name: column[bounds[part] : bounds[part + 1] + more] for name, column in columns.items()}
            batch = pa.record_batch({n: to_arrow(c) if isinstance(c, np.ndarray) else c for n, c in own.items()})
            name, options = self.name(part, role, index), pa.ipc.IpcWriteOptions(allow_64bit=True)
            with self.publication.staged(name).create() as file:
                sink = ChecksumWriter(file)
                with pa.ipc.new_file(pa.PythonFile(sink, "w"), batch.schema, options=options) as writer:
                    writer.write_batch(batch)
            return name, File(part=part, role=role, index=index, size=sink.size, crc32=sink.crc32)

        with self.work.watch(f"writing {role}") as tell:
            for name, file in self.work.map(write, range(self.count)):
                self.files[name] = file
                tell((file.part + 1) / self.count)

    def relation(self, index: int, edges: Edges) -> Relation:
        work, sources, targets = self.work, self.numbering[edges.src_type], self.numbering[edges.dst_type]
        offsets, looped = np.zeros(len(targets.new) + 1, np.int64), np.zeros(len(targets.new), np.uint8)
        in_degree, out_degree = np.zeros(len(targets.new)), np.zeros(len(sources.new))
        columns = {"src": work.spill("i4")}
        columns |= {name: work.spill().append(column.read(0, 0)) for name, column in edges.columns.items()}
        totals = np.zeros(2, np.int64)
        rows = EdgeList(edges.src, edges.dst, sources.new.take, targets.new.take)
        for chunk in sorted_edges(work, f"sorting {edges.name}", [rows], edges.columns, edges.mirrored):
            weights = chunk.data.get("weight", np.empty(0, np.float32))
            sums = (offsets[1:], in_degree, out_degree, looped[: len(looped) * (sources is targets)], totals)
            _tally(chunk.src, chunk.dst, weights, sources.bounds, targets.bounds, *sums)
            for name, values in {"src": chunk.src, **chunk.data}.items():
                columns[name].append(values)
        np.cumsum(offsets, out=offsets)
        self.cut_up("offsets", index, {"offset": offsets}, targets.bounds, more=1)
        self.cut_up("edges", index, {name: spill.mapped() for name, spill in columns.items()}, offsets[targets.bounds])
        for spill in columns.values():
            spill.remove()
        for node_type, column, values in (
            (edges.dst_type, relation_column("in_degree", index), in_degree),
            (edges.dst_type, relation_column("looped", index), looped),
            (edges.src_type, relation_column("out_degree", index), out_degree),
        ):
            self.degrees[node_type][column] = work.spill().append(values if values is looped else values.astype("f4"))
        return Relation(
            **dict(edges.about),
            **edges.model_dump(include={"name", "src_type", "dst_type", "reverse_of"}),
            bounds=offsets[targets.bounds].tolist(),
            cut=totals[0],
            self_loops=totals[1],
        )

    def node_type(self, index: int, name: str, nodes: Nodes) -> NodeType:
        numbering, columns = self.numbering[name], dict(nodes.columns)
        if self.graphs is not None:
            columns["graph"] = self.work.spill().append(self.graphs.new[columns["graph"].mapped()])
        starts = numbering.cluster_starts.mapped()
        self.cut_up("clusters", index, {"start": starts}, np.searchsorted(starts, numbering.bounds))
        return self.table("nodes", index, name, nodes.model_copy(update={"columns": columns}), numbering)

    def table(self, role: FileRole, index: int, name: str, nodes: Nodes, numbering: Numbering) -> NodeType:
        spills = {column: numbering.arranged(spill) for column, spill in nodes.columns.items()}
        spills |= self.degrees[name] if role == "nodes" else {}
        columns = {"id": numbering.arranged_ids(nodes.ids).mapped(), **{n: s.mapped() for n, s in spills.items()}}
        self.cut_up(role, index, columns, numbering.bounds)
        for spill in spills.values():
            spill.remove()
        return NodeType(**dict(nodes.about), name=name, bounds=numbering.bounds.tolist(), id_type=nodes.ids.type)


@compiled
def _tally(
    src: np.ndarray,
    dst: np.ndarray,
    weights: np.ndarray,
    src_bounds: np.ndarray,
    dst_bounds: np.ndarray,
    counts: np.ndarray,
    in_degree: np.ndarray,
    out_degree: np.ndarray,
    looped: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Adds sorted edges to the degrees, and to `totals`: the edges that are cut, and the loops."""
    part = cut = 0
    for edge in range(len(src)):
        u, v, weight = src[edge], dst[edge], weights[edge] if len(weights) else 1.0
        while v >= dst_bounds[part + 1]:
            part += 1
        cut += (u < src_bounds[part]) | (u >= src_bounds[part + 1])
        counts[v] += 1
        in_degree[v] += weight
        out_degree[u] += weight
        if u == v and len(looped):
            looped[v] = 1
            totals[1] += 1
    totals[0] += cut


def write_store(work: Workspace, graph: Graph, placement: Placement, publication: Publication) -> None:
    writer = _Writer(work, graph, placement, publication)
    with publication.writing(list(writer.names())):
        # Relations first: the node files hold their degrees.
        relations = [writer.relation(index, edges) for index, edges in enumerate(graph.edges)]
        node_types = [writer.node_type(index, *item) for index, item in enumerate(graph.nodes.items())]
        graphs = (
            writer.table("graphs", 0, "graph", graph.graphs, writer.graphs) if graph.graphs and writer.graphs else None
        )
        manifest = Manifest(
            parts=placement.count,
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
