"""One layer's states for a host's nodes, in a temporary file that the host's ranks share."""

import math
import mmap
import os
import tempfile

import numpy as np
from torch import Tensor

from launch.inference.chunks import Chunk
from sampling.column import Column
from sampling.shards import ShardedGraph, offsets_of


class States:
    """The file loses its name as soon as every rank has opened it, so a kill leaves nothing behind."""

    def __init__(self, graph: ShardedGraph, node_type: str, shape: tuple[int, ...]) -> None:
        self._ranks, self._shape, self._row_bytes = graph.ranks, tuple(shape), 4 * math.prod(shape)
        self._bounds = graph.manifest.node_type(node_type).bounds
        sizes = np.diff(self._bounds)[graph.parts]
        self._first_rows = dict(zip(graph.parts, offsets_of(sizes).tolist(), strict=False))
        self._size = max(int(sizes.sum()), 1) * self._row_bytes
        ranks, path = graph.ranks, None
        try:
            with ranks.together():
                if ranks.local_rank == 0:
                    descriptor, path = tempfile.mkstemp(prefix="ugnn-states-")
                    os.close(descriptor)
                    os.truncate(path, self._size)
            shared = ranks.main.gather_json(path)[ranks.hosts[ranks.host][0]]
            with ranks.together():
                self._file = open(shared, "r+b")  # noqa: SIM115  (`finish` closes it)
        finally:
            if path is not None:
                os.unlink(path)

    def write(self, chunk: Chunk, rows: Tensor) -> None:
        if not len(rows):
            return
        # Not through the mapping, where a full disk would be a SIGBUS and not an error.
        try:
            self._file.seek((self._first_rows[chunk.part] + chunk.first - self._bounds[chunk.part]) * self._row_bytes)
            self._file.write(rows.float().cpu().contiguous().numpy().data)
            self._file.flush()
        except OSError as error:
            raise OSError(
                f"cannot write {self._size / 1e6:,.0f} MB of layer states in {tempfile.gettempdir()} "
                f"({error.strerror}); TMPDIR chooses the folder"
            ) from error

    def finish(self) -> Column:
        """Waits for every rank's rows. The disk space is freed with the column."""
        self._ranks.main.barrier()
        with self._file:
            mapped = mmap.mmap(self._file.fileno(), self._size, access=mmap.ACCESS_READ)
        rows, bounds = np.frombuffer(mapped, np.float32).reshape(-1, *self._shape), self._bounds
        pieces = {
            part: rows[first : first + bounds[part + 1] - bounds[part]] for part, first in self._first_rows.items()
        }
        return Column(bounds, pieces, self._shape, rows.dtype)
