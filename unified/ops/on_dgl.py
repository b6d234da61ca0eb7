"""The DGL backend. It uses only the public API that DGL 1.1 and 2.x share, so a CUDA build serves too."""

import dgl
import torch
from torch import Tensor

from unified.graph import Adjacency
from unified.ops.portable import scaled
from unified.ops.rows import Rows, dense


def _block(edges: Adjacency) -> dgl.DGLGraph:
    if "dgl" not in edges.derived:
        in_order = torch.arange(len(edges.sources), device=edges.sources.device)  # Some kernels need explicit edge ids.
        structure = ("csc", (edges.offsets, edges.sources, in_order))
        edges.derived["dgl"] = dgl.create_block(structure, edges.num_src, edges.num_dst, device=in_order.device)
    return edges.derived["dgl"]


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
