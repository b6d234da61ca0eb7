"""An output as shards of Parquet. They do not depend on the ranks, and a finished one survives a kill."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from launch.errors import ConfigError
from partition.files.checksums import ChecksumWriter
from partition.store.publish import Publication
from sampling.distributed.ranks import Ranks

log = logging.getLogger(__name__)

KIND = "embeddings"
Shard = tuple[str, ...]
"""The stems of the files that are finished together: `<folder>/<number>`."""
_SHARD_BYTES, _LEAST_ROWS, _SHARDS_A_PART = 1 << 28, 1 << 14, 4


def rows_of_a_shard(count: int, parts: int, row_bytes: int) -> int:
    """Few enough to give a host's ranks some shards each, and to lose little to a kill."""
    return max(1, min(_SHARD_BYTES // row_bytes, max(_LEAST_ROWS, -(-count // (parts * _SHARDS_A_PART)))))


def similarity_of(decoder: str | None) -> str:
    """Returns the metric of nearest neighbours that suits a run with this edge decoder, or with none.

    Only `dot` trains a similarity of two embeddings. The other decoders and the label heads have weights of their own,
    under which a raw dot product means nothing; there the cosine finds the nodes that the model treats alike.
    """
    return "dot" if decoder == "dot" else "cosine"


class Output:
    def __init__(self, publication: Publication, ranks: Ranks, origin: dict[str, Any], shards: list[Shard]) -> None:
        """`origin` is all that decides the content, and so tells a resumed job from another."""
        self._publication, self._ranks, self._origin, self._shards = publication, ranks, origin, shards
        self._build = hashlib.sha256(json.dumps([origin, shards]).encode()).hexdigest()[:12]
        self._open: tuple[Shard, dict[str, pq.ParquetWriter]] | None = None
        self._held = ExitStack()
        self._rows: dict[str, int] = {}
        self._sinks: dict[str, ChecksumWriter] = {}
        self._written: dict[str, dict[str, int]] = {}
        """The manifest's entry for each file that this rank has finished."""
        self.finished: set[Shard] = set()
        """By an earlier job."""

    def _name(self, stem: str) -> str:
        return f"{stem}-{self._build}.parquet"

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Inside, `write` the shards that are not `finished`. Collective."""
        publication, ranks = self._publication, self._ranks
        names, notes = [self._name(stem) for shard in self._shards for stem in shard], []
        with ExitStack() as held:
            with ranks.fail_together():
                if ranks.rank == 0 and held.enter_context(publication.writing(names, resumable=True)):
                    notes = [publication.note_on(self._name(shard[0])) for shard in self._shards]
            with ranks.fail_together():
                if not publication.is_writing(names):
                    raise ConfigError(
                        f"not every host can see {publication.root}; set infer.output to a shared path or URL"
                    )
            notes = ranks.main.gather_json(notes)[0]
            if earlier := {shard: note for shard, note in zip(self._shards, notes, strict=False) if note}:
                log.info(f"Going on with {publication.root}, of which {len(earlier):,} shards are finished")
            self.finished = set(earlier)
            with self._held:
                yield
                self._finish_shard()
            entries = [*earlier.values(), *ranks.main.gather_json(self._written)]
            files = {name: entry for some in entries for name, entry in some.items()}
            with ranks.fail_together():
                if ranks.rank == 0:
                    publication.commit({**self._origin, "files": dict(sorted(files.items()))})

    def write(self, shard: Shard, stem: str, table: pa.Table) -> None:
        """A rank writes all of one shard before it begins another."""
        if self._open and self._open[0] != shard:
            self._finish_shard()
        self._open = self._open or (shard, {})
        if (name := self._name(stem)) not in (writers := self._open[1]):
            self._sinks[name] = ChecksumWriter(self._held.enter_context(self._publication.staged(name).create()))
            sink = pa.PythonFile(self._sinks[name], "w")
            # Embeddings neither compress nor gain from statistics, and trying would take as long as computing them.
            options = {"compression": "none", "use_dictionary": ["prediction"], "write_statistics": ["id"]}
            writers[name] = self._held.enter_context(pq.ParquetWriter(sink, table.schema, **options))
        writers[name].write_table(table)
        self._rows[name] = self._rows.get(name, 0) + len(table)

    def _finish_shard(self) -> None:
        if self._open:
            self._held.close()
            entries = {name: {"rows": rows, "crc32": self._sinks[name].crc32} for name, rows in self._rows.items()}
            self._publication.note(self._name(self._open[0][0]), entries)
            self._written |= entries
            self._open, self._rows, self._sinks = None, {}, {}
