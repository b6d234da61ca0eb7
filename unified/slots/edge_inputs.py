"""What a filling reads of each edge: its features and, where edges have times, an encoding of its age."""

import torch
from torch import Tensor, nn

from unified.slots.filling import IncomingEdges, Shape, at_least_float32

_FREQUENCY_DECADES = 4  # Ages are measured against the training period, so the shortest wave is a small part of that.


class EdgeInputs(nn.Module):
    """Gives [e, cos(w t + b)] for an edge of the age t, with this many learned `frequencies` w (Xu et al., 2020).

    Where the graph has no ages, it gives e alone. An edge of a relation without times has zeros for the cosines.
    """

    def __init__(self, shape: Shape, frequencies: int) -> None:
        super().__init__()
        self.recency = shape.schema.edge_recency if frequencies else None
        self.width = shape.schema.edge_width
        if self.recency is not None:
            self.width += frequencies
            self.frequencies = nn.Parameter(torch.logspace(0, _FREQUENCY_DECADES, frequencies))
            self.phases = nn.Parameter(torch.zeros(frequencies))

    def forward(self, incoming: IncomingEdges) -> Tensor:
        features = incoming.edge_features()
        if self.recency is None:
            return features
        column, scale = self.recency
        recency = at_least_float32(incoming.edges.data["feat"][:, column, None])  # `features` may have been rounded.
        has_time = recency > 0
        ages = scale * (1 / torch.where(has_time, recency, 1) - 1)
        waves = has_time * (ages * self.frequencies + self.phases).cos()
        return torch.cat([features, waves.to(features.dtype)], 1)
