"""Builds a store from tables, in stages: read the nodes, read the edges, place the nodes, write.

Any number of ranks can share each stage, and they build the store that one rank would.
"""

import logging
from importlib.metadata import version
from pathlib import Path
from typing import Any

from partition.assign import place_nodes, require_library_memory
from partition.config import DataConfig, PartitionConfig
from partition.errors import DataError
from partition.expander import build_expander, require_plain
from partition.external.budget import Budget, Size, format_bytes, require_disk
from partition.external.scratch import ScratchFolders
from partition.external.team import Team
from partition.external.workspace import Watch, Workspace, digest, timed_stage, unwatched
from partition.files.location import Location
from partition.graph import Graph
from partition.ingest import GraphReader, Sources, open_sources
from partition.ingest.overlap import refuse_store_among_tables
from partition.store.manifest import KIND
from partition.store.publish import STAGING, Publication
from partition.store.reader import Store
from partition.store.summary import list_table_lines
from partition.store.write import Draft, write_store

log = logging.getLogger(__name__)


def build_store(
    data: DataConfig,
    config: PartitionConfig,
    store: str,
    seed: int = 0,
    overwrite: bool = False,
    threads: int | None = None,
    watch: Watch = unwatched,
    sources: Sources | None = None,
    team: Team | None = None,
) -> Store:
    """Partitions a graph and returns its store. After a kill, the same call continues, on any ranks.

    Args:
        data: The tables, and how to read them.
        config: The number of parts, the method and the memory budget.
        store: The folder or URL to write.
        seed: Decides the placement, any drawn split and any expander.
        overwrite: Whether to replace a store that is there.
        threads: The most threads for each rank. None shares out the host's cores.
        watch: Shows progress.
        sources: Stands in for the tables that `data` would name.
        team: The ranks that share the work, which all make this call. By default, this process alone.
    """
    team = team or Team()
    with team.fail_together():
        _require_same_keys(team, data, config, seed)
        root = Location.of(store)
        refuse_store_among_tables(data, root)
        with Draft(Publication(root, KIND, overwrite), team) as draft, team.fail_together():
            like = None if data.like is None else Store(data.like)
            scratch = ScratchFolders(root, config.scratch, team)
            work = Workspace(scratch.own, Budget(config.memory, threads, team), watch, team)
            reader = GraphReader(work, sources or open_sources(data, work.folder, team), data, like, seed)
            stamp = reader.sources.stamp()
            inputs = [version("unified-gnn"), data.model_dump(), stamp, like and like.manifest.fingerprint, seed]
            draft.identify(digest([inputs, config.model_dump(exclude={"scratch"})]))
            scratch.remove_stale()
            if not draft.is_committed:
                _check_resources(work, reader.estimate(), data, config, root, scratch.is_in_store)
            with work.hold():
                if not draft.is_committed:
                    _run_stages(work, reader, config, inputs, draft)
            scratch.remove_all()
    root.fs.invalidate_cache()
    return Store(store)


def _require_same_keys(team: Team, data: DataConfig, config: PartitionConfig, seed: int) -> None:
    """Refuses ranks that would each build another store. Only their paths and their memory may differ."""
    data_keys = data.model_dump(exclude={"dir", "url", "nodes", "edges", "graphs", "like"})
    keys = {"the version of ugnn": version("unified-gnn"), "seed": seed}
    keys |= {f"data.{key}": value for key, value in data_keys.items()}
    keys |= {f"partition.{key}": value for key, value in config.model_dump(exclude={"scratch", "memory"}).items()}
    first, *others = team.gather_json(keys)
    for rank, other in enumerate(others, 1):
        if name := next((name for name in first if first[name] != other.get(name)), None):
            raise DataError(
                f"{name} is {first[name]} on rank 0 and {other.get(name)} on rank {rank}; "
                "run the same command on every host"
            )


def _run_stages(work: Workspace, reader: GraphReader, config: PartitionConfig, inputs: Any, draft: Draft) -> None:
    data = reader.data
    nodes = work.stage("nodes", inputs, Graph, reader.read_nodes)
    graph = work.stage("edges", inputs, Graph, lambda: reader.read_edges(nodes))
    size = graph.measure(work.team)
    work.budget.plan(size)
    if data.expander:
        require_plain(graph)
    log.info(f"Read {graph.num_nodes:,} nodes and {size.edges:,} edge rows")
    placement = draft.load_placement(graph.num_nodes, graph.graphs.count if graph.graphs else 0)
    if placement is None:
        with timed_stage("placement"):
            placement = place_nodes(work, graph, config, reader.seed, inputs)
    work.drop("adjacency")
    if data.expander:  # After the placement, which random edges would only blur.
        graph.edges.append(build_expander(work, graph, data.expander, reader.seed))
    log.info(f"Writing {draft.publication.root}")
    with timed_stage("writing"):
        write_store(work, graph, placement, draft)
    for line in list_table_lines(graph.tables):
        log.info(line)


def _check_resources(
    work: Workspace, size: Size, data: DataConfig, config: PartitionConfig, root: Location, is_scratch_shared: bool
) -> None:
    """Plans the budget from an estimate, and refuses early what memory or disk cannot hold. Collective."""
    team = work.team
    work.budget.plan(size)
    if config.method == "multilevel":  # Where edges are listed both ways, there are no more than the rows.
        require_library_memory(work.budget, size.nodes, size.edges)
    ranks_on_disk = range(team.size) if is_scratch_shared else team.local_ranks
    scratch = size.scratch_bytes(config.parts, team.size) * len(ranks_on_disk)
    used = team.gather_json(work.used_bytes())
    needs = {"scratch files": (work.folder, max(scratch - sum(used[rank] for rank in ranks_on_disk), 0))}
    if root.is_local:
        staged = sum(file.stat().st_size for file in Path(root.path, STAGING).glob("*/*"))
        needs["the store"] = (Path(root.path), max(size.store_bytes(data.both_ways) - staged, 0))
    # A rank writes a part on each thread, while one more waits for a thread and another is being merged.
    parts_at_once = team.size * (work.budget.threads + 2)
    reused = size.reused_bytes(data.both_ways, config.parts, parts_at_once) * len(ranks_on_disk) // team.size
    require_disk(needs, reused)
    log.info(f"About {size.edges:,} edge rows; up to {format_bytes(scratch)} of scratch files in {work.folder}")
