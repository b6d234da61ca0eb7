"""Sends requests about nodes to the ranks that can answer them, and brings the answers back."""

from collections.abc import Callable, Sequence

import numpy as np

from sampling.distributed.channel import Channel, Parcel
from sampling.spans import expand_ranges, offsets_of

NeighborLists = tuple[np.ndarray, dict[str, np.ndarray], dict[str, np.ndarray]]
"""Some nodes' in-edges: CSR offsets, the columns with a row for each edge, and those with a row for each node."""


class _GroupedByPeer:
    """The order that groups some nodes by their peer, which is the rank that answers for them."""

    def __init__(self, peers: np.ndarray, num_ranks: int) -> None:
        self.order = np.argsort(peers.astype(np.uint16), kind="stable")
        self.send_counts = np.bincount(peers, minlength=num_ranks)
        self.places = np.empty_like(self.order)
        """Where each node's answer will be in a reply, so that `reply[places]` is in the order of the nodes."""
        self.places[self.order] = np.arange(len(self.order))


class Route(_GroupedByPeer):
    """A round trip that brings one row for each node. Building it, and every method, is collective.

    Each rank answers for the nodes that it was `asked`: `route.reply(column.take(route.asked))[route.places]`.
    """

    def __init__(self, nodes: np.ndarray, peers: np.ndarray, channel: Channel) -> None:
        super().__init__(peers, channel.size)
        self._channel = channel
        self._receive_counts = channel.exchange_counts(self.send_counts)
        self.asked = self.send(nodes)
        """The nodes that this rank must answer for."""

    def send(self, values: np.ndarray) -> np.ndarray:
        """Sends a row for each of this rank's nodes to its peer. Returns a row for each node in `asked`."""
        return self._channel.exchange(values[self.order], self.send_counts, self._receive_counts)

    def reply(self, answers: np.ndarray) -> np.ndarray:
        """Sends back a row for each node in `asked`. Returns the answers to this rank's nodes, grouped by peer."""
        return self._channel.exchange(answers, self._receive_counts, self.send_counts)


def request_neighbor_lists(
    requests: Sequence[tuple[np.ndarray, np.ndarray]],
    answer: Callable[[int, np.ndarray], NeighborLists],
    channel: Channel,
) -> list[NeighborLists]:
    """Makes one round trip for several requests whose answers have any number of rows for a node. Collective.

    A request is a row for each of some nodes, and each one's peer. A peer calls `answer` with the request's index and
    the rows that came to it. The result has the lists of each request, in the order of its nodes.
    """
    routes = [_GroupedByPeer(peers, channel.size) for _, peers in requests]
    outgoing = [(rows[route.order], route.send_counts) for (rows, _), route in zip(requests, routes, strict=True)]
    incoming = channel.exchange_many(outgoing)
    answers = [answer(index, rows) for index, (rows, _) in enumerate(incoming)]

    parcels: list[Parcel] = []
    for (offsets, edge_columns, node_columns), (_, nodes_per_rank) in zip(answers, incoming, strict=True):
        edges_per_rank = np.diff(offsets[offsets_of(nodes_per_rank)])
        parcels.append((np.diff(offsets), nodes_per_rank))
        parcels += [(values, edges_per_rank) for values in edge_columns.values()]
        parcels += [(values, nodes_per_rank) for values in node_columns.values()]
    replies = (rows for rows, _ in channel.exchange_many(parcels))

    # Every rank's answers have the same columns, so this rank's own say how to unpack the replies.
    results = []
    for (_, edge_names, node_names), route in zip(answers, routes, strict=True):
        lengths = next(replies)
        edge_order = expand_ranges(offsets_of(lengths)[route.places], lengths[route.places])
        edge_columns = {name: next(replies)[edge_order] for name in edge_names}
        node_columns = {name: next(replies)[route.places] for name in node_names}
        results.append((offsets_of(lengths[route.places]), edge_columns, node_columns))
    return results
