"""The graphs of DGL and torch-geometric as ours."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from unified.errors import LayerError
from unified.graph.adjacency import Adjacency
from unified.graph.core import NODE, PLAIN, Graph, RelationKey
from unified.graph.segments import Segments

_MARK = "unified:"


def as_graphs(given: Any, states: Any) -> list[Graph]:
    """Converts one graph, or a list of blocks, as `as_graph` does."""
    return [as_graph(graph, states) for graph in (given if isinstance(given, Sequence) else [given])]


def as_graph(given: Any, states: Any = None) -> Graph:
    """Converts another library's graph to a `Graph`.

    Edge data is read from `weight` and `feat` (`edge_weight` and `edge_attr`), and positions from `pos`.

    Args:
        given: A `Graph`, which is returned as it is; a DGLGraph or a DGL block; torch-geometric's `Data`, `Batch` or
            `HeteroData`; or an `edge_index`, or a mapping of relations to them.
        states: For an `edge_index`, the nodes' states, or a mapping of node types to them, which give their number.
    """
    if isinstance(given, Graph):
        return given
    if hasattr(given, "canonical_etypes"):
        return _from_dgl(given)
    if isinstance(given, Tensor) and states is not None:
        return Graph.from_edges(*_ends(given), len(states))
    if isinstance(given, Mapping) and isinstance(states, Mapping):
        counts = {ntype: len(rows) for ntype, rows in states.items() if isinstance(ntype, str)}
        relations = {key: Adjacency.of(*_ends(index), counts[key[0]], counts[key[2]]) for key, index in given.items()}
        return Graph.of(counts, relations)
    if hasattr(given, "edge_index_dict") and hasattr(given, "node_types"):
        return as_graph(given.edge_index_dict, {ntype: range(given[ntype].num_nodes) for ntype in given.node_types})
    if hasattr(given, "edge_index"):
        data = {"feat": given.edge_attr, "pos": given.pos, "batch": given.batch}
        return Graph.from_edges(*_ends(given.edge_index), given.num_nodes, given.edge_weight, **data)
    raise LayerError(f"a {type(given).__name__} is not a graph that a layer takes, or it came without its node states")


def _ends(index: Tensor) -> tuple[Tensor, Tensor]:
    if index.ndim != 2 or len(index) != 2 or index.is_floating_point():
        raise LayerError(
            f"an edge_index holds integers in the shape (2, edges), not {index.dtype} in {tuple(index.shape)}"
        )
    return index[0], index[1]


def mark_degrees(graph: Any) -> None:
    """Writes a whole DGLGraph's degrees into its node data, from where the blocks sampled from it inherit them.

    With them, normalisation is the whole graph's and sampled sums are unbiased.
    """
    for key, edges in zip(graph.canonical_etypes, _from_dgl(graph).relations.values(), strict=True):
        marks = torch.stack([edges.in_degree, edges.counts.to(edges.in_degree), edges.looped.to(edges.in_degree)], 1)
        graph.nodes[key[2]].data[_MARK + "/".join(key)] = marks


def _from_dgl(graph: Any) -> Graph:
    plain = len(graph.canonical_etypes) == len(graph.srctypes) == len(graph.dsttypes) == 1
    names = {ntype: NODE if plain else ntype for ntype in graph.srctypes}
    relations: dict[RelationKey, Adjacency] = {}
    for key in graph.canonical_etypes:
        data = {name: graph.edges[key].data.get(name) for name in ("weight", "feat")}
        data["weight"] = (
            None if data["weight"] is None else data["weight"].squeeze(tuple(range(1, data["weight"].ndim)))
        )
        src, dst = graph.edges(etype=key)
        edges = Adjacency.of(src, dst, graph.num_src_nodes(key[0]), graph.num_dst_nodes(key[2]), **data)
        marks = graph.srcnodes[key[2]].data.get(_MARK + "/".join(key)) if graph.is_block else None
        if marks is not None:
            inverse_probability = marks[: edges.num_dst, 1] / edges.offsets.diff().clamp(min=1)
            edges = replace(
                edges, in_degree=marks[:, 0], looped=marks[:, 2] > 0, inverse_probability=inverse_probability
            )
        elif graph.is_block:
            edges = replace(edges, inverse_probability=torch.ones_like(edges.in_degree))
        relations[PLAIN if plain else key] = edges
    batched = not graph.is_block and graph.batch_size > 1
    return Graph(
        {name: graph.num_src_nodes(ntype) for ntype, name in names.items()},
        {name: graph.num_dst_nodes(ntype) for ntype, name in names.items()},
        relations,
        pos=graph.srcdata.get("pos") if plain else None,
        batch={name: Segments(graph.batch_num_nodes(ntype).long()) for ntype, name in names.items()} if batched else {},
    )
