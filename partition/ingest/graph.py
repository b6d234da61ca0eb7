"""Joins node and edge rows into a graph: ids become numbers, labels classes, and reverse edges are planned."""

import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.config import DataConfig
from partition.errors import DataError
from partition.graph import Edges, Graph, Nodes
from partition.ingest.cells import concatenate
from partition.ingest.rows import Rows, read_edges, read_nodes
from partition.ingest.sources import Sources
from partition.manifest import SPLITS, UNLABELLED, split_column

log = logging.getLogger(__name__)

MAX_NODES = 2**31 - 1
RANDOM_SPLIT = {"train": 0.6, "val": 0.2, "test": 0.2}


def read_graph(sources: Sources, config: DataConfig, seed: int) -> Graph:
    nodes = {name: _nodes(name, read_nodes(source), config, seed) for name, source in sources.nodes.items()}
    rows = {key: read_edges(source) for key, source in sources.edges.items()}
    named: dict[str, list[pa.ChunkedArray]] = {}
    for (src_type, _, dst_type), table in rows.items():
        for end, node_type in (("src", src_type), ("dst", dst_type)):
            named.setdefault(node_type, []).append(table.columns[end])
    for node_type in sorted(named.keys() - nodes.keys()):
        ids = concatenate(named[node_type]).unique().sort()
        if not len(ids):
            raise DataError(f"there are no nodes of type {node_type!r}: it has no table, and no edge names one")
        if sources.nodes:
            log.info(f"The node type {node_type!r} has no table: its nodes are the {len(ids):,} ids in the edges")
        nodes[node_type] = Nodes(ids)
    if (total := sum(map(len, nodes.values()))) > MAX_NODES:
        raise DataError(f"the graph has {total:,} nodes; the limit is {MAX_NODES:,}")
    edges = [_edges(key, table, nodes, config) for key, table in rows.items()]
    if not config.directed:
        edges = [replace(edges[0], mirrored=True)] if len(nodes) == len(edges) == 1 else _with_reverses(edges)
    return Graph(nodes, edges, config.directed)


def _nodes(name: str, rows: Rows, config: DataConfig, seed: int) -> Nodes:
    columns = rows.columns
    nodes = Nodes(columns["id"].combine_chunks(), columns.get("feat"), rows.features, folds=columns.get("fold"))
    first_seen = pc.index_in(nodes.ids, nodes.ids).to_numpy()
    if len(repeats := np.flatnonzero(first_seen != np.arange(len(nodes)))):
        row = int(repeats[0])
        files = dict.fromkeys(str(rows.file_of(at)) for at in (first_seen[row], row))
        raise DataError(f"the node id {nodes.ids[row].as_py()!r} is given more than once, in {' and '.join(files)}")
    if config.normalize == "row" and nodes.features is not None and rows.features is not None:
        sums = np.abs(nodes.features).sum(1, keepdims=True, dtype=np.float64)
        nodes.features = np.divide(nodes.features, np.where(sums > 0, sums, 1), out=np.empty_like(nodes.features))
        rows.features.normalize = config.normalize
    prefix = split_column("")
    nodes.splits = {key.removeprefix(prefix): codes for key, codes in columns.items() if key.startswith(prefix)}
    labels = columns.get("label")
    if labels is None or labels.null_count == len(labels):
        return nodes
    if pa.types.is_floating(labels.type):
        nodes.labels = labels.to_numpy().astype(np.float32)
    else:
        classes = labels.drop_null().unique().sort()
        nodes.labels, nodes.classes = (
            pc.index_in(labels, classes).fill_null(UNLABELLED).to_numpy(),
            classes.to_pylist(),
        )
    if not nodes.splits and nodes.folds is None:
        nodes.splits, nodes.random_split = {"split": _random_split(labels.is_valid().to_numpy(), seed)}, True
        log.info(f"{name!r} has no split column: drew a random 60/20/20 split of its labelled nodes with seed {seed}")
    return nodes


def _random_split(labelled: np.ndarray, seed: int) -> np.ndarray:
    order = np.random.default_rng(seed).permutation(np.flatnonzero(labelled))
    ends = np.round(np.cumsum(list(RANDOM_SPLIT.values())) * len(order)).astype(int)
    codes = np.zeros(len(labelled), np.int8)
    for split, members in zip(RANDOM_SPLIT, np.split(order, ends[:-1]), strict=True):
        codes[members] = SPLITS[split]
    return codes


def _edges(key: tuple[str, str, str], rows: Rows, nodes: dict[str, Nodes], config: DataConfig) -> Edges:
    data = dict(rows.columns)
    named = {"src": data.pop("src"), "dst": data.pop("dst")}
    types = {"src": key[0], "dst": key[2]}
    numbers = {end: _look_up(ids, nodes[types[end]].ids) for end, ids in named.items()}
    dangling = (numbers["src"] < 0) | (numbers["dst"] < 0)
    if count := int(dangling.sum()):
        row = int(dangling.argmax())
        end = "src" if numbers["src"][row] < 0 else "dst"
        found = (
            f"{count:,} of the {len(dangling):,} {key[1]!r} edges name{'s' * (count == 1)} an unknown node: "
            f"{named[end][row].as_py()!r} in {rows.file_of(row)} is not among the {types[end]!r} ids"
        )
        if config.dangling == "error":
            raise DataError(f"{found}; data.dangling=drop leaves such edges out")
        log.warning(f"{found}; dropped")
        numbers, data = ({name: values[~dangling] for name, values in d.items()} for d in (numbers, data))
    return Edges(*key, numbers["src"], numbers["dst"], data, rows.features)


def _look_up(named: pa.ChunkedArray, ids: pa.Array) -> np.ndarray:
    """Each id's row in the node table, or -1. The number 7 and the text "7" are the same id."""
    if named.type != ids.type:
        both = concatenate([pa.chunked_array([ids]), named])
        ids, named = both[: len(ids)], both[len(ids) :]
    return pc.index_in(named, ids).fill_null(-1).to_numpy()


def _with_reverses(edges: list[Edges]) -> list[Edges]:
    taken = {(e.src_type, e.name, e.dst_type) for e in edges}
    reverses = []
    for e in edges:
        name = f"rev_{e.name}"
        if (e.dst_type, name, e.src_type) in taken:
            raise DataError(f"the reverse of {e.name!r} would be {name!r}, which exists; set data.directed=true")
        reverses.append(
            replace(
                e,
                src_type=e.dst_type,
                name=name,
                dst_type=e.src_type,
                src=e.dst,
                dst=e.src,
                reverse_of=e.name,
            )
        )
    return edges + reverses
