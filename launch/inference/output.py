"""An output as shards of Parquet. They do not depend on the ranks, and a finished one survives a kill."""

import hashlib
import json
import logging
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from launch.errors import ConfigError
from launch.tasks.budget import PARQUET_PAGES
from partition.files.checksums import ChecksumWriter
from partition.store.publish import Publication
from sampling.distributed.ranks import Ranks

log = logging.getLogger(__name__)

KIND = "embeddings"
Shard = tuple[str, ...]
"""The stems of the files that are finished together: `<folder>/<number>`."""
_MAX_SHARD_BYTES = 1 << 28
_MIN_SHARD_ROWS = 1 << 14
_SHARDS_PER_PART = 4


def choose_shard_rows(num_rows: int, num_parts: int, row_bytes: int) -> int:
    """Returns a shard's length: short enough to give a host's ranks some shards each, and to lose little to a kill."""
    even_share = math.ceil(num_rows / (num_parts * _SHARDS_PER_PART))
    return max(1, min(_MAX_SHARD_BYTES // row_bytes, max(_MIN_SHARD_ROWS, even_share)))


def split_into_shards(folder: str, num_rows: int, num_parts: int, row_bytes: int) -> dict[Shard, range]:
    """Returns the rows of each shard, for an output that keeps the order of the user's table."""
    size = choose_shard_rows(num_rows, num_parts, row_bytes)
    runs = [range(start, min(start + size, num_rows)) for start in range(0, num_rows, size)]
    return {(f"{folder}/{number:05d}",): run for number, run in enumerate(runs)}


def deal_chunks(shards: Mapping[Shard, range], chunk_rows: int, ranks: Ranks) -> list[tuple[Shard, range]]:
    """Returns this rank's shards in chunks, padded with empty ones to as many as any rank has. All ranks call it."""
    chunks = []
    for shard, rows in list(shards.items())[ranks.rank :: ranks.size]:
        chunks += [(shard, rows[start : start + chunk_rows]) for start in range(0, len(rows), chunk_rows)]
    return ranks.main.pad_to_longest(chunks, ((), range(0)))


def choose_similarity(decoder: str | None) -> str:
    """Returns the metric of nearest neighbours that suits a run with this edge decoder, or with none.

    `dot` and `cosine` train their own similarity. The other decoders and the label heads have weights of their own,
    under which a raw dot product means nothing; there the cosine finds the nodes that the model treats alike.
    """
    return "dot" if decoder == "dot" else "cosine"


class Output:
    """The files that a job writes. `origin` is all that decides their content, and tells a resumed job from another.

    `paths` says where the `run` and the `store` are, for a server that needs the model.
    """

    def __init__(
        self, publication: Publication, ranks: Ranks, origin: dict[str, Any], shards: list[Shard], paths: dict[str, str]
    ) -> None:
        self._paths = paths
        self._publication = publication
        self._ranks = ranks
        self._origin = origin
        self._shards = shards
        self._build = hashlib.sha256(json.dumps([origin, shards]).encode()).hexdigest()[:12]
        self._thread = ThreadPoolExecutor(1)
        self._last_write: Future[None] | None = None
        self._open_shard: Shard | None = None
        self._open_files = ExitStack()
        self._writers: dict[str, pq.ParquetWriter] = {}
        self._sinks: dict[str, ChecksumWriter] = {}
        self._num_rows: dict[str, int] = {}
        self._written: dict[str, dict[str, int]] = {}
        """The manifest's entry for each file that this rank has finished."""
        self.finished: set[Shard] = set()
        """The shards that an earlier job has finished."""

    def _name_file(self, stem: str) -> str:
        return f"{stem}-{self._build}.parquet"

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Inside, `write` the shards that are not `finished`. At the end they are published. Every rank must enter."""
        publication = self._publication
        ranks = self._ranks
        names = [self._name_file(stem) for shard in self._shards for stem in shard]
        with ExitStack() as stack:
            is_resumed = False
            with ranks.fail_together():
                if ranks.rank == 0:
                    is_resumed = stack.enter_context(publication.writing(names, resumable=True))
            with ranks.fail_together():
                if not publication.is_writing(names):
                    raise ConfigError(
                        f"not every host can see {publication.root}; set infer.output to a shared path or URL"
                    )
            earlier = self._read_notes() if ranks.main.any(is_resumed) else {}
            if earlier:
                log.info(f"Going on with {publication.root}, of which {len(earlier):,} shards are finished")
            self.finished = set(earlier)
            with self._open_files, self._thread:  # After an error too, the thread ends before the files are closed.
                yield
                self._wait_for_write()
                self._finish_shard()
            files: dict[str, Any] = {}
            for entries in [*earlier.values(), *ranks.main.gather_json(self._written)]:
                files |= entries
            self._commit(dict(sorted(files.items())))

    def _read_notes(self) -> dict[Shard, dict[str, Any]]:
        """Returns the manifest's entries for each shard that an earlier job has finished. Every rank must call it."""
        ranks = self._ranks
        shard_of_name = {self._name_file(shard[0]): shard for shard in self._shards}
        with ranks.fail_together():
            notes = self._publication.read_notes(list(shard_of_name)[ranks.rank :: ranks.size])
        all_notes = ranks.main.gather_json(notes)
        return {shard_of_name[name]: note for rank_notes in all_notes for name, note in rank_notes.items()}

    def _commit(self, files: dict[str, Any]) -> None:
        """The ranks share the requests, which on an object store include a copy of each file. All must call it."""
        publication = self._publication
        ranks = self._ranks
        share = slice(ranks.rank, None, ranks.size)
        with ranks.fail_together():
            publication.move_into_place(list(files)[share])
        with ranks.fail_together():
            if ranks.rank == 0:
                publication.write_manifest({**self._origin, "paths": self._paths, "files": files})
        with ranks.fail_together():
            publication.remove_litter(files, share)

    def write(self, shard: Shard, stem: str, table: pa.Table) -> None:
        """Appends rows to one of a shard's files. A rank writes all of one shard before it begins another.

        They are written while the caller computes the next rows, so it must not change their memory.
        """
        self._wait_for_write()
        self._last_write = self._thread.submit(self._append, shard, stem, table)

    def _wait_for_write(self) -> None:
        """Raises any error that the last write has met."""
        if self._last_write is not None:
            self._last_write.result()

    def _append(self, shard: Shard, stem: str, table: pa.Table) -> None:
        if shard != self._open_shard:
            self._finish_shard()
            self._open_shard = shard
        name = self._name_file(stem)
        if name not in self._writers:
            self._open_file(name, table.schema)
        self._writers[name].write_table(table)
        self._num_rows[name] += len(table)

    def _open_file(self, name: str, schema: pa.Schema) -> None:
        stream = self._open_files.enter_context(self._publication.staged(name).create())
        self._sinks[name] = ChecksumWriter(stream)
        # Embeddings neither compress nor gain from statistics, and trying would take as long as computing them.
        options = {"compression": "none", "use_dictionary": ["prediction"], "write_statistics": ["id"]}
        writer = pq.ParquetWriter(pa.PythonFile(self._sinks[name], "w"), schema, **options, **PARQUET_PAGES)
        self._writers[name] = self._open_files.enter_context(writer)
        self._num_rows[name] = 0

    def _finish_shard(self) -> None:
        """Closes the open shard's files, and leaves a note by which a resumed job knows that they are whole."""
        if self._open_shard is None:
            return
        self._open_files.close()
        entries = {name: {"rows": rows, "crc32": self._sinks[name].crc32} for name, rows in self._num_rows.items()}
        self._publication.note(self._name_file(self._open_shard[0]), entries)
        self._written |= entries
        self._open_shard = None
        self._writers.clear()
        self._sinks.clear()
        self._num_rows.clear()
