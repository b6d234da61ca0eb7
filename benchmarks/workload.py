"""The reference workload, and its graph as the peers take it."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import Tensor

from launch import console, machine
from launch.config import Config
from launch.config.settings import merged, read_arguments
from launch.training.trainer import Trainer
from partition.build import build_store
from partition.config import DataConfig
from partition.generate import generate
from partition.store.publish import MANIFEST
from sampling.data.column import Column
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import Ranks
from sampling.spans import expand_spans, offsets_of, span_lengths

REFERENCE = Path(__file__).parent.parent / "configs" / "reference.yaml"


def prepare(arguments: list[str]) -> Config:
    """Returns the reference config with any overrides. Its tables and store are built on first use, and kept."""
    settings = read_arguments([f"config={REFERENCE}", *arguments])
    config = Config.of(settings)
    folder = Path(config.path("out")).parent / "-".join(map(str, [*config.shape.model_dump().values(), config.seed]))
    tables = str(folder / "tables")
    store = str(folder / "store")
    config = Config.of(merged(settings, {"out": tables, "data": {"dir": tables}, "store": store}))
    if not Path(store, MANIFEST).exists():
        generate(config.shape, tables, config.seed, overwrite=True)
        build_store(config.data, config.partition, store, config.seed)
    return config


def with_relations(config: Config) -> Config:
    """Returns a config for the same graph with its edges dealt to two relations: four, with their reverses."""
    tables = Path(config.path("out"))
    store = Path(config.path("store")).with_name("typed")
    if not (store / MANIFEST).exists():
        edges = pq.read_table(tables / "edges.parquet")
        with tempfile.TemporaryDirectory(dir=store.parent) as folder:
            Path(folder, "nodes.parquet").symlink_to((tables / "nodes.parquet").resolve())
            for first, name in enumerate("ab"):
                pq.write_table(edges[first::2], Path(folder, f"edges_node__{name}__node.parquet"))
            build_store(DataConfig(dir=folder), config.partition, str(store), config.seed)
    return config.model_copy(update={"store": str(store)})


@contextmanager
def trainers(arguments: list[str]) -> Iterator[Callable[[Config], Trainer]]:
    """Yields a function that builds a trainer as `ugnn train` does, with the same threads and allocator."""
    console.start_logging(True)
    reference = prepare(arguments)
    ranks = Ranks()
    with machine.set_up_rank(reference, ranks) as device:

        def build_trainer(config: Config) -> Trainer:
            trainer = Trainer(config, ShardedGraph(config.path("store"), ranks), device)
            trainer.prepare(trainer.total_steps)
            return trainer

        yield build_trainer
    ranks.close()


@contextmanager
def trainer_for(arguments: list[str]) -> Iterator[Trainer]:
    """Yields the trainer of the reference config with these overrides."""
    with trainers(arguments) as build_trainer:
        yield build_trainer(prepare(arguments))


def read_column(column: Column) -> Tensor:
    """Returns all of a column's rows, in memory."""
    return torch.from_numpy(column.take(np.arange(column.bounds[-1])))


def read_csc(graph: ShardedGraph, relation: int = 0) -> tuple[Tensor, Tensor]:
    """Returns offsets and sources in the store's numbering, so that a peer has the same locality as we do."""
    spans = read_column(graph.spans[relation]).numpy()
    sources = read_column(graph.edge_column(relation, "src"))
    offsets = offsets_of(span_lengths(spans))
    if offsets[-1] < len(sources):  # The graph is a view, which hides some edges.
        sources = sources[expand_spans(spans)]
    return torch.from_numpy(offsets), sources
