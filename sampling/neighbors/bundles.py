"""Assembles a block whose relations are one `Bundle`. Its rows and edges are those that `BlockSampler` would give."""

from collections.abc import Mapping

import numpy as np
import torch

from sampling.data.shards import EMPTY, ShardedGraph
from sampling.kernels import relabel
from sampling.neighbors.bundled_draws import SampledLists
from sampling.spans import find_segment, offsets_of, stable_order
from unified import Adjacency
from unified.graph.bundle import Bundle

NODE_BITS = 0xFFFFFFFF
"""The mask that takes the node out of a copy."""


def join_types(graph: ShardedGraph, frontier: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns the nodes, or the copies, of all types in one array, under their homogeneous numbers."""
    offsets = np.array([graph.type_offsets[ntype] for ntype in frontier], np.int64)
    return np.concatenate([EMPTY, *frontier.values()]) + offsets.repeat([len(rows) for rows in frontier.values()])


def assemble_bundle(
    graph: ShardedGraph, num_dst: dict[str, int], destinations: np.ndarray, draw: SampledLists, distinct: bool
) -> tuple[Bundle, dict[str, np.ndarray]]:
    """Returns the bundle of a draw, and its sources by type, which start with the destinations.

    `destinations` is what `join_types` gave, and `num_dst` counts its rows, with the types in the store's order.
    """
    stack = graph.stack
    lists = draw.lists
    data = dict(draw.edges)
    contexts = destinations[lists["row"]] & ~NODE_BITS  # A source inherits the context of its destination.
    first_sources = stack.first_nodes[stack.src_types][lists["relation"]]
    senders = (contexts + first_sources).repeat(lists["taken"]) + data.pop("src")
    if distinct:
        nodes, rows = relabel(destinations, senders)
        rows = rows[len(destinations) :]
    else:
        nodes = np.concatenate([destinations, senders])
        rows = np.arange(len(destinations), len(nodes))
    sources, rows = _group_by_type(graph, nodes, rows, _list_source_types(graph, num_dst))

    num_src = {ntype: len(of_type) for ntype, of_type in sources.items()}
    offsets = offsets_of(lists["taken"])
    looped = lists["looped"] > 0 if "looped" in lists else np.zeros(len(offsets) - 1, bool)
    edges = Adjacency(
        offsets=torch.from_numpy(offsets),
        sources=torch.from_numpy(rows),
        num_src=len(nodes),
        in_degree=torch.from_numpy(lists.get("degree", lists["count"])),
        looped=torch.from_numpy(looped),
        inverse_probability=torch.from_numpy(lists["inverse_probability"]),
        totals=torch.from_numpy(lists["count"]),
        data={name: torch.from_numpy(values) for name, values in data.items()},
    )
    first_lists = np.searchsorted(lists["relation"], np.arange(len(stack.src_types) + 1))
    targets = torch.from_numpy(lists["row"])
    return Bundle(stack.table, num_src, num_dst, edges, targets, first_lists, offsets[first_lists]), sources


def _list_source_types(graph: ShardedGraph, num_dst: dict[str, int]) -> list[int]:
    """Returns the positions of the destinations' types, and of those that send to them."""
    stack = graph.stack
    is_listed = np.array([ntype in num_dst for ntype in graph.ntypes])
    is_listed[stack.src_types[is_listed[stack.dst_types]]] = True
    return np.flatnonzero(is_listed).tolist()


def _group_by_type(
    graph: ShardedGraph, nodes: np.ndarray, rows: np.ndarray, positions: list[int]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Splits homogeneous nodes among some types, keeping their order. Also returns where these `rows` have gone."""
    if len(graph.ntypes) == 1:
        return {graph.ntypes[0]: nodes}, rows
    first_nodes = graph.stack.first_nodes
    # Clipped, so that a damaged store's node stays out of range in some type.
    types = find_segment(first_nodes, nodes & NODE_BITS).clip(max=len(graph.ntypes) - 1)
    order = stable_order(types, len(graph.ntypes))
    new_rows = np.empty_like(order)
    new_rows[order] = np.arange(len(order))
    grouped = (nodes - first_nodes[types])[order]
    bounds = offsets_of(np.bincount(types, minlength=len(graph.ntypes))).tolist()
    return {graph.ntypes[at]: grouped[bounds[at] : bounds[at + 1]] for at in positions}, new_rows[rows]
