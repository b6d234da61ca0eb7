"""What a model's layers do to a signal on a whole graph: how much they smooth it, and how far they carry it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import shortest_path
from torch import Tensor

from unified.graph import EXPANDER, Graph
from unified.model import Model

_MOST_VALUES = 1 << 24  # at once


def _ends(graph: Graph) -> tuple[Tensor, ...]:
    """Of all edges but loops and an expander's, with the nodes of all types numbered through."""
    firsts = dict(zip(graph.num_dst, np.cumsum([0, *graph.num_dst.values()]).tolist(), strict=False))
    given = {key: edges for key, edges in graph.relations.items() if key[1] != EXPANDER}
    ends = torch.cat([torch.stack([firsts[s] + e.sources, firsts[d] + e.targets]) for (s, _, d), e in given.items()], 1)
    return ends[:, ends[0] != ends[1]].unbind()


def dirichlet_energy(h: Tensor, src: Tensor, dst: Tensor) -> float:
    """Of the rows at unit length, for each edge: half their squared distance.

    It is 0 when neighbours point one way, whatever factors of scale or degree they carry.
    """
    unit = torch.nn.functional.normalize(h.double(), eps=1e-300)
    runs = (ends.split(1 + _MOST_VALUES // h.shape[1]) for ends in (src, dst))
    return sum(float((unit[j] - unit[i]).square().sum()) for j, i in zip(*runs, strict=True)) / max(2 * len(src), 1)


def effective_rank(h: Tensor) -> float:
    """The exponential of the entropy of the singular values' shares (Roy and Vetterli, 2007). 0 for zeros.

    Of a large matrix, such as wide features, evenly spaced rows stand for all.
    """
    values = torch.linalg.svdvals(h[:: 1 + h.numel() // _MOST_VALUES].double())
    return float(torch.special.entr(values / values.sum()).sum().exp()) if values.any() else 0.0


@torch.no_grad()
def smoothness(model: Model, graph: Graph, features: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """Returns the Dirichlet energy and the effective rank of H0, and of each layer's result."""
    states = model.compute_states([graph], features)
    lifted = states[0].graph
    src, dst = _ends(graph)
    measures = []
    for depth, state in enumerate(states):
        lowered = model.domain.lower(lifted, model.unpooled(state, lifted))
        rows = torch.cat([lowered[ntype] for ntype in graph.num_dst])
        energy = dirichlet_energy(rows, src, dst)
        measures.append({"layer": depth, "dirichlet_energy": energy, "effective_rank": effective_rank(rows)})
    return measures


def sensitivity(model: Model, graph: Graph, features: Mapping[str, Tensor], probes: int) -> list[dict[str, Any]]:
    """How much the embeddings of some random nodes depend on the features at each distance from them.

    A node's part is the length of the gradient, in its features, of a random direction of the embedding.
    """
    inputs = {k: x.detach().requires_grad_() for k, x in features.items()}
    generator = torch.Generator().manual_seed(0)
    embedded = model.node_embeddings(model.compute_states([graph], inputs))
    out = torch.cat([embedded[ntype] for ntype in graph.num_dst])
    src, dst = _ends(graph)
    backwards = csr_array((np.ones(len(src)), (dst, src)), (len(out),) * 2)
    distances = []
    lengths = []
    directed = "out_edges" not in model.needs
    for node in torch.randperm(len(out), generator=generator)[:probes].tolist():
        probe = out[node] @ torch.randn(out.shape[1], generator=generator).to(out)
        grads = torch.autograd.grad(
            probe, [inputs[k] for k in graph.num_dst], retain_graph=True, materialize_grads=True
        )
        distance = shortest_path(backwards, directed=directed, unweighted=True, indices=node)
        distances.append(distance[np.isfinite(distance)].astype(np.int64))
        lengths.append(torch.cat([grad.double().norm(dim=1) for grad in grads]).numpy()[np.isfinite(distance)])
    counts, sums = (np.bincount(np.concatenate(distances), weights) for weights in (None, np.concatenate(lengths)))
    return [
        {"distance": d, "nodes": int(counts[d]), "sensitivity": sums[d] / counts[d], "share": sums[d] / sums.sum()}
        for d in range(len(np.trim_zeros(sums, "b")))
    ]
