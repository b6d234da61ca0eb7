"""The DGL backend. It uses only the public API that DGL 1.1 and 2.x share, so a CUDA build serves too."""

import dgl
import torch
from torch import Tensor

from unified.adjacency import Adjacency
from unified.ops.portable import scaled, zero_if_unheard
from unified.ops.rows import Rows, dense


def _block(edges: Adjacency) -> dgl.DGLGraph:
    def build() -> dgl.DGLGraph:
        in_order = torch.arange(len(edges.sources), device=edges.sources.device)  # Some kernels need explicit edge ids.
        structure = ("csc", (edges.offsets, edges.sources, in_order))
        return dgl.create_block(structure, edges.num_src, edges.num_dst, device=in_order.device)

    return edges.cached("dgl", build)


def aggregate(
    edges: Adjacency,
    x: Tensor | Rows,
    weight: Tensor | None,
    dst_scale: Tensor | None,
    src_scale: Tensor | None,
) -> Tensor:
    # Scaling rows is several times cheaper in DGL than weighting edges.
    x = scaled(dense(x), src_scale).contiguous()
    if weight is None:
        return scaled(dgl.ops.copy_u_sum(_block(edges), x), dst_scale)
    weight = weight.reshape(*weight.shape, *[1] * (x.ndim - weight.ndim)).contiguous()
    return scaled(dgl.ops.u_mul_e_sum(_block(edges), x, weight), dst_scale)


def edge_score(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    return dgl.ops.u_add_v(_block(edges), src.contiguous(), dst.contiguous())


def edge_softmax(edges: Adjacency, scores: Tensor) -> Tensor:
    return dgl.ops.edge_softmax(_block(edges), scores.contiguous())


def edge_dot(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    return dgl.ops.u_dot_v(_block(edges), src.contiguous(), dst.contiguous()).squeeze(2)


def maximum(edges: Adjacency, x: Tensor) -> Tensor:
    return zero_if_unheard(edges, dgl.ops.copy_u_max(_block(edges), x.contiguous()))
