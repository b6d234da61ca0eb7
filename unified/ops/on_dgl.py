"""The DGL backend. It uses only the public API that DGL 1.1 and 2.x share, so a CUDA build serves too."""

from collections.abc import Callable, Sequence

import dgl
import torch
from torch import Tensor

from unified.graph.adjacency import Adjacency
from unified.ops.portable import add_self_loops, scaled, zero_without_in_edges
from unified.ops.rows import Rows, dense
from unified.ops.switches import refuse_second_derivatives


def _to_block(edges: Adjacency) -> dgl.DGLGraph:
    def build() -> dgl.DGLGraph:
        in_order = torch.arange(len(edges.sources), device=edges.sources.device)  # Some kernels need explicit edge ids.
        structure = ("csc", (edges.offsets, edges.sources, in_order))
        return dgl.create_block(structure, edges.num_src, edges.num_dst, device=in_order.device)

    return edges.cached("dgl", build)


def _run(operator: Callable[..., Tensor], edges: Adjacency, *inputs: Tensor) -> Tensor:
    """Calls one of `dgl.ops`. Some of their gradients are constants to autograd, so none may be differentiated."""
    out = operator(_to_block(edges), *(tensor.contiguous() for tensor in inputs))
    if out.requires_grad:
        out.register_hook(refuse_second_derivatives)
    return out


def aggregate(edges: Adjacency, x: Tensor | Rows, weight: Tensor | None, scales: Sequence[Tensor | None]) -> Tensor:
    dst_scale, src_scale, self_weight = scales
    x = dense(x)
    rows = scaled(x, src_scale)  # Scaling rows is several times cheaper in DGL than weighting edges.
    if weight is None:
        total = _run(dgl.ops.copy_u_sum, edges, rows)
    else:
        weight = weight.reshape(*weight.shape, *[1] * (x.ndim - weight.ndim))
        total = _run(dgl.ops.u_mul_e_sum, edges, rows, weight)
    return add_self_loops(scaled(total, dst_scale), x, self_weight)


def edge_score(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    return _run(dgl.ops.u_add_v, edges, src, dst)


def edge_softmax(edges: Adjacency, scores: Tensor) -> Tensor:
    return _run(dgl.ops.edge_softmax, edges, scores)


def edge_dot(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    return _run(dgl.ops.u_dot_v, edges, src, dst).squeeze(2)


def maximum(edges: Adjacency, x: Tensor) -> Tensor:
    return zero_without_in_edges(edges, _run(dgl.ops.copy_u_max, edges, x))
