"""The store's order for the nodes of one type: by part, then by cluster, then as they were read."""

import numpy as np
import pyarrow as pa

from partition.external.sort import Records, as_bytes, from_bytes, sort
from partition.external.spill import Ids, Spill
from partition.external.workspace import Workspace

_NARROW_BYTES = 16  # A column this narrow is smaller than what the budget allows a node, so it stays cached.


class Numbering:
    def __init__(self, work: Workspace, parts: np.ndarray, count: int, clusters: np.ndarray | None = None) -> None:
        self._work = work
        keys = parts.astype(np.int64)
        keys <<= 32
        keys |= 0 if clusters is None else clusters
        order = keys.argsort(kind="stable").astype(np.int32)
        keys = keys[order]
        self.bounds = np.searchsorted(keys, np.arange(count + 1) << 32)
        self.cluster_starts = work.spill().append(np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]][: len(keys)]))
        self._order = work.spill().append(order)
        self.new = np.empty_like(order)
        """For each old number, the new one."""
        self.new[order] = np.arange(len(order), dtype=np.int32)

    def arranged(self, column: Spill) -> Spill:
        """The rows in the new order. Wide ones are sorted, since gathering them would seek for every row."""
        work = self._work
        result, spans = work.spill().append(column.read(0, 0)), work.spans(len(column), 8 + column.row_bytes)

        def make(span: tuple[int, int]) -> Records:
            return self.new[slice(*span)].astype(np.int64), as_bytes(column.read(*span))

        if column.row_bytes <= _NARROW_BYTES:
            values = column.mapped()
            chunks = work.map(lambda span: values[self._order.read(*span)], spans)
        else:
            chunks = sort(work, "sorting nodes", spans, make, lambda _, r: from_bytes(r, column.dtype, column.shape))
        for chunk in chunks:
            result.append(chunk)
        return result

    def arranged_ids(self, ids: Ids) -> Ids:
        """In the type in which they were given."""
        result, values = self._work.ids(text=ids.type == "string"), ids.mapped()
        kind = pa.large_string() if ids.type == "string" else pa.type_for_alias(ids.type)
        spans = self._work.spans(len(ids), 16 + len(ids.values) // max(len(ids), 1))
        for chunk in self._work.map(lambda span: values.take(self._order.read(*span)).cast(kind), spans):
            result.append(chunk)
        return result
