"""The id tables of a build, divided among the ranks. Each id has an *owner*, by its hash, on which it is looked up."""

from bisect import bisect_left
from itertools import pairwise

import numpy as np
import pyarrow as pa

from partition.caching import compiled
from partition.external.spill import Ids, view_buffers
from partition.external.team import Team
from partition.external.workspace import Workspace
from partition.graph import Nodes
from partition.ingest.arrow import is_text
from partition.ingest.ids import (
    IdMap,
    find_first_id,
    find_in_range,
    list_id_spans,
    name_id_type,
    narrow_ids,
    sort_ids,
)
from partition.mixing import mix

NO_IDS = pa.array([], pa.int64())
"""What a rank looks up when only the others have a batch."""

_SAMPLES_PER_RANK = 256
_MINUS, _ZERO, _NINE = b"-09"


class IdTable:
    """Finds the numbers of nodes that have a table. Its constructor is a collective, as `find` is if it `exchanges`.

    Where the ids count up over all the ranks, it holds nothing. A lone rank owns all its ids as they lie.
    """

    def __init__(self, work: Workspace, nodes: Nodes, own_ids: IdMap | None = None) -> None:
        """`own_ids` is the map of `nodes.ids`, if there is one already."""
        self._work = work
        self.count = nodes.count
        self._first_id = _find_common_first_id(work.team, nodes)
        self.exchanges = self._first_id is None and work.team.size > 1
        self.has_repeats = False
        """Whether two ranks have the same id. It is then found in the earlier row."""
        if self.exchanges:
            self._send_to_owners(nodes)
        elif self._first_id is None:
            self._owned = IdMap(work, nodes.ids) if own_ids is None else own_ids

    def _send_to_owners(self, nodes: Nodes) -> None:
        team = self._work.team
        self._owned = IdMap(self._work)
        values = nodes.ids.mapped()
        received = []
        for span in team.in_step(list_id_spans(self._work, nodes.ids)):
            first, last = span or (0, 0)
            route = _Route(team, values[first:last])
            rows = route.send(nodes.bounds[team.rank] + np.arange(first, last, dtype=np.int32))
            received.append((self._owned.add(route.received), rows))
        # It ends in the number of an unknown id, whose place is -1.
        self._numbers = np.r_[np.full(len(self._owned), self.count, np.int32), np.int32(-1)]
        for places, rows in received:
            np.minimum.at(self._numbers, places, rows)
        self.has_repeats = team.sum(len(self._owned)) < self.count

    def find(self, ids: pa.Array) -> np.ndarray:
        """Returns each id's number, or -1 for an unknown id."""
        if self._first_id is not None:
            return find_in_range(ids, self._first_id, self.count)
        if not self.exchanges:
            return self._owned.find(ids)
        route = _Route(self._work.team, narrow_ids(ids) if self._owned.ids.offsets is None else ids)
        return route.reply(self._numbers[self._owned.find(route.received)])

    def remove(self) -> None:
        """Removes the copies of the ids that this rank owns."""
        if self.exchanges:
            self._owned.ids.remove()


def _find_common_first_id(team: Team, nodes: Nodes) -> int | None:
    """Returns the id of node 0 if the ids count up from it over all the ranks, and otherwise None."""
    starts = []
    if len(nodes.ids):
        first_id = find_first_id(nodes.ids)
        starts.append(None if first_id is None else first_id - nodes.bounds[team.rank])
    distinct = {start for others in team.gather_json(starts) for start in others}
    return distinct.pop() if len(distinct) == 1 else None


class IdCollector:
    """Collects the nodes of a type that has no table, as other tables name them. Its methods are collectives.

    `find` gives them provisional numbers, and `finish` those of their sorted ids.
    """

    def __init__(self, work: Workspace) -> None:
        self._work = work
        self._owned = IdMap(work)
        self._types: set[str] = set()
        self.exchanges = work.team.size > 1

    @property
    def count(self) -> int:
        """Returns about how many nodes there are so far, going by this rank's alone."""
        return len(self._owned) * self._work.team.size

    def find(self, ids: pa.Array) -> np.ndarray:
        team = self._work.team
        if len(ids):
            self._types.add(name_id_type(ids))
        if not self.exchanges:
            return self._owned.add(ids)
        route = _Route(team, ids)
        return route.reply(self._owned.add(route.received) * team.size + team.rank)

    def finish(self) -> tuple[Nodes, np.ndarray]:
        """Returns this rank's range of the nodes, and the final number for every provisional one."""
        team = self._work.team
        self._owned.types = self._types
        self._owned.settle_type()
        ids, numbers = self._owned.sort()
        if self.exchanges:
            ids, final_numbers = _sort_over_ranks(self._work, ids)
            own_numbers = final_numbers[numbers]
            numbers = np.zeros(team.max(len(own_numbers)) * team.size, np.int32)
            for rank, others in enumerate(team.gather(own_numbers)):
                numbers[rank :: team.size][: len(others)] = others
        return Nodes(ids=ids, bounds=team.find_bounds(len(ids))), numbers


