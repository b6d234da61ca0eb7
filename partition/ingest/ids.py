"""Maps users' ids to row numbers. Memory holds a hash table of row numbers; the ids themselves stay on disk."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.caching import compiled
from partition.external.spill import Ids, view_buffers
from partition.external.workspace import Workspace
from partition.ingest.arrow import as_integers, is_text, to_mask
from partition.mixing import mix

_BLOCK = 512
_MAX_INT64 = 2**63 - 1


class IdMap:
    """Numbers the ids of one node type.

    The number 7 and the text "7" are one id, and "007" is another. Ids are kept as integers until one is not.
    """

    def __init__(self, work: Workspace, ids: Ids | None = None) -> None:
        self._work = work
        self.ids = work.ids(text=False) if ids is None else ids
        self.types: set[str] = set()
        """Those in which ids were given."""
        self._slots = np.full(16, -1, np.int32)
        self._num_indexed = 0
        self._first_id: int | None = 0
        """While the ids count up from this one, they need no table."""
        self._index_rows_from(0)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def _holds_text(self) -> bool:
        return self.ids.offsets is not None

    def find(self, ids: pa.Array) -> np.ndarray:
        """Returns each id's row, or -1 for an unknown id."""
        if not self._holds_text:
            ids = narrow_ids(ids)
            if is_text(ids):
                return _find_spelled_integers(ids, self.find)
        if self._first_id is not None:
            return find_in_range(ids, self._first_id, len(self))
        rows = np.empty(len(ids), np.int32)
        if not len(ids):
            return rows
        if self._holds_text:
            offsets, text = view_buffers(ids.cast(pa.large_string()))
            _find_text(offsets, text, self._offsets, self._values, self._slots, rows)
        else:
            _find_integers(view_buffers(ids)[1], self._values, self._slots, rows)
        return rows

    def add(self, ids: pa.Array) -> np.ndarray:
        """Returns each id's row. New ids get the next rows, in order of appearance."""
        self.types.add(name_id_type(ids))
        if not self._holds_text:
            ids = ids if is_text(ids) else narrow_ids(ids)
            if is_text(ids):
                self._turn_to_text()
        ids = ids.cast(pa.large_string() if self._holds_text else pa.int64())
        rows = self.find(ids)
        is_new = rows < 0
        if is_new.any():
            num_known = len(self)
            new_ids = ids.filter(is_new).dictionary_encode()
            rows[is_new] = new_ids.indices.to_numpy() + num_known
            self.ids.append(new_ids.dictionary)
            self._index_rows_from(num_known)
        return rows

    def settle_type(self) -> None:
        """Brings the ids of all the ranks' maps into one type, after the last `add`. Collective."""
        team = self._work.team
        types = set().union(*team.gather_json(list(self.types)))
        if team.any(self._holds_text) and not self._holds_text:
            self._turn_to_text()
        self.ids.type = types.pop() if len(types) == 1 else "string" if self._holds_text else "int64"

    def sort(self) -> tuple[Ids, np.ndarray]:
        """Returns the ids in order, and each old row's new one. The map is of no use afterwards."""
        self._slots = self._slots[:0].copy()
        return sort_ids(self._work, self.ids)

    def _turn_to_text(self) -> None:
        integers = self.ids
        self.ids = self._work.ids(text=True)
        for span in self._work.spans(len(integers), 32):
            self.ids.append(pa.array(integers.values.read(*span)).cast(pa.large_string()))
        integers.remove()
        self._slots[:] = -1
        self._num_indexed = 0
        self._index_rows_from(0)

    def _index_rows_from(self, first: int) -> None:
        """Enters the rows from `first` on in the hash table, unless the ids still count up and need none."""
        self._offsets, self._values = view_buffers(self.ids.mapped())
        if self._holds_text:
            self._first_id = None
        elif self._first_id is not None and len(self):
            self._first_id = int(self._values[0]) if _counts_up(self._values, first) else None
        if self._first_id is not None:
            return
        if 2 * len(self) > len(self._slots):
            del self._slots  # First, so that memory never holds two tables.
            self._slots = np.full(min(4 * len(self), 2**32), -1, np.int32)
            self._num_indexed = 0
        if self._holds_text:
            hashes = _hash_text(self._offsets[self._num_indexed :], self._values)
        else:
            hashes = _hash_integers(self._values[self._num_indexed :])
        _insert(hashes, self._num_indexed, self._slots)
        self._num_indexed = len(self)


def sort_ids(work: Workspace, ids: Ids) -> tuple[Ids, np.ndarray]:
    """Returns the ids in order, and each old row's new one. The old ids are removed."""
    values = ids.mapped()
    order = pc.sort_indices(values).to_numpy().view(np.int64)
    result = work.ids(ids.offsets is not None)
    new_rows = np.empty(len(order), np.int32)
    for first, last in list_id_spans(work, ids):
        result.append(values.take(order[first:last]))
        new_rows[order[first:last]] = np.arange(first, last)
    result.type = ids.type
    ids.remove()
    return result, new_rows


