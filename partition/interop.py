"""Graphs of DGL and torch-geometric into a store, and a store back into DGL."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from partition.arrays import to_numpy
from partition.build import build_store
from partition.config import DataConfig, EdgeTableConfig, GraphTableConfig, NodeTableConfig, PartitionConfig
from partition.errors import DataError
from partition.ingest.feeds import FeedTable, in_memory
from partition.ingest.sources import DEFAULT_RELATION, DEFAULT_TYPE, Source, Sources
from partition.store.manifest import SPLITS, FileRole, split_column
from partition.store.reader import Store

__all__ = ["from_dgl", "from_pyg", "to_dgl"]

Arrays = dict[str, np.ndarray]
Key = tuple[str, str, str]

_NAMES = {
    "feat": ("feat", "x", "edge_attr", "features", "attr"),
    "label": ("label", "y", "labels", "edge_label"),
    "weight": ("weight", "edge_weight"),
    "time": ("time", "edge_time"),
    "pos": ("pos",),
    "relation": ("edge_type", "etype"),
}


def from_dgl(graph: Any, store: str, labels: Any = None, **options: Any) -> Store:
    """A DGLGraph, plain, typed or batched. `labels` are those of a batch's graphs. `options` are as in `from_pyg`."""
    plain, nodes, edges = graph.is_homogeneous, {}, {}
    for name in graph.ntypes:
        columns = nodes[DEFAULT_TYPE if plain else name] = _columns(graph.nodes[name].data, graph.num_nodes(name))
        if graph.batch_size > 1:
            columns["graph_id"] = np.arange(graph.batch_size).repeat(_array(graph.batch_num_nodes(name)))
    for key in graph.canonical_etypes:
        ends = dict(zip(("src", "dst"), map(_array, graph.edges(etype=key)), strict=True))
        edges[(DEFAULT_TYPE, DEFAULT_RELATION, DEFAULT_TYPE) if plain else key] = ends | _columns(graph.edges[key].data)
    graphs = _columns({} if labels is None else {"label": labels}, graph.batch_size) if graph.batch_size > 1 else None
    return _build(nodes, edges, graphs, store, **options)


def from_pyg(data: Any, store: str, **options: Any) -> Store:
    """A `Data`, a `HeteroData` or a `Batch`. Ids are the nodes' numbers.

    `options` are keys of the `partition` and `data` sections, `seed` and `overwrite`. The store has exactly the
    graph's edges, unless `directed=False` asks for their reverses too.
    """
    typed, count = hasattr(data, "node_types"), getattr(data, "num_graphs", 1)
    whole = data.to_dict().get("_global_store", {}) if typed else data.to_dict()
    of_graphs = {"y": whole["y"]} if count > 1 and len(whole.get("y", [])) == count else {}
    nodes, edges = {}, {}
    for name, part in data.node_items() if typed else [(DEFAULT_TYPE, data)]:
        values = {n: v for n, v in part.to_dict().items() if n not in of_graphs and (typed or part.is_node_attr(n))}
        nodes[name] = _columns(values, part.num_nodes) | ({"graph_id": _array(part.batch)} if count > 1 else {})
    for key, part in data.edge_items() if typed else [((DEFAULT_TYPE, DEFAULT_RELATION, DEFAULT_TYPE), data)]:
        if "edge_index" not in part:
            raise DataError(f"the relation {key[1]!r} has no edge_index")
        values = {n: v for n, v in part.to_dict().items() if n != "edge_label" and (typed or part.is_edge_attr(n))}
        edges[key] = dict(zip(("src", "dst"), _array(part.edge_index), strict=True)) | _columns(values)
    return _build(nodes, edges, _columns(of_graphs, count) if count > 1 else None, store, **options)


def _array(tensor: Any) -> np.ndarray:
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    tensor = tensor.detach().cpu().to_dense()
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()


