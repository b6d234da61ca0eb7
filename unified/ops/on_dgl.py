"""The DGL backend. It uses only the public API that DGL 1.1 and 2.x share, so a CUDA build serves too."""

from collections.abc import Sequence

import dgl
import torch
from torch import Tensor

from unified.graph.adjacency import Adjacency
from unified.ops.portable import scaled, with_own, zero_if_unheard
from unified.ops.rows import Rows, dense


def _block(edges: Adjacency) -> dgl.DGLGraph:
    def build() -> dgl.DGLGraph:
        in_order = torch.arange(len(edges.sources), device=edges.sources.device)  # Some kernels need explicit edge ids.
        structure = ("csc", (edges.offsets, edges.sources, in_order))
        return dgl.create_block(structure, edges.num_src, edges.num_dst, device=in_order.device)

    return edges.cached("dgl", build)


def aggregate(edges: Adjacency, x: Tensor | Rows, weight: Tensor | None, scales: Sequence[Tensor | None]) -> Tensor:
    x, (dst_scale, src_scale, own) = dense(x), scales
    sent = scaled(x, src_scale).contiguous()  # Scaling rows is several times cheaper in DGL than weighting edges.
    if weight is None:
        total = dgl.ops.copy_u_sum(_block(edges), sent)
    else:
        weight = weight.reshape(*weight.shape, *[1] * (x.ndim - weight.ndim)).contiguous()
        total = dgl.ops.u_mul_e_sum(_block(edges), sent, weight)
    return with_own(scaled(total, dst_scale), x, own)


def edge_score(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    return dgl.ops.u_add_v(_block(edges), src.contiguous(), dst.contiguous())


def edge_softmax(edges: Adjacency, scores: Tensor) -> Tensor:
    return dgl.ops.edge_softmax(_block(edges), scores.contiguous())


def edge_dot(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    return dgl.ops.u_dot_v(_block(edges), src.contiguous(), dst.contiguous()).squeeze(2)


def maximum(edges: Adjacency, x: Tensor) -> Tensor:
    return zero_if_unheard(edges, dgl.ops.copy_u_max(_block(edges), x.contiguous()))
