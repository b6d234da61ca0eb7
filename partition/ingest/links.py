"""Foreign keys. Each becomes a relation from its table's rows to the rows that they point to, and passes times on."""

import logging
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.config import DataConfig
from partition.errors import DataError
from partition.external.spill import Spill
from partition.external.workspace import Workspace
from partition.graph import Edges, EdgeType, ForeignKey, Graph, Nodes
from partition.ingest.arrow import to_mask
from partition.ingest.cells import DOUBTFUL_ID, Cells
from partition.ingest.ids import IdMap
from partition.ingest.times import choose_no_time
from partition.store.manifest import Schema, Times

log = logging.getLogger(__name__)

LINK = "links:"
"""The field of a foreign key is called this, and then its column."""

_ROW_BYTES = 64  # for a row of a chunk, with its temporary arrays


@dataclass
class Keys:
    """A batch of one foreign key, without its nulls."""

    is_filled: np.ndarray
    """Which rows of the batch have a key."""
    ids: pa.Array
    """Their keys, as text, in which 7 and "7" are one id."""


def read_keys(cells: Cells) -> Keys:
    """Reads a batch of a foreign key. A cell with no value points to nothing."""
    is_filled = ~to_mask(cells.find_missing_ids(doubtful=False))
    ids = cells.select(is_filled).to_ids() if is_filled.any() else pa.nulls(0)
    return Keys(is_filled, ids.cast(pa.large_string()))


def build_link_relations(work: Workspace, graph: Graph, id_maps: dict[str, IdMap], data: DataConfig) -> list[Edges]:
    """Returns a relation for each foreign key, named for its column."""
    return [
        _look_keys_up(work, ntype, key, id_maps[key.target], data)
        for ntype, nodes in graph.nodes.items()
        for key in nodes.foreign_keys
    ]