def _columns(given: Mapping[str, Any], count: int | None = None) -> Arrays:
    """The tensors that go by a usual name, under ours. Masks become splits."""
    columns = {} if count is None else {"id": np.arange(count)}
    for name, aliases in _NAMES.items():
        if found := [alias for alias in aliases if alias in given]:
            values = _array(given[found[0]])
            columns[name] = values.reshape(len(values), -1) if values.ndim > 2 else values
    masks = {split: _array(given[name]) for split in (*SPLITS, "valid") if (name := f"{split}_mask") in given}
    masks = {split: mask.astype(bool).reshape(len(mask), -1) for split, mask in masks.items() if len(mask)}
    if masks:
        flags = np.broadcast_arrays(*masks.values())
        if (np.sum(flags, 0) > 1).any():
            raise DataError(f"the masks {', '.join(f'{split}_mask' for split in masks)} overlap")
        words = np.select(flags, list(masks), "")
        columns |= {f"split_{i}" if words.shape[1] > 1 else "split": column for i, column in enumerate(words.T)}
    return columns


def _is_symmetric(edges: Arrays) -> bool:
    forth, back = np.lexsort((edges["src"], edges["dst"])), np.lexsort((edges["dst"], edges["src"]))
    mirror = {"src": "dst", "dst": "src"}
    return all(np.array_equal(values[forth], edges[mirror.get(name, name)][back]) for name, values in edges.items())


def _build(
    nodes: dict[str, Arrays],
    edges: dict[Key, Arrays],
    graphs: Arrays | None,
    store: str,
    seed: int = 0,
    overwrite: bool = False,
    **options: Any,
) -> Store:
    def source(key: str, config: type, columns: Arrays) -> Source:
        rows = len(next(iter(columns.values())))
        table = FeedTable(key, rows, {name: in_memory(values) for name, values in columns.items()})
        return Source(key, config(path=key), [table] if rows else [])

    sources = Sources(
        {name: source(f"the nodes {name!r}", NodeTableConfig, columns) for name, columns in nodes.items()},
        {key: source(f"the edges {key[1]!r}", EdgeTableConfig, columns) for key, columns in edges.items()},
        None if graphs is None else source("the graphs", GraphTableConfig, graphs),
    )
    # Marking a symmetric graph as undirected changes no edge, and tells link prediction that each has a twin.
    first = next(iter(edges.values()))
    options.setdefault("directed", len(nodes) + len(edges) > 2 or "relation" in first or not _is_symmetric(first))
    config = PartitionConfig(**{key: options.pop(key) for key in PartitionConfig.model_fields if key in options})
    return build_store(DataConfig(**options), config, store, seed, overwrite, sources=sources)


def to_dgl(store: str | os.PathLike[str]) -> tuple[Any, dict[str, list]]:
    """The whole store as a DGLGraph in memory, and for each node type the users' ids of its nodes 0, 1, 2 ...

    Columns keep the store's names, and the first split becomes `train_mask`, `val_mask` and `test_mask`.
    """
    os.environ.setdefault("DGLBACKEND", "pytorch")
    import dgl
    import torch

    opened = Store(store)
    manifest, parts = opened.manifest, list(range(opened.manifest.parts))
    opened.map(parts)

    def whole(role: FileRole, index: int, name: str, skip: int = 0) -> Any:
        return torch.from_numpy(np.concatenate([to_numpy(opened.table(p, role, index)[name])[skip:] for p in parts]))

    def fill(data: Any, role: FileRole, index: int, schema: Any) -> None:
        for name in schema.columns:
            values = whole(role, index, name)
            data[name] = values.long() if name == "label" and schema.label == "class" else values
        for split, code in SPLITS.items() if schema.splits else []:
            data[f"{split}_mask"] = data[split_column(schema.splits[0])] == code

    ends = {}
    for index, relation in enumerate(manifest.relations):
        counts = whole("offsets", index, "offset", skip=1).diff(prepend=torch.zeros(1, dtype=torch.int64))
        ends[relation.key] = whole("edges", index, "src").long(), torch.repeat_interleave(counts)
    graph = dgl.heterograph(ends, {nodes.name: nodes.count for nodes in manifest.node_types})
    ids = {}
    for index, nodes in enumerate(manifest.node_types):
        fill(graph.nodes[nodes.name].data, "nodes", index, nodes)
        ids[nodes.name] = [node for part in parts for node in opened.table(part, "nodes", index)["id"].to_pylist()]
    for index, relation in enumerate(manifest.relations):
        fill(graph.edges[relation.key].data, "edges", index, relation)
    return graph, ids
