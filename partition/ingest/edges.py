"""Reads a rank's share of one edge table, with the nodes' numbers in place of their ids."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from partition.errors import DataError
from partition.external.spill import Spill
from partition.graph import Edges, EdgeType
from partition.ingest.agreement import find_first
from partition.ingest.directory import NO_IDS, IdCollector, IdTable
from partition.ingest.encoders import RelationEncoder
from partition.ingest.rows import RowReader, Rows
from partition.ingest.scratch import ColumnWriter, measure_time_ranges, renumber
from partition.ingest.sets import Membership
from partition.store.manifest import TableRecord

log = logging.getLogger(__name__)

ENDS = ("src", "dst")


class EdgeTableReader:
    """Reads one edge table, which a `relation` column may divide into several relations. All the ranks call `read`."""

    def __init__(
        self,
        key: tuple[str, str, str],
        reader: RowReader,
        id_tables: Mapping[str, IdTable | IdCollector],
        membership: Membership | None,
    ) -> None:
        """`id_tables` has every node type. Only a set of graphs has a `membership`."""
        self._name = key[1]
        self._types = dict(zip(ENDS, key[::2], strict=True))
        self._reader = reader
        self._work = reader.work
        self._id_tables = id_tables
        self._membership = membership
        self._num_edges = 0
        self._num_dangling = 0
        self._first_dangling: str | None = None

    def read(self) -> tuple[Edges, TableRecord]:
        """Returns this rank's edges, and how the table was read."""
        ends = {end: self._id_tables[ntype] for end, ntype in self._types.items()}
        adds_nodes = any(isinstance(id_table, IdCollector) for id_table in ends.values())
        columns = ColumnWriter(self._work)
        for rows in self._reader.read_in_step(exchanges=any(id_table.exchanges for id_table in ends.values())):
            numbers = {end: id_table.find(rows.columns[end] if rows else NO_IDS) for end, id_table in ends.items()}
            if adds_nodes:
                self._plan_for_new_nodes()
            if rows is None:
                continue
            batch = self._drop_dangling(rows, rows.columns | numbers)
            if self._membership:
                self._membership.check(self._types, batch, str(rows.table.file))
            columns.append(batch)
        if self._membership:
            self._membership.refuse_crossing()
        self._report_left_out()
        return self._describe(columns.finish())

    def _plan_for_new_nodes(self) -> None:
        budget = self._work.budget
        num_nodes = sum(id_table.count for id_table in self._id_tables.values())
        if num_nodes > budget.size.nodes:
            budget.plan(replace(budget.size, nodes=num_nodes))

    def _drop_dangling(self, rows: Rows, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the batch without the edges that name an unknown node, which it counts."""
        dangles = (batch["src"] | batch["dst"]) < 0
        self._num_edges += len(dangles)
        if not dangles.any():
            return batch
        if self._first_dangling is None:
            row = int(dangles.argmax())
            end = "src" if batch["src"][row] < 0 else "dst"
            unknown_id = rows.columns[end][row].as_py()
            self._first_dangling = f"{unknown_id!r:.80} in {rows.table.file} is not among the {self._types[end]!r} ids"
        self._num_dangling += int(dangles.sum())
        return {name: values[~dangles] for name, values in batch.items()}

    def _report_left_out(self) -> None:
        """Warns of the edges that all the ranks have left out, or refuses them."""
        team = self._work.team
        counts = team.gather_json([self._num_edges, self._num_dangling, self._reader.num_dropped])
        num_edges, num_dangling, num_dropped = map(sum, zip(*counts, strict=True))
        if num_dropped:
            log.warning(f"{num_dropped:,} of the {num_edges + num_dropped:,} {self._name!r} edges lack an end; dropped")
        if num_dangling:
            verb = "names" if num_dangling == 1 else "name"
            example = find_first(team, self._first_dangling)
            message = f"{num_dangling:,} of the {num_edges:,} {self._name!r} edges {verb} an unknown node: {example}"
            if self._reader.data.dangling == "error":
                raise DataError(f"{message}; data.dangling=drop leaves such edges out")
            log.warning(f"{message}; dropped")

    def _describe(self, columns: dict[str, Spill]) -> tuple[Edges, TableRecord]:
        reader = self._reader
        had_batches = bool(columns)
        src, dst = (columns.pop(end) if had_batches else self._work.spill("i4") for end in ENDS)
        names = [self._name]
        codes = columns.pop("relation", None)
        if codes is not None:
            names, codes = self._name_relations(codes)
        edges = Edges(
            src_type=self._types["src"],
            dst_type=self._types["dst"],
            relations=[EdgeType(name=self._name)],
            src=src,
            dst=dst,
        )
        if not (had_batches and names):
            return edges, reader.make_record(None)
        edges.codes = codes
        edges.columns = columns
        description = reader.describe(list(columns))
        ranges: list[tuple[float, float] | None] = [None] * len(names)
        if "time" in columns:
            ranges = measure_time_ranges(self._work, columns["time"], codes, len(names))
        edges.relations = [
            EdgeType(name=name, description=description.model_copy(update={"times": reader.describe_times(extremes)}))
            for name, extremes in zip(names, ranges, strict=True)
        ]
        extremes = [time for pair in ranges if pair for time in pair]
        return edges, reader.make_record(reader.describe_times((min(extremes), max(extremes)) if extremes else None))

    def _name_relations(self, codes: Spill) -> tuple[list[str], Spill]:
        """Returns the relations that have any edges left, and each edge's position among them."""
        encoder = self._reader.encoders["relation"]
        assert isinstance(encoder, RelationEncoder)
        names = list(map(str, encoder.vocabulary.words))
        if not self._work.team.any(self._num_dangling > 0):
            return names, codes
        is_used = np.zeros(len(names), bool)
        for span in self._work.spans(len(codes), 16):
            is_used[codes.read(*span)] = True
        used = np.unique(self._work.team.concatenate(np.flatnonzero(is_used)))
        new_codes = np.searchsorted(used, np.arange(len(names))).astype(codes.dtype)
        return [names[code] for code in used], renumber(self._work, codes, new_codes)
