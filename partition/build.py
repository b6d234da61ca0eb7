"""Tables to a store: read, place, write."""

import logging

import psutil

from partition.assign import place
from partition.config import DataConfig, PartitionConfig
from partition.errors import DataError
from partition.ingest import Sources, read_graph
from partition.location import Location
from partition.manifest import KIND
from partition.publish import Publication
from partition.store import Store
from partition.write import write_store

log = logging.getLogger(__name__)

# Peak bytes for each value of the input, with a margin over what generated graphs take.
_NODE_VALUE_BYTES = 14
_EDGE_VALUE_BYTES = 40


def build_store(data: DataConfig, config: PartitionConfig, store: str, seed: int = 0, overwrite: bool = False) -> Store:
    publication = Publication(Location.of(store), KIND, overwrite)
    publication.check()
    sources = Sources.open(data)
    _check_memory(sources, config.memory)
    graph = read_graph(sources, data, seed)
    nodes, rows = (
        sum(map(len, graph.nodes.values())),
        sum(len(e.src) for e in graph.edges if not e.reverse_of),
    )
    log.info(f"Read {nodes:,} nodes and {rows:,} edge rows; assigning them to {config.parts} parts")
    placement = place(graph, config, seed)
    log.info(f"Writing {publication.root}")
    write_store(graph, placement, publication)
    return Store(store)


def _check_memory(sources: Sources, budget: int | None) -> None:
    need = sum(source.values() for source in sources.nodes.values()) * _NODE_VALUE_BYTES
    need += sum(source.values() for source in sources.edges.values()) * _EDGE_VALUE_BYTES
    limit, name = (
        (psutil.virtual_memory().total, "this machine has") if budget is None else (budget, "partition.memory is")
    )
    if need > limit:
        raise DataError(
            f"partitioning holds the graph in memory, which takes about {need / 1e6:,.1f} MB; "
            f"{name} {limit / 1e6:,.1f} MB"
        )
