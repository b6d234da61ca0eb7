"""Starts the compiled CPU kernels on tensors. `unified.ops.fused` has their gradients and says what each computes."""

import numpy as np
import torch
from torch import Tensor

from unified.ops.compiled import in_parallel
from unified.ops.cpu import attention, sparse
from unified.ops.cpu.lanes import lanes_for
from unified.ops.rows import Rows
from unified.ops.score import Score


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


def _factor(tensor: Tensor | None, like: Tensor, *row: int) -> np.ndarray:
    return _array(like.new_empty(0, *row) if tensor is None else tensor)


def _whole(x: Tensor | Rows) -> Tensor | Rows:
    return x if isinstance(x, Rows) else x.contiguous()


def _located(x: Tensor | Rows | None) -> sparse.Located:
    """Of a `_whole` one, which the caller keeps alive."""
    if x is None or isinstance(x, Rows):
        return 0 if x is None else x.addresses.ctypes.data, -1, 0
    (_, heads, width), size = x.shape, x.element_size()
    return x.data_ptr(), heads * width * size, width * size * (heads > 1)


def _over_edges(kernel: object, offsets: Tensor, *args: object, width: int, lanes: int, like: Tensor) -> None:
    runs = _array(offsets)
    in_parallel(kernel, runs, runs, *args, lanes_for(_array(like).dtype, lanes), cost=1 + width // 16)  # type: ignore[arg-type]


def sum_rows(
    offsets: Tensor,
    sources: Tensor,
    x: Tensor | Rows,
    weight: Tensor | None,
    scales: tuple[Tensor | None, ...],
    heads: int,
) -> Tensor:
    x, width = _whole(x), x.shape[-1]
    out = torch.empty(len(offsets) - 1, heads, width, dtype=x.dtype)
    factors = _factor(weight, out, heads), *(_factor(scale, out) for scale in scales)
    given = _array(sources), _located(x), *factors, out.numpy()
    _over_edges(sparse.aggregate, offsets, *given, width=heads * width, lanes=width, like=out)
    return out


def dot(offsets: Tensor, sources: Tensor, src: Tensor, dst: Tensor) -> Tensor:
    src, dst, (_, heads, width) = src.contiguous(), dst.contiguous(), dst.shape
    out = src.new_empty(len(sources), heads)
    given = _array(sources), _located(src), _located(dst), width, out.numpy()
    _over_edges(sparse.edge_dot, offsets, *given, width=heads * width, lanes=width, like=out)
    return out


def add_ends(offsets: Tensor, sources: Tensor, src: Tensor, dst: Tensor) -> Tensor:
    src, dst, width = src.contiguous(), dst.contiguous(), src.shape[2]
    out = src.new_empty(len(sources), width)
    given = _array(sources), _located(src), _located(dst), out.numpy()
    _over_edges(sparse.edge_sum, offsets, *given, width=width, lanes=width, like=out)
    return out


def take(x: Tensor, order: Tensor) -> Tensor:
    rows, out = x.reshape(len(x), 1, x.shape[1:].numel()).contiguous(), x.new_empty(len(order), *x.shape[1:])
    result = out.numpy().reshape(len(order), rows.shape[2])
    given = _array(order), _located(rows), result, lanes_for(result.dtype, rows.shape[2])
    in_parallel(sparse.take, len(order), *given, cost=1 + rows.shape[2] // 16)
    return out


def attend(
    offsets: Tensor, sources: Tensor, score: Score, kept: Tensor | None, values: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    heads, width, values = score.heads, values.shape[2], values.contiguous()
    src, dst = (end if end is None else end.contiguous() for end in (score.src, score.dst))
    out, shares = values.new_empty(len(offsets) - 1, heads, width), values.new_empty(len(sources), heads)
    weights = shares if kept is None else torch.empty_like(shares)
    form = attention.NO_ENDS if dst is None else attention.DOT if score.vectors is None else attention.ADDITIVE
    scoring = form, _located(src), _located(dst), _factor(score.vectors, out, 1 if dst is None else dst.shape[2])
    factors = score.slope, _factor(score.bias, out, heads), _factor(kept, out, heads)
    given = _array(sources), *scoring, *factors, _located(values), shares.numpy(), weights.numpy(), out.numpy()
    _over_edges(attention.attend, offsets, *given, width=heads * width, lanes=width, like=out)
    return out, shares, weights


def slopes(offsets: Tensor, sources: Tensor, src: Tensor, dst: Tensor, grad: Tensor, slope: float) -> Tensor:
    src, dst, (_, heads, width) = src.contiguous(), dst.contiguous(), dst.shape
    out = torch.empty_like(dst)
    given = _array(sources), _located(src), _located(dst), _array(grad), slope, out.numpy()
    _over_edges(attention.slopes, offsets, *given, width=heads * width, lanes=heads if width == 1 else width, like=out)
    return out


def softmax(offsets: Tensor, scores: Tensor) -> Tensor:
    out, heads = scores.new_empty(scores.shape), scores.shape[1]
    _over_edges(attention.softmax, offsets, _array(scores), out.numpy(), width=heads, lanes=heads, like=out)
    return out


def softmax_backward(offsets: Tensor, shares: Tensor, grad: Tensor) -> Tensor:
    out, heads = torch.empty_like(shares), shares.shape[1]
    given = _array(shares), _array(grad), out.numpy()
    _over_edges(attention.softmax_backward, offsets, *given, width=heads, lanes=heads, like=out)
    return out


def maximum(offsets: Tensor, sources: Tensor, x: Tensor) -> tuple[Tensor, np.ndarray]:
    out, runs = x.new_empty(len(offsets) - 1, x.shape[1]), _array(offsets)
    winners = np.empty(out.shape, np.int32)
    in_parallel(sparse.maximum, runs, runs, _array(sources), _array(x), out.numpy(), winners, cost=1 + x.shape[1] // 16)
    return out, winners


def maximum_backward(winners: np.ndarray, grad: Tensor, rows: int) -> Tensor:
    out = grad.new_zeros(rows, grad.shape[1])
    in_parallel(sparse.maximum_backward, -(-grad.shape[1] // 32), winners, _array(grad), out.numpy(), cost=len(grad))
    return out


def transpose(offsets: Tensor, sources: Tensor, num_src: int) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, sparse.transpose(_array(offsets), _array(sources), num_src)))
