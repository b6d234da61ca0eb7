"""Attention over all pairs of rows, in time linear in their number.

With a feature map f, P[i, j] is proportional to f(q_i) . f(k_j), so that only S = sum of f(k) v^T and z = sum of f(k)
are needed. Both go through `Population`, and so over graphs, ranks and chunks. Only their ratios are used, so a sample
of the keys can stand in for all.
"""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from partition.mixing import fractions, random_key
from unified.graph.segments import Segments
from unified.ops.affine import by_head, linear
from unified.slots.filling import IncomingEdges, Shape, wide
from unified.slots.maps import Heads
from unified.slots.propagation.base import Propagation
from unified.slots.registry import Count, Length, filling

FeatureMap = Literal["elu", "sigmoid", "relu", "positive", "gumbel", "sgformer", "difformer"]

_TINY = 1e-6
_NO_KEYS = -1e30  # the logarithm that stands for an empty sum


@filling("propagation", "kernelized")
class Kernelized(Propagation):
    """P[i, j] = f(q_i) . f(k_j), over its sum over all j of the graph, for the feature map `features`.

    `elu` is elu + 1. `positive` is Performer's unbiased estimate of softmax from `count` orthogonal random features,
    redrawn every `redraw` steps; `relu` rectifies the same projections; `gumbel` is `positive` at a `temperature`, with
    Gumbel noise on the keys in training. With unit q and k, `difformer` is 1 + q . k, and `sgformer` is I + Q K^T / n.
    """

    hops, global_support, step = 0, True, 0
    projection: Tensor
    seed: Tensor

    def __init__(
        self,
        shape: Shape,
        *,
        features: FeatureMap = "elu",
        count: Count = 64,
        redraw: Count | None = 1000,
        temperature: Length = 0.25,
        samples: Count = 3,
    ) -> None:
        super().__init__(shape)
        self.features, self.redraw, self.samples = features, redraw, samples
        self.temperature = temperature if features == "gumbel" else 1.0
        self.query, self.key = (Heads(shape.state, shape.channels, shape.message) for _ in range(2))
        if features in ("relu", "positive", "gumbel"):
            self.register_buffer("seed", torch.randint(2**31, (), device="cpu"))
            self.register_buffer("projection", _orthogonal(count, shape.message, int(self.seed)))

    def set_step(self, step: int) -> None:
        """The features are a function of the step, so all ranks, and a resumed run, have the same."""
        self.step = step
        if hasattr(self, "projection") and self.redraw and step % self.redraw == 0:
            count, width = self.projection.shape
            self.projection.copy_(_orthogonal(count, width, int(self.seed) + step // self.redraw))

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        query, key = wide(self.query(incoming.dst)), wide(self.key(incoming.dst))
        with torch.autocast(query.device.type, enabled=False):
            attend = self._in_logarithms if self.features in ("positive", "gumbel") else self._directly
            return attend(incoming, query, key, wide(values).expand(-1, query.shape[1], -1)).to(values.dtype)

    def _map(self, x: Tensor) -> Tensor:
        if self.features in ("elu", "sigmoid"):
            return x.sigmoid() if self.features == "sigmoid" else torch.where(x > 0, x + 1, x.clamp(max=0).exp())
        if self.features == "relu":
            return linear(x, self.projection.to(x)).relu() + 1e-3
        return _with_one(_unit(x))

    def _directly(self, incoming: IncomingEdges, query: Tensor, key: Tensor, values: Tensor) -> Tensor:
        graph, ntype = incoming.graph, incoming.destinations.ntype
        segments, padded = graph.segments(ntype), _with_one(values)
        sums = graph.population.total(self, ntype, lambda rows: segments.outer(self._map(key[rows]), padded[rows]))
        if self.features == "sgformer":  # The last feature is 1, so its row of the sums ends in the count.
            heard = padded + _times(
                segments, _unit(query), (sums[..., :-1, :] / sums[..., -1:, -1:].clamp(min=1)).to(query)
            )
        else:
            heard = _times(segments, self._map(query), sums.to(query))
        heard, mass = heard.split([values.shape[2], 1], -1)
        return heard * mass.clamp(min=_TINY).reciprocal()

    def _logarithms(self, x: Tensor) -> Tensor:
        x = x * (x.shape[-1] ** -0.25 / math.sqrt(self.temperature))
        return linear(x, self.projection.to(x)) - x.square().sum(-1, keepdim=True) / 2

    def _exponentials(self, incoming: IncomingEdges, like: Tensor) -> Tensor:
        """One for each row and head."""
        if (numbers := incoming.graph.population.numbers) is None:
            return torch.empty_like(like).exponential_()
        own, heads, drawn = (
            numbers.get(incoming.destinations.ntype, np.empty(0, np.int64)),
            like.shape[1],
            torch.ones_like(like),
        )
        chances = fractions(random_key(int(self.seed), self.step), (own[:, None] * heads + np.arange(heads)).ravel())
        drawn[: len(own), :, 0] = -torch.from_numpy(1 - chances).log().reshape(len(own), heads)
        return drawn

    def _in_logarithms(self, incoming: IncomingEdges, query: Tensor, key: Tensor, values: Tensor) -> Tensor:
        """Each feature's sums are kept relative to its largest key, so that nothing overflows or vanishes."""
        graph, ntype, query, key = (
            incoming.graph,
            incoming.destinations.ntype,
            self._logarithms(query),
            self._logarithms(key),
        )
        segments, samples = graph.segments(ntype), self.samples if self.features == "gumbel" and self.training else 1
        if samples > 1 or (self.features == "gumbel" and self.training):  # Each sample is a head of its own.
            query, key, values = (x.repeat(1, samples, 1) for x in (query, key, values))
            key = key - self._exponentials(incoming, key[..., :1]).clamp(min=1e-20).log() / self.temperature

        def summarize(rows: slice) -> Tensor:
            peak = segments.max(key[rows].detach(), _NO_KEYS)
            sums = segments.outer((key[rows] - segments.spread(peak)).exp(), _with_one(values[rows]))
            return torch.cat([sums, peak[..., None]], -1)

        sums, mass, peak = graph.population.total(self, ntype, summarize, _merge).to(query).tensor_split([-2, -1], -1)
        mass = mass.clamp(min=_TINY)
        shares = (query + segments.spread((mass.log() + peak)[..., 0])).softmax(-1)
        return _times(segments, shares, sums / mass).unflatten(1, (samples, -1)).mean(1)


def _merge(summaries: Tensor) -> Tensor:
    sums, peaks = summaries[..., :-1], summaries[..., -1:].detach()
    peak = peaks.amax(0)
    return torch.cat([(sums * (peaks - peak).exp()).sum(0), peak], -1)


def _with_one(x: Tensor) -> Tensor:
    return torch.cat([x, x.new_ones(*x.shape[:-1], 1)], -1)


def _unit(x: Tensor) -> Tensor:
    """Zeros count as tiny, so that every row has a direction."""
    x = x.masked_fill(x == 0, _TINY)
    return x * x.square().sum(-1, keepdim=True).clamp(min=1e-24).rsqrt()


def _orthogonal(count: int, width: int, seed: int) -> Tensor:
    """Rows that are each standard normal, and orthogonal in blocks of `width`."""
    generator = torch.Generator().manual_seed(seed)
    normal = torch.randn(2, -(-count // width), width, width, generator=generator, device="cpu")
    q, r = torch.linalg.qr(normal[0])
    rows = (q * r.diagonal(dim1=1, dim2=2).sign()[:, None]).mT  # Without the signs, the directions are not uniform.
    return (rows * normal[1].norm(dim=2, keepdim=True)).flatten(0, 1)[:count].contiguous()


def _times(segments: Segments, left: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies each row of [rows, heads, m] by its own graph's matrices, of [graphs, heads, m, d]."""
    if segments.sizes is None:
        return by_head(left, matrices[0].mT)
    result = left.new_zeros(*left.shape[:2], matrices.shape[3])
    for graphs, rows, real in segments.padded:
        products = torch.einsum("gnkm,gkmd->gnkd", left[rows], matrices[graphs])
        result = result.index_put((rows[real],), products[real])
    return result
