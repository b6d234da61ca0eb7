"""Writes `<run>/predictions/`: a row for each example behind a reported score, under the user's ids and labels."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from launch.runs.folder import RunFolder
from launch.tasks import Head, Tally
from launch.tasks.budget import share_memory
from launch.tasks.data import TaskData
from sampling.batch import Batch
from sampling.data.times import to_user_times

_MOST_MESSAGES, _MOST_BYTES = 1 << 10, 1 << 24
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
        waiting: list[bytes] = []
        with ExitStack() as open_files:

            def write(messages: list[bytes], is_last: bool = False) -> None:
                """A batch may have only a few rows, so they wait until there are enough for a row group."""
                waiting.extend(messages)
                if not waiting or not (
                    is_last or len(waiting) > _MOST_MESSAGES or sum(map(len, waiting)) > self._most_bytes
                ):
                    return
                table = pa.concat_tables(pa.ipc.open_stream(message).read_all() for message in waiting)
                waiting.clear()
                if not writers:
                    sink = open_files.enter_context(file.draft.create())
                    # Probabilities seldom repeat, and looking for repeats takes many times their memory.
                    encoded = [name for name in table.column_names if name != "probabilities"]
                    writer = pq.ParquetWriter(sink, table.schema, use_dictionary=encoded)
                    writers.append(open_files.enter_context(writer))
                writers[0].write_table(table)

            def add(batch: Batch, outputs: Tensor, tally: Tally) -> None:
                table = self._build_table(split, batch, outputs, tally)
                message = pa.BufferOutputStream()
                with pa.ipc.new_stream(message, table.schema) as stream:
                    stream.write_table(table)
                messages = folder.ranks.main.send_to_first(message.getvalue().to_pybytes())
                folder.on_first_rank(lambda: write(messages))

            yield add
            folder.on_first_rank(lambda: write([], is_last=True))
            folder.on_first_rank(open_files.close)
        folder.on_first_rank(lambda: file.draft.move(file))

    def _build_table(self, split: str, batch: Batch, outputs: Tensor, tally: Tally) -> pa.Table:
        data, examples = self._data, self._data.examples[split]
        columns = examples.identify(batch.examples)
        if (times := examples.read_optional("time", batch.examples)) is not None:
            columns["time"] = to_user_times(times.numpy(), data.graph.manifest)
        columns["split"] = pa.array([split]).take(np.zeros(len(batch.examples), np.int64))
        columns |= self._head.labels(batch) | self._head.predictions(outputs, batch) | tally.columns
        if not self._with_probabilities:
            columns.pop("probabilities", None)
        metadata = {"classes": json.dumps(data.target.classes)} if "probabilities" in columns else None
        return pa.table(columns, metadata=metadata)
