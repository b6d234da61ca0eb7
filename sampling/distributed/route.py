"""Questions about nodes, put to the ranks that can answer them, and their answers."""

from collections.abc import Callable, Sequence

import numpy as np

from sampling.distributed.channel import Channel, Parcel
from sampling.spans import expand_ranges, offsets_of

Lists = tuple[np.ndarray, dict[str, np.ndarray], dict[str, np.ndarray]]
"""For some nodes: the offsets of their runs, columns with a run for each node, and columns with a row for each."""


class _Sorted:
    def __init__(self, peers: np.ndarray, size: int) -> None:
        self.order, self.sent = np.argsort(peers.astype(np.uint16), kind="stable"), np.bincount(peers, minlength=size)
        self.places = np.empty_like(self.order)
        """Where each node's answer will be in a reply."""
        self.places[self.order] = np.arange(len(self.order))


class Route(_Sorted):
    """For a row of each node. Building it, and every method, is collective."""

    def __init__(self, nodes: np.ndarray, peers: np.ndarray, channel: Channel) -> None:
        super().__init__(peers, channel.size)
        self._channel, self._received = channel, channel.exchange_counts(self.sent)
        self.asked = self.send(nodes)
        """The nodes that this rank must answer for."""

    def send(self, values: np.ndarray) -> np.ndarray:
        """Given a row for each of this rank's nodes, a row for each that it was asked."""
        return self._channel.exchange(values[self.order], self.sent, self._received)

    def reply(self, answers: np.ndarray) -> np.ndarray:
        return self._channel.exchange(answers, self._received, self.sent)


def ask_for_lists(
    questions: Sequence[tuple[np.ndarray, np.ndarray]], answer: Callable[[int, np.ndarray], Lists], channel: Channel
) -> list[Lists]:
    """Each question is some rows and their peers, who `answer` given its place. All travel together. Collective."""
    routes = [_Sorted(peers, channel.size) for _, peers in questions]
    asked = channel.exchange_many(
        [(rows[route.order], route.sent) for (rows, _), route in zip(questions, routes, strict=True)]
    )
    answers, parcels = [answer(place, rows) for place, (rows, _) in enumerate(asked)], list[Parcel]()
    for (offsets, of_runs, of_nodes), (_, counts) in zip(answers, asked, strict=True):
        lengths = np.diff(offsets[offsets_of(counts)])
        parcels += [(np.diff(offsets), counts), *((values, lengths) for values in of_runs.values())]
        parcels += [(values, counts) for values in of_nodes.values()]
    replies, found = (rows for rows, _ in channel.exchange_many(parcels)), []
    for (_, of_runs, of_nodes), route in zip(answers, routes, strict=True):
        lengths = next(replies)
        gather = expand_ranges(offsets_of(lengths)[route.places], lengths[route.places])
        of_runs = {name: next(replies)[gather] for name in of_runs}
        found.append((offsets_of(lengths[route.places]), of_runs, {n: next(replies)[route.places] for n in of_nodes}))
    return found
