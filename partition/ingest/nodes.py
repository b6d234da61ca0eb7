"""Reads a rank's range of one node table, or of the graph table of a set."""

import logging
from bisect import bisect_right

import numpy as np
import pyarrow as pa

from partition.errors import DataError
from partition.external.sparse import FeatureWriter, SparseSpill
from partition.external.spill import Spill
from partition.graph import ForeignKey, Nodes
from partition.ingest.agreement import find_first
from partition.ingest.directory import NO_IDS, IdCollector, IdTable
from partition.ingest.ids import IdMap, list_id_spans
from partition.ingest.links import LINK
from partition.ingest.rows import RowReader, Rows
from partition.ingest.scratch import ColumnWriter, measure_time_ranges
from partition.ingest.splits import draw_split
from partition.store.manifest import NodeType, split_column
from partition.store.reader import Store

log = logging.getLogger(__name__)


class NodeTableReader:
    """Reads one table into scratch files. All the ranks call `read`, and then any `add_drawn_split`."""

    def __init__(self, reader: RowReader, graph_ids: IdTable | IdCollector | None) -> None:
        """`graph_ids` numbers the graphs that nodes name. It is None for the table of the graphs themselves."""
        self._reader = reader
        self._work = reader.work
        self._graph_ids = graph_ids
        self._ids = IdMap(self._work)
        self._num_rows = 0
        self._batch_starts: list[int] = []
        self._batch_files: list[str] = []
        self._repeat: tuple[int, int] | None = None
        """The first of this rank's rows whose id an earlier one has, and that earlier row."""
        self._unknown_graph: str | None = None
        self._foreign_keys = [
            ForeignKey(column=column, target=target, rows=self._work.spill("i4"), ids=self._work.ids(text=True))
            for column, target in reader.source.links.items()
        ]

    def read(self) -> tuple[Nodes, IdTable]:
        """Returns this rank's nodes, and the table in which to look up those of all."""
        reader = self._reader
        team = self._work.team
        columns, features = self._read_batches()
        bounds = team.find_bounds(self._num_rows)
        if not bounds[-1]:
            raise DataError(f"{reader.source.config.origin} has no rows")
        if "id" not in reader.encoders:  # Rows with links may go by their numbers.
            for span in self._work.spans(self._num_rows, 64):
                self._ids.add(pa.array(bounds[team.rank] + np.arange(*span)))
        self._ids.settle_type()
        nodes = Nodes(ids=self._ids.ids, bounds=bounds, columns=columns, foreign_keys=self._foreign_keys)
        id_table = IdTable(self._work, nodes, self._ids)
        self._refuse_repeated_ids(nodes, id_table)
        if message := find_first(team, self._unknown_graph):
            raise DataError(message)
        if isinstance(features, Spill):
            nodes.columns["feat"] = features
        else:
            nodes.sparse_features = features
        self._describe(nodes)
        return nodes, id_table

    def _read_batches(self) -> tuple[dict[str, Spill], Spill | SparseSpill | None]:
        """Returns the columns, and apart from them the features of nodes."""
        graph_ids = self._graph_ids if "graph" in self._reader.encoders else None
        columns = ColumnWriter(self._work)
        features = FeatureWriter(self._work)
        for rows in self._reader.read_in_step(exchanges=graph_ids is not None and graph_ids.exchanges):
            if graph_ids is not None:
                self._number_graphs(rows, graph_ids)
            if rows is None or self._repeat:
                continue
            self._take_ids(rows)
            if self._graph_ids is not None and "feat" in rows.columns:
                features.append(rows.columns.pop("feat"))
            columns.append(rows.columns)
        return columns.finish(), features.finish()

    def _number_graphs(self, rows: Rows | None, graph_ids: IdTable | IdCollector) -> None:
        """Puts the number of each node's graph for its id. Only where the graphs have no table may it be a new one."""
        ids = rows.columns["graph"] if rows else NO_IDS
        numbers = graph_ids.find(ids)
        if rows is None:
            return
        rows.columns["graph"] = numbers
        if (numbers < 0).any() and not self._unknown_graph:
            unknown = ids[int(numbers.argmin())].as_py()
            self._unknown_graph = f"{rows.table.file} names the graph {unknown!r:.80}, which is not in the graph table"
            self._reader.stop()

    def _take_ids(self, rows: Rows) -> None:
        """Takes the ids and the foreign keys out of a batch. A repeated id ends this rank's reading."""
        first_row = self._num_rows
        self._batch_starts.append(first_row)
        self._batch_files.append(str(rows.table.file))
        for foreign_key in self._foreign_keys:
            keys = rows.columns.pop(LINK + foreign_key.column)
            foreign_key.rows.append((first_row + np.flatnonzero(keys.is_filled)).astype(np.int32))
            foreign_key.ids.append(keys.ids)
        if "id" not in rows.columns:
            self._num_rows += len(keys.is_filled)
            return
        numbers = self._ids.add(rows.columns.pop("id"))
        self._num_rows = len(self._ids)
        if self._num_rows < first_row + len(numbers):
            repeat = int((numbers != first_row + np.arange(len(numbers))).argmax())
            self._repeat = first_row + repeat, int(numbers[repeat])
            self._reader.stop()

    def _refuse_repeated_ids(self, nodes: Nodes, id_table: IdTable) -> None:
        """Refuses the first row, over all the ranks, whose id an earlier row has."""
        team = self._work.team
        offset = nodes.bounds[team.rank]
        values = nodes.ids.mapped()
        repeats = []  # Each is one of this rank's rows, the number of the earlier node, and their id.
        if self._repeat:
            row, earlier_row = self._repeat
            repeats.append((row, offset + earlier_row, values[earlier_row].as_py()))
        for span in team.in_step(list_id_spans(self._work, nodes.ids)) if id_table.has_repeats else []:
            first, last = span or (0, 0)
            numbers = id_table.find(values[first:last])
            for at in np.flatnonzero(numbers < offset)[:1].tolist():
                repeats.append((first + at, int(numbers[at]), values[first + at].as_py()))
        own = min(repeats, key=lambda repeat: repeat[0], default=None)
        found = find_first(team, own and [*own[1:], self._name_file(own[0])])
        if found is None:
            return
        earlier, repeated_id, file = found
        holds_earlier = 0 <= earlier - offset < self._num_rows
        earlier_file = find_first(team, self._name_file(earlier - offset) if holds_earlier else None)
        files = " and ".join(dict.fromkeys([earlier_file, file]))
        noun = "graph" if self._graph_ids is None else "node"
        raise DataError(f"the {noun} id {repeated_id!r:.80} is given more than once, in {files}")

    def _name_file(self, row: int) -> str:
        return self._batch_files[bisect_right(self._batch_starts, row) - 1]

    def _describe(self, nodes: Nodes) -> None:
        description = nodes.description = self._reader.describe(nodes.list_columns())
        if nodes.sparse_features:
            description.sparse = True
        if "time" in nodes.columns:
            description.times = self._reader.describe_times(*measure_time_ranges(self._work, nodes.columns["time"]))
        if "fold" in nodes.columns:
            fold_sizes = np.bincount(nodes.columns["fold"].mapped() + 1)[1:]
            description.folds = np.unique(self._work.team.concatenate(np.flatnonzero(fold_sizes))).tolist()

    def add_drawn_split(self, name: str, nodes: Nodes, seed: int, earlier: Store | None) -> None:
        """Draws a split, if the nodes have labels and none. `earlier` is the store of `data.like`."""
        description = nodes.description
        if not description.label or description.splits or "fold" in nodes.columns:
            return
        like = self._reader.like
        earlier_nodes = like if isinstance(like, NodeType) else None
        origin = earlier.manifest.split_origin(earlier_nodes) if earlier and earlier_nodes else None
        seed = origin if isinstance(origin, int) else seed
        description.split_origin = seed if origin is None else origin
        codes = draw_split(self._work, self._ids, nodes.columns["label"], seed, earlier, earlier_nodes)
        nodes.columns[split_column("split")] = self._work.spill().append(codes)
        description.columns = nodes.list_columns()
        description.splits = ["split"]
        description.random_split = True
        by_time = "; since they have times, a run splits them by time instead" if "time" in nodes.columns else ""
        log.info(
            f"{name!r} has no split column: drew a 60/20/20 split of its labels from their ids and the seed "
            f"{seed}{by_time}"
        )
