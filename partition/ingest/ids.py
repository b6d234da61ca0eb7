"""Users' ids to row numbers. Memory holds a hash table of row numbers; the ids themselves stay on disk."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.caching import compiled
from partition.external.spill import Ids, buffers
from partition.external.workspace import Workspace
from partition.ingest.cells import as_integers, is_text, to_mask
from partition.mixing import mix

_BLOCK = 512
_LIMIT = 2**63 - 1


class IdMap:
    """The number 7 and the text "7" are one id, and "007" is another. Ids are integers until one is not."""

    def __init__(self, work: Workspace, ids: Ids | None = None) -> None:
        self._work, self.ids = work, work.ids(text=False) if ids is None else ids
        self._types: set[str] = set()
        self._table, self._entered = np.full(16, -1, np.int32), 0
        self._first: int | None = 0
        """While the ids count up from this one, they need no table."""
        self._added(0)

    def __len__(self) -> int:
        return len(self.ids)

    def find(self, ids: pa.Array) -> np.ndarray:
        """Each id's row, or -1."""
        if self.ids.offsets is None and is_text(ids := _narrowest(ids)):
            # Only those that spell an integer can be here. Below 20 digits, one fits a 128-bit decimal.
            numbers = pc.if_else(pc.match_substring_regex(ids, r"^(0|-?[1-9]\d{0,18})$"), ids, None).cast(
                pa.decimal128(20)
            )
            fits = to_mask(pc.and_(pc.less_equal(numbers, _LIMIT), pc.greater_equal(numbers, -_LIMIT - 1)))
            rows = np.full(len(ids), -1, np.int32)
            rows[fits] = self.find(ids.filter(fits).cast(pa.int64()))
            return rows
        if self._first is not None:
            rows = ids.to_numpy() - self._first  # Wrapping round keeps distinct ids distinct.
            return np.where(rows.view(np.uint64) < len(self), rows, -1).astype(np.int32)
        offsets, values = buffers(ids if self.ids.offsets is None else ids.cast(pa.large_string()))
        rows = np.empty(len(ids), np.int32)
        if len(ids):
            (
                _find_integers(values, self._values, self._table, rows)
                if self.ids.offsets is None
                else _find_text(offsets, values, self._offsets, self._values, self._table, rows)
            )
        return rows

    def number(self, ids: pa.Array) -> np.ndarray:
        """Each id's row. New ids get the next rows, in order of appearance."""
        self._types.add("string" if is_text(ids) else str(ids.type))
        if self.ids.offsets is None and (is_text(ids) or is_text(ids := _narrowest(ids))):
            self._turn_to_text()
        ids = ids.cast(pa.int64() if self.ids.offsets is None else pa.large_string())
        rows, count = self.find(ids), len(self)
        if (unknown := rows < 0).any():
            new = ids.filter(unknown).dictionary_encode()
            rows[unknown] = new.indices.to_numpy() + count
            self.ids.append(new.dictionary)
            self._added(count)
        text = self.ids.offsets is not None
        self.ids.type = next(iter(self._types)) if len(self._types) == 1 else "string" if text else "int64"
        return rows

    def sorted(self) -> tuple[Ids, np.ndarray]:
        """The ids in order, and each old row's new one. The map is of no use afterwards."""
        self._table, values = self._table[:0].copy(), self.ids.mapped()
        order = pc.sort_indices(values).to_numpy().view(np.int64)
        ids, new = self._work.ids(self.ids.offsets is not None), np.empty(len(order), np.int32)
        for first, last in self._work.spans(len(order), 16 + len(self.ids.values) // len(order)):
            ids.append(values.take(order[first:last]))
            new[order[first:last]] = np.arange(first, last)
        ids.type = self.ids.type
        self.ids.remove()
        return ids, new

    def _turn_to_text(self) -> None:
        integers, self.ids = self.ids, self._work.ids(text=True)
        for span in self._work.spans(len(integers), 32):
            self.ids.append(pa.array(integers.values.read(*span)).cast(pa.large_string()))
        integers.remove()
        self._table[:], self._entered = -1, 0
        self._added(0)

    def _added(self, first: int) -> None:
        """Takes in the rows from `first` on."""
        self._offsets, self._values = buffers(self.ids.mapped())
        if self.ids.offsets is not None:
            self._first = None
        elif self._first is not None and len(self):
            self._first = int(self._values[0]) if _count_up(self._values, first) else None
        if self._first is None:
            if 2 * len(self) > len(self._table):
                del self._table
                self._table, self._entered = np.full(min(4 * len(self), 2**32), -1, np.int32), 0
            if self.ids.offsets is None:
                _enter(_hash_integers(self._values[self._entered :]), self._entered, self._table)
            else:
                _enter(_hash_text(self._offsets[self._entered :], self._values), self._entered, self._table)
            self._entered = len(self)


def _narrowest(ids: pa.Array) -> pa.Array:
    """As int64 if all of them are, and otherwise as text."""
    if is_text(ids):
        return as_integers(ids)
    return ids.cast(
        pa.int64() if ids.type != pa.uint64() or (pc.max(ids).as_py() or 0) <= _LIMIT else pa.large_string()
    )


@compiled
def _count_up(values: np.ndarray, first: int) -> bool:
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
def _home(hashed: int, table: np.ndarray) -> int:
    return np.int64((np.uint64(hashed) * np.uint64(len(table))) >> np.uint64(32))  # type: ignore[return-value]


@compiled
def _enter(hashes: np.ndarray, first: int, table: np.ndarray) -> None:
    for row in range(len(hashes)):
        slot = _home(hashes[row], table)
        while table[slot] >= 0:
            slot = slot + 1 if slot + 1 < len(table) else 0
        table[slot] = first + row


@compiled
def _find_integers(wanted: np.ndarray, known: np.ndarray, table: np.ndarray, rows: np.ndarray) -> None:
    """A block's first guesses are read in loops of their own, so that the waits for memory overlap."""
    guessed = np.empty(_BLOCK, np.int64)
    for first in range(0, len(wanted), _BLOCK):
        ids, found = wanted[first : first + _BLOCK], rows[first : first + _BLOCK]
        hashes = _hash_integers(ids)
        for at in range(len(ids)):
            found[at] = table[_home(hashes[at], table)]
        for at in range(len(ids)):
            guessed[at] = known[max(found[at], 0)]
        for at in range(len(ids)):
            slot, other = _home(hashes[at], table), guessed[at]
            while found[at] >= 0 and other != ids[at]:
                slot = slot + 1 if slot + 1 < len(table) else 0
                found[at] = table[slot]
                other = known[max(found[at], 0)]


@compiled
def _find_text(
    offsets: np.ndarray, text: np.ndarray, starts: np.ndarray, known: np.ndarray, table: np.ndarray, rows: np.ndarray
) -> None:
    for first in range(0, len(rows), _BLOCK):
        hashes, found = _hash_text(offsets[first : first + _BLOCK + 1], text), rows[first : first + _BLOCK]
        for at in range(len(found)):
            found[at] = table[_home(hashes[at], table)]
        for at in range(len(found)):
            slot, start = _home(hashes[at], table), offsets[first + at]
            size = offsets[first + at + 1] - start
            while found[at] >= 0:
                other = starts[found[at]]
                left = size if starts[found[at] + 1] - other == size else -1
                while left > 0 and text[start + left - 1] == known[other + left - 1]:  # Ids mostly differ at the end.
                    left -= 1
                if not left:
                    break
                slot = slot + 1 if slot + 1 < len(table) else 0
                found[at] = table[slot]
