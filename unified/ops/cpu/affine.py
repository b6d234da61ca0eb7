"""Starts the kernels of `dense` on tensors. `unified.ops.affine` says what they compute, and chooses when they run."""

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unified.ops.compiled import in_parallel
from unified.ops.cpu import dense
from unified.ops.cpu.processor import HAS_AVX2, HAS_AVX512, PANEL
from unified.ops.cpu.tiles import NARROW_STRIP, WIDE_STRIP
from unified.ops.rows import allocate_aligned
from unified.ops.switches import refuse_second_derivatives

LEVELS = 1 << 16
"""Each value gets 16 random bits, so the rate of dropout is rounded to a multiple of 1 / LEVELS."""

_FLOAT_BYTES = 4
_SAMPLED_ROWS = 64
_MIN_SPARSE_ROWS = 4096  # With fewer, a job would not win back the time in which that kernel compiles.
_MAX_SPARSE_COST = 0.55 if HAS_AVX2 and not HAS_AVX512 else 0.0
"""Skipping a gradient's zeros pays if it leaves at most this share of the multiply-adds. It is measured for AVX2."""


class Affine(torch.autograd.Function):
    """`factors` alternates each product's x, as [rows, heads, depth], with its weight."""

    @staticmethod
    def forward(
        ctx: Any, function: int, drop_below: int, bias: Tensor | None, addend: Any, other: Any, *factors: Tensor
    ) -> Tensor:
        xs = [x.contiguous() for x in factors[::2]]
        weights = factors[1::2]
        shapes = {term.shape for term in (addend, other) if term is not None}
        shapes |= {(len(x), len(weight)) for x, weight in zip(xs, weights, strict=True)}
        out = torch.empty(next(iter(shapes)), dtype=torch.float32)
        width = out.shape[1]
        bias = out.new_zeros(width) if bias is None else bias
        depths_agree = all(x.shape[2] == weight.shape[1] for x, weight in zip(xs, weights, strict=True))
        if len(shapes) > 1 or not depths_agree or bias.shape != out.shape[1:]:  # The kernels do not check bounds.
            given = [tensor.shape for tensor in (addend, other, *factors, bias) if tensor is not None]
            raise RuntimeError(f"these do not fit: {given}")

        random_key = int(torch.randint(1 << 62, ())) if drop_below else 0
        ctx.epilogue = function, random_key, drop_below, np.float32(LEVELS / (LEVELS - drop_below))
        ctx.cost = 1 + width // 16 + sum(weight.numel() for weight in weights) // 512
        panels = [_pack_panels(_split_heads(x, weight).mT, PANEL) for x, weight in zip(xs, weights, strict=True)]
        products = _describe_products(xs, panels, [PANEL] * len(xs), width, [None] * len(xs), [0] * len(xs))
        terms = [None if term is None else term.contiguous() for term in (addend, other, bias)]

        def compute_rows(first: int, last: int) -> None:
            _run_kernel(dense.forward, first, last, width, products, ctx.epilogue, *terms, out)

        in_parallel(compute_rows, len(out), cost=ctx.cost)
        ctx.save_for_backward(None if function == dense.NONE else out, *xs, *weights)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        out, *factors = ctx.saved_tensors
        xs = factors[: len(factors) // 2]
        weights = factors[len(factors) // 2 :]
        needs_grad = ctx.needs_input_grad[2:]  # The bias, the two addends, and the factors.
        function, _, drop_below, _ = ctx.epilogue
        grad = grad.contiguous()
        width = grad.shape[1]

        skips_zeros = _is_worth_skipping_zeros(xs, out, drop_below)
        strips = [_choose_strip(x.shape[2]) if skips_zeros else PANEL for x in xs]
        sizes = [
            width * (_round_up(x.shape[2], strip) if skips_zeros else x.shape[2])
            for x, strip in zip(xs, strips, strict=True)
        ]
        x_grads = [torch.empty_like(x) if needed else None for x, needed in zip(xs, needs_grad[3::2], strict=True)]
        panels = [
            x if x_grad is None else _pack_panels(_split_heads(x, weight), strip)  # Only x's gradient reads them.
            for x, weight, x_grad, strip in zip(xs, weights, x_grads, strips, strict=True)
        ]
        products = _describe_products(xs, panels, strips, width, x_grads, sizes)
        changes_grad = function != dense.NONE or drop_below
        addend_grad = torch.empty_like(grad) if changes_grad and any(needs_grad[1:3]) else None

        def compute_rows(first: int, last: int) -> tuple[np.ndarray, np.ndarray]:
            kernel = dense.backward_sparse if skips_zeros else dense.backward
            sums = _allocate_zeros(8 * width).view(np.float64), _allocate_zeros(_FLOAT_BYTES * sum(sizes))
            outputs = grad if out is None else out
            matrices = grad, outputs, addend_grad, *map(torch.from_numpy, sums)
            _run_kernel(kernel, first, last, width, products, ctx.epilogue, *matrices)
            return sums

        by_task = zip(*in_parallel(compute_rows, len(grad), cost=ctx.cost), strict=True)
        bias_grad, weight_grads = (torch.from_numpy(reduce(operator.iadd, sums)) for sums in by_task)
        addend_grad = grad if addend_grad is None else addend_grad
        grads: list[Tensor | None] = [bias_grad.float(), addend_grad, addend_grad]
        for x, x_grad, strip, flat in zip(xs, x_grads, strips, weight_grads.split(sizes), strict=True):
            _, heads, depth = x.shape
            if skips_zeros:
                weight_grad = flat.view(heads, -1, width // heads, strip).transpose(1, 2).reshape(width, -1)[:, :depth]
            else:
                weight_grad = flat.view(heads, depth, -1).mT.flatten(0, 1)
            grads += [x_grad, weight_grad]
        return None, None, *(value if needed else None for value, needed in zip(grads, needs_grad, strict=True))


def _is_worth_skipping_zeros(xs: Sequence[Tensor], out: Tensor | None, drop_below: int) -> bool:
    """The gradient is zero where the result is, but for a coincidence. Without a function, `out` was not kept."""
    if not xs or len(xs[0]) < _MIN_SPARSE_ROWS:
        return False
    if out is None:
        share_kept = 1 - drop_below / LEVELS
    else:
        sample = out.detach().numpy()[:: 1 + len(out) // _SAMPLED_ROWS]
        share_kept = np.count_nonzero(sample) / sample.size
    depths = [x.shape[2] for x in xs]
    padded_depth = sum(_round_up(depth, _choose_strip(depth)) for depth in depths)
    return share_kept * padded_depth < _MAX_SPARSE_COST * sum(depths)


def _choose_strip(depth: int) -> int:
    return min((WIDE_STRIP, NARROW_STRIP), key=lambda strip: _round_up(depth, strip))


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _allocate_zeros(num_bytes: int) -> np.ndarray:
    """Returns float32 zeros that start on a cache line."""
    zeros = allocate_aligned(num_bytes).view(np.float32)
    zeros.fill(0)
    return zeros


def _run_kernel(
    kernel: Any, first: int, last: int, width: int, products: np.ndarray, epilogue: Any, *matrices: Tensor | None
) -> None:
    scratch = _allocate_zeros(dense.count_scratch(width))
    addresses = [0 if matrix is None else matrix.data_ptr() for matrix in matrices]
    kernel(first, last, scratch.ctypes.data, dense.find_block_stride(width), width, products, epilogue, *addresses)


def _pack_panels(weights: Tensor, panel: int) -> Tensor:
    """Rearranges [heads, depth, columns] as [heads, panels, depth, panel], the order in which the kernels read.

    NumPy copies them. After a copy by torch, its threads would spin on the cores that the kernel is about to need.
    """
    heads, depth, columns = weights.shape
    num_whole, rest = divmod(columns, panel)
    packed = _allocate_zeros(_FLOAT_BYTES * heads * depth * _round_up(columns, panel)).reshape(heads, -1, depth, panel)
    whole, partial = np.split(weights.numpy(), [columns - rest], 2)
    packed[:, :num_whole] = whole.reshape(heads, depth, num_whole, panel).transpose(0, 2, 1, 3)
    packed[:, -1, :, :rest] = partial
    return torch.from_numpy(packed)


def _split_heads(x: Tensor, weight: Tensor) -> Tensor:
    return weight.detach().unflatten(0, (x.shape[1], -1))


def _describe_products(
    xs: Sequence[Tensor],
    panels: Sequence[Tensor],
    panel_widths: Sequence[int],
    width: int,
    x_grads: Sequence[Tensor | None],
    weight_grad_sizes: Sequence[int],
) -> np.ndarray:
    """Returns a row of addresses and sizes for each head of each product, as `dense` describes."""
    rows = []
    weight_grad_starts = list(accumulate(weight_grad_sizes, initial=0))
    for index, (x, packed, x_grad) in enumerate(zip(xs, panels, x_grads, strict=True)):
        _, heads, depth = x.shape
        columns = width // heads
        for head in range(heads):
            head_offset = _FLOAT_BYTES * head * depth
            inputs = x.data_ptr() + head_offset, _FLOAT_BYTES * heads * depth, depth
            weights = packed.data_ptr() + _FLOAT_BYTES * head * packed.stride(0), panel_widths[index]
            grad_address = 0 if x_grad is None else x_grad.data_ptr() + head_offset
            weight_grad_offset = _FLOAT_BYTES * (weight_grad_starts[index] + head * weight_grad_sizes[index] // heads)
            rows.append((*inputs, *weights, head * columns, columns, grad_address, weight_grad_offset))
    return np.array(rows, np.int64).reshape(-1, 9)
