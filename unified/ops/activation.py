"""The sum of two terms and a bias, ReLU and dropout, in one pass over memory each way."""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor
from torch.autograd.function import once_differentiable

from unified.ops.compiled import in_parallel, random_bits

_LEVELS = 1 << 16  # Each value gets 16 random bits, so the rate is rounded to a multiple of 1 / _LEVELS.


def relu_dropout(x: Tensor, other: Tensor | None, bias: Tensor, rate: float) -> Tensor:
    """dropout(relu(x + other + bias)). The mask follows torch's generator, and not the number of threads."""
    if x.device.type != "cpu" or any(t is not None and t.dtype != torch.float32 for t in (x, other, bias)):
        return torch.nn.functional.dropout((x + bias if other is None else x + other + bias).relu(), rate)
    return _ReluDropout.apply(x, other, bias, min(round(rate * _LEVELS), _LEVELS - 1))


def dropout(x: Tensor, rate: float) -> Tensor:
    """Of a matrix. On a CPU, torch takes several times as long to draw the mask."""
    if not rate or x.device.type != "cpu" or x.dtype != torch.float32:
        return torch.nn.functional.dropout(x, rate)
    return x * relu_dropout(torch.ones_like(x), None, x.new_zeros(x.shape[1]), rate)


class _ReluDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor | None, bias: Tensor, dropped: int) -> Tensor:
        out = x.new_empty(x.shape)
        key = int(torch.randint(1 << 62, ())) if dropped else 0
        ctx.scale = np.float32(_LEVELS / (_LEVELS - dropped))
        terms = [t.detach().contiguous().numpy() for t in (x, x[:0] if other is None else other.expand_as(x), bias)]
        in_parallel(_forward, len(x), *terms, key, dropped, ctx.scale, out.numpy(), cost=1 + x.shape[1] // 16)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (out,) = ctx.saved_tensors
        passed = torch.empty_like(out)
        arrays = (grad.contiguous().numpy(), out.detach().numpy(), ctx.scale, passed.numpy())
        sums = in_parallel(_backward, len(out), *arrays, cost=1 + out.shape[1] // 16)
        return passed, passed if ctx.needs_input_grad[1] else None, torch.from_numpy(sum(sums)).float(), None


@njit(cache=True, nogil=True)
def _forward(
    first: int,
    last: int,
    x: np.ndarray,
    other: np.ndarray,
    bias: np.ndarray,
    key: int,
    dropped: int,
    scale: np.float32,
    out: np.ndarray,
) -> None:
    width, zero = x.shape[1], np.float32(0)
    words = np.zeros((width + 3) // 4, np.uint64)
    chances, threshold = words.view(np.uint16), np.uint16(dropped)
    zeros = np.zeros(width, np.float32)
    for i in range(first, last):
        if dropped:
            for word in range(len(words)):
                words[word] = random_bits(key, i * len(words) + word)
        left, right, result = x[i], other[i] if len(other) else zeros, out[i]
        for column in range(width):
            value = left[column] + right[column] + bias[column]
            # Written so that NaN passes through, as it does in torch.
            result[column] = (zero if value < zero else value) * (scale if chances[column] >= threshold else zero)


@njit(cache=True, nogil=True)
def _backward(
    first: int, last: int, grad: np.ndarray, out: np.ndarray, scale: np.float32, passed: np.ndarray
) -> np.ndarray:
    """A positive output was neither clipped nor dropped, so no mask is kept. Returns the bias's gradient."""
    width, zero = out.shape[1], np.float32(0)
    sums = np.zeros(width)
    for i in range(first, last):
        incoming, kept, result = grad[i], out[i], passed[i]
        for column in range(width):
            value = incoming[column] * (scale if kept[column] > zero else zero)
            result[column] = value
            sums[column] += value
    return sums
