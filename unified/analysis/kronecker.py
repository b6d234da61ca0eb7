"""The least number of channels that gives a linear additive layer's operator, sum over k of W_k^T (x) P_k."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from unified.errors import LayerError
from unified.graph import Graph
from unified.layer import UnifiedLayer
from unified.slots.filling import Destinations
from unified.slots.group import pick

_NEGLIGIBLE = 1e-10  # of the largest singular value, in float64


def obstacle(layer: UnifiedLayer) -> str | None:
    """Returns why the input of the layer's update is not the sum over k of P_k H W_k, or None if it is."""
    ego = pick(layer.ego, 0)
    update = pick(layer.update, 0)
    if layer.domain.lifts or len(layer.domain.schema.node_types) > 1:
        return "its rows are not the nodes of one type"
    for group in layer.groups():
        if not group.propagation.linear or group.propagation.mixes_columns:
            return "its propagation is not a matrix over the rows that is independent of the states"
        if not group.message.linear or group.message.per_edge:
            return "its message is not a linear map of the source's state"
    if layer.spec.update["before_mix"]:
        return "its channels are transformed before they are mixed"
    if not (layer.mix.linear and ego.linear):
        return f"its {'ego term' if layer.mix.linear else 'mix'} is not linear"
    return "its update does not add the ego term to the message" if ego.width and not update.adds_ego else None


class Reduced(nn.Module):
    """The same layer on this whole graph, with as few channels as there can be. It computes in float64.

    Its channel j has the matrix `weights[j]`, and the operator sum over k of `combination[j, k]` P_k. The layer's own
    P_k go group by group, and the last is I, if it keeps its own state.

    The operators are compared by what they do to random vectors, so neither they nor their products are formed.
    """

    combination: Tensor
    weights: Tensor

    def __init__(self, layer: UnifiedLayer, graph: Graph) -> None:
        super().__init__()
        if reason := obstacle(layer):
            raise LayerError(f"this layer is not linear and additive: {reason}")
        graph.require_whole("the Kronecker rank")
        self.layer = copy.deepcopy(layer).double().eval().requires_grad_(False)
        self.graph = graph
        self.keeps = pick(layer.ego, 0).width > 0 and not layer.reads_initial
        weights = self._matrices()
        self.channels = len(weights)
        """How many the layer has as it is written."""
        size = graph.num_dst[graph.ntype], self.channels
        probes = torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        images = self._propagated(probes).transpose(0, 1).flatten(1)
        sketch = torch.linalg.qr(images.T, mode="r").R @ weights.flatten(1) / self.channels**0.5
        _, values, directions = torch.linalg.svd(sketch, full_matrices=False)
        self.rank = int((values > _NEGLIGIBLE * values[0]).sum())
        self.register_buffer("weights", directions[: self.rank].unflatten(1, weights.shape[1:]))
        self.register_buffer("combination", directions[: self.rank] @ weights.flatten(1).T)

    def _destinations(self, h: Tensor, h0: Tensor | None = None) -> Destinations:
        ntype = self.graph.ntype
        return Destinations([self.graph] * self.layer.blocks, ntype, {ntype: h}, None if h0 is None else {ntype: h0})

    def _matrices(self) -> Tensor:
        """Returns [channels, in, out]: what the mix makes of each channel's messages alone, when the states are I."""
        layer = self.layer
        eye = torch.eye(self.layer.in_width, dtype=torch.float64)
        destinations = self._destinations(eye.new_zeros(self.graph.num_dst[self.graph.ntype], 0))
        groups = [*layer.groups()]
        by_channel = []
        silent = [[eye.new_zeros(len(eye), group.channels.count, group.message.width)] for group in groups]
        for index, group in enumerate(groups):
            for incoming in group.relations_into(destinations):
                sent = incoming.message.transform(eye, incoming)
                for alone in torch.eye(group.channels.count, dtype=torch.float64):
                    by_channel.append(
                        layer.mix([*silent[:index], [sent * alone[:, None]], *silent[index + 1 :]], destinations)
                    )
        identity_states = replace(
            destinations,
            graphs=[replace(self.graph, num_dst={destinations.ntype: len(eye)})],
            states={destinations.ntype: eye},
        )
        return torch.stack([*by_channel, *([pick(layer.ego, 0)(identity_states)] if self.keeps else [])])

    def _propagated(self, values: Tensor) -> Tensor:
        """Returns [rows, channels, width]: each P_k times the same values."""
        destinations = self._destinations(values)
        by_channel = []
        for group in self.layer.groups():
            for incoming in group.relations_into(destinations):
                operator = incoming.propagation
                runs = torch.cat([operator.scaled(run) for run in operator.runs(incoming, values[:, None])], 1)
                by_channel.append(runs.expand(-1, group.channels.count, -1))
        return torch.cat([*by_channel, *([values[:, None]] if self.keeps else [])], 1)

    def forward(self, h: Tensor, h0: Tensor | None = None) -> Any:
        ego = pick(self.layer.ego, 0)
        total = h.new_zeros(len(h), self.weights.shape[2], dtype=torch.float64)
        for shares, weight in zip(self.combination, self.weights, strict=True):
            total = total + torch.einsum("k,nkd->nd", shares, self._propagated(h.double() @ weight))
        initial = ego(self._destinations(h, h0 if h0 is None else h0.double())) if ego.reads_initial else None
        return pick(self.layer.update, 0)(initial, total)
