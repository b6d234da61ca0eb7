"""Attention that is also trained to tell edges from pairs of nodes that have none."""

from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import leaky_relu, pad, softplus

from partition.mixing import fractions, random_key
from unified import ops
from unified.graph.indexing import gather_rows, upload
from unified.graph.losses import add_loss
from unified.ops.score import Score
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import matrices
from unified.slots.propagation.attention import Attending, projected
from unified.slots.propagation.base import inverse
from unified.slots.registry import Count, Rate, filling

_Weight = Annotated[float, Field(ge=0)]
_NO_NODE = 2.0  # Every node draws a number below 1.


@filling("propagation", "supervised_attention")
class SupervisedAttention(Attending):
    """The score is leaky_relu((a_k . m_j + b_k . m_i) sigmoid(m_i . m_j)), where m is the message.

    Training adds `loss_weight` times the cross-entropy with which the heads' mean of m_i . m_j tells a node's in-edges
    from its pairs with some `negatives`, which are random nodes of the batch. Those weigh `negative_ratio` as much.
    """

    edgewise = False

    def __init__(
        self,
        shape: Shape,
        *,
        loss_weight: _Weight = 1.0,
        negatives: Count = 32,
        negative_ratio: _Weight = 0.5,
        slope: float = 0.2,
        dropout: Rate = 0.0,
    ) -> None:
        super().__init__(shape, self_loops=True, dropout=dropout)
        self.loss_weight = loss_weight
        self.num_negatives = negatives
        self.negative_ratio = negative_ratio
        self.slope = slope
        self.depth = shape.depth
        self.step = 0
        self.src = matrices(shape.channels, shape.message)
        self.dst = matrices(shape.channels, shape.message)

    def set_step(self, step: int) -> None:
        self.step = step

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        edges = incoming.edges
        logits = ops.edge_dot(edges, values, values[: edges.num_dst])
        if self.training and self.loss_weight:
            self._add_edge_loss(incoming, values, logits.mean(1))
        src, dst = projected(values, torch.stack([self.src, self.dst])).chunk(2, 1)
        additive = ops.edge_score(edges, src, dst[: edges.num_dst])
        return Score(bias=leaky_relu(additive * logits.sigmoid(), self.slope))

    def _add_edge_loss(self, incoming: IncomingEdges, values: Tensor, logits: Tensor) -> None:
        edges = incoming.edges
        counted = incoming.graph.population.counted_rows(incoming.destinations.ntype)
        mean = inverse(edges.sampled_in_degree, logits)
        of_edges = ops.aggregate(edges.by_edge, softplus(-logits)[:, None], None, mean)[counted, 0]

        messages = values[: edges.num_dst][counted].flatten(1).double()
        draws, negative_draws, negatives = self._draw_negatives(incoming, messages)
        is_negative = (negative_draws != _NO_NODE) & (negative_draws != draws[:, None])
        losses = softplus(messages @ negatives.T / values.shape[1]) * is_negative
        of_negatives = losses.sum(1) / is_negative.sum(1).clamp(min=1)
        mean_loss = (of_edges + self.negative_ratio * of_negatives) / (1 + self.negative_ratio)
        add_loss("attention", self.loss_weight * mean_loss)

    def _draw_negatives(self, incoming: IncomingEdges, messages: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Every node draws a number, and those with the lowest over all the ranks are the negatives.

        Returns the draws of this rank's nodes, and the negatives' draws and messages.
        """
        ntype = incoming.destinations.ntype
        population = replace(incoming.graph.population, apart=False)
        numbers = np.arange(len(messages)) if population.numbers is None else population.numbers[ntype]
        host_draws = fractions(random_key(self.step, self.depth), numbers)
        draws = upload(torch.from_numpy(host_draws), messages.device)
        lowest = upload(torch.from_numpy(host_draws.argsort()[: self.num_negatives]), messages.device)
        candidates = gather_rows(torch.cat([draws[:, None], messages], 1), lowest)
        candidates = pad(candidates, (0, 0, 0, self.num_negatives - len(lowest)), value=_NO_NODE)

        def keep_lowest(by_rank: Tensor) -> Tensor:
            rows = by_rank.flatten(0, 1)
            return gather_rows(rows, rows[:, 0].argsort()[: self.num_negatives])

        chosen = population.combined(candidates, keep_lowest)
        return draws, chosen[:, 0], chosen[:, 1:]
