"""Random edges for Exphormer, which attends along them as well as along the graph's own."""

import numpy as np

from partition.errors import DataError
from partition.external.workspace import Workspace
from partition.graph import Edges, EdgeType, Graph
from partition.store.manifest import EXPANDER


def require_plain(graph: Graph) -> None:
    """Refuses to add an expander to a typed graph or to a set of graphs."""
    names = [relation.name for edges in graph.edges if not edges.is_reverse for relation in edges.relations]
    if graph.graphs or len(graph.nodes) > 1 or len(names) > 1 or EXPANDER in names:
        raise DataError("data.expander is for one graph with one node type and one relation")


def build_expander(work: Workspace, graph: Graph, cycles: int, seed: int) -> Edges:
    """Returns random cycles through all the nodes, both ways round. Each rank keeps a share of them.

    They depend on neither the parts nor the ranks.
    """
    ((ntype, nodes),) = graph.nodes.items()
    src = work.spill()
    dst = work.spill()
    rng = np.random.default_rng(seed)
    order = np.arange(nodes.count, dtype=np.int32)
    share = work.team.share(nodes.count)
    for _ in range(cycles):
        rng.shuffle(order)
        src.append(order[share.start : share.stop])
        dst.append(np.roll(order, 1)[share.start : share.stop])
    return Edges(src_type=ntype, dst_type=ntype, relations=[EdgeType(name=EXPANDER)], src=src, dst=dst, mirrored=True)
