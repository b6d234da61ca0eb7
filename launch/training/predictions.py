"""Writes `<run>/predictions/`: a row for each example behind a reported score, under the user's ids and labels."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from launch.runs.folder import RunFolder
from launch.tasks import Head, Tally
from launch.tasks.budget import PARQUET_PAGES, share_memory
from launch.tasks.data import TaskData
from sampling.batch import Batch
from sampling.data.times import to_user_times

_MOST_TABLES = 32
_MOST_BYTES = 1 << 22
_REPEATING_COLUMNS = ("split", "relation", "label")
_ROW_GROUP_SHARES = 32  # of the budget, since encoding a row group takes several times its size

AddBatch = Callable[[Batch, Tensor, Tally], None]
"""Takes a scored batch, the model's outputs for it, and its tally. Collective."""


class PredictionWriter:
    """Every rank's rows go to rank 0 a batch at a time, since only rank 0 touches the run's folder."""

    def __init__(self, folder: RunFolder, data: TaskData, head: Head, with_probabilities: bool, path: str) -> None:
        """`path` is that of the files' folder, within the run's."""
        self._path = path
        self._folder = folder
        self._data = data
        self._head = head
        self._with_probabilities = with_probabilities
        self._most_bytes = min(_MOST_BYTES, share_memory(data.splits.memory, _ROW_GROUP_SHARES))

    @contextmanager
    def writing(self, split: str) -> Iterator[AddBatch]:
        """The split's file appears whole when the block ends. Collective."""
        folder = self._folder
        file = folder.root / self._path / f"{split}.parquet"
        writers: list[pq.ParquetWriter] = []
        waiting: list[pa.Table] = []
        with ExitStack() as open_files:

            def write(tables: list[pa.Table], is_last: bool = False) -> None:
                """A batch may have only a few rows, so they wait until there are enough for a row group."""
                waiting.extend(tables)
                if len(waiting) > _MOST_TABLES:  # Each has a cost of its own.
                    waiting[:] = [pa.concat_tables(waiting).combine_chunks()]
                is_full = sum(table.get_total_buffer_size() for table in waiting) > self._most_bytes
                if not waiting or not (is_last or is_full):
                    return
                table = pa.concat_tables(waiting)
                waiting.clear()
                if not writers:
                    sink = open_files.enter_context(file.draft.create())
                    writers.append(open_files.enter_context(self._open_writer(sink, table.schema)))
                writers[0].write_table(table)

            def add(batch: Batch, outputs: Tensor, tally: Tally) -> None:
                tables = self._send_to_first(self._build_table(split, batch, outputs, tally))
                folder.on_first_rank(lambda: write(tables))

            yield add
            folder.on_first_rank(lambda: write([], is_last=True))
            folder.on_first_rank(open_files.close)
        folder.on_first_rank(lambda: file.draft.move(file))

    def _send_to_first(self, table: pa.Table) -> list[pa.Table]:
        """Returns every rank's table on rank 0, whose own is not copied. Collective."""
        channel = self._folder.ranks.main
        message = pa.BufferOutputStream()
        if channel.rank != 0:
            with pa.ipc.new_stream(message, table.schema) as stream:
                stream.write_table(table)
        messages = channel.send_to_first(message.getvalue().to_pybytes())
        return [table, *(pa.ipc.open_stream(message).read_all() for message in messages if message)]

    def _open_writer(self, sink: Any, schema: pa.Schema) -> pq.ParquetWriter:
        # Scores and probabilities seldom repeat, and looking for repeats takes many times their memory.
        repeating = [name for name in schema.names if name in _REPEATING_COLUMNS]
        small = [name for name in schema.names if name != "probabilities"]
        if "probabilities" in schema.names:
            schema = schema.with_metadata({"classes": json.dumps(self._data.target.classes)})
        options = {
            "use_dictionary": repeating,
            "write_statistics": small,
            "compression": dict.fromkeys(small, "snappy"),
        }
        return pq.ParquetWriter(sink, schema, **options, **PARQUET_PAGES)

    def _build_table(self, split: str, batch: Batch, outputs: Tensor, tally: Tally) -> pa.Table:
        data, examples = self._data, self._data.examples[split]
        columns = examples.identify(batch.examples)
        if (times := examples.read_optional("time", batch.examples)) is not None:
            columns["time"] = to_user_times(times.numpy(), data.graph.manifest)
        columns["split"] = pa.array([split]).take(np.zeros(len(batch.examples), np.int64))
        columns |= self._head.labels(batch) | self._head.predictions(outputs, batch) | tally.columns
        if not self._with_probabilities:
            columns.pop("probabilities", None)
        return pa.table(columns)
