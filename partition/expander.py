"""Random edges for Exphormer, which attends along them as well as along the graph's own."""

import numpy as np

from partition.errors import DataError
from partition.external.workspace import Workspace
from partition.graph import Edges, Graph
from partition.store.manifest import EXPANDER


def require_plain(graph: Graph) -> None:
    names = [edges.name for edges in graph.edges if not edges.reverse_of]
    if graph.graphs or len(graph.nodes) > 1 or len(names) > 1 or EXPANDER in names:
        raise DataError("data.expander is for one graph with one node type and one relation")


def expander(work: Workspace, graph: Graph, cycles: int, seed: int) -> Edges:
    """Random cycles through all the nodes, both ways round. They do not depend on the parts."""
    ((kind, nodes),), src, dst = graph.nodes.items(), work.spill(), work.spill()
    rng, order = np.random.default_rng(seed), np.arange(len(nodes), dtype=np.int32)
    for _ in range(cycles):
        rng.shuffle(order)
        src.append(order)
        dst.append(np.roll(order, 1))
    return Edges(src_type=kind, name=EXPANDER, dst_type=kind, src=src, dst=dst, mirrored=True)
