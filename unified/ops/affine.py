"""Matrix products, their sum with other terms and a bias, an activation and dropout: one pass over memory each way."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unified.ops.compiled import in_parallel
from unified.ops.cpu import dense
from unified.ops.cpu.processor import HAS_AVX2
from unified.ops.switches import planning, refuse_second_derivatives, requested_backend

Activation = Literal["none", "relu", "elu"]

ACTIVATIONS = {"none": dense.NONE, "relu": dense.RELU, "elu": dense.ELU}
_LEVELS = 1 << 16  # Each value gets 16 random bits, so the rate is rounded to a multiple of 1 / _LEVELS.
# Our products serve many rows, times weights that stay in the cache and fill a good part of a panel.
_MIN_ROWS = 256
_MIN_WORK = 1 << 22
_MAX_WEIGHTS = 1 << 20
_MIN_COLUMNS = 16
_FLOAT_BYTES = 4


class Product(NamedTuple):
    """The product x W^T, not yet computed. `x` is [rows, in_width], and `weight` is [width, in_width].

    If `x` is [rows, heads, in_width], each head has its own run of the weight's rows, and of the result's columns.
    """

    x: Tensor
    weight: Tensor

    def compute_in_torch(self) -> Tensor:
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
    """Computes dropout(function(sum of the products + sum of the addends + bias)).

    Args:
        products: Each gives [rows, width].
        addends: Each is [rows, width].
        bias: [width].
        function: The activation.
        rate: The probability of dropping a value. The mask follows torch's generator, and not the threads.

    Returns:
        [rows, width].
    """
    fused_products = [product for product in products if _is_worth_fusing(product)]
    addends = [*addends, *(product.compute_in_torch() for product in products if not _is_worth_fusing(product))]
    has_elementwise_work = (function != "none" or rate) and addends and addends[0].numel()
    if not ((fused_products or has_elementwise_work) and _can_fuse(*addends, bias)):
        terms = [*addends, *(product.compute_in_torch() for product in fused_products)]
        total = reduce(torch.add, terms if bias is None else [*terms, bias])
        activated = total if function == "none" else getattr(nn.functional, function)(total)
        return nn.functional.dropout(activated, rate)

    first_addend = addends[0] if addends else None  # The kernel takes two.
    second_addend = reduce(torch.add, addends[1:]) if len(addends) > 1 else None
    drop_below = min(round(rate * _LEVELS), _LEVELS - 1)
    factors = [factor for x, weight in fused_products for factor in (x[:, None] if x.ndim == 2 else x, weight)]
    return _Affine.apply(ACTIVATIONS[function], drop_below, bias, first_addend, second_addend, *factors)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes x W^T + bias as torch's `linear` does, whose library is slower on AMD's processors."""
    rows = x.flatten(0, -2) if x.ndim > 2 else x
    if x.ndim < 2 or not _is_worth_fusing(Product(rows, weight)):
        return nn.functional.linear(x, weight, bias)
    return affine([Product(rows, weight)], (), bias).unflatten(0, x.shape[:-1])


def by_head(x: Tensor, weights: Tensor) -> Tensor:
    """Multiplies [rows, heads, in_width] by each head's matrix, [heads, width, in_width], into [rows, heads, width]."""
    return affine([Product(x, weights.flatten(0, 1))]).unflatten(1, weights.shape[:2])


def dropout(x: Tensor, rate: float) -> Tensor:
    """Drops values as torch's `dropout` does in training, which on a CPU takes several times as long."""
    return affine((), [x.flatten(1)], rate=rate).view(x.shape) if rate else x


def _can_fuse(*tensors: Tensor | None) -> bool:
    """Whether our kernel may be used, and can read these tensors."""
    if not planning() or requested_backend() == "torch":
        return False
    return all(tensor is None or (tensor.is_cpu and tensor.dtype == torch.float32) for tensor in tensors)


