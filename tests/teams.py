"""A build's ranks as threads of this process, which costs far less than torchrun."""

import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from partition.external.team import Team


class _Mailboxes:
    """A transport that checks what gloo would take on trust: that both sides agree on the rows."""

    def __init__(self, boxes, rank):
        self.boxes, self.rank, self.size = boxes, rank, len(boxes)

    def exchange(self, rows, sending, receiving):
        assert len(rows) == sum(sending)
        for box, piece in zip(self.boxes[self.rank], np.split(rows, np.cumsum(sending)[:-1]), strict=True):
            box.put(piece.copy())
        pieces = [boxes[self.rank].get(timeout=600) for boxes in self.boxes]
        if any(piece is None for piece in pieces):
            self.hang_up()
            raise ConnectionError("lost contact with another rank")
        for piece, count in zip(pieces, receiving, strict=True):
            assert (piece.dtype, piece.shape) == (rows.dtype, (count, *rows.shape[1:])), "the ranks are out of step"
        return np.concatenate(pieces)

    def hang_up(self):
        for box in self.boxes[self.rank]:
            box.put(None)
        for boxes in self.boxes:
            boxes[self.rank].put(None)


def run_team(size, function, hosts=None):
    """Returns `function(team)` of each rank, or raises the error that ended them. By default each is a host."""
    boxes = [[queue.SimpleQueue() for _ in range(size)] for _ in range(size)]

    def run(rank):
        transport = _Mailboxes(boxes, rank)
        try:
            return function(Team(transport, hosts or [[other] for other in range(size)]))
        finally:
            transport.hang_up()

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    errors = [future.exception() for future in futures if future.exception()]
    if errors:
        raise min(errors, key=lambda error: "lost contact" in str(error))
    return [future.result() for future in futures]
