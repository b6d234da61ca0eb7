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
from partition.publish import Publication
from sampling.ranks import Ranks

log = logging.getLogger(__name__)

KIND = "embeddings"
Shard = tuple[str, ...]
"""The stems of the files that are finished together: `<folder>/<number>`."""
_SHARD_BYTES, _LEAST_ROWS, _SHARDS_A_PART = 1 << 28, 1 << 14, 4


def rows_of_a_shard(count: int, parts: int, row_bytes: int) -> int:
    """Few enough to give a host's ranks some shards each, and to lose little to a kill."""
    return max(1, min(_SHARD_BYTES // row_bytes, max(_LEAST_ROWS, -(-count // (parts * _SHARDS_A_PART)))))


class Output:
    def __init__(self, publication: Publication, ranks: Ranks, origin: dict[str, Any], shards: list[Shard]) -> None:
        """`origin` is all that decides the content, and so tells a resumed job from another."""
        self._publication, self._ranks, self._origin, self._shards = publication, ranks, origin, shards
        self._build = hashlib.sha256(json.dumps([origin, shards]).encode()).hexdigest()[:12]
        self._open: tuple[Shard, dict[str, pq.ParquetWriter]] | None = None
        self._held, self._rows, self._written = ExitStack(), dict[str, int](), dict[str, int]()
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
            with ranks.together():
                if ranks.rank == 0 and held.enter_context(publication.writing(names, resumable=True)):
                    notes = [publication.note_on(self._name(shard[0])) for shard in self._shards]
            with ranks.together():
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
            files = {
                n: {"rows": rows}
                for own in [*earlier.values(), *ranks.main.gather_json(self._written)]
                for n, rows in own.items()
            }
            with ranks.together():
                if ranks.rank == 0:
                    publication.commit({**self._origin, "files": dict(sorted(files.items()))})

    def write(self, shard: Shard, stem: str, table: pa.Table) -> None:
        """A rank writes all of one shard before it begins another."""
        if self._open and self._open[0] != shard:
            self._finish_shard()
        self._open = self._open or (shard, {})
        if (name := self._name(stem)) not in (writers := self._open[1]):
            sink = self._held.enter_context(self._publication.staged(name).create())
            # Embeddings neither compress nor gain from statistics, and trying would take as long as computing them.
            options = {"compression": "none", "use_dictionary": ["prediction"], "write_statistics": ["id"]}
            writers[name] = self._held.enter_context(pq.ParquetWriter(sink, table.schema, **options))
        writers[name].write_table(table)
        self._rows[name] = self._rows.get(name, 0) + len(table)

    def _finish_shard(self) -> None:
        if self._open:
            self._held.close()
            self._publication.note(self._name(self._open[0][0]), self._rows)
            self._open, self._written, self._rows = None, self._written | self._rows, {}
