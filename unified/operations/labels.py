"""Known labels as inputs, as in UniMP (Shi et al., 2021)."""

import torch
from torch import Tensor, nn

from unified.ops.affine import linear


class LabelEmbedding(nn.Module):
    """Maps the labels that a model is shown to rows that are added to the features. An unknown label gives zeros.

    It starts at zero, so a model that starts from weights which never saw labels begins just where those ended.
    """

    def __init__(self, num_classes: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width, num_classes))

    def forward(self, labels: Tensor) -> Tensor:
        """`labels` is as `Graph.known_labels` has them."""
        if labels.ndim == 1:
            labels = labels[:, None] == torch.arange(self.weight.shape[1], device=labels.device)
        return linear(labels.to(self.weight.dtype), self.weight)
