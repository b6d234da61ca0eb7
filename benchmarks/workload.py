"""The reference workload, and its graph as the peer takes it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launch import console, machine
from launch.config import Config
from launch.settings import merged, read_arguments
from launch.training.trainer import Trainer
from partition.build import build_store
from partition.generate import generate
from partition.publish import MANIFEST
from sampling.column import Column
from sampling.ranks import Ranks
from sampling.shards import ShardedGraph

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


@contextmanager
def trainer_for(arguments: list[str]) -> Iterator[Trainer]:
    """Set up as launch/train.py sets it up, threads and allocator included."""
    console.start_logging(True)
    config, ranks = prepare(arguments), Ranks()
    with machine.prepared(config, ranks) as device:
        yield Trainer(config, ShardedGraph(config.path("store"), ranks), device)
    ranks.close()


def whole(column: Column) -> Tensor:
    return torch.from_numpy(np.concatenate(list(column.pieces.values())))


def dgl_graph(graph: ShardedGraph) -> Any:
    """In memory, in CSC alone, and with the store's numbering, so that DGL has the same locality as we do.

    Ids are 64-bit: on 32-bit ids, DGL 1.1.3's fused sampler returns blocks that point outside their nodes.
    """
    os.environ.setdefault("DGLBACKEND", "pytorch")
    import dgl

    dgl.utils.set_num_threads(torch.get_num_threads())
    offsets = torch.nn.functional.pad(whole(graph.spans[0])[:, 1], (1, 0))
    sources = whole(graph.edge_column(0, "src")).long()
    return dgl.graph(("csc", (offsets, sources, sources[:0])), num_nodes=len(offsets) - 1).formats("csc")
