"""Builds a store from a graph of DGL or torch-geometric, and loads a store back into DGL."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from partition.arrays import to_numpy
from partition.build import build_store
from partition.config import DataConfig, EdgeTableConfig, GraphTableConfig, NodeTableConfig, PartitionConfig
from partition.errors import DataError
from partition.ingest.feeds import FeedTable, feed_array
from partition.ingest.sources import DEFAULT_RELATION, DEFAULT_TYPE, Source, Sources
from partition.sparse import SparseRows
from partition.store.manifest import SPLITS, FileRole, split_column
from partition.store.reader import Store

__all__ = ["from_dgl", "from_pyg", "to_dgl"]

Arrays = dict[str, np.ndarray]
EdgeType = tuple[str, str, str]

_PLAIN_EDGE_TYPE = (DEFAULT_TYPE, DEFAULT_RELATION, DEFAULT_TYPE)
_USUAL_NAMES = {
    "feat": ("feat", "x", "edge_attr", "features", "attr"),
    "label": ("label", "y", "labels", "edge_label"),
    "weight": ("weight", "edge_weight"),
    "time": ("time", "edge_time"),
    "pos": ("pos",),
    "relation": ("edge_type", "etype"),
}


def from_dgl(graph: Any, store: str, labels: Any = None, **options: Any) -> Store:
    """Partitions a graph of DGL into a store. The ids are the nodes' numbers.

    Node and edge data are taken by the names that `from_pyg` lists.

    Args:
        graph: A `DGLGraph`: homogeneous, heterogeneous or batched. A batch becomes a set of graphs.
        store: The folder or URL to write.
        labels: For a batch, the label of each of its graphs: [graphs] or [graphs, targets].
        **options: As for `from_pyg`.

    Returns:
        The new store.
    """
    is_batch = graph.batch_size > 1
    nodes = {}
    for ntype in graph.ntypes:
        columns = _pick_columns(graph.nodes[ntype].data, graph.num_nodes(ntype))
        if is_batch:
            columns["graph_id"] = np.arange(graph.batch_size).repeat(_to_array(graph.batch_num_nodes(ntype)))
        nodes[DEFAULT_TYPE if graph.is_homogeneous else ntype] = columns
    edges = {}
    for etype in graph.canonical_etypes:
        src, dst = graph.edges(etype=etype)
        columns = {"src": _to_array(src), "dst": _to_array(dst)} | _pick_columns(graph.edges[etype].data)
        edges[_PLAIN_EDGE_TYPE if graph.is_homogeneous else etype] = columns
    graphs = None
    if is_batch:
        graphs = _pick_columns({} if labels is None else {"label": labels}, graph.batch_size)
    return _build_from_arrays(nodes, edges, graphs, store, **options)


def from_pyg(data: Any, store: str, **options: Any) -> Store:
    """Partitions a graph of torch-geometric into a store. The ids are the nodes' numbers.

    Tensors are taken by their usual names: features (`x`, `edge_attr`, `feat`), labels (`y`, `label`),
    `edge_weight`, `time` or `edge_time`, `pos`, `edge_type`, and `train_mask`, `val_mask` and `test_mask`.

    Args:
        data: A `Data`, a `HeteroData` or a `Batch`. A batch becomes a set of graphs.
        store: The folder or URL to write.
        **options: Keys of the `partition` and `data` sections, such as `parts=4`, and `seed` and `overwrite`. The
            store has exactly the graph's edges, unless `directed=False` asks for their reverses too.

    Returns:
        The new store.
    """
    is_typed = hasattr(data, "node_types")
    num_graphs = getattr(data, "num_graphs", 1)
    global_tensors = data.to_dict().get("_global_store", {}) if is_typed else data.to_dict()
    graph_tensors = {}
    if num_graphs > 1 and len(global_tensors.get("y", [])) == num_graphs:
        graph_tensors["y"] = global_tensors["y"]

    nodes = {}
    for ntype, storage in data.node_items() if is_typed else [(DEFAULT_TYPE, data)]:
        tensors = {
            name: tensor
            for name, tensor in storage.to_dict().items()
            if name not in graph_tensors and (is_typed or storage.is_node_attr(name))
        }
        nodes[ntype] = _pick_columns(tensors, storage.num_nodes)
        if num_graphs > 1:
            nodes[ntype]["graph_id"] = _to_array(storage.batch)

    edges = {}
    for etype, storage in data.edge_items() if is_typed else [(_PLAIN_EDGE_TYPE, data)]:
        if "edge_index" not in storage:
            raise DataError(f"the relation {etype[1]!r} has no edge_index")
        tensors = {
            name: tensor
            for name, tensor in storage.to_dict().items()
            if name != "edge_label" and (is_typed or storage.is_edge_attr(name))
        }
        src, dst = _to_array(storage.edge_index)
        edges[etype] = {"src": src, "dst": dst} | _pick_columns(tensors)

    graphs = _pick_columns(graph_tensors, num_graphs) if num_graphs > 1 else None
    return _build_from_arrays(nodes, edges, graphs, store, **options)


def _to_array(tensor: Any) -> np.ndarray:
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    tensor = tensor.detach().cpu().to_dense()
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()


def _pick_columns(tensors: Mapping[str, Any], num_ids: int | None = None) -> Arrays:
    """Returns the tensors that go by a usual name, under our names. With `num_ids`, the row numbers are the ids."""
    columns = {} if num_ids is None else {"id": np.arange(num_ids)}
    for name, aliases in _USUAL_NAMES.items():
        alias = next((alias for alias in aliases if alias in tensors), None)
        if alias is not None:
            values = _to_array(tensors[alias])
            columns[name] = values.reshape(len(values), -1) if values.ndim > 2 else values
    return columns | _convert_masks(tensors)


def _convert_masks(tensors: Mapping[str, Any]) -> Arrays:
    """Turns masks into a column `split`, or masks with several columns into `split_0`, `split_1` and so on."""
    masks = {}
    for split in (*SPLITS, "valid"):
        mask = _to_array(tensors.get(f"{split}_mask", []))
        if len(mask):
            masks[split] = mask.astype(bool).reshape(len(mask), -1)
    if not masks:
        return {}
    flags = np.broadcast_arrays(*masks.values())
    if (np.sum(flags, 0) > 1).any():
        raise DataError(f"the masks {', '.join(f'{split}_mask' for split in masks)} overlap")
    words = np.select(flags, list(masks), "")
    if words.shape[1] == 1:
        return {"split": words[:, 0]}
    return {f"split_{index}": column for index, column in enumerate(words.T)}


def _is_symmetric(edges: Arrays) -> bool:
    """Tells whether every edge has a reverse with the same data."""
    by_dst = np.lexsort((edges["src"], edges["dst"]))
    by_src = np.lexsort((edges["dst"], edges["src"]))
    mirror = {"src": "dst", "dst": "src"}
    return all(np.array_equal(values[by_dst], edges[mirror.get(name, name)][by_src]) for name, values in edges.items())


def _build_from_arrays(
    nodes: dict[str, Arrays],
    edges: dict[EdgeType, Arrays],
    graphs: Arrays | None,
    store: str,
    seed: int = 0,
    overwrite: bool = False,
    **options: Any,
) -> Store:
    def make_source(key: str, config: type, columns: Arrays) -> Source:
        rows = len(next(iter(columns.values())))
        table = FeedTable(key, rows, {name: feed_array(values) for name, values in columns.items()})
        return Source(key, config(path=key), [table] if rows else [])

    sources = Sources(
        {name: make_source(f"the nodes {name!r}", NodeTableConfig, columns) for name, columns in nodes.items()},
        {key: make_source(f"the edges {key[1]!r}", EdgeTableConfig, columns) for key, columns in edges.items()},
        None if graphs is None else make_source("the graphs", GraphTableConfig, graphs),
    )
    # Marking a symmetric graph as undirected changes no edge, and tells link prediction that each has a twin.
    first_relation = next(iter(edges.values()))
    is_typed = len(nodes) + len(edges) > 2 or "relation" in first_relation
    options.setdefault("directed", is_typed or not _is_symmetric(first_relation))
    config = PartitionConfig(**{key: options.pop(key) for key in PartitionConfig.model_fields if key in options})
    return build_store(DataConfig(**options), config, store, seed, overwrite, sources=sources)


def to_dgl(store: str | os.PathLike[str]) -> tuple[Any, dict[str, list]]:
    """Loads a whole store into memory as a graph of DGL.

    Columns keep the store's names, and the first split becomes `train_mask`, `val_mask` and `test_mask`.

    Args:
        store: The store's folder or URL.

    Returns:
        The `DGLGraph`, and for each node type the user's ids of its nodes 0, 1, 2 and so on.
    """
    os.environ.setdefault("DGLBACKEND", "pytorch")
    import dgl
    import torch

    opened = Store(store)
    manifest = opened.manifest
    parts = list(range(opened.manifest.parts))
    opened.map(parts)

    def read_column(role: FileRole, index: int, name: str) -> Any:
        columns = [opened.table(part, role, index)[name] for part in parts]
        schema = manifest.table(role, index) if name == "feat" else None
        if schema and schema.sparse and schema.features:
            pieces = [SparseRows.from_arrow(column).to_dense(schema.features.width) for column in columns]
        else:
            pieces = [to_numpy(column) for column in columns]
        return torch.from_numpy(np.concatenate(pieces))

    def copy_columns(data: Any, role: FileRole, index: int, schema: Any) -> None:
        for name in schema.columns:
            values = read_column(role, index, name)
            data[name] = values.long() if name == "label" and schema.label == "class" else values
        if schema.splits:
            for split, code in SPLITS.items():
                data[f"{split}_mask"] = data[split_column(schema.splits[0])] == code

    ends = {}
    for index, relation in enumerate(manifest.relations):
        dst = []
        lists = opened.lists(index)
        bounds = manifest.node_type(relation.dst_type).bounds
        for part in parts:
            listed = np.arange(bounds[part], bounds[part + 1]) if lists.nodes is None else lists.nodes[part]
            dst.append(listed.repeat(np.diff(lists.offsets[part])))
        ends[relation.key] = read_column("edges", index, "src").long(), torch.from_numpy(np.concatenate(dst)).long()
    graph = dgl.heterograph(ends, {nodes.name: nodes.count for nodes in manifest.node_types})
    ids = {}
    for index, nodes in enumerate(manifest.node_types):
        copy_columns(graph.nodes[nodes.name].data, "nodes", index, nodes)
        ids[nodes.name] = [node for part in parts for node in opened.table(part, "nodes", index)["id"].to_pylist()]
    for index, relation in enumerate(manifest.relations):
        copy_columns(graph.edges[relation.key].data, "edges", index, relation)
    return graph, ids
