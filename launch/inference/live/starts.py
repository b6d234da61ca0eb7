"""The learnable embeddings of new nodes, which no training has given them."""

from collections.abc import Mapping

import numpy as np
from scipy.sparse import csr_array

from launch.inference.live.work import MeteredEdgeSampler, WorkMeter
from sampling.data.column import Column
from sampling.data.extension import Additions
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.neighbors.draws import EdgeRequest


def start_from_neighbors(
    view: ShardedGraph, additions: Additions, ntype: str, inputs: Column, meter: WorkMeter
) -> np.ndarray:
    """Returns, for each new node of a type, a mean of the stored rows of `inputs`, or zeros if it has no neighbour.

    It is the mean over the node's stored neighbours. Each type's embeddings have a space of their own, so a neighbour
    of another type stands for the mean of its own in-neighbours of this type: a film for those who have watched it.
    """
    num_new = len(additions.ids[ntype])
    sums = np.zeros((num_new, *inputs.shape), np.float32)
    counts = np.zeros(num_new)
    for other_type, (rows, neighbors) in _list_stored_neighbors(view, additions, ntype).items():
        distinct, places = np.unique(neighbors, return_inverse=True)
        if other_type == ntype:
            values, has_value = inputs.take(distinct), np.ones(len(distinct))
        else:
            values, has_value = _average_in_neighbors(view, other_type, distinct, ntype, inputs, meter)
        incidence = csr_array((np.ones(len(rows), np.float32), (rows, places)), (num_new, len(distinct)))
        sums += incidence @ values
        counts += incidence @ has_value
    return sums / counts.clip(min=1).astype(np.float32)[:, None]


def _list_stored_neighbors(view: ShardedGraph, additions: Additions, ntype: str) -> Mapping[str, np.ndarray]:
    """Returns, by the type of the neighbours, [2, edges]: a new node's position among the new, and a stored node.

    Edges count both ways. A node that has a time leaves out those that arrive later.
    """
    manifest = view.manifest
    own_times = additions.nodes[ntype].get("time")
    pairs: dict[str, list[np.ndarray]] = {}
    for index, edges in additions.edges.items():
        relation = manifest.relations[index]
        directions = [(relation.dst_type, edges["dst"], relation.src_type, edges["src"])]
        if manifest.transpose_of(index) is None:
            directions.append((relation.src_type, edges["src"], relation.dst_type, edges["dst"]))
        for own_type, own, other_type, others in directions:
            if own_type != ntype:
                continue
            rows = own - manifest.node_type(ntype).count
            is_used = (rows >= 0) & (others < manifest.node_type(other_type).count)
            if own_times is not None and "time" in edges:
                is_used[is_used] = edges["time"][is_used] <= own_times[rows[is_used]]
            if own_times is not None and "time" in manifest.node_type(other_type).columns:
                is_used[is_used] = (
                    view.node_column(other_type, "time").take(others[is_used]) <= own_times[rows[is_used]]
                )
            pairs.setdefault(other_type, []).append(np.stack([rows, others])[:, is_used])
    return {other_type: np.hstack(found) for other_type, found in pairs.items()}


def _average_in_neighbors(
    view: ShardedGraph, ntype: str, nodes: np.ndarray, src_type: str, inputs: Column, meter: WorkMeter
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean row of each node's in-neighbours of one type, and whether it has any."""
    relations = [index for index in view.relations_into(ntype) if view.manifest.relations[index].src_type == src_type]
    draws = MeteredEdgeSampler(view, view.ranks.main, meter=meter).draw([EdgeRequest(i, nodes) for i in relations])
    rows = np.concatenate([EMPTY, *(np.arange(len(nodes)).repeat(np.diff(draw.offsets)) for draw in draws)])
    sources, places = np.unique(np.concatenate([EMPTY, *(draw.edges["src"] for draw in draws)]), return_inverse=True)
    degrees = np.bincount(rows, minlength=len(nodes))
    means = csr_array(((1 / degrees[rows]).astype(np.float32), (rows, places)), (len(nodes), len(sources)))
    return means @ inputs.take(sources).astype(np.float32), degrees > 0
