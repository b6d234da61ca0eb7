"""The cross-entropy of many classes, whose logits are the largest tensor of a step."""

from typing import Any

import torch
from torch import Tensor, nn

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
        return nn.functional.cross_entropy(logits, labels, reduction="none")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, labels = ctx.saved_tensors
        probabilities = logits.softmax(1)
        if torch.is_grad_enabled():  # A second derivative needs them as they are.
            probabilities = probabilities.clone()
        return probabilities.mul_(grad[:, None]).scatter_add_(1, labels[:, None], -grad[:, None]), None