def _is_worth_fusing(product: Product) -> bool:
    """Whether our kernel is faster than torch at this product."""
    if torch.compiler.is_exporting():  # Comparing the number of rows would tie the export to one side of the limit.
        return False
    num_rows = len(product.x)
    num_weights = product.weight.numel()
    if num_rows < _MIN_ROWS or num_rows * num_weights < _MIN_WORK or num_weights > _MAX_WEIGHTS:
        return False
    if torch.is_autocast_enabled("cpu"):
        return False
    columns_per_head = len(product.weight) // product.x.shape[1:-1].numel()
    return columns_per_head >= _MIN_COLUMNS and _can_fuse(*product) and HAS_AVX2


def _pack_panels(weights: Tensor) -> Tensor:
    """Rearranges [heads, depth, columns] as [heads, panels, depth, PANEL], the order in which the kernel reads."""
    padded = nn.functional.pad(weights, (0, -weights.shape[2] % dense.PANEL))
    return padded.unflatten(2, (-1, dense.PANEL)).transpose(1, 2).contiguous()


def _split_heads(x: Tensor, weight: Tensor) -> Tensor:
    return weight.detach().unflatten(0, (x.shape[1], -1))


def _describe_products(
    xs: Sequence[Tensor], panels: Sequence[Tensor], x_grads: Sequence[Tensor | None], width: int
) -> np.ndarray:
    """Returns a row of addresses and sizes for each head of each product, as `cpu.dense` describes."""
    rows = []
    for x, packed, x_grad in zip(xs, panels, x_grads, strict=True):
        _, heads, depth = x.shape
        columns = width // heads
        row_bytes = _FLOAT_BYTES * heads * depth
        for head in range(heads):
            head_offset = _FLOAT_BYTES * head * depth
            x_address = x.data_ptr() + head_offset
            panels_address = packed.data_ptr() + _FLOAT_BYTES * head * packed.stride(0)
            grad_address = 0 if x_grad is None else x_grad.data_ptr() + head_offset
            rows.append((x_address, row_bytes, depth, panels_address, head * columns, columns, grad_address))
    return np.array(rows, np.int64).reshape(-1, 7)


def _to_array(tensor: Tensor | None) -> np.ndarray:
    return np.empty((0, 0), np.float32) if tensor is None else tensor.detach().contiguous().numpy()


class _Affine(torch.autograd.Function):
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
        keep_scale = np.float32(_LEVELS / (_LEVELS - drop_below))
        ctx.epilogue = function, random_key, drop_below, keep_scale
        ctx.cost = 1 + width // 16 + sum(weight.numel() for weight in weights) // 512
        panels = [_pack_panels(_split_heads(x, weight).mT) for x, weight in zip(xs, weights, strict=True)]
        products = _describe_products(xs, panels, [None] * len(xs), width)
        terms = map(_to_array, (addend, other, bias))
        in_parallel(dense.forward, len(out), products, *terms, *ctx.epilogue, out.numpy(), cost=ctx.cost)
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
        width = grad.shape[1]

        x_grads = [torch.empty_like(x) if needed else None for x, needed in zip(xs, needs_grad[3::2], strict=True)]
        panels = [
            x if x_grad is None else _pack_panels(_split_heads(x, weight))  # Without a gradient, they are not read.
            for x, weight, x_grad in zip(xs, weights, x_grads, strict=True)
        ]
        changes_grad = function != dense.NONE or drop_below
        addend_grad = grad.new_empty(grad.shape) if changes_grad and any(needs_grad[1:3]) else None
        products = _describe_products(xs, panels, x_grads, width)
        arguments = products, _to_array(grad), _to_array(out), *ctx.epilogue, _to_array(addend_grad)
        partial_sums = in_parallel(dense.backward, len(grad), *arguments, cost=ctx.cost)

        sums = torch.from_numpy(reduce(np.add, partial_sums))
        bias_grad, *weight_grads = sums.split([width, *(weight.numel() for weight in weights)])
        addend_grad = grad if addend_grad is None else addend_grad
        grads: list[Tensor | None] = [bias_grad, addend_grad, addend_grad]
        for x, x_grad, weight_grad in zip(xs, x_grads, weight_grads, strict=True):
            grads += [x_grad, weight_grad.view(*x.shape[1:], -1).mT.flatten(0, 1)]
        return None, None, *(value if needed else None for value, needed in zip(grads, needs_grad, strict=True))