def list_id_spans(work: Workspace, ids: Ids) -> list[tuple[int, int]]:
    """Cuts ids into runs of a chunk each, with room for the arrays that go with them."""
    return work.spans(len(ids), 64 + len(ids.values) // max(len(ids), 1))


def name_id_type(ids: pa.Array) -> str:
    return "string" if is_text(ids) else str(ids.type)


def find_first_id(ids: Ids) -> int | None:
    """Returns the first of some ids if they are integers that count up from it, and otherwise None."""
    if ids.offsets is not None:
        return None
    _, values = view_buffers(ids.mapped())
    return int(values[0]) if _counts_up(values, 0) else None


def find_in_range(ids: pa.Array, first_id: int, count: int) -> np.ndarray:
    """Returns each id's row among the `count` integers from `first_id` on, or -1."""
    ids = narrow_ids(ids)
    if is_text(ids):
        return _find_spelled_integers(ids, lambda integers: find_in_range(integers, first_id, count))
    rows = ids.to_numpy() - first_id  # Wrapping round keeps distinct ids distinct.
    return np.where(rows.view(np.uint64) < count, rows, -1).astype(np.int32)


def _find_spelled_integers(text: pa.Array, find: Callable[[pa.Array], np.ndarray]) -> np.ndarray:
    """Looks text up among integer ids. Only text that spells an int64 can be one of them."""
    is_integer = pc.match_substring_regex(text, r"^(0|-?[1-9]\d{0,18})$")
    numbers = pc.if_else(is_integer, text, None).cast(pa.decimal128(20))  # Any 19 digits fit.
    fits = to_mask(pc.and_(pc.less_equal(numbers, _MAX_INT64), pc.greater_equal(numbers, -_MAX_INT64 - 1)))
    rows = np.full(len(text), -1, np.int32)
    rows[fits] = find(text.filter(fits).cast(pa.int64()))
    return rows


def narrow_ids(ids: pa.Array) -> pa.Array:
    """Returns the ids as int64 if all of them fit, and otherwise as text."""
    if is_text(ids):
        return as_integers(ids)
    is_too_large = ids.type == pa.uint64() and (pc.max(ids).as_py() or 0) > _MAX_INT64
    return ids.cast(pa.large_string() if is_too_large else pa.int64())


@compiled
def _counts_up(values: np.ndarray, first: int) -> bool:
    for row in range(first, len(values)):  # noqa: SIM110  (Numba has no generators in `all`)
        if values[row] != values[0] + row:
            return False
    return True


@compiled
def _hash_integers(values: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(values), np.uint32)
    for row in range(len(values)):
        hashes[row] = mix(values[row])
    return hashes


@compiled
def _hash_text(offsets: np.ndarray, text: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.uint32)
    for row in range(len(hashes)):
        state = np.uint64(0xCBF29CE484222325)  # FNV-1a
        for at in range(offsets[row], offsets[row + 1]):
            state = (state ^ np.uint64(text[np.uint64(at)])) * np.uint64(0x100000001B3)
        hashes[row] = mix(state)
    return hashes


@compiled(inline="always")
def _find_home_slot(hashed: int, table: np.ndarray) -> int:
    return np.int64((np.uint64(hashed) * np.uint64(len(table))) >> np.uint64(32))  # type: ignore[return-value]


@compiled
def _insert(hashes: np.ndarray, first: int, table: np.ndarray) -> None:
    """Puts the rows from `first` on, which have these hashes, into the first free slot from their home."""
    for row in range(len(hashes)):
        slot = _find_home_slot(hashes[row], table)
        while table[slot] >= 0:
            slot = slot + 1 if slot + 1 < len(table) else 0
        table[slot] = first + row


@compiled
def _find_integers(wanted: np.ndarray, known: np.ndarray, table: np.ndarray, rows: np.ndarray) -> None:
    """Writes the row of each `wanted` id into `rows`, or -1.

    A block's first candidates are read in loops of their own, so that the waits for memory overlap.
    """
    first_candidates = np.empty(_BLOCK, np.int64)
    for first in range(0, len(wanted), _BLOCK):
        ids = wanted[first : first + _BLOCK]
        block_rows = rows[first : first + _BLOCK]
        hashes = _hash_integers(ids)
        for at in range(len(ids)):
            block_rows[at] = table[_find_home_slot(hashes[at], table)]
        for at in range(len(ids)):
            first_candidates[at] = known[max(block_rows[at], 0)]
        for at in range(len(ids)):
            slot = _find_home_slot(hashes[at], table)
            candidate = first_candidates[at]
            while block_rows[at] >= 0 and candidate != ids[at]:
                slot = slot + 1 if slot + 1 < len(table) else 0
                block_rows[at] = table[slot]
                candidate = known[max(block_rows[at], 0)]


@compiled
def _find_text(
    offsets: np.ndarray,
    text: np.ndarray,
    known_offsets: np.ndarray,
    known_text: np.ndarray,
    table: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Writes the row of each id of `offsets` and `text` into `rows`, or -1."""
    for first in range(0, len(rows), _BLOCK):
        hashes = _hash_text(offsets[first : first + _BLOCK + 1], text)
        block_rows = rows[first : first + _BLOCK]
        for at in range(len(block_rows)):
            block_rows[at] = table[_find_home_slot(hashes[at], table)]
        for at in range(len(block_rows)):
            slot = _find_home_slot(hashes[at], table)
            start = offsets[first + at]
            size = offsets[first + at + 1] - start
            while block_rows[at] >= 0:
                candidate_start = known_offsets[block_rows[at]]
                num_unmatched = size if known_offsets[block_rows[at] + 1] - candidate_start == size else -1
                while (
                    num_unmatched > 0
                    and text[start + num_unmatched - 1] == known_text[candidate_start + num_unmatched - 1]
                ):  # Ids mostly differ at the end.
                    num_unmatched -= 1
                if not num_unmatched:
                    break
                slot = slot + 1 if slot + 1 < len(table) else 0
                block_rows[at] = table[slot]
