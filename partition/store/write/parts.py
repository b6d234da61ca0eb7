"""The order in which a store's files are written, and the manifest that describes them."""

import logging

import numpy as np
import pyarrow as pa

from partition.assign import Placement
from partition.external.numbering import Numbering
from partition.external.workspace import Workspace
from partition.graph import Graph, Nodes
from partition.store.manifest import File, Manifest, NodeType
from partition.store.write.draft import Draft
from partition.store.write.edges import EdgeWriter
from partition.store.write.nodes import NodeWriter

log = logging.getLogger(__name__)

_ORDER_OF_ROLES = ("nodes", "clusters", "offsets", "edges", "graphs")  # in the manifest


def write_store(work: Workspace, graph: Graph, placement: Placement, draft: Draft) -> None:
    """Writes every part, and then the manifest that makes the store appear. Collective."""
    team = work.team
    num_parts = placement.num_parts
    tables = list(graph.nodes.values())
    numbering = Numbering([nodes.count for nodes in tables], placement.parts, num_parts, placement.clusters)
    node_writers = []
    graphs = None
    new_graph_numbers = None
    if graph.graphs is not None:
        one_cluster = np.zeros(graph.graphs.count, np.int32)
        graph_numbering = Numbering([graph.graphs.count], placement.graphs, num_parts, one_cluster)
        new_graph_numbers = graph_numbering.get_new_numbers(0)
        node_writers.append(NodeWriter(work, "graphs", [graph.graphs], graph_numbering, None))
        graphs = _describe_nodes("graph", graph.graphs, graph_numbering.bounds[0], None)
    node_writer = NodeWriter(work, "nodes", tables, numbering, new_graph_numbers)
    node_writers.append(node_writer)
    edge_writer = EdgeWriter(work, graph, numbering)
    draft.begin(_list_names(draft, num_parts, edge_writer, node_writers), placement)

    files = []
    writers: list[EdgeWriter | NodeWriter] = [edge_writer, *node_writers]
    for writer in writers:
        for index in range(writer.num_files):
            files += writer.write(draft, index)
    if draft.num_reused:
        log.info(f"{draft.num_reused:,} files of the parts were written by an earlier run")
    edge_writer.collect_counts()

    def write_small_files(part: int) -> list[File]:
        starts, ntypes = numbering.list_clusters(part)
        clusters = draft.write_batch(part, "clusters", 0, pa.record_batch({"start": starts, "node_type": ntypes}))
        return [clusters, edge_writer.write_offsets(draft, part)]

    for pair in work.map(write_small_files, team.share(num_parts)):
        files += pair
    files = [File(**file) for share in team.gather_json([file.model_dump() for file in files]) for file in share]
    files.sort(key=lambda file: (_ORDER_OF_ROLES.index(file.role), file.index, file.part))
    node_types = [
        _describe_nodes(name, nodes, numbering.bounds[ntype], node_writer.file_of_type[ntype])
        for ntype, (name, nodes) in enumerate(graph.nodes.items())
    ]
    manifest = Manifest(
        parts=num_parts,
        method=placement.method,
        directed=graph.directed,
        node_types=node_types,
        relations=edge_writer.describe(),
        graphs=graphs,
        train_nodes=placement.train,
        files={draft.name_file(file.part, file.role, file.index): file for file in files},
        tables=graph.tables,
    )
    draft.commit(manifest)


def _list_names(draft: Draft, num_parts: int, edge_writer: EdgeWriter, node_writers: list[NodeWriter]) -> list[str]:
    """Returns the name of every file that will be staged."""
    with_notes = [("edges", index) for index in range(edge_writer.num_files)]
    with_notes += [(writer.role, index) for writer in node_writers for index in range(writer.num_files)]
    others = [("clusters", 0), ("offsets", 0), *(("lists", index) for index in range(edge_writer.num_files))]
    names = []
    for part in range(num_parts):
        names += [name for file in with_notes for name in draft.list_with_note(part, *file)]
        names += [draft.name_file(part, *file) for file in others]
    return names


def _describe_nodes(name: str, nodes: Nodes, bounds: np.ndarray, file: int | None) -> NodeType:
    return NodeType(**dict(nodes.description), name=name, bounds=bounds.tolist(), id_type=nodes.ids.type, file=file)
