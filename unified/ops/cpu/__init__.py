"""Starts the compiled CPU kernels on tensors. `unified.ops.fused` has their gradients and says what each computes."""

import numpy as np
import torch
from torch import Tensor

from unified.graph.adjacency import Adjacency
from unified.ops.compiled import in_parallel
from unified.ops.cpu import attention, sparse
from unified.ops.cpu.lanes import lanes_for, round_down_to_lanes
from unified.ops.rows import Rows
from unified.ops.score import Score


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


def _optional_array(tensor: Tensor | None, like: Tensor, *row: int) -> np.ndarray:
    """Returns an optional tensor as an array. An absent one has no rows, and the dtype of `like`."""
    return _array(like.new_empty(0, *row) if tensor is None else tensor)


def _contiguous(x: Tensor | Rows) -> Tensor | Rows:
    return x if isinstance(x, Rows) else x.contiguous()


def _locate(x: Tensor | Rows | None) -> sparse.Located:
    """Returns where a contiguous tensor lies. The caller keeps it alive."""
    if x is None or isinstance(x, Rows):
        return 0 if x is None else x.addresses.ctypes.data, -1, 0
    _, heads, width = x.shape
    size = x.element_size()
    return x.data_ptr(), heads * width * size, width * size * (heads > 1)


def _over_edges(kernel: object, edges: Adjacency, *args: object, width: int, lanes: int, like: Tensor) -> None:
    """Runs a kernel over all destinations. `width` is a row's, and `lanes` that of the vectors that it needs."""
    offsets_array = _array(edges.offsets)
    in_parallel(kernel, offsets_array, offsets_array, *args, lanes_for(_array(like).dtype, lanes), cost=1 + width // 16)  # type: ignore[arg-type]


def sum_rows(
    edges: Adjacency,
    x: Tensor | Rows,
    weight: Tensor | None,
    scales: tuple[Tensor | None, ...],
    heads: int,
) -> Tensor:
    x = _contiguous(x)
    width = x.shape[-1]
    out = torch.empty(edges.num_dst, heads, width, dtype=x.dtype)
    factors = _optional_array(weight, out, heads), *(_optional_array(scale, out) for scale in scales)
    arguments = _array(edges.sources), _locate(x), *factors, out.numpy()
    _over_edges(sparse.aggregate, edges, *arguments, width=heads * width, lanes=round_down_to_lanes(width), like=out)
    return out


def dot(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    src = src.contiguous()
    dst = dst.contiguous()
    _, heads, width = dst.shape
    out = src.new_empty(len(edges.sources), heads)
    arguments = _array(edges.sources), _locate(src), _locate(dst), width, out.numpy()
    _over_edges(sparse.edge_dot, edges, *arguments, width=heads * width, lanes=width, like=out)
    return out


def add_ends(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    src = src.contiguous()
    dst = dst.contiguous()
    width = src.shape[2]
    out = src.new_empty(len(edges.sources), width)
    arguments = _array(edges.sources), _locate(src), _locate(dst), out.numpy()
    _over_edges(sparse.edge_sum, edges, *arguments, width=width, lanes=width, like=out)
    return out


def take(x: Tensor, order: Tensor) -> Tensor:
    rows = x.reshape(len(x), 1, x.shape[1:].numel()).contiguous()
    out = x.new_empty(len(order), *x.shape[1:])
    result = out.numpy().reshape(len(order), rows.shape[2])
    arguments = _array(order), _locate(rows), result, lanes_for(result.dtype, rows.shape[2])
    in_parallel(sparse.take, len(order), *arguments, cost=1 + rows.shape[2] // 16)
    return out


def attend(
    edges: Adjacency, score: Score, dropout_mask: Tensor | None, values: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    heads = score.heads
    width = values.shape[2]
    values = values.contiguous()
    src, dst = (end if end is None else end.contiguous() for end in (score.src, score.dst))
    out = values.new_empty(edges.num_dst, heads, width)
    probabilities = values.new_empty(len(edges.sources), heads)
    after_dropout = probabilities if dropout_mask is None else torch.empty_like(probabilities)
    form = attention.NO_ENDS if dst is None else attention.DOT if score.vectors is None else attention.ADDITIVE
    scoring = form, _locate(src), _locate(dst), _optional_array(score.vectors, out, 1 if dst is None else dst.shape[2])
    factors = score.slope, _optional_array(score.bias, out, heads), _optional_array(dropout_mask, out, heads)
    arguments = (
        _array(edges.sources),
        *scoring,
        *factors,
        _locate(values),
        probabilities.numpy(),
        after_dropout.numpy(),
        out.numpy(),
    )
    _over_edges(attention.attend, edges, *arguments, width=heads * width, lanes=round_down_to_lanes(width), like=out)
    return out, probabilities, after_dropout


def slopes(edges: Adjacency, src: Tensor, dst: Tensor, grad: Tensor, slope: float) -> Tensor:
    src = src.contiguous()
    dst = dst.contiguous()
    _, heads, width = dst.shape
    out = torch.empty_like(dst)
    arguments = _array(edges.sources), _locate(src), _locate(dst), _array(grad), slope, out.numpy()
    _over_edges(
        attention.slopes, edges, *arguments, width=heads * width, lanes=heads if width == 1 else width, like=out
    )
    return out


def softmax(edges: Adjacency, scores: Tensor) -> Tensor:
    out = scores.new_empty(scores.shape)
    heads = scores.shape[1]
    _over_edges(attention.softmax, edges, _array(scores), out.numpy(), width=heads, lanes=heads, like=out)
    return out


def softmax_backward(edges: Adjacency, probabilities: Tensor, grad: Tensor) -> Tensor:
    out = torch.empty_like(probabilities)
    heads = probabilities.shape[1]
    arguments = _array(probabilities), _array(grad), out.numpy()
    _over_edges(attention.softmax_backward, edges, *arguments, width=heads, lanes=heads, like=out)
    return out


def maximum(edges: Adjacency, x: Tensor) -> tuple[Tensor, np.ndarray]:
    out = x.new_empty(edges.num_dst, x.shape[1])
    offsets_array = _array(edges.offsets)
    argmax = np.empty(out.shape, np.int32)
    in_parallel(
        sparse.maximum,
        offsets_array,
        offsets_array,
        _array(edges.sources),
        _array(x),
        out.numpy(),
        argmax,
        cost=1 + x.shape[1] // 16,
    )
    return out, argmax


def maximum_backward(edges: Adjacency, argmax: np.ndarray, grad: Tensor) -> Tensor:
    out = grad.new_zeros(edges.num_src, grad.shape[1])
    in_parallel(sparse.maximum_backward, -(-grad.shape[1] // 32), argmax, _array(grad), out.numpy(), cost=len(grad))
    return out


def transpose(edges: Adjacency) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, sparse.transpose(_array(edges.offsets), _array(edges.sources), edges.num_src)))
