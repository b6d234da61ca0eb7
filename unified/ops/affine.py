"""Matrix products, their sum with other terms and a bias, an activation and dropout: one pass over memory each way."""

from collections.abc import Sequence
from functools import reduce
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from unified.ops.cpu import dense
from unified.ops.cpu.affine import LEVELS, Affine
from unified.ops.cpu.processor import HAS_BFLOAT16, HOLDS_TILE
from unified.ops.switches import planning, requested_backend

Activation = Literal["none", "relu", "elu"]

ACTIVATIONS = {"none": dense.NONE, "relu": dense.RELU, "elu": dense.ELU}
# Our products serve many rows, times weights that stay in the cache and fill a good part of a panel.
_MIN_ROWS = 256
_MIN_WORK = 1 << 22
_MAX_WEIGHTS = 1 << 20
_MIN_COLUMNS = 16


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
    if not ((fused_products or has_elementwise_work) and can_fuse(*addends, bias)):
        terms = [*addends, *(product.compute_in_torch() for product in fused_products)]
        total = reduce(torch.add, terms if bias is None else [*terms, bias])
        activated = total if function == "none" else getattr(nn.functional, function)(total)
        return nn.functional.dropout(activated, rate)

    first_addend = addends[0] if addends else None  # The kernel takes two.
    second_addend = reduce(torch.add, addends[1:]) if len(addends) > 1 else None
    drop_below = min(round(rate * LEVELS), LEVELS - 1)
    factors = [factor for x, weight in fused_products for factor in (x[:, None] if x.ndim == 2 else x, weight)]
    return Affine.apply(ACTIVATIONS[function], drop_below, bias, first_addend, second_addend, *factors)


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


def can_fuse(*tensors: Tensor | None) -> bool:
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
    if HAS_BFLOAT16 and torch.is_autocast_enabled("cpu"):  # Without such instructions, float32 is faster.
        return False
    columns_per_head = len(product.weight) // product.x.shape[1:-1].numel()
    return columns_per_head >= _MIN_COLUMNS and can_fuse(*product) and HOLDS_TILE
