"""The uniform draw and the relabelling of sampling/kernels.py as tensor operations, with the very same results."""

import torch
from torch import Tensor


def _shifted(z: Tensor, bits: int) -> Tensor:
    """Right, as if unsigned."""
    return z >> bits & (1 << 64 - bits) - 1


def _random_bits(key: int | Tensor, counters: Tensor) -> Tensor:
    """`partition.mixing.random_bits`, in signed numbers that wrap around."""
    z = key + (counters + 1) * (0x9E3779B97F4A7C15 - 2**64)
    z = (z ^ _shifted(z, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    z = (z ^ _shifted(z, 27)) * (0x94D049BB133111EB - 2**64)
    return z ^ _shifted(z, 31)


def _below(bounds: Tensor, streams: Tensor) -> Tensor:
    """Column k is each stream's draw k."""
    bits = _random_bits(streams[:, None], torch.arange(bounds.shape[1], device=bounds.device))
    return (_shifted(bits, 11).double() * 2.0**-53 * bounds).long()


def draw_edges(nodes: Tensor, spans: Tensor, fanout: int, key: int) -> tuple[Tensor, Tensor]:
    """How many edges each node takes from its span, and which."""
    degrees, streams = spans[:, 1:] - spans[:, :1], _random_bits(key, nodes)
    places = torch.arange(fanout, device=nodes.device)
    tops = degrees - fanout + places
    picks = _below(tops + 1, streams)
    for k in range(1, fanout):  # Floyd's algorithm
        picks[:, k] = torch.where((picks[:, :k] == picks[:, k : k + 1]).any(1), tops[:, k], picks[:, k])
    picks = torch.where(degrees <= fanout, places, picks)
    if (most := (fanout * fanout - 1) // 16) > fanout:  # Selection sampling, up to this degree
        rows = ((degrees > fanout) & (degrees <= most)).nonzero()[:, 0]
        left = degrees[rows] - torch.arange(most, device=nodes.device)
        draws, chosen, owed = _below(left, streams[rows]), left > 0, torch.full_like(rows, fanout)
        for k in range(most):
            chosen[:, k] &= draws[:, k] < owed
            owed -= chosen[:, k].long()
        picks[rows] = chosen.nonzero()[:, 1].view(len(rows), fanout)
    return degrees[:, 0].clamp(max=fanout), (spans[:, :1] + picks)[places < degrees]


def relabel(nodes: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct nodes in order of first appearance, and each entry's place among them."""
    distinct, inverse = nodes.unique(return_inverse=True)
    entries = torch.arange(len(nodes), device=nodes.device)
    first = torch.full_like(distinct, len(nodes)).scatter_reduce_(0, inverse, entries, "amin")[inverse]
    is_first = first == entries
    return nodes[is_first], (is_first.cumsum(0) - 1)[first]
