"""Filters that are applied in the explicit eigenbasis of each small graph's L_sym."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from unified.graph.matrices import MAX_NODES, laplacians
from unified.graph.segments import Segments
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import glorot, perceptron
from unified.slots.propagation.base import Propagation
from unified.slots.registry import Count, filling

_TIE = 1e-9  # Eigenvalues that are closer than this are equal but for rounding.


class Eigenbasis(Propagation):
    """P_k = U diag(g_k) U^T, for the eigenvectors U of L_sym. A subclass gives the responses g."""

    linear = True
    global_support = True
    on_blocks = False

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.count = shape.channels

    def respond(self, frequencies: Tensor, segments: Segments) -> Tensor:
        """Maps the eigenvalues in float64, graph after graph, to g, [eigenvalues, channels]."""
        raise NotImplementedError

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        what = "a filter in the eigenbasis"
        segments = incoming.graph.small_graphs(MAX_NODES, what)
        sizes = segments.host_sizes.tolist()
        spectra = incoming.edges.cached(
            "spectra", lambda: [torch.linalg.eigh(block) for block in laplacians(incoming.graph, what)]
        )
        responses = self.respond(torch.cat([frequencies for frequencies, _ in spectra]), segments).double()
        bases = [vectors for _, vectors in spectra]
        transformed = _multiply_each([vectors.T for vectors in bases], values.double(), sizes)
        return _multiply_each(bases, responses[..., None] * transformed, sizes).to(values.dtype)


def _multiply_each(matrices: list[Tensor], x: Tensor, sizes: list[int]) -> Tensor:
    """Multiplies each graph's rows of `x` by its matrix."""
    products = [matrix @ rows for matrix, rows in zip(matrices, x.flatten(1).split(sizes), strict=True)]
    return torch.cat(products).unflatten(1, x.shape[1:])


@filling("propagation", "eigenbasis")
class Splines(Eigenbasis):
    """P_k = U diag(B_k(lambda)) U^T, for the eigenvectors U of L_sym and evenly spaced cubic B-splines B on [0, 2]."""

    def respond(self, frequencies: Tensor, segments: Segments) -> Tensor:
        # With fewer than four splines the knots stay at 0 and 2.
        away = (frequencies[:, None] * max(self.count - 3, 1) / 2 + 1 - torch.arange(self.count).to(frequencies)).abs()
        return ((2 - away).relu() ** 3 - 4 * (1 - away).relu() ** 3) / 6


@filling("propagation", "long_diffusion")
class LongDiffusion(Eigenbasis):
    """P_k = V diag(MLP_k(r^s, r^2s ...)) V^T, with a power for each channel, in steps of the `stride` s.

    r and V are the `top` eigenvalues of I - L_sym by magnitude, with any that tie, and their eigenvectors.
    """

    def __init__(self, shape: Shape, *, top: Count = 20, stride: Count = 5, hidden: Count = 32) -> None:
        super().__init__(shape)
        self.top = top
        self.stride = stride
        self.mlp = perceptron(self.count, hidden, self.count)

    def respond(self, frequencies: Tensor, segments: Segments) -> Tensor:
        values = 1 - frequencies
        magnitudes = values.abs()
        by_graph = magnitudes.split(segments.host_sizes.tolist())
        least = torch.cat([own.topk(min(self.top, len(own))).values[-1:].repeat(len(own)) for own in by_graph])
        powers = torch.stack([values ** (self.stride * (k + 1)) for k in range(self.count)], 1)
        dtype = next(self.mlp.parameters()).dtype
        return self.mlp(powers.to(dtype)) * (magnitudes >= least - _TIE)[:, None]


@filling("propagation", "spectral_transformer")
class SpectralTransformer(Eigenbasis):
    """P_k = U diag(g_k) U^T, where a pre-norm Transformer block over a graph's eigenvalues of L_sym gives g.

    It has a head for each channel, each of the width `head_width`. A token is a linear map of lambda and of sines and
    cosines of 100 lambda at falling rates.
    """

    def __init__(self, shape: Shape, *, head_width: Annotated[int, Field(ge=2, multiple_of=2)] = 16) -> None:
        super().__init__(shape)
        self.token_width = width = self.count * head_width
        self.embed = glorot(width + 1, width, bias=True)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.project = glorot(width, 3 * width, bias=True)
        self.out = glorot(width, width, bias=True)
        self.feed = perceptron(width, width, width, function="gelu")
        self.decode = glorot(width, self.count, bias=True)

    def respond(self, frequencies: Tensor, segments: Segments) -> Tensor:
        exponents = torch.arange(0, self.token_width, 2, dtype=frequencies.dtype, device=frequencies.device)
        angles = 100 * frequencies[:, None] / 10_000 ** (exponents / self.token_width)
        encoded = torch.cat([frequencies[:, None], angles.sin(), angles.cos()], 1)
        tokens = self.embed(encoded.to(self.embed.weight.dtype))
        tokens = tokens + self.out(self._attend(self.norms[0](tokens), segments))
        return self.decode(tokens + self.feed(self.norms[1](tokens)))

    def _attend(self, tokens: Tensor, segments: Segments) -> Tensor:
        projected = self.project(tokens).unflatten(1, (3, self.count, self.token_width // self.count))
        result = projected.new_zeros(len(tokens), self.token_width)
        for _, rows, real in segments.padded:
            query, key, value = projected[rows].permute(2, 0, 3, 1, 4)
            scores = (query @ key.mT / key.shape[-1] ** 0.5).masked_fill(~real[:, None, None], -torch.inf)
            attended = (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)
            result = result.index_put((rows[real],), attended[real].to(result.dtype))
        return result
