"""Puts the edges and the features where a run's batches will read them fastest, and logs what it chose."""

import importlib.util
import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from sampling.cache import fill_cache
from sampling.data.learnable import EmbeddingTable
from sampling.data.pages import use_huge_pages
from sampling.data.placement import (
    choose_placement,
    list_sampled_columns,
    measure_room,
    replicate_column,
    replicate_edges,
)
from sampling.device.copies import measure_free_memory
from sampling.device.delivery import Delivery
from sampling.distributed.order import LOADER_THREAD
from sampling.loader import Loader
from sampling.samplers import Sampler

log = logging.getLogger(__name__)

_EMBEDDING_COPIES = 4  # the weights, Adam's two moments, and the best weights
_LEAST_TRIALS = 4
_STEPS_WORTH_HUGE_PAGES = 200  # A shorter run may not read most of the store.
_KEPT = {"replicated": "the whole graph", "edges": "all the edges and its own features", "sharded": "its own parts"}


def place_on_hosts(loader: Loader, sampler: Sampler, steps: int) -> None:
    """Gives each host the copies that `sampler.placement` asks for, and a cache of other features. Collective."""
    # A batch that is made once, or of whole small graphs, or of hop features, reads nothing of other hosts again.
    if loader.graph.is_multi_host and not (sampler.constant or sampler.whole_graphs or sampler.uses_hop_features):
        _replicate(loader, sampler)
    if steps >= _STEPS_WORTH_HUGE_PAGES:
        edges = [loader.graph.edge_column(index, "src") for index in range(len(loader.graph.spans))]
        use_huge_pages([*edges, *loader.features.values()])
    config = sampler.config
    if num_cached := fill_cache(loader, config.cache, config.cache_memory, max(_LEAST_TRIALS, steps // 2)):
        log.info(f"The first host caches {num_cached:,} rows of the others")


def _replicate(loader: Loader, sampler: Sampler) -> None:
    graph = loader.graph
    columns = list_sampled_columns(graph, loader.needs.edge_data)
    edge_bytes = sum(column.num_bytes for column in columns.values()) + sum(lists.num_bytes for lists in graph.lists)
    feature_bytes = sum(column.num_bytes for column in loader.features.values())
    room = measure_room(graph)
    placement = sampler.config.placement
    if placement == "auto":
        placement = choose_placement(edge_bytes, feature_bytes, room)
    log.info(
        f"Placement: {placement}, so each host keeps {_KEPT[placement]} "
        f"(edges {edge_bytes / 1e9:,.2f} GB, features {feature_bytes / 1e9:,.2f} GB, room {room / 1e9:,.2f} GB)"
    )
    if placement == "sharded":
        return
    copied_bytes = edge_bytes + feature_bytes if placement == "replicated" else edge_bytes
    if copied_bytes > room:  # The user has asked for more than fits in memory, so it goes to scratch files.
        room = 0
    loader.graph = replicate_edges(graph, columns, room)
    if placement == "replicated":
        loader.features = {ntype: replicate_column(graph, column, room) for ntype, column in loader.features.items()}


def place_embeddings(tables: Mapping[str, EmbeddingTable], device: torch.device) -> None:
    """Moves the learnable embeddings to the GPUs, if every rank's fit in half of its free memory. Collective."""
    if device.type == "cpu" or not tables:
        return
    channel = next(iter(tables.values())).graph.ranks.main
    num_bytes = _EMBEDDING_COPIES * sum(table.weight.nbytes for table in tables.values())
    size = f"up to {channel.max(num_bytes) / 1e9:,.2f} GB for a rank"
    if channel.any(num_bytes > measure_free_memory(device) // 2):
        log.info(f"The learnable embeddings ({size}) do not fit on the GPUs, so the hosts keep and update them")
        return
    for table in tables.values():
        table.move_to(device)
    log.info(f"The GPUs keep the learnable embeddings ({size})")


def place_on_device(loader: Loader, sampler: Sampler, device: torch.device) -> None:
    """From now on the loader's batches come on the GPU, which keeps what it can of the graph. Collective."""
    on_host = replace(loader)
    loader.delivery = Delivery(device)
    channel = loader.graph.ranks.main
    if sampler.constant:
        return
    if channel.any(importlib.util.find_spec("triton") is None):
        log.warning("Triton is not installed, so the host samples the batches and gathers their features")
        return
    from sampling.device.store import DeviceStore

    room = sampler.config.device_memory
    if room is None:
        room = measure_free_memory(device) // 2
    wants_edges = sampler.draws_uniformly and len(loader.fanouts) > 1
    loader.device_store = DeviceStore(loader.graph, loader.features, loader.needs, device, room, wants_edges)
    if channel.any(not _gives_same_batch(loader, on_host, device)):
        log.warning("This GPU's first batch differs from the host's, so the host makes the batches; run `ugnn doctor`")
        loader.device_store = None
        LOADER_THREAD.has_device_collectives = False
    else:
        log.info(f"Each GPU keeps {loader.device_store}")


def _gives_same_batch(loader: Loader, on_host: Loader, device: torch.device) -> bool:
    """Checks the kernels that sample and gather, on this very GPU and graph."""
    expected = on_host.batch(0)
    batch = loader.batch(0).to(device)
    for ntype, nodes in expected.inputs.items():
        if not np.array_equal(batch.inputs[ntype], nodes):
            return False
    pairs = [(batch.features[ntype][:], rows[:]) for ntype, rows in expected.features.items()]
    for block, expected_block in zip(batch.blocks, expected.blocks, strict=True):
        for key, edges in expected_block.relations.items():
            pairs += [(block.relations[key].offsets, edges.offsets), (block.relations[key].sources, edges.sources)]
    return all(torch.equal(ours.cpu(), theirs) for ours, theirs in pairs)
