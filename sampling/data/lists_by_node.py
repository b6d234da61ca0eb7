"""An index from each node to its neighbour lists, so that a node costs only the relations in which it has edges."""

from collections.abc import Iterator

import numpy as np

from partition.caching import compiled
from partition.errors import DataError
from sampling.data.scratch import shared_counters
from sampling.data.stack import RelationStack
from sampling.distributed.ranks import Ranks
from sampling.spans import expand_ranges, find_segment, offsets_of
from unified.ops.compiled import pointer

_LIST_BITS = 40  # An entry is `relation << 40 | stacked list`.


class ListsByNode:
    """Has the lists with any edges of the nodes of some parts. It serves every view that only hides or sorts edges.

    Nodes are given by their homogeneous numbers. Building it is collective, and a host's ranks share one copy.
    """

    def __init__(self, stack: RelationStack, has_part: np.ndarray, ranks: Ranks) -> None:
        """`has_part` flags the parts whose lists this host can read."""
        self._part_starts = stack.part_starts
        self._num_nodes = stack.first_nodes[-1]
        sizes = np.diff(stack.part_starts, append=self._num_nodes)
        self._has_part = np.tile(has_part, len(stack.first_nodes) - 1)
        first_rows = offsets_of(sizes * self._has_part)
        self._shifts = first_rows[:-1] - stack.part_starts
        """For each part of each type, what turns a node's number into its row here."""

        parts = stack.describe_parts(np.flatnonzero(has_part))
        shifts = self._shifts[parts.node_part] + stack.first_nodes[stack.dst_types[parts.relation]]
        # Counting starts two rows late, so that filling in the entries leaves each row with its own first entry.
        totals = shared_counters(ranks, 2 * (int(first_rows[-1]) + 2), np.int64).reshape(2, -1)
        if ranks.local_rank == 0:
            _visit_lists(*parts, shifts, totals[0], totals[1], totals[0, :0])
            np.cumsum(totals, 1, out=totals)
        ranks.main.barrier()
        self._entries = shared_counters(ranks, int(totals[0, -1]), np.int64)
        if ranks.local_rank == 0 and len(self._entries):
            _visit_lists(*parts, shifts, totals[0], totals[1], self._entries)
        ranks.main.barrier()
        self._lists_before = totals[0, :-1]
        self._edges_before = totals[1, 1:]

    def find(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns how many lists each node has, and their relations and stacked numbers, node after node."""
        firsts, counts = self._locate(nodes)
        return counts, *self._read(firsts, counts)

    def iterate(self, nodes: np.ndarray, max_lists: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the relations and the stacked numbers of the nodes' lists, about `max_lists` at a time."""
        firsts, counts = self._locate(nodes)
        cuts = 1 + np.flatnonzero(np.diff(counts.cumsum() // max_lists))
        yield from map(self._read, np.split(firsts, cuts), np.split(counts, cuts))

    def _locate(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each node's first entry, and how many it has."""
        parts = find_segment(self._part_starts, nodes)
        if len(nodes) and not (0 <= nodes.min() <= nodes.max() < self._num_nodes and self._has_part[parts].all()):
            raise DataError("the store is damaged: it refers to a node that it does not have")
        rows = nodes + self._shifts[parts]
        firsts = self._lists_before[rows]
        return firsts, self._lists_before[rows + 1] - firsts

    def _read(self, firsts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        entries = self._entries[expand_ranges(firsts, counts)]
        return entries >> _LIST_BITS, entries & (1 << _LIST_BITS) - 1

    def count_before(self, first: int, last: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns running totals of lists and of edges: one before each node of a range in one part, and one after."""
        shift = self._shifts[find_segment(self._part_starts, np.array(first))]
        rows = slice(first + shift, last + shift + 1)
        return self._lists_before[rows], self._edges_before[rows]


@compiled
def _visit_lists(
    relations: np.ndarray,
    node_parts: np.ndarray,
    first_lists: np.ndarray,
    num_lists: np.ndarray,
    first_nodes: np.ndarray,
    node_addresses: np.ndarray,
    span_addresses: np.ndarray,
    span_strides: np.ndarray,
    shifts: np.ndarray,
    list_totals: np.ndarray,
    edge_totals: np.ndarray,
    entries: np.ndarray,
) -> None:
    """Makes a pass of a counting sort: it counts each node's lists and edges or, given `entries`, fills those in.

    The first arguments are the fields of `StackedParts`.
    """
    like = np.empty(0, np.int32)
    for part in range(len(relations)):
        nodes = pointer(node_addresses[part], like)
        spans = pointer(span_addresses[part], list_totals)
        step = span_strides[part] // 8
        for i in range(num_lists[part]):
            num_edges = spans[i * step + 1] - spans[i * step]
            if not num_edges:
                continue
            row = shifts[part] + (nodes[i] if node_addresses[part] else first_nodes[part] + i)
            if len(entries):
                entries[list_totals[row + 1]] = relations[part] << _LIST_BITS | first_lists[part] + i
                list_totals[row + 1] += 1
            else:
                list_totals[row + 2] += 1
                edge_totals[row + 2] += num_edges
