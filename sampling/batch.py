"""The one batch type, and what a model may ask of it."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from unified import Graph
from unified.ops.rows import Rows, dense


@dataclass(frozen=True)
class Needs:
    in_place: bool = False
    """The outermost sources are only summed, so they may repeat, and their features are not copied."""
    source_degrees: bool = False
    positions: bool = False
    global_support: bool = False
    edge_data: tuple[str, ...] = ("weight",)
    """The edge columns to carry, of those that the store has."""


@dataclass
class Batch:
    """One rank's share of a global batch. Nodes go by their numbers in the store."""

    blocks: list[Graph]
    """One for each hop, outermost first. Each block's destinations are the next one's sources."""
    inputs: dict[str, np.ndarray]
    """The first block's sources, by node type."""
    seeds: dict[str, np.ndarray]
    """The last block's destinations. They are distinct, and lead every block's rows."""
    targets: dict[str, Tensor]
    """For each example, in the order given, its row among the seeds."""
    features: dict[str, Tensor | Rows] = field(default_factory=dict)
    labels: dict[str, Tensor] = field(default_factory=dict)
    size: int = 0
    """The number of examples over all ranks."""

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cpu":
            return self
        return replace(
            self,
            blocks=[block.to(device) for block in self.blocks],
            targets={name: rows.to(device) for name, rows in self.targets.items()},
            features={name: dense(rows).to(device) for name, rows in self.features.items()},
            labels={name: labels.to(device) for name, labels in self.labels.items()},
        )
