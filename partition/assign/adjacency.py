"""Joins all relations into the one undirected graph that is partitioned."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import numpy as np

from partition.assign.levels import Adjacency, count_occurrences, write_adjacency
from partition.assign.owners import share_nodes
from partition.caching import compiled
from partition.external.csc import EdgeEnds, EdgeKeys, EdgeList, sort_edges
from partition.external.spill import Spill
from partition.external.workspace import Workspace
from partition.graph import Edges, Graph


class SimpleGraph(Adjacency):
    """The input graph with no directions, loops or parallel edges."""

    in_degrees: Spill
    """How many edges the store will hold for each node."""


def build_simple_graph(work: Workspace, graph: Graph) -> SimpleGraph:
    """Returns this rank's share of the graph, whose nodes are numbered type after type. Collective.

    The order and the direction of the rows do not matter.
    """
    counts = [nodes.count for nodes in graph.nodes.values()]
    first_of_type = dict(zip(graph.nodes, accumulate([0, *counts]), strict=False))
    in_degrees = np.zeros(graph.num_nodes, np.int64)
    is_mirrored = any(edges.mirrored for edges in graph.edges)
    for edges in [] if is_mirrored else graph.edges:
        for span in work.spans(len(edges.dst), 4):
            count_occurrences(edges.dst.read(*span), in_degrees[first_of_type[edges.dst_type] :])

    def read_ends(edges: Edges, first: int, last: int) -> list[EdgeEnds]:
        src = edges.src.read(first, last)
        dst = edges.dst.read(first, last)
        src += first_of_type[edges.src_type]
        dst += first_of_type[edges.dst_type]
        return [EdgeEnds(src, dst), EdgeEnds(dst, src)]

    # The edges' data decides which rows pair off, and so the degrees.
    tables = [
        EdgeList(len(edges.src), partial(read_ends, edges), edges.columns if is_mirrored else {}, mirrored=True)
        for edges in graph.edges
        if not edges.is_reverse
    ]
    keys = EdgeKeys(graph.num_nodes, graph.num_nodes)
    shares = share_nodes(work.team, graph.num_nodes, keys.shift)

    def simplify_chunks() -> Iterator[tuple[np.ndarray, ...]]:
        for _, chunk in sort_edges(work, "sorting edges", tables, keys, shares):
            if is_mirrored:
                count_occurrences(chunk.lists, in_degrees)
            num_kept = _drop_loops_and_repeats(chunk.lists, chunk.src)
            yield chunk.lists[:num_kept], chunk.src[:num_kept], np.empty(0, np.float32)

    adjacency = write_adjacency(work, graph.num_nodes, simplify_chunks())
    return SimpleGraph(**dict(adjacency), in_degrees=work.spill().append(work.team.reduce(np.add, in_degrees)))


@compiled
def _drop_loops_and_repeats(nodes: np.ndarray, neighbours: np.ndarray) -> int:
    """Moves to the front the edges that are neither loops nor repeats, and returns their number."""
    num_kept = 0
    for edge in range(len(nodes)):
        node = nodes[edge]
        neighbour = neighbours[edge]
        if node != neighbour and not (
            num_kept and nodes[num_kept - 1] == node and neighbours[num_kept - 1] == neighbour
        ):
            nodes[num_kept] = node
            neighbours[num_kept] = neighbour
            num_kept += 1
    return num_kept
