"""Matrix products, their sum with other terms and a bias, an activation and dropout: one pass over memory each way."""

from collections.abc import Sequence
from functools import cache, reduce
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from unified.ops.compiled import in_parallel
from unified.ops.cpu import dense
from unified.ops.switches import planning

Activation = Literal["none", "relu", "elu"]

ACTIVATIONS = {"none": dense.NONE, "relu": dense.RELU, "elu": dense.ELU}
_LEVELS = 1 << 16  # Each value gets 16 random bits, so the rate is rounded to a multiple of 1 / _LEVELS.
# Our products serve many rows, times weights that stay in the cache and fill a good part of a panel.
_LEAST_ROWS, _LEAST_WORK, _MOST_WEIGHTS, _LEAST_COLUMNS = 256, 1 << 22, 1 << 20, 16


class Product(NamedTuple):
    """x W^T. If x is [rows, heads, depth], each head has its own run of W's rows, and of the result's columns."""

    x: Tensor
    weight: Tensor

    def plainly(self) -> Tensor:
        if self.x.ndim == 2:
            return nn.functional.linear(self.x, self.weight)
        return torch.einsum("nkc,kdc->nkd", self.x, self.weight.unflatten(0, (self.x.shape[1], -1))).flatten(1)


def affine(
    products: Sequence[Product],
    addends: Sequence[Tensor] = (),
    bias: Tensor | None = None,
    function: Activation = "none",
    rate: float = 0.0,
) -> Tensor:
    """dropout(function(products + addends + bias)). The mask follows torch's generator, and not the threads."""
    own = [product for product in products if _suits(product)]
    addends = [*addends, *(product.plainly() for product in products if not _suits(product))]
    closes = (function != "none" or rate) and _plain(*addends, bias) and addends and addends[0].numel()
    if not (own or closes) or not _plain(*addends, bias):
        total = reduce(
            torch.add, [*addends, *(product.plainly() for product in own), *([] if bias is None else [bias])]
        )
        total = total if function == "none" else getattr(nn.functional, function)(total)
        return nn.functional.dropout(total, rate)
    addends = addends if len(addends) <= 2 else [addends[0], reduce(torch.add, addends[1:])]
    settings = ACTIVATIONS[function], min(round(rate * _LEVELS), _LEVELS - 1)
    factors = [t for x, weight in own for t in (x[:, None] if x.ndim == 2 else x, weight)]
    return _Affine.apply(*settings, bias, *addends, *[None] * (2 - len(addends)), *factors)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's, whose library on a CPU leaves AVX-512 unused on AMD's processors."""
    rows = x.flatten(0, -2) if x.ndim > 2 else x
    if x.ndim < 2 or not _suits(Product(rows, weight)):
        return nn.functional.linear(x, weight, bias)
    return affine([Product(rows, weight)], (), bias).unflatten(0, x.shape[:-1])


def by_head(x: Tensor, weights: Tensor) -> Tensor:
    """[rows, heads, in_width] times [heads, width, in_width]."""
    return affine([Product(x, weights.flatten(0, 1))]).unflatten(1, weights.shape[:2])


def dropout(x: Tensor, rate: float) -> Tensor:
    """On a CPU, torch takes several times as long to draw the mask."""
    return affine((), [x.flatten(1)], rate=rate).view(x.shape) if rate else x


@cache
def _has_wide_registers() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def _plain(*tensors: Tensor | None) -> bool:
    return planning() and all(t is None or (t.is_cpu and t.dtype == torch.float32) for t in tensors)


def _suits(product: Product) -> bool:
    rows, size = len(product.x), product.weight.numel()
    if rows < _LEAST_ROWS or rows * size < _LEAST_WORK or size > _MOST_WEIGHTS or torch.is_autocast_enabled("cpu"):
        return False
    columns = len(product.weight) // product.x.shape[1:-1].numel()
    return columns >= _LEAST_COLUMNS and _plain(*product) and _has_wide_registers()


def _panels(weights: Tensor) -> Tensor:
    """[heads, depth, columns] as [heads, panels, depth, PANEL]."""
    padded = nn.functional.pad(weights, (0, -weights.shape[2] % dense.PANEL))
    return padded.unflatten(2, (-1, dense.PANEL)).transpose(1, 2).contiguous()


def _split(x: Tensor, weight: Tensor) -> Tensor:
    return weight.detach().unflatten(0, (x.shape[1], -1))


def _table(xs: Sequence[Tensor], panels: Sequence[Tensor], grads: Sequence[Tensor | None], width: int) -> np.ndarray:
    rows = []
    for x, own, grad in zip(xs, panels, grads, strict=True):
        (_, heads, depth), columns = x.shape, width // x.shape[1]
        for k in range(heads):
            inputs = x.data_ptr() + 4 * k * depth, 4 * heads * depth, depth, own.data_ptr() + 4 * k * own.stride(0)
            rows.append((*inputs, k * columns, columns, 0 if grad is None else grad.data_ptr() + 4 * k * depth))
    return np.array(rows, np.int64).reshape(-1, 7)


def _array(tensor: Tensor | None) -> np.ndarray:
    return np.empty((0, 0), np.float32) if tensor is None else tensor.detach().contiguous().numpy()


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, function: int, dropped: int, bias: Tensor | None, addend: Any, other: Any, *factors: Tensor
    ) -> Tensor:
        xs, weights = [x.contiguous() for x in factors[::2]], factors[1::2]
        shapes = {t.shape for t in (addend, other) if t is not None}
        shapes |= {(len(x), len(weight)) for x, weight in zip(xs, weights, strict=True)}
        out = torch.empty(next(iter(shapes)), dtype=torch.float32)
        bias = out.new_zeros(out.shape[1]) if bias is None else bias
        fitting = all(x.shape[2] == w.shape[1] for x, w in zip(xs, weights, strict=True))
        if len(shapes) > 1 or not fitting or bias.shape != out.shape[1:]:  # The kernels do not check bounds.
            raise RuntimeError(
                f"these do not fit: {[t.shape for t in (addend, other, *factors, bias) if t is not None]}"
            )
        panels = [_panels(_split(x, weight).mT) for x, weight in zip(xs, weights, strict=True)]
        key = int(torch.randint(1 << 62, ())) if dropped else 0
        ctx.closing = function, key, dropped, np.float32(_LEVELS / (_LEVELS - dropped))
        ctx.cost = 1 + out.shape[1] // 16 + sum(weight.numel() for weight in weights) // 512
        given = _table(xs, panels, [None] * len(xs), out.shape[1]), *map(_array, (addend, other, bias))
        in_parallel(dense.forward, len(out), *given, *ctx.closing, out.numpy(), cost=ctx.cost)
        ctx.save_for_backward(None if function == dense.NONE else out, *xs, *weights)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (out, *factors), (_, _, *wanted), width = ctx.saved_tensors, ctx.needs_input_grad, grad.shape[1]
        xs, weights = factors[: len(factors) // 2], factors[len(factors) // 2 :]
        x_grads = [torch.empty_like(x) if needed else None for x, needed in zip(xs, wanted[3::2], strict=True)]
        panels = [x if g is None else _panels(_split(x, w)) for x, w, g in zip(xs, weights, x_grads, strict=True)]
        changed = ctx.closing[0] != dense.NONE or ctx.closing[2]
        passed = grad.new_empty(grad.shape) if changed and any(wanted[1:3]) else None
        given = _table(xs, panels, x_grads, width), _array(grad), _array(out), *ctx.closing, _array(passed)
        sums = torch.from_numpy(reduce(np.add, in_parallel(dense.backward, len(grad), *given, cost=ctx.cost)))
        of_bias, *of_weights = sums.split([width, *(weight.numel() for weight in weights)])
        found: list[Tensor | None] = [of_bias, *[grad if passed is None else passed] * 2]
        for x, x_grad, flat in zip(xs, x_grads, of_weights, strict=True):
            found += [x_grad, flat.view(*x.shape[1:], -1).mT.flatten(0, 1)]
        return None, None, *(own if needed else None for own, needed in zip(found, wanted, strict=True))
