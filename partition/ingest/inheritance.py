"""Passes times on along foreign keys, to the rows that have none."""

import logging

import numpy as np

from partition.config import DataConfig
from partition.external.spill import Spill
from partition.external.workspace import Workspace
from partition.graph import Edges, EdgeType, Graph, Nodes
from partition.ingest.scratch import measure_time_ranges
from partition.ingest.times import choose_no_time
from partition.store.manifest import Schema, Times

log = logging.getLogger(__name__)

_ROW_BYTES = 64  # for a row of a chunk, with its temporary arrays


def inherit_times(work: Workspace, graph: Graph, links: list[Edges], edges: list[Edges], data: DataConfig) -> None:
    """Gives each row without a time the latest of the rows that it points to, and each link the time of its row.

    A row that points to no time, in a table whose other rows have one, may be from any time. It takes the store's
    last, so that no earlier example sees it. `edges` are the relations that come from edge tables. Collective.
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
    timeline = _Timeline(
        work,
        graph,
        {link.dst_type for link in inheriting} & timed,
        heirs,
        [table.columns.get("time") for table in tables],
    )
    timeline.propagate(inheriting)
    if timeline.fill_gaps(max(times.last for times in ranges)):
        timeline.propagate(inheriting)
    for ntype in heirs:
        times = timeline.times[ntype]
        if timeline.lacks_own[ntype].any():
            first, last = graph.nodes[ntype].bounds[work.team.rank :][:2]
            own_times = work.spill().append(times[first:last])
            _set_time_column(graph, ntype, own_times, _with_range(ranges[0], times.min().item(), times.max().item()))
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


def _with_range(unit: Times, first: float, last: float) -> Times:
    return unit.model_copy(update={"first": first, "last": last})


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
    for span in work.spans(len(link.src), _ROW_BYTES):
        column.append(row_times[link.src.read(*span)])
    (extremes,) = measure_time_ranges(work, column)
    link.columns = {"time": column}
    link.relations[0].description = Schema(columns=["time"])
    if extremes:
        link.relations[0].description.times = _with_range(unit, *extremes)


class _Timeline:
    """The times of the nodes while they are passed on.

    Every rank holds them all, in 9 bytes for each row that may take one. It follows the links of its own rows, and
    then tells the others their new times.
    """

    def __init__(
        self, work: Workspace, graph: Graph, targets: set[str], heirs: list[str], columns: list[Spill | None]
    ) -> None:
        """`targets` and `heirs` are the timed types that links point to and from, and `columns` all the times."""
        self._work = work
        self._bounds = {ntype: np.array(graph.nodes[ntype].bounds) for ntype in heirs}
        dtype = np.result_type(*(column.dtype for column in columns if column is not None))
        self._no_time = choose_no_time(dtype)
        self.times = {
            ntype: work.team.concatenate(graph.nodes[ntype].columns["time"].mapped())
            for ntype in sorted(targets - set(heirs))
        }
        self.lacks_own: dict[str, np.ndarray] = {}
        for ntype in heirs:
            nodes = graph.nodes[ntype]
            times = self.times[ntype] = np.full(nodes.count, self._no_time)
            if "time" in nodes.columns:
                own = nodes.columns["time"].mapped()
                first = nodes.bounds[work.team.rank]
                np.copyto(times[first : first + len(own)], own, where=own != choose_no_time(own.dtype))
                work.team.spread(times, self._bounds[ntype])
            self.lacks_own[ntype] = times == self._no_time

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
        num_risen = sum(self._raise_times(link, link.src.read(*span), link.dst.read(*span)) for span in spans)
        has_risen = self._work.team.any(num_risen > 0)
        if has_risen:
            self._work.team.spread(self.times[link.src_type], self._bounds[link.src_type])
        return has_risen

    def _follow_chains(self, link: Edges) -> bool:
        """Follows a table's link to itself by pointer jumping: a chain of n rows takes log n passes, and not n."""
        lacks_own = self.lacks_own[link.src_type]
        ancestors = np.arange(len(lacks_own), dtype=np.int32)
        for span in self._work.spans(len(link.src), _ROW_BYTES):
            src, dst = link.src.read(*span), link.dst.read(*span)
            ancestors[src] = np.where(lacks_own[src], dst, src)  # A row with a time of its own ends a chain.
        self._work.team.spread(ancestors, self._bounds[link.src_type])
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
