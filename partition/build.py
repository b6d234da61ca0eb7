"""Builds a store from tables, in stages: read the nodes, read the edges, place the nodes, write."""

import logging
from importlib.metadata import version
from pathlib import Path

from partition.assign import Placement, place_nodes, require_library_memory
from partition.config import DataConfig, PartitionConfig
from partition.expander import build_expander, require_plain
from partition.external.budget import Budget, Size, format_bytes, require_disk
from partition.external.workspace import Watch, Workspace, scratch_folder, unwatched
from partition.files.location import Location
from partition.graph import Edges, EdgeType, Graph
from partition.ingest import GraphReader, Sources, open_sources
from partition.ingest.overlap import refuse_store_among_tables
from partition.store.manifest import KIND
from partition.store.publish import Publication
from partition.store.reader import Store
from partition.store.summary import list_table_lines
from partition.store.write import write_store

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
) -> Store:
    """Partitions a graph and returns its store. After a kill, the same call continues.

    Args:
        data: The tables, and how to read them.
        config: The number of parts, the method and the memory budget.
        store: The folder or URL to write.
        seed: Decides the placement, any drawn split and any expander.
        overwrite: Whether to replace a store that is there.
        threads: The most threads to use. None means one for each core.
        watch: Shows progress.
        sources: Stands in for the tables that `data` would name.
    """
    publication = Publication(Location.of(store), KIND, overwrite)
    refuse_store_among_tables(data, publication.root)
    publication.check()
    like = None if data.like is None else Store(data.like)
    work = Workspace(scratch_folder(publication.root, config.scratch), Budget(config.memory, threads), watch)
    reader = GraphReader(work, sources or open_sources(data, work.folder, work.team), data, like, seed)
    _check_resources(work, reader.estimate(), data, config, publication.root)
    inputs = [
        version("unified-gnn"),
        data.model_dump(),
        reader.sources.stamp(),
        like and like.manifest.fingerprint,
        seed,
    ]
    with work.hold():
        nodes = work.stage("nodes", inputs, Graph, reader.read_nodes)
        graph = work.stage("edges", inputs, Graph, lambda: reader.read_edges(nodes))
        size = graph.measure(work.team)
        work.budget.plan(size)
        if data.expander:
            require_plain(graph)
        log.info(f"Read {graph.num_nodes:,} nodes and {size.edges:,} edge rows")
        placement_inputs = [inputs, config.model_dump(exclude={"scratch"})]
        placement = work.stage(
            "placement", placement_inputs, Placement, lambda: place_nodes(work, graph, config, seed, inputs)
        )
        work.drop("adjacency")
        if data.expander:  # After the placement, which random edges would only blur.
            graph.edges.append(build_expander(work, graph, data.expander, seed))
        log.info(f"Writing {publication.root}")
        write_store(work, _split_relations(work, graph), placement, publication)
    for line in list_table_lines(graph.tables):
        log.info(line)
    return Store(store)


class _OneRelation(Edges, EdgeType):
    """What the writer takes."""


def _split_relations(work: Workspace, graph: Graph) -> Graph:
    relations = []
    for edges in graph.edges:
        for code, relation in enumerate(edges.relations):
            spills = {"src": edges.src, "dst": edges.dst, **edges.columns}
            if edges.codes is not None:
                is_own = edges.codes.mapped() == code
                spills = {name: work.spill().append(spill.mapped()[is_own]) for name, spill in spills.items()}
            own = {"src": spills.pop("src"), "dst": spills.pop("dst"), "columns": spills, "codes": None}
            relations.append(_OneRelation(**dict(edges) | dict(relation) | own))
    return graph.model_copy(update={"edges": relations})


def _check_resources(work: Workspace, size: Size, data: DataConfig, config: PartitionConfig, root: Location) -> None:
    """Plans the budget from an estimate, and refuses early what memory or disk cannot hold."""
    work.budget.plan(size)
    if config.method == "multilevel":  # Where edges are listed both ways, there are no more than the rows.
        require_library_memory(work.budget, size.nodes, size.edges)
    scratch = size.scratch_bytes(data.both_ways)
    store = size.store_bytes(data.both_ways)
    needs = {"scratch files": (work.folder, max(scratch - work.used_bytes(), 0))}
    if root.is_local:
        needs["the store"] = (Path(root.path), store)
    require_disk(needs)
    log.info(f"About {size.edges:,} edge rows; up to {format_bytes(scratch)} of scratch files in {work.folder}")
