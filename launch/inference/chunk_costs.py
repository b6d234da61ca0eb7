"""Estimates of the bytes that a layer holds for each node, edge and neighbour list of a chunk."""

from typing import NamedTuple

from unified import UnifiedLayer

_FEATURE_MAP_BYTES = 6144  # a node's random features, with their temporaries, at the default sizes
_WALK_TEMPORARIES = 8  # how many rows of float64 an edge has at once, in a sum over walks
_ROW_BYTES = 32  # a node's offset and degrees in one more relation
_EDGE_BYTES = 96  # an edge's numbers, while it is drawn and its source is looked up


class ChunkCosts(NamedTuple):
    node: int
    edge: int
    list: int
    """In a bundle, for each relation in which a node has edges."""


def estimate_chunk_costs(layer: UnifiedLayer, in_place: bool, num_relations: int, is_bundled: bool) -> ChunkCosts:
    """`in_place` says that no source is copied, and `num_relations` how many lead into the chunk's node type."""
    groups = list(layer.groups())
    state_bytes = 4 * layer.in_width
    message_bytes = 4 * sum(group.channels.count * group.message.width for group in groups)
    node_bytes = (4 + 2 * layer.hops) * state_bytes + 8 * message_bytes + 16 * layer.width
    if layer.global_support:
        node_bytes += 4 * message_bytes + _FEATURE_MAP_BYTES
    node_bytes += 4 * message_bytes * sum(len(group.channels.paths) for group in groups)
    if not is_bundled:
        is_apart = any(group.channels.by_relation and group.keeps_relations_apart for group in groups)
        node_bytes += (num_relations - 1) * (_ROW_BYTES + is_apart * message_bytes) if num_relations else 0
    edge_bytes = _EDGE_BYTES
    if not in_place:
        edge_bytes += 2 * (state_bytes + message_bytes)
        if any(group.message.per_edge for group in groups):
            edge_bytes += 4 * message_bytes
    return ChunkCosts(node_bytes, edge_bytes, 2 * (state_bytes + message_bytes) if is_bundled else 0)


def estimate_walk_edge_bytes(layer: UnifiedLayer) -> int:
    """Returns what an edge costs, if the layer's two hops can be taken a piece at a time. Otherwise 0."""
    groups = [group for group in layer.groups() if group.propagation.hops]
    if not all(group.propagation.sums_walks for group in groups):
        return 0
    columns = sum(group.channels.count * (group.message.width + 2) for group in groups)
    return 256 + 8 * layer.in_width + 8 * _WALK_TEMPORARIES * columns
