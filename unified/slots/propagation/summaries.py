"""Attention to a few vectors that summarise the whole graph, in time linear in the number of nodes."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from unified.slots.filling import Destinations, IncomingEdges, Shape, at_least_float32
from unified.slots.maps import Heads, matrices
from unified.slots.norms import BatchNorm
from unified.slots.propagation.base import Propagation
from unified.slots.propagation.kernelized import multiply_by_graph, pool_by_softmax
from unified.slots.registry import Count, Rate, filling
from unified.slots.update.transformer import FeedForward


@filling("propagation", "induced_attention")
class InducedAttention(Propagation):
    """Each of `count` learned points attends to all the graph's messages, and then each node attends to the points.

    Between the two, the points pass through a `feed_forward` block of their own.
    """

    hops = 0
    global_support = True

    def __init__(self, shape: Shape, *, count: Count = 16) -> None:
        super().__init__(shape)
        size = (shape.channels, shape.message)
        width = shape.width
        self.points = matrices(count, width)
        self.point_query = Heads(width, *size)
        self.node_key = Heads(shape.state, *size)
        # Every rank computes the points, and dropout would make theirs differ.
        self.point_update = FeedForward(replace(shape, kept=width, mixed=math.prod(size), dropout=0.0))
        self.node_query = Heads(shape.state, *size)
        self.point_key = Heads(width, *size)
        self.point_value = Heads(width, *size)

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        destinations = incoming.destinations
        segments = incoming.graph.segments(destinations.ntype)
        scale = values.shape[2] ** -0.5
        scores = scale * torch.einsum("nkd,mkd->nkm", self.node_key(incoming.dst), self.point_query(self.points))
        by_head_values = at_least_float32(values).expand(-1, scores.shape[1], -1)
        with torch.autocast(values.device.type, enabled=False):
            means, _ = pool_by_softmax(self, destinations, at_least_float32(scores), by_head_values)
        points = self.point_update(self.points, means.transpose(1, 2).flatten(2).to(values.dtype), destinations)
        keys = self.point_key(points).permute(0, 2, 3, 1)
        attention = multiply_by_graph(segments, scale * self.node_query(incoming.dst), keys).softmax(2)
        point_values = self.point_value(points).transpose(1, 2)
        return multiply_by_graph(segments, attention.to(point_values.dtype), point_values)


@filling("propagation", "codebook_attention")
class CodebookAttention(Propagation):
    """A softmax over `count` centroids c of q_i . k(c) / sqrt(width) + log(the size of c's cluster).

    The centroids send the messages. They are those of k-means on the whitened states, kept up over the training steps
    as moving averages with this `decay`, and inference takes them as they are.
    """

    hops = 0
    offers = frozenset({"transformer_attention"})
    requires = {"message": "plain_map"}
    centroids: Tensor
    sizes: Tensor

    def __init__(self, shape: Shape, *, count: Count = 64, decay: Rate = 0.99) -> None:
        super().__init__(shape)
        self.decay = decay
        self.query = Heads(shape.state, shape.channels, shape.message, bias=True)
        self.key = Heads(shape.state, shape.channels, shape.message)
        self.whiten = BatchNorm(shape.state, affine=False)
        self.register_buffer("centroids", torch.randn(count, shape.state))
        self.register_buffer("sizes", torch.full((count,), 1e-3))

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        centroids = self.whiten.undo(self.centroids)
        query = self.query(incoming.dst) / math.sqrt(values.shape[2])
        scores = torch.einsum("nkd,mkd->nkm", query, self.key(centroids)) + self.sizes.log()
        sent = incoming.message.transform(centroids, incoming).expand(-1, query.shape[1], -1)
        if self.training:
            self._move_centroids(incoming.destinations)
        return torch.einsum("nkm,mkd->nkd", scores.softmax(2).to(sent.dtype), sent)

    @torch.no_grad()
    def _move_centroids(self, destinations: Destinations) -> None:
        """Takes one step of k-means, on the batch of all the ranks."""
        x = self.whiten(destinations.h.double(), destinations.graph, destinations.ntype)
        centroids = self.centroids.double()

        def summarize(rows: slice) -> Tensor:
            nearest = (centroids.square().sum(1) - 2 * x[rows] @ centroids.T).argmin(1)
            members = torch.arange(len(centroids), device=x.device)[:, None] == nearest
            return members.double() @ nn.functional.pad(x[rows], (0, 1), value=1)

        all_ranks = replace(destinations.graph.population, apart=False)
        sums, counts = all_ranks.total(self, destinations.ntype, summarize).tensor_split([-1], 1)
        sizes = self.sizes.double().lerp(counts[:, 0], 1 - self.decay).clamp(min=1e-20)
        self.centroids.copy_(centroids + (1 - self.decay) * (sums - counts * centroids) / sizes[:, None])
        self.sizes.copy_(sizes)
