"""The one batch type."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sampling.neighbors.filters import EdgeFilter
from unified import Graph
from unified.ops.rows import Rows, dense


@dataclass
class Pairs:
    """A run of a rank's edge examples, between two node types. Ends are rows among the seeds of all the ranks."""

    relations: Tensor
    """Each one's place among the task's relations."""
    ends: Tensor
    """[2, examples]: the sources and the destinations."""
    negatives: list[Tensor] = field(default_factory=list)
    """For each end, the negatives to put in its place: [1, count] if the examples share them, or a row for each."""
    excluded: list[Any] = field(default_factory=list)
    """In scoring, for each end, a sparse [examples, count] matrix of the negatives that are in fact edges."""


@dataclass
class Batch:
    """One rank's share of a global batch, filled in by stages: plan, sample and fetch. Nodes go by their numbers."""

    examples: np.ndarray
    """The numbers of the nodes, edges or graphs, which are the same on any ranks."""
    seeds: dict[str, np.ndarray]
    """The nodes whose outputs are wanted, by type. They lead every block's rows."""
    targets: Tensor | None = None
    """For each example of a node task, its row among the seeds."""
    pairs: list[Pairs] = field(default_factory=list)
    seeds_per_rank: np.ndarray | None = None
    """In an edge task, how many seeds each rank has."""
    labels: Tensor | None = None
    example_features: Tensor | None = None
    """Those of the examples themselves, if they are edges or graphs."""
    feature_sums: Tensor | None = None
    """If asked for, the sums of the features of each graph's nodes."""
    weights: Tensor | None = None
    """Each example's weight in the loss: one over its chance of being in the batch, over the number of examples."""
    times: dict[str, np.ndarray] | None = None
    """The latest time that each seed may see. A node may then be a seed several times."""
    edge_filter: EdgeFilter = field(default_factory=EdgeFilter)

    blocks: list[Graph] = field(default_factory=list)
    """One for each hop, outermost first, or one batch of whole graphs."""
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    """The first block's sources, by type."""
    seed_rows: dict[str, Tensor] | None = None
    """In a batch of whole graphs, the seeds' rows."""
    features: dict[str, Tensor | Rows] = field(default_factory=dict)
    costs: dict[str, float] = field(default_factory=dict)
    """The seconds of `sampling` and of `exchange` that it took, and the `remote_rows` of features fetched."""
    device: torch.device = torch.device("cpu")  # noqa: RUF009  (immutable)

    def map_features(self, transform: Callable[[Tensor], Tensor]) -> "Batch":
        """Returns another view of the batch, with each node type's features [inputs, width] transformed."""
        return replace(self, features={ntype: transform(dense(rows)) for ntype, rows in self.features.items()})

    def to(self, device: torch.device) -> "Batch":
        return self if device == self.device else self.moved(lambda tensor: tensor.to(device), device)

    def moved(self, move: Callable[[Tensor], Tensor], device: torch.device) -> "Batch":
        """`move` takes a tensor to that device."""
        return replace(_moved(self, move), device=device)


def _moved(value: Any, move: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Batch | Pairs):
        return replace(value, **{f.name: _moved(getattr(value, f.name), move) for f in fields(value)})
    if isinstance(value, dict):
        return {key: _moved(entry, move) for key, entry in value.items()}
    if isinstance(value, list):  # A block that serves several hops is moved once.
        found = {key: _moved(entry, move) for key, entry in {id(entry): entry for entry in value}.items()}
        return [found[id(entry)] for entry in value]
    if isinstance(value, Graph):
        return value.moved(move)
    return move(dense(value)) if isinstance(value, Tensor | Rows) else value