def _look_keys_up(work: Workspace, ntype: str, key: ForeignKey, targets: IdMap, data: DataConfig) -> Edges:
    relation = Edges(
        src_type=ntype,
        dst_type=key.target,
        relations=[EdgeType(name=key.column)],
        src=work.spill("i4"),
        dst=work.spill("i4"),
    )
    all_ids = key.ids.mapped()
    null_words = pa.array([] if data.verbatim else DOUBTFUL_ID, pa.large_string())
    num_dangling = 0
    example = None
    for first, last in work.spans(len(all_ids), _ROW_BYTES + len(key.ids.values) // max(len(all_ids), 1)):
        ids = all_ids[first:last]
        dst = targets.find(ids)
        is_found = dst >= 0
        relation.src.append(key.rows.read(first, last)[is_found])
        relation.dst.append(dst[is_found])
        unknown = ids.filter(~is_found)
        dangling = unknown.filter(pc.invert(pc.is_in(unknown, null_words)))  # `NA` is null, unless it is an id.
        if len(dangling) and not num_dangling:
            example = dangling[0].as_py()
        num_dangling += len(dangling)
    if num_dangling:
        message = (
            f"data.nodes.{ntype}.links: {num_dangling:,} of the {len(all_ids):,} keys in the column {key.column!r} "
            f"{'is' if num_dangling == 1 else 'are'} not among the {key.target!r} ids, such as {example!r:.80}"
        )
        if data.dangling == "error":
            raise DataError(
                f"{message}; data.dangling=drop keeps such rows without that edge, and `missing` lists spellings of "
                '"no value"'
            )
        log.warning(f"{message}; their rows are kept without that edge")
    return relation


def inherit_times(work: Workspace, graph: Graph, links: list[Edges], edges: list[Edges], data: DataConfig) -> None:
    """Gives each row without a time the latest of the rows that it points to, and each link the time of its row.

    A row that points to no time, in a table whose other rows have one, may be from any time. It takes the store's
    last, so that no earlier example sees it. `edges` are the relations that come from edge tables.
    """
    tables: list[Nodes | Edges] = [*graph.nodes.values(), *edges]
    described: list[Nodes | EdgeType] = [*graph.nodes.values(), *(kind for table in edges for kind in table.relations)]
    ranges = [table.description.times for table in described if table.description.times]
    inheriting = [link for link in links if data.nodes[link.src_type].inherit_time]
    timed = _find_timed_types(graph, inheriting)
    heirs = [ntype for ntype in graph.nodes if ntype in timed and graph.nodes[ntype].foreign_keys]
    for ntype in {link.src_type for link in links} - timed:
        _set_time_column(graph, ntype, None, None)  # Any that it has is empty.
    if not heirs:
        return
    inheriting = [link for link in inheriting if link.dst_type in timed]
    timeline = _Timeline(work, graph, timed, heirs, [table.columns.get("time") for table in tables])
    timeline.propagate(inheriting)
    if timeline.fill_gaps(max(times.last for times in ranges)):
        timeline.propagate(inheriting)
    for ntype in heirs:
        times = timeline.times[ntype]
        if timeline.lacks_own[ntype].any():
            _set_time_column(graph, ntype, work.spill().append(times), _with_range(ranges[0], times.min(), times.max()))
            sources = [link.relations[0].name for link in inheriting if link.src_type == ntype]
            for record in graph.tables:
                if record.key == f"data.nodes.{ntype}" and sources:
                    record.columns["source of missing times"] = sources
    for link in links:
        if link.src_type in timed:
            _add_link_times(work, link, timeline.times[link.src_type], ranges[0])


def _find_timed_types(graph: Graph, links: list[Edges]) -> set[str]:
    """Returns the node types that have times, and those from which a chain of links leads to one."""
    timed = {ntype for ntype, nodes in graph.nodes.items() if nodes.description.times}
    while more := {link.src_type for link in links if link.dst_type in timed} - timed:
        timed |= more
    return timed


def _with_range(unit: Times, first: np.generic, last: np.generic) -> Times:
    return unit.model_copy(update={"first": first.item(), "last": last.item()})


def _set_time_column(graph: Graph, ntype: str, column: Spill | None, times: Times | None) -> None:
    nodes = graph.nodes[ntype]
    if column is None:
        nodes.columns.pop("time", None)
    else:
        nodes.columns["time"] = column
    nodes.description.columns = nodes.list_columns()
    nodes.description.times = times


def _add_link_times(work: Workspace, link: Edges, row_times: np.ndarray, unit: Times) -> None:
    """A key is written with its row. The reverse edge also waits for its own source, as any edge does."""
    column = work.spill().append(row_times[:0])
    extremes = []
    for span in work.spans(len(link.src), _ROW_BYTES):
        times = row_times[link.src.read(*span)]
        column.append(times)
        extremes += [times.min(), times.max()]
    link.columns = {"time": column}
    link.relations[0].description = Schema(columns=["time"])
    if extremes:
        link.relations[0].description.times = _with_range(unit, min(extremes), max(extremes))


class _Timeline:
    """The times of the nodes while they are passed on. Memory holds 9 bytes for each row that may take one."""

    def __init__(
        self, work: Workspace, graph: Graph, timed: set[str], heirs: list[str], columns: list[Spill | None]
    ) -> None:
        """`heirs` are those of the `timed` node types that have links, and `columns` all the store's times."""
        self._work = work
        dtype = np.result_type(*(column.dtype for column in columns if column))
        self._no_time = choose_no_time(dtype)
        self.times = {ntype: graph.nodes[ntype].columns["time"].mapped() for ntype in timed - set(heirs)}
        self.lacks_own: dict[str, np.ndarray] = {}
        for ntype in heirs:
            nodes = graph.nodes[ntype]
            self.times[ntype] = np.full(len(nodes.ids), self._no_time)
            self.lacks_own[ntype] = np.ones(len(nodes.ids), bool)
            if "time" in nodes.columns:
                own = nodes.columns["time"].mapped()
                self.lacks_own[ntype] = own == choose_no_time(own.dtype)
                np.copyto(self.times[ntype], own, where=~self.lacks_own[ntype])

    def propagate(self, links: list[Edges]) -> None:
        """Follows the links again and again until no time rises, so that chains and cycles are settled."""
        risen = set(self.times)
        while risen:
            due = [link for link in links if link.dst_type in risen]
            risen = set()
            for link in due:
                follow = self._follow_chains if link.src_type == link.dst_type else self._follow_link
                if follow(link):
                    risen.add(link.src_type)

    def _follow_link(self, link: Edges) -> bool:
        """Tells whether any time rose."""
        spans = self._work.spans(len(link.src), _ROW_BYTES)
        return sum(self._raise_times(link, link.src.read(*span), link.dst.read(*span)) for span in spans) > 0

    def _follow_chains(self, link: Edges) -> bool:
        """Follows a table's link to itself by pointer jumping: a chain of n rows takes log n passes, and not n."""
        lacks_own = self.lacks_own[link.src_type]
        ancestors = np.arange(len(lacks_own), dtype=np.int32)
        for span in self._work.spans(len(link.src), _ROW_BYTES):
            src, dst = link.src.read(*span), link.dst.read(*span)
            ancestors[src] = np.where(lacks_own[src], dst, src)  # A row with a time of its own ends a chain.
        spans = self._work.spans(len(ancestors), _ROW_BYTES)
        has_risen = False
        while sum(self._raise_times(link, np.arange(*span), ancestors[slice(*span)]) for span in spans):
            has_risen = True
            ancestors = ancestors[ancestors]
        return has_risen

    def _raise_times(self, link: Edges, src: np.ndarray, dst: np.ndarray) -> int:
        """Raises the distinct rows `src` to the times of the rows `dst`, and counts those that rose."""
        offered = self.times[link.dst_type][dst]
        rises = self.lacks_own[link.src_type][src] & (offered > self.times[link.src_type][src])
        self.times[link.src_type][src[rises]] = offered[rises]
        return int(rises.sum())

    def fill_gaps(self, last_time: float) -> bool:
        """Gives `last_time` to the rows that still have none, and tells whether there were any."""
        has_gaps = False
        for ntype in self.lacks_own:
            times = self.times[ntype]
            is_gap = times == self._no_time
            if is_gap.any():
                has_gaps = True
                times[is_gap] = last_time
                log.warning(
                    f"{is_gap.sum():,} of the {len(times):,} {ntype!r} rows have no time and point to none. They take "
                    f"the store's last, so no earlier example sees them. If the table is timeless, set "
                    f"data.nodes.{ntype}.inherit_time=false"
                )
        return has_gaps
