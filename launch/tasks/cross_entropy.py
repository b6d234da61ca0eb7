"""The cross-entropy of many classes, whose logits are the largest tensor of a step."""

from typing import Any

import torch
from torch import Tensor, nn

from launch.tasks.budget import slice_rows
from unified.ops.rows import allocate_aligned

MANY_CLASSES = 256
"""Beyond this, a copy of a batch's logits is worth avoiding."""


def compute_cross_entropies(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns each row's -log softmax(logits)[label]."""
    if logits.shape[1] > MANY_CLASSES:
        return _CrossEntropy.apply(logits, labels)
    return nn.functional.cross_entropy(logits, labels, reduction="none")


class _CrossEntropy(torch.autograd.Function):
    """Holds the logits and their gradient. Torch's also holds the log-probabilities, and the gradient of those."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        ctx.save_for_backward(logits, labels)
        pieces = slice_rows(*logits.shape) if logits.device.type == "cpu" else [slice(None)]
        return torch.cat([nn.functional.cross_entropy(logits[rows], labels[rows], reduction="none") for rows in pieces])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, labels = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative needs them as they are.
            probabilities = logits.softmax(1).clone()
        else:
            probabilities = torch.softmax(logits, 1, out=_allocate_like(logits))
        return probabilities.mul_(grad[:, None]).scatter_add_(1, labels[:, None], -grad[:, None]), None


def _allocate_like(values: Tensor) -> Tensor:
    """glibc seldom reuses a large block that torch had it align, so the heap would grow by one in each early step."""
    if values.device.type != "cpu" or not values.numel():
        return torch.empty_like(values)
    return torch.from_numpy(allocate_aligned(values.nbytes)).view(values.dtype).view(values.shape)
