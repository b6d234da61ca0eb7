"""What a run records as it goes: JSON lines, and TensorBoard's events."""

import io
import json
import os
import time
from typing import Any

from launch.run import BOARD, HISTORY, VALIDATION
from partition.location import Location

_TAGS = {"seconds": "time/step", "sampling": "time/sampling", "exchange": "time/exchange", "compute": "time/compute"}


class Logs:
    """Opening them drops the records that a resumed run will write again."""

    def __init__(self, root: Location, through_step: int, board: bool) -> None:
        self._files = {name: _Appended(root / name) for name in (HISTORY, VALIDATION)}
        for file in (root / name for name in self._files):
            lines = file.read().split(b"\n")[:-1] if file.exists() else []  # A kill can tear the last line.
            file.write(b"".join(line + b"\n" for line in lines if _step_of(line) <= through_step))
        self._root, self._board, self._first_step = root, board, through_step + 1

    def add(self, name: str, record: dict[str, Any]) -> None:
        self._files[name].add(json.dumps(record).encode() + b"\n")
        if self._board:
            section = "train" if name == HISTORY else "validation"
            scalars = {_TAGS.get(k, f"{section}/{k}"): v for k, v in record.items() if k not in ("step", "epoch")}
            self._add_event(record["step"], scalars)

    def _add_event(self, step: int, scalars: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        events, stream = (
            [Event(step=step, summary={"value": [{"tag": k, "simple_value": v} for k, v in scalars.items()]})],
            io.BytesIO(),
        )
        if BOARD not in self._files:  # A file for each launch. Its start tells readers to forget the later steps.
            file = self._root / BOARD / f"events.out.tfevents.{time.time_ns()}"
            file.write(b"")
            self._files[BOARD] = _Appended(file)
            start = Event(step=self._first_step, session_log={"status": SessionLog.START})
            events = [Event(file_version="brain.Event:2"), start, *events]
        for event in events:
            event.wall_time = time.time()
            RecordWriter(stream).write(event.SerializeToString())
        self._files[BOARD].add(stream.getvalue())

    def flush(self) -> None:
        for file in self._files.values():
            file.flush()


class _Appended:
    def __init__(self, file: Location) -> None:
        self._file, self._waiting = file, list[bytes]()

    def add(self, content: bytes) -> None:
        self._waiting.append(content)
        if self._file.is_local:  # An object store rewrites the file to append, so there it waits for a checkpoint.
            self.flush(durably=False)

    def flush(self, durably: bool = True) -> None:
        with self._file.open("ab") as stream:
            stream.write(b"".join(self._waiting))
            if durably and self._file.is_local:
                stream.flush()
                os.fsync(stream.fileno())
        self._waiting.clear()


def _step_of(line: bytes) -> float:
    try:
        return json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):
        return float("inf")
