"""Renumbers a placed graph and writes it as a store."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from partition.arrays import to_arrow
from partition.assign import Placement
from partition.csc import build_csc
from partition.graph import Edges, Graph, Nodes
from partition.manifest import (
    File,
    FileRole,
    Manifest,
    NodeType,
    Relation,
    part_folder,
    relation_column,
    split_column,
)
from partition.publish import Publication
from partition.store import checksum


@dataclass
class _Numbering:
    """Orders the nodes of one type by part, then by cluster."""

    order: np.ndarray
    """For each new number, the old one."""
    new: np.ndarray
    bounds: np.ndarray
    cluster_starts: np.ndarray

    @classmethod
    def of(cls, placement: Placement, node_type: str) -> "_Numbering":
        parts, clusters = placement.parts[node_type], placement.clusters[node_type]
        order = np.lexsort((clusters, parts))
        new = np.empty(len(order), np.int32)
        new[order] = np.arange(len(order))
        bounds = np.searchsorted(parts[order], np.arange(placement.count + 1))
        return cls(order, new, bounds, np.flatnonzero(np.diff(clusters[order], prepend=-1)))


class _Writer:
    def __init__(self, graph: Graph, placement: Placement, publication: Publication) -> None:
        self.graph, self.placement, self.publication = graph, placement, publication
        self.numbering = {name: _Numbering.of(placement, name) for name in graph.nodes}
        self.degrees: dict[str, dict[str, np.ndarray]] = {name: {} for name in graph.nodes}
        self.files: dict[str, File] = {}
        self.build = secrets.token_hex(4)  # In every name, so that no file of an older store is overwritten.

    def name(self, part: int, role: FileRole, index: int) -> str:
        return f"{part_folder(part)}/{role}-{index}.{self.build}.arrow"

    def names(self) -> Iterator[str]:
        types, relations = len(self.graph.nodes), len(self.graph.edges)
        roles: dict[FileRole, int] = {
            "nodes": types,
            "clusters": types,
            "offsets": relations,
            "edges": relations,
        }
        for part in range(self.placement.count):
            for role, count in roles.items():
                yield from (self.name(part, role, index) for index in range(count))

    def file(self, part: int, role: FileRole, index: int, columns: dict[str, np.ndarray | pa.Array]) -> None:
        batch = pa.record_batch({n: to_arrow(c) if isinstance(c, np.ndarray) else c for n, c in columns.items()})
        name = self.name(part, role, index)
        staged = self.publication.staged(name)
        options = pa.ipc.IpcWriteOptions(allow_64bit=True)
        with staged.create() as sink, pa.ipc.new_file(sink, batch.schema, options=options) as writer:
            writer.write_batch(batch)
        self.files[name] = File(part=part, role=role, index=index, size=staged.size(), crc32=checksum(staged))

    def relation(self, index: int, edges: Edges) -> Relation:
        sources, targets = self.numbering[edges.src_type], self.numbering[edges.dst_type]
        offsets, src, data = build_csc(
            sources.new[edges.src], targets.new[edges.dst], len(targets.new), edges.data, edges.mirrored
        )
        in_degree, out_degree = np.zeros(len(targets.new), np.float32), np.zeros(len(sources.new))
        looped = np.zeros(len(targets.new), np.uint8)
        cut = loops = 0
        for part in range(self.placement.count):
            first, last = targets.bounds[part : part + 2]
            span = slice(offsets[first], offsets[last])
            own = {"src": src[span], **{name: values[span] for name, values in data.items()}}
            self.file(part, "offsets", index, {"offset": offsets[first : last + 1]})
            self.file(part, "edges", index, own)
            dst = np.repeat(np.arange(last - first), np.diff(offsets[first : last + 1]))
            in_degree[first:last] = np.bincount(dst, own.get("weight"), last - first)
            np.add.at(out_degree, own["src"], own["weight"].astype(float) if "weight" in own else 1.0)
            cut += int(((own["src"] < sources.bounds[part]) | (own["src"] >= sources.bounds[part + 1])).sum())
            if edges.src_type == edges.dst_type:
                with_loops = own["src"][own["src"] == dst + first]
                looped[with_loops] = 1
                loops += len(with_loops)
        self.degrees[edges.dst_type][relation_column("in_degree", index)] = in_degree
        self.degrees[edges.dst_type][relation_column("looped", index)] = looped
        self.degrees[edges.src_type][relation_column("out_degree", index)] = out_degree.astype(np.float32)
        return Relation(
            name=edges.name,
            src_type=edges.src_type,
            dst_type=edges.dst_type,
            bounds=offsets[targets.bounds].tolist(),
            columns=list(data),
            features=edges.feature_schema,
            reverse_of=edges.reverse_of,
            self_loops=loops,
            cut=cut,
        )

    def node_type(self, index: int, name: str, nodes: Nodes) -> NodeType:
        numbering = self.numbering[name]
        given = {"feat": nodes.features, "label": nodes.labels, "fold": nodes.folds}
        given |= {split_column(split): codes for split, codes in nodes.splits.items()}
        for part in range(self.placement.count):
            first, last = numbering.bounds[part : part + 2]
            rows = numbering.order[first:last]
            columns = {"id": nodes.ids.take(rows)}
            columns |= {column: values[rows] for column, values in given.items() if values is not None}
            columns |= {column: values[first:last] for column, values in self.degrees[name].items()}
            self.file(part, "nodes", index, columns)
            starts = numbering.cluster_starts[slice(*np.searchsorted(numbering.cluster_starts, [first, last]))]
            self.file(part, "clusters", index, {"start": starts})
        return NodeType(
            name=name,
            bounds=numbering.bounds.tolist(),
            id_type="string" if pa.types.is_large_string(nodes.ids.type) else str(nodes.ids.type),
            features=nodes.feature_schema,
            label=None if nodes.labels is None else "class" if nodes.classes else "number",
            classes=nodes.classes,
            splits=list(nodes.splits),
            random_split=nodes.random_split,
            folds=[] if nodes.folds is None else np.unique(nodes.folds[nodes.folds >= 0]).tolist(),
        )


def write_store(graph: Graph, placement: Placement, publication: Publication) -> None:
    writer = _Writer(graph, placement, publication)
    training = np.concatenate([placement.parts[name][nodes.in_training()] for name, nodes in graph.nodes.items()])
    with publication.writing(list(writer.names())):
        # Relations first: the node files hold their degrees.
        relations = [writer.relation(index, edges) for index, edges in enumerate(graph.edges)]
        node_types = [writer.node_type(index, *item) for index, item in enumerate(graph.nodes.items())]
        manifest = Manifest(
            parts=placement.count,
            method=placement.method,
            directed=graph.directed,
            node_types=node_types,
            relations=relations,
            train_nodes=np.bincount(training, minlength=placement.count).tolist(),
            files=writer.files,
        )
        publication.commit(manifest.model_dump())
