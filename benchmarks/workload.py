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

REFERENCE = Path(__file__).parent.parent / "configs" / "reference.yaml"


def prepare(arguments: list[str]) -> Config:
    """The reference config with any overrides. Its tables and store are built on first use, and kept."""
    settings = read_arguments([f"config={REFERENCE}", *arguments])
    config = Config.of(settings)
    folder = Path(config.path("out")).parent / "-".join(map(str, [*config.shape.model_dump().values(), config.seed]))
    tables, store = str(folder / "tables"), str(folder / "store")
    config = Config.of(merged(settings, {"out": tables, "data": {"dir": tables}, "store": store}))
    if not Path(store, MANIFEST).exists():
        generate(config.shape, tables, config.seed, overwrite=True)
        build_store(config.data, config.partition, store, config.seed)
    return config


def with_relations(config: Config) -> Config:
    """The same graph with its edges dealt to two relations, and so with four, their reverses included."""
    tables, store = Path(config.path("out")), Path(config.path("store")).with_name("typed")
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
    """Each is set up as launch/train.py sets it up, threads and allocator included."""
    console.start_logging(True)
    config, ranks = prepare(arguments), Ranks()
    with machine.set_up_rank(config, ranks) as device:

        def make(own: Config) -> Trainer:
            trainer = Trainer(own, ShardedGraph(own.path("store"), ranks), device)
            trainer.prepare(trainer.total_steps)
            return trainer

        yield make
    ranks.close()


@contextmanager
def trainer_for(arguments: list[str]) -> Iterator[Trainer]:
    with trainers(arguments) as make:
        yield make(prepare(arguments))


def whole(column: Column) -> Tensor:
    return torch.from_numpy(np.concatenate(list(column.pieces.values())))


def csc(graph: ShardedGraph, relation: int = 0) -> tuple[Tensor, Tensor]:
    """Offsets and sources in the store's numbering, so that a peer has the same locality as we do."""
    return torch.nn.functional.pad(whole(graph.spans[relation])[:, 1], (1, 0)), whole(
        graph.edge_column(relation, "src")
    )
