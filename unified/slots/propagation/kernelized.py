"""Attention over all pairs of rows, in time linear in their number.

With a feature map f, P[i, j] is proportional to f(q_i) . f(k_j), so that only S = sum of f(k) v^T and z = sum of f(k)
are needed. Both go through `graph.population`, and so over graphs, ranks and chunks. Only their ratios are used, so a
sample of the keys can stand in for all.
"""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import AfterValidator, Field
from torch import Tensor, nn

from partition.mixing import fractions, random_key
from unified import ops
from unified.errors import LayerError
from unified.graph.indexing import upload
from unified.graph.segments import Segments
from unified.ops.affine import by_head
from unified.slots.filling import Destinations, IncomingEdges, Shape, at_least_float32
from unified.slots.maps import Heads
from unified.slots.propagation.base import Propagation, inverse
from unified.slots.propagation.feature_maps import FEATURE_MAPS, TINY, append_one
from unified.slots.propagation.fixed import normalized
from unified.slots.registry import Count, Length, filling

_NO_KEYS = -1e30  # the logarithm that stands for an empty sum


@filling("propagation", "kernelized")
class Kernelized(Propagation):
    """P[i, j] = f(q_i) . f(k_j), over its sum over all j of the graph, for the feature map `features`.

    A random map has `count` features, which are redrawn every `redraw` steps. `temperature` and `samples` go to any
    map that takes them.
    """

    hops = 0
    global_support = True
    step = 0
    projection: Tensor | None
    seed: Tensor

    def __init__(
        self,
        shape: Shape,
        *,
        features: Annotated[Any, AfterValidator(FEATURE_MAPS.check)] = "elu",
        count: Count = 64,
        redraw: Count | None = 1000,
        temperature: Length = 0.25,
        samples: Count = 3,
    ) -> None:
        super().__init__(shape)
        self.redraw = redraw
        self.query = Heads(shape.state, shape.channels, shape.message)
        self.key = Heads(shape.state, shape.channels, shape.message)
        self.feature_map = FEATURE_MAPS.build(features, shape.message, temperature=temperature, samples=samples)
        if self.feature_map.random or self.feature_map.gumbel_samples:
            self.register_buffer("seed", torch.randint(2**31, (), device="cpu"))
            self._read_seed()
            self.register_load_state_dict_post_hook(Kernelized._read_seed)
        projection = _draw_orthogonal(count, shape.message, self.host_seed) if self.feature_map.random else None
        self.register_buffer("projection", projection)

    def _read_seed(self, *_: Any) -> None:
        """Keeps a copy on the host, so that no step waits for a GPU to read the buffer."""
        self.host_seed = int(self.seed)

    def set_step(self, step: int) -> None:
        """The random features are a function of the step, so all ranks, and a resumed run, have the same."""
        self.step = step
        if self.projection is not None and self.redraw and step % self.redraw == 0:
            count, width = self.projection.shape
            drawn = _draw_orthogonal(count, width, self.host_seed + step // self.redraw)
            self.projection.copy_(upload(drawn, self.projection.device))

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        query = at_least_float32(self.query(incoming.dst))
        key = at_least_float32(self.key(incoming.dst))
        attend = self._attend_in_logarithms if self.feature_map.logarithmic else self._attend
        with torch.autocast(query.device.type, enabled=False):
            by_head_values = at_least_float32(values).expand(-1, query.shape[1], -1)
            return attend(incoming.destinations, query, key, by_head_values).to(values.dtype)

    def _features(self, x: Tensor) -> Tensor:
        return self.feature_map(x, self.projection)

    def _attend(self, destinations: Destinations, query: Tensor, key: Tensor, values: Tensor) -> Tensor:
        graph = destinations.graph
        segments = graph.segments(destinations.ntype)
        padded = append_one(values)  # The last column of each result is then the sum of its weights.

        def summarize(rows: slice) -> Tensor:
            features = self._features(key[rows])
            return segments.outer(append_one(features) if self.feature_map.adds_identity else features, padded[rows])

        sums = graph.population.total(self, destinations.ntype, summarize)
        if self.feature_map.adds_identity:  # The keys' feature 1 has made the last entry of the sums their count, n.
            means = sums[..., :-1, :] / sums[..., -1:, -1:].clamp(min=1)
            attended = padded + multiply_by_graph(segments, self._features(query), means.to(query))
        else:
            attended = multiply_by_graph(segments, self._features(query), sums.to(query))
        numerator, denominator = attended.split([values.shape[2], 1], -1)
        return numerator * denominator.clamp(min=TINY).reciprocal()

    def _attend_in_logarithms(self, destinations: Destinations, query: Tensor, key: Tensor, values: Tensor) -> Tensor:
        """Each feature's sums are kept relative to its largest key, so that nothing overflows or vanishes."""
        segments = destinations.graph.segments(destinations.ntype)
        query = self._features(query)
        key = self._features(key)
        samples = self.feature_map.gumbel_samples if self.training else 0
        if samples:  # Each sample is a head of its own.
            query, key, values = (x.repeat(1, samples, 1) for x in (query, key, values))
            noise = self._draw_exponentials(destinations, key[..., :1]).clamp(min=1e-20).log()
            key = key - noise / self.feature_map.temperature

        means, log_mass = pool_by_softmax(self, destinations, key, values)
        shares = (query + segments.spread(log_mass)).softmax(-1)
        return multiply_by_graph(segments, shares, means).unflatten(1, (max(samples, 1), -1)).mean(1)

    def _draw_exponentials(self, destinations: Destinations, like: Tensor) -> Tensor:
        """Draws one for each row and head. Where the rows' numbers are known, it is the same on any ranks."""
        numbers = destinations.graph.population.numbers
        if numbers is None:
            return torch.empty_like(like).exponential_()
        nodes = numbers.get(destinations.ntype, np.empty(0, np.int64))
        heads = like.shape[1]
        chances = fractions(random_key(self.host_seed, self.step), (nodes[:, None] * heads + np.arange(heads)).ravel())
        drawn = torch.ones_like(like)
        drawn[: len(nodes), :, 0] = -upload(torch.from_numpy(1 - chances), like.device).log().reshape(len(nodes), heads)
        return drawn


@filling("propagation", "kernelized_with_edges")
class KernelizedWithEdges(Kernelized):
    """P_k is that of `kernelized`, plus w_k D^-1/2 A D^-1/2, where w_k is `weight`, or starts there and is learned.

    Training adds the loss `edges`: `edge_loss` times the mean of -log(the attention to j) over a node's in-neighbours.
    """

    hops = 1
    divisible = True
    needs = frozenset({"source_degrees"})

    def __init__(
        self,
        shape: Shape,
        *,
        features: Annotated[Any, AfterValidator(FEATURE_MAPS.check)] = "elu",
        count: Count = 64,
        redraw: Count | None = 1000,
        temperature: Length = 0.25,
        samples: Count = 3,
        weight: float = 1.0,
        learn_weight: bool = False,
        edge_loss: Annotated[float, Field(ge=0)] = 0.0,
    ) -> None:
        super().__init__(shape, features=features, count=count, redraw=redraw, temperature=temperature, samples=samples)
        if edge_loss and not self.feature_map.logarithmic:
            raise LayerError("`edge_loss` needs a feature map that gives logarithms, such as `positive` or `gumbel`")
        self.edge_loss = edge_loss
        self.weight = nn.Parameter(torch.full((shape.channels, 1), weight)) if learn_weight else weight

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        attended = super().propagate(incoming, values[: len(incoming.destinations)])
        local = normalized(incoming.edges, values, self_loops=False).apply(incoming.edges, values)
        if self.edge_loss and self.training:
            incoming.destinations.add_loss("edges", self.edge_loss * self._measure_edge_loss(incoming))
        return attended + (self.weight * local).to(attended.dtype)

    def _measure_edge_loss(self, incoming: IncomingEdges) -> Tensor:
        """Returns each destination's loss, under the attention without any noise."""
        destinations = incoming.destinations
        edges = incoming.edges
        query = at_least_float32(self.query(incoming.dst))
        key = at_least_float32(self.key(incoming.src))
        with torch.autocast(query.device.type, enabled=False):
            query = self._features(query)
            key = self._features(key)
            own_keys = key[: len(query)]
            _, log_mass = pool_by_softmax((self, "edges"), destinations, own_keys, own_keys[..., :0])
            query_peak = query.detach().amax(2, keepdim=True)
            key_peak = key.detach().amax(2, keepdim=True)
            query = query - query_peak
            log_totals = (query + incoming.graph.segments(destinations.ntype).spread(log_mass)).logsumexp(2)
            products = ops.edge_dot(edges, (key - key_peak).exp(), query.exp()).clamp(min=1e-30)
            log_attention = products.log() + ops.edge_score(edges, key_peak[..., 0], -log_totals)
        # In a sampled batch a neighbour need not be among the keys, and its share could then grow without bound.
        surprise = -log_attention.clamp(max=0).mean(1, keepdim=True)
        return ops.aggregate(edges.by_edge, surprise, None, inverse(edges.sampled_in_degree, surprise))[:, 0]


def pool_by_softmax(name: Any, destinations: Destinations, scores: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Averages the values of each whole graph under a softmax, over its nodes, of each of some scores.

    Args:
        name: Tells this sum from the others of the layer.
        destinations: The nodes, which may be one rank's or one chunk's share of a graph.
        scores: [destinations, heads, count].
        values: [destinations, heads, width].

    Returns:
        The means, [graphs, heads, count, width], and the logarithms of the softmax's denominators.
    """
    segments = destinations.graph.segments(destinations.ntype)

    def summarize(rows: slice) -> Tensor:
        peak = segments.max(scores[rows].detach(), _NO_KEYS)
        sums = segments.outer((scores[rows] - segments.spread(peak)).exp(), append_one(values[rows]))
        return torch.cat([sums, peak[..., None]], -1)

    total = destinations.graph.population.total(name, destinations.ntype, summarize, _merge_peaked).to(scores)
    sums, mass, peak = total.tensor_split([-2, -1], -1)
    mass = mass.clamp(min=TINY)
    return sums / mass, (mass.log() + peak)[..., 0]


def _merge_peaked(summaries: Tensor) -> Tensor:
    """Merges sums that are each relative to the peak in their last column."""
    sums = summaries[..., :-1]
    peaks = summaries[..., -1:].detach()
    peak = peaks.amax(0)
    return torch.cat([(sums * (peaks - peak).exp()).sum(0), peak], -1)


def _draw_orthogonal(count: int, width: int, seed: int) -> Tensor:
    """Draws rows that are each standard normal, and orthogonal in blocks of `width`."""
    generator = torch.Generator().manual_seed(seed)
    normal = torch.randn(2, -(-count // width), width, width, generator=generator, device="cpu")
    q, r = torch.linalg.qr(normal[0])
    rows = (q * r.diagonal(dim1=1, dim2=2).sign()[:, None]).mT  # Without the signs, the directions are not uniform.
    return (rows * normal[1].norm(dim=2, keepdim=True)).flatten(0, 1)[:count].contiguous()


def multiply_by_graph(segments: Segments, left: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies each row of [rows, heads, m] by its own graph's matrices, of [graphs, heads, m, d]."""
    if segments.sizes is None:
        return by_head(left, matrices[0].mT)
    result = left.new_zeros(len(left) + 1, left.shape[1], matrices.shape[3])  # The last row takes the padding.
    for graphs, rows, real in segments.padded:
        products = torch.einsum("gnkm,gkmd->gnkd", left[rows], matrices[graphs])
        result = result.index_put((rows.masked_fill(~real, len(left)),), products)
    return result[:-1]
