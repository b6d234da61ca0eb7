"""What a rank of a build works with: a scratch folder whose finished stages survive a kill, threads, and a budget."""

import copy
import hashlib
import itertools
import json
import logging
import os
import secrets
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from pydantic import BaseModel

from partition.errors import DiskFullError
from partition.external.budget import Budget
from partition.external.spill import Ids, Spill
from partition.external.team import Team, is_refusal
from partition.files.location import FULL_DISK, Location

log = logging.getLogger(__name__)

Watch = Callable[[str], AbstractContextManager[Callable[[float], None]]]
"""Given a description of some work, opens a bar and yields the function to tell what share of it is done."""

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Stage = TypeVar("_Stage", bound=BaseModel)
_DONE = "done.json"
_KEPT = "kept-"


def unwatched(description: str) -> AbstractContextManager[Callable[[float], None]]:
    """Is the `Watch` that shows no progress."""
    return nullcontext(lambda share: None)


def digest(value: Any) -> str:
    """Returns 16 hexadecimal digits that identify a value by its JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


@contextmanager
def timed_stage(name: str) -> Iterator[None]:
    """Logs how long a stage took, once it has succeeded."""
    start = time.monotonic()
    yield
    pa.default_memory_pool().release_unused()
    log.info(f"Stage {name!r} took {time.monotonic() - start:,.1f} s")


def log_finished_stage(name: str) -> None:
    log.info(f"Stage {name!r} was finished by an earlier run")


class _Done(BaseModel):
    """What a finished stage leaves in its folder."""

    token: str
    """The same on all the ranks that computed it together."""
    result: str


class Workspace:
    """Hands out scratch files and threads, and remembers finished stages."""

    def __init__(self, folder: Path, budget: Budget, watch: Watch = unwatched, team: Team | None = None) -> None:
        self.team = team or Team()
        self.folder = folder
        self.budget = budget
        self.watch = watch
        self._stage = folder / "write"
        self._numbers = itertools.count()
        self._last_token = ""

    def alone(self) -> "Workspace":
        """Returns the same workspace for work that each rank does by itself."""
        work = copy.copy(self)
        work.team = Team()
        return work

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Creates and locks the scratch folder for a build. An error in the block ends it on every rank. Collective.

        The folder is removed after success. After a refusal only what `keep` gave out stays, and after any other end
        the finished stages too.
        """
        created = [folder for folder in self.folder.parents if not folder.exists()]
        self.team.barrier()  # Each rank must see which folders are new, since any may be the last to leave them.
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with Location.of(self.folder).locked():
            keep_stages = has_failed = False
            try:
                with self.team.fail_together(), self._explain_full_disk():
                    self._drop_unfinished()
                    self._stage.mkdir()
                    yield
            except BaseException as error:
                has_failed = True
                keep_stages = not is_refusal(error)
                raise
            finally:
                if keep_stages:
                    self._drop_unfinished()
                elif has_failed and any(self.folder.glob(f"{_KEPT}*")):
                    for stage in set(self.folder.iterdir()) - set(self.folder.glob(f"{_KEPT}*")):
                        (stage / _DONE).unlink(missing_ok=True)
                    self._drop_unfinished()
                else:
                    shutil.rmtree(self.folder)
                for folder in [self.folder, *created]:
                    with suppress(OSError):  # Not empty.
                        folder.rmdir()

    @contextmanager
    def _explain_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in FULL_DISK:
                raise
            raise DiskFullError(
                f"the disk is full at {error.filename or self.folder} ({error.strerror}), and no store was "
                f"written. Make room and run the same command to go on from the stages in {self.folder}, or "
                "set partition.scratch to another disk"
            ) from error

    def _drop_unfinished(self) -> None:
        for stage in self.folder.iterdir():
            if not (stage / _DONE).exists() and not stage.name.startswith(_KEPT):
                shutil.rmtree(stage)

    def stage(self, name: str, inputs: Any, result_type: type[_Stage], compute: Callable[[], _Stage]) -> _Stage:
        """Returns what `compute` gives, or gave in an earlier run on equal `inputs`. Its spills stay with it.

        A stage holds one rank's share. So it counts only if all the ranks still have it from one run, and also have
        the stages before it from the run that it was built on. Collective.
        """
        folder = self.folder / f"{name}-{digest([inputs, self.folder, self.team.size, self._last_token])}"
        done = _Done.model_validate_json((folder / _DONE).read_bytes()) if (folder / _DONE).exists() else None
        tokens = self.team.gather_json(done and done.token)
        if done and len(set(tokens)) == 1:
            log_finished_stage(name)
            self._last_token = done.token
            return result_type.model_validate_json(done.result)
        self.drop(name)
        folder.mkdir()
        self._last_token = self.team.gather_json(secrets.token_hex(8))[0]
        outer_stage = self._stage
        self._stage = folder
        with timed_stage(name):
            try:
                result = compute()
            finally:
                self._stage = outer_stage
            for file in folder.iterdir():
                with file.open("rb") as stream:
                    os.fsync(stream.fileno())
            done = _Done(token=self._last_token, result=result.model_dump_json())
            Location.of(folder / _DONE).write(done.model_dump_json().encode())
            self.team.barrier()
        return result

    def keep(self, name: str) -> Path:
        """Returns a folder for costly work, which stays until a build succeeds. Its user must check what is in it."""
        folder = self.folder / f"{_KEPT}{name}"
        folder.mkdir(exist_ok=True)
        return folder

    def drop(self, name: str) -> None:
        """Removes a stage's files, whatever inputs it had."""
        for folder in self.folder.glob(f"{name}-*"):
            (folder / _DONE).unlink(missing_ok=True)  # First, or a kill could leave a finished stage with files gone.
            shutil.rmtree(folder)

    def used_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.glob("*/*"))

    def spill(self, dtype: str = "u1") -> Spill:
        """Returns a new, empty array in the folder of the current stage."""
        return Spill(path=str(self._stage / str(next(self._numbers))), dtype=dtype)

    def ids(self, text: bool) -> Ids:
        """Returns a new, empty list of ids, which are text or integers."""
        if not text:
            return Ids(values=self.spill("i8"))
        return Ids(values=self.spill(), offsets=self.spill().append(pa.array([0]).to_numpy()), type="string")

    def map(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """Calls a function on several threads and yields its results in order. Each thread runs one ahead at most."""
        threads = self.budget.threads
        started: deque[Future[_Result]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for item in items:
                started.append(pool.submit(function, item))
                if len(started) > threads:
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()

    def spans(self, rows: int, row_bytes: int) -> list[tuple[int, int]]:
        """Cuts rows into runs of a chunk each."""
        step = max(self.budget.chunk_bytes // max(row_bytes, 1), 1)
        return [(first, min(first + step, rows)) for first in range(0, rows, step)]

    def pack_spans(self, lengths: list[int], row_bytes: int) -> list[list[tuple[int, int, int]]]:
        """Cuts the rows of several tables into chunks. Each is a list of a table's index and a run of its rows."""
        step = max(self.budget.chunk_bytes // max(row_bytes, 1), 1)
        chunks: list[list[tuple[int, int, int]]] = []
        room = 0
        for index, length in enumerate(lengths):
            first = 0
            while first < length:
                if not room:
                    chunks.append([])
                    room = step
                count = min(room, length - first)
                chunks[-1].append((index, first, first + count))
                first += count
                room -= count
        return chunks
