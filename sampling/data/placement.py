"""What each host keeps of the store in training: all of it, all the edges, or only its own parts.

A host that keeps more asks other hosts for less. Which host takes which examples stays the same, and a draw is the same
wherever it is made, so no result depends on the placement.
"""

import copy
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from sampling.data.column import Column
from sampling.data.lists import NeighborLists
from sampling.data.pages import find_usable_memory
from sampling.data.scratch import ScratchColumn
from sampling.data.shards import ShardedGraph, Table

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
    copies = {key: replicate_column(graph, column, room) for key, column in columns.items()}
    view = graph.with_lists(copies, [replicate_lists(graph, lists, room) for lists in graph.lists])
    view.has_all_edges = True
    return view


def replicate_lists(graph: ShardedGraph, lists: NeighborLists, room: int = 0) -> NeighborLists:
    """Returns a relation's neighbour lists with all their rows on every host. Collective."""
    return lists.map_columns(lambda column: replicate_column(graph, column, room))


def replicate_column(graph: ShardedGraph, column: Column, room: int = 0) -> Column:
    """Returns a column that has all the rows on every host. Collective.

    In each round, one rank of every host sends a run of its host's rows to one rank of every host. So no host needs
    another's files, and what a job has derived, such as a view without the held-out edges, is not derived again.
    """
    if column.is_replicated or not graph.is_multi_host:
        return column
    ranks = graph.ranks
    as_sole_host = copy.copy(graph)
    as_sole_host.owners = np.full_like(graph.owners, ranks.host)
    as_sole_host.parts = list(range(len(graph.owners)))
    replica = ScratchColumn(as_sole_host, column.bounds.tolist(), column.shape, column.element, room)

    runs_by_host = _cut_runs(graph, column)
    for turn in range(max(map(len, runs_by_host))):
        runs = [host_runs[turn] if turn < len(host_runs) else range(0) for host_runs in runs_by_host]
        active_ranks = [host_ranks[turn % len(host_ranks)] for host_ranks in ranks.hosts]
        sending = np.zeros(ranks.size, np.int64)
        receiving = np.zeros(ranks.size, np.int64)
        own_run = range(0)
        if ranks.rank in active_ranks:
            own_run = runs[ranks.host]
            sending[active_ranks] = len(own_run)
            receiving[active_ranks] = [len(run) for run in runs]
        rows = column.take(np.arange(own_run.start, own_run.stop))
        received = ranks.main.exchange(np.concatenate([rows] * len(runs)), sending, receiving)
        rows_by_rank = np.split(received, receiving.cumsum()[:-1])
        with ranks.fail_together():
            for run, rank in zip(runs, active_ranks, strict=True):
                replica.write(run.start, rows_by_rank[rank])
    replicated = replica.finish()
    replicated.is_replicated = True
    return replicated


def _cut_runs(graph: ShardedGraph, column: Column) -> list[list[range]]:
    """Returns each host's rows, in runs that are small enough to send to all hosts at once."""
    num_hosts = len(graph.ranks.hosts)
    max_rows = max(1, _BYTES_AT_ONCE // (num_hosts * (16 + column.row_bytes)))
    runs_by_host: list[list[range]] = [[] for _ in range(num_hosts)]
    for part, host in enumerate(graph.owners):
        rows = range(*column.bounds[part : part + 2])
        runs_by_host[host] += [rows[start : start + max_rows] for start in range(0, len(rows), max_rows)]
    return runs_by_host