def _sort_over_ranks(work: Workspace, ids: Ids) -> tuple[Ids, np.ndarray]:
    """Takes each rank's sorted ids. Returns its range of them all in order, and the number of each that it had."""
    team = work.team
    values = ids.mapped()
    samples = values.take(np.arange(0, len(values), max(len(values) // _SAMPLES_PER_RANK, 1))).to_pylist()
    samples = sorted(sample for others in team.gather_json(samples) for sample in others)
    splitters = [samples[at] for at in team.cut(len(samples))[1:-1]] if samples else [0] * (team.size - 1)
    cuts = [0, *(bisect_left(values, splitter, key=lambda value: value.as_py()) for splitter in splitters), len(values)]
    starts, stops = np.array(list(pairwise(cuts))).T
    num_rounds = team.max(len(list_id_spans(work, ids)))
    received = work.ids(ids.offsets is not None)
    received.type = ids.type
    senders = [np.empty(0, np.int32)]
    for done in range(num_rounds):
        firsts, lasts = (starts + (stops - starts) * step // num_rounds for step in (done, done + 1))
        outgoing = pa.concat_arrays([values[first:last] for first, last in zip(firsts, lasts, strict=True)])
        incoming, counts = _exchange_ids(team, outgoing, lasts - firsts)
        received.append(incoming)
        senders.append(np.arange(team.size, dtype=np.int32).repeat(counts))
    ids.remove()
    own_range, numbers = sort_ids(work, received)
    numbers += team.find_bounds(len(own_range))[team.rank]
    order, counts = _group_by_rank(np.concatenate(senders), team.size)
    return own_range, team.exchange(numbers[order], counts)[0]


class _Route:
    """Takes a batch of ids to their owners, and answers back. Its constructor and its methods are collectives."""

    def __init__(self, team: Team, ids: pa.Array) -> None:
        self._team = team
        ids = ids if is_text(ids) else narrow_ids(ids)
        if team.any(is_text(ids)):
            ids = ids.cast(pa.large_string())
        offsets, values = view_buffers(ids)
        owners = _own_integers(_read_as_integers(offsets, values) if is_text(ids) else values, team.size)
        self._order, self._num_sent = _group_by_rank(owners, team.size)
        self.received, self._num_received = _exchange_ids(team, ids.take(self._order), self._num_sent)

    def send(self, values: np.ndarray) -> np.ndarray:
        """Takes a value for each id of the batch, and returns one for each that was `received`."""
        return self._team.exchange(values[self._order], self._num_sent)[0]

    def reply(self, answers: np.ndarray) -> np.ndarray:
        """Takes an answer for each id that was `received`, and returns one for each of the batch."""
        result = np.empty(len(self._order), answers.dtype)
        result[self._order] = self._team.exchange(answers, self._num_received)[0]
        return result


def _exchange_ids(team: Team, ids: pa.Array, counts: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """Is `Team.exchange` for ids, which are int64 on all the ranks or text on all."""
    offsets, values = view_buffers(ids)
    if not is_text(ids):
        integers, num_received = team.exchange(values, counts)
        return pa.array(integers), num_received
    lengths, num_received = team.exchange(np.diff(offsets).astype(np.int32), counts)
    text, _ = team.exchange(values[offsets[0] : offsets[-1]], np.diff(offsets[np.r_[0, counts.cumsum()]]))
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return pa.LargeStringArray.from_buffers(len(lengths), pa.py_buffer(offsets), pa.py_buffer(text)), num_received


@compiled
def _read_as_integers(offsets: np.ndarray, text: np.ndarray) -> np.ndarray:
    """Returns the integer that each id spells, so that 7 and "7" have one owner. Other ids give a hash."""
    integers = np.empty(len(offsets) - 1, np.int64)
    for row in range(len(integers)):
        start, stop = offsets[row], offsets[row + 1]
        is_negative = start < stop and text[start] == _MINUS
        integer = np.int64(0)
        for at in range(start + is_negative, stop):
            byte = np.int64(text[at])
            integer = 10 * integer + (byte - _ZERO) if _ZERO <= byte <= _NINE else (integer ^ byte) * 0x100000001B3
        integers[row] = -integer if is_negative else integer
    return integers


@compiled
def _own_integers(integers: np.ndarray, num_ranks: int) -> np.ndarray:
    """Goes by the hash's high bits, since an owner's hash table goes by the low ones."""
    owners = np.empty(len(integers), np.int32)
    for row in range(len(integers)):
        owners[row] = ((mix(integers[row]) >> np.uint64(32)) * np.uint64(num_ranks)) >> np.uint64(32)
    return owners


@compiled
def _group_by_rank(ranks: np.ndarray, num_ranks: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the stable order of the rows by their ranks, and how many each rank has."""
    counts = np.zeros(num_ranks, np.int64)
    for rank in ranks:
        counts[rank] += 1
    places = np.zeros(num_ranks, np.int64)
    for rank in range(1, num_ranks):
        places[rank] = places[rank - 1] + counts[rank - 1]
    order = np.empty(len(ranks), np.int64)
    for row in range(len(ranks)):
        order[places[ranks[row]]] = row
        places[ranks[row]] += 1
    return order, counts
