"""The uniform draw and the relabelling of sampling/kernels.py as tensor operations, with the very same results."""

import torch
from torch import Tensor


def _shift_right(z: Tensor, bits: int) -> Tensor:
    """Shifts int64 values to the right as if they were unsigned."""
    mask = (1 << (64 - bits)) - 1
    return (z >> bits) & mask


def _random_bits(key: int | Tensor, counters: Tensor) -> Tensor:
    """Computes `partition.mixing.random_bits`, in signed numbers that wrap around."""
    z = key + (counters + 1) * (0x9E3779B97F4A7C15 - 2**64)
    z = (z ^ _shift_right(z, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    z = (z ^ _shift_right(z, 27)) * (0x94D049BB133111EB - 2**64)
    return z ^ _shift_right(z, 31)


def _random_integers(bounds: Tensor, streams: Tensor) -> Tensor:
    """Returns [streams, draws] integers under the `bounds` of that shape. Column k is each stream's draw k."""
    bits = _random_bits(streams[:, None], torch.arange(bounds.shape[1], device=bounds.device))
    return (_shift_right(bits, 11).double() * 2.0**-53 * bounds).long()


def draw_edges(nodes: Tensor, spans: Tensor, fanout: int, key: int) -> tuple[Tensor, Tensor]:
    """Draws up to `fanout` edges from each node's span. Returns how many each node took, and the edges' numbers."""
    degrees = spans[:, 1:] - spans[:, :1]  # [nodes, 1]
    streams = _random_bits(key, nodes)
    slots = torch.arange(fanout, device=nodes.device)

    # Floyd's algorithm. `picks` is [nodes, fanout], and counts from the start of each node's span.
    tops = degrees - fanout + slots
    picks = _random_integers(tops + 1, streams)
    for k in range(1, fanout):
        is_taken = (picks[:, :k] == picks[:, k : k + 1]).any(1)
        picks[:, k] = torch.where(is_taken, tops[:, k], picks[:, k])
    picks = torch.where(degrees <= fanout, slots, picks)

    # Up to this degree the CPU uses selection sampling instead.
    max_degree = (fanout * fanout - 1) // 16
    if max_degree > fanout:
        rows = ((degrees > fanout) & (degrees <= max_degree)).nonzero()[:, 0]
        edges_left = degrees[rows] - torch.arange(max_degree, device=nodes.device)
        draws = _random_integers(edges_left, streams[rows])
        is_chosen = edges_left > 0
        num_needed = torch.full_like(rows, fanout)
        for k in range(max_degree):
            is_chosen[:, k] &= draws[:, k] < num_needed
            num_needed -= is_chosen[:, k].long()
        picks[rows] = is_chosen.nonzero()[:, 1].view(len(rows), fanout)
    return degrees[:, 0].clamp(max=fanout), (spans[:, :1] + picks)[slots < degrees]


def relabel(nodes: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the distinct nodes in order of first appearance, and each entry's index among them."""
    distinct, inverse = nodes.unique(return_inverse=True)
    entries = torch.arange(len(nodes), device=nodes.device)
    first = torch.full_like(distinct, len(nodes)).scatter_reduce_(0, inverse, entries, "amin")[inverse]
    is_first = first == entries
    return nodes[is_first], (is_first.cumsum(0) - 1)[first]
