"""Corrupts a sampled batch, for tasks that learn without labels.

Each choice follows from a key and the nodes' numbers. So a node or an edge fares the same on every rank and at every
hop, as if the whole graph had been corrupted.
"""

from dataclasses import replace

import numpy as np
import torch

from partition.mixing import fractions, random_key
from sampling.batch import Batch
from sampling.data.shards import ShardedGraph
from sampling.data.times import LATEST, ordered_times
from sampling.distributed.channel import Channel
from sampling.kernels import random_integers
from sampling.spans import offsets_of, segment_sums
from unified import Adjacency, Graph
from unified.graph.bundle import Bundle

_DRAWS_OF_A_TIMED_DONOR = 8


def draw_donors(graph: ShardedGraph, batch: Batch, key: int, channel: Channel) -> dict[str, np.ndarray]:
    """Returns, for each of the batch's inputs, a random node of its type whose features it can take. Collective.

    If the seeds keep to their times, no donor is later than the latest seed of the global batch. A node whose draws
    are all too late is its own donor.
    """
    latest = None
    if batch.times is not None:
        latest = channel.max(max(int(times.max(initial=-LATEST)) for times in batch.times.values()))
    donors = {}
    for index, ntype in enumerate(graph.ntypes):
        schema = graph.manifest.node_type(ntype)
        nodes = batch.inputs[ntype]
        if latest is None or "time" not in schema.columns:
            donors[ntype] = random_integers(schema.count, random_key(key, index), nodes)
            continue
        donors[ntype] = nodes.copy()
        pending = np.arange(len(nodes))
        for attempt in range(_DRAWS_OF_A_TIMED_DONOR):
            drawn = random_integers(schema.count, random_key(key, index, attempt), nodes[pending])
            exists = ordered_times(graph, graph.read(graph.node_column(ntype, "time"), drawn, channel)) <= latest
            donors[ntype][pending[exists]] = drawn[exists]
            pending = pending[~exists]
    return donors


def drop_edges(graph: ShardedGraph, batch: Batch, rate: float, key: int) -> list[Graph]:
    """Returns the batch's blocks without a share of their edges. An edge and its reverse go together."""
    # The rows of every block lead those of the outermost one, which are the batch's inputs.
    nodes = {ntype: graph.type_offsets[ntype] + inputs for ntype, inputs in batch.inputs.items()}
    blocks = []
    for block in batch.blocks:
        if isinstance(bundle := block.relations, Bundle):
            src = np.concatenate([nodes[ntype][:count] for ntype, count in bundle.num_src.items()])
            dst = np.concatenate([nodes[ntype][:count] for ntype, count in bundle.num_dst.items()])
            edges = _drop(bundle.edges, src, dst[bundle.targets.cpu().numpy()], rate, key)
            first_edges = edges.offsets.cpu().numpy()[bundle.first_lists]
            blocks.append(replace(block, relations=replace(bundle, edges=edges, first_edges=first_edges)))
        else:
            relations = {
                relation: _drop(edges, nodes[relation[0]], nodes[relation[2]], rate, key)
                for relation, edges in block.relations.items()
            }
            blocks.append(replace(block, relations=relations))
    return blocks


def _drop(edges: Adjacency, src_nodes: np.ndarray, dst_nodes: np.ndarray, rate: float, key: int) -> Adjacency:
    """Drops a share of the edges, given the homogeneous node of each of their source and destination rows."""
    src = src_nodes[edges.sources.cpu().numpy()]
    dst = dst_nodes[edges.targets.cpu().numpy()]
    is_kept = fractions(key, np.minimum(src, dst) << 32 | np.maximum(src, dst)) >= rate
    return _keep_edges(edges, is_kept | (src == dst))


def _keep_edges(edges: Adjacency, is_kept: np.ndarray) -> Adjacency:
    """In whole graphs, degrees are those of what is left. In a block, a dropped edge counts as not sampled."""
    device = edges.sources.device
    kept = torch.from_numpy(np.flatnonzero(is_kept)).to(device)
    sources = edges.sources[kept]
    data = {name: values[kept] for name, values in edges.data.items()}
    if edges.inverse_probability is None:
        return Adjacency.of(sources, edges.targets[kept], edges.num_src, edges.num_dst, **data)
    num_sampled = edges.offsets.diff().cpu().numpy()
    num_kept = segment_sums(is_kept, num_sampled).astype(np.int64)
    correction = torch.from_numpy(num_sampled / num_kept.clip(min=1)).to(edges.inverse_probability)
    by_edge = edges.edge_inverse_probability
    return replace(
        edges,
        offsets=torch.from_numpy(offsets_of(num_kept)).to(device),
        sources=sources,
        data=data,
        inverse_probability=edges.inverse_probability * correction,
        edge_inverse_probability=None if by_edge is None else by_edge[kept],
    )
