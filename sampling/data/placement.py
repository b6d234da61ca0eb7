"""What each host keeps of the store in training: all of it, all the edges, or only its own parts.

A host that keeps more asks other hosts for less. Which host takes which examples stays the same, and a draw is the same
wherever it is made, so no result depends on the placement.
"""

import shutil
import tempfile
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from sampling.data.column import Column, concatenate_columns
from sampling.data.lists import NeighborLists
from sampling.data.lists_by_node import ListsByNode
from sampling.data.pages import find_usable_memory
from sampling.data.scratch import open_host_buffer
from sampling.data.shards import ShardedGraph, Table
from sampling.spans import find_segment, offsets_of

Placement = Literal["replicated", "edges", "sharded"]

_BYTES_AT_ONCE = 1 << 26
_SHARE_OF_ROOM = 0.5  # The rest of a host's memory and disk is left for batches, validation and checkpoints.


def list_sampled_columns(graph: ShardedGraph, edge_data: Sequence[str]) -> dict[tuple[Table, str], Column]:
    """Returns the columns that drawing blocks may read, apart from the lists. `edge_data` is that of `Needs`."""
    keys = {key for key in graph.derived_columns if key[1] != "feat"}
    for index, relation in enumerate(graph.manifest.relations):
        names = {"src", *({"weight", *edge_data} & set(relation.columns))}
        keys |= {(graph.edges(index), name) for name in names}
    for nodes in graph.manifest.node_types:
        keys |= {(graph.nodes(nodes.name), name) for name in ("pos", "time") if name in nodes.columns}
    return {key: graph.column(*key) for key in sorted(keys)}


def measure_room(graph: ShardedGraph) -> int:
    """Returns how many bytes of copies every host can hold. Collective.

    They must fit in memory to be read fast. Where a host's ranks share them, they lie in scratch files too.
    """
    ranks = graph.ranks
    room = find_usable_memory()
    if ranks.size > len(ranks.hosts):
        room = min(room, shutil.disk_usage(tempfile.gettempdir()).free)
    return min(ranks.main.gather_json(int(_SHARE_OF_ROOM * room)))


def choose_placement(edge_bytes: int, feature_bytes: int, room: int) -> Placement:
    if edge_bytes + feature_bytes <= room:
        return "replicated"
    return "edges" if edge_bytes <= room else "sharded"


def replicate_edges(graph: ShardedGraph, columns: Mapping[tuple[Table, str], Column], room: int) -> ShardedGraph:
    """Returns a view in which this host can draw any node's edges, given `list_sampled_columns`. Collective."""
    copies = dict(zip(columns, replicate_columns(graph, list(columns.values()), room), strict=True))
    view = graph.with_lists(copies, replicate_lists(graph, graph.lists, room))
    view.has_all_edges = True
    if graph.lists_by_node is not None:
        view.lists_by_node = ListsByNode(view.stack, np.ones(graph.manifest.parts, bool), graph.ranks)
    return view


def replicate_lists(graph: ShardedGraph, all_lists: Sequence[NeighborLists], room: int = 0) -> list[NeighborLists]:
    """Returns some relations' neighbour lists with all their rows on every host. Collective."""
    copies = iter(replicate_columns(graph, [column for lists in all_lists for column in lists.columns.values()], room))
    replicas = []
    for lists in all_lists:
        columns: dict[str, Any] = {name: next(copies) for name in lists.columns}
        replicas.append(replace(lists, **columns))
    return replicas


def replicate_column(graph: ShardedGraph, column: Column, room: int = 0) -> Column:
    """Returns a column that has all the rows on every host. Collective."""
    return replicate_columns(graph, [column], room)[0]


def replicate_columns(graph: ShardedGraph, columns: Sequence[Column], room: int = 0) -> list[Column]:
    """Does the same for many columns. The plain ones that have rows of one shape and type travel together."""
    groups: dict[Hashable, list[int]] = {}
    for position, column in enumerate(columns):
        if graph.is_multi_host and not column.is_replicated:
            key = (column.shape, column.element) if type(column) is Column else position
            groups.setdefault(key, []).append(position)
    replicas = list(columns)
    num_parts = graph.manifest.parts
    for positions in groups.values():
        group = [columns[position] for position in positions]
        pieces = _exchange_parts(graph, group[0] if len(group) == 1 else concatenate_columns(group), room)
        for number, (position, column) in enumerate(zip(positions, group, strict=True)):
            own_pieces = dict(enumerate(pieces[number * num_parts : (number + 1) * num_parts]))
            replicas[position] = Column(column.bounds.tolist(), own_pieces, column.shape, column.element)
            replicas[position].is_replicated = True
    return replicas


def _exchange_parts(graph: ShardedGraph, column: Column, room: int) -> list[np.ndarray]:
    """Returns the rows of every part of a column, or of some that are concatenated. The copy lies host after host.

    In each round, one rank of every host sends a run of its host's rows to one rank of every host. So no host needs
    another's files, and what a job has derived, such as a view without the held-out edges, is not derived again.
    """
    ranks = graph.ranks
    num_hosts = len(ranks.hosts)
    sizes = np.diff(column.bounds)
    owners = np.resize(graph.owners, len(sizes))
    by_host = np.argsort(owners, kind="stable")
    starts = offsets_of(sizes[by_host])
    host_starts = starts[np.searchsorted(owners[by_host], np.arange(num_hosts + 1))].tolist()
    replica = open_host_buffer(ranks, column.num_bytes, column.num_bytes <= room)

    max_rows = max(1, _BYTES_AT_ONCE // (num_hosts * (16 + column.row_bytes)))
    for turn, done in enumerate(range(0, int(np.diff(host_starts).max()), max_rows)):
        runs = [range(first, last)[done : done + max_rows] for first, last in pairwise(host_starts)]
        active_ranks = [host_ranks[turn % len(host_ranks)] for host_ranks in ranks.hosts]
        sending = np.zeros(ranks.size, np.int64)
        receiving = np.zeros(ranks.size, np.int64)
        own_run = range(0)
        if ranks.rank in active_ranks:
            own_run = runs[ranks.host]
            sending[active_ranks] = len(own_run)
            receiving[active_ranks] = [len(run) for run in runs]
        places = np.arange(own_run.start, own_run.stop)
        rows = column.take(places + (column.bounds[by_host] - starts[:-1])[find_segment(starts, places)])
        received = ranks.main.exchange(np.concatenate([rows] * num_hosts), sending, receiving)
        rows_by_rank = np.split(received, receiving.cumsum()[:-1])
        with ranks.fail_together():
            for run, rank in zip(runs, active_ranks, strict=True):
                replica.write(run.start * column.row_bytes, rows_by_rank[rank].astype(column.element, copy=False))
    all_rows = replica.finish(column.element).reshape(starts[-1], *column.shape)
    pieces = np.split(all_rows, starts[1:-1])
    return [pieces[place] for place in np.argsort(by_host)]
