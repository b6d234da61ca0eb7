"""A trainer's work as DGL and GraphBolt do it."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.peer_model import PeerModel, train_step
from benchmarks.workload import read_column, read_csc
from launch.training.trainer import Trainer

ROOT = Path(__file__).parent.parent
GRAPHBOLT = ROOT / "build" / "graphbolt" / "bin" / "python"
# What `keep_freed_memory` sets.
_ALLOCATOR = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**63 - 1}:glibc.malloc.arena_max=1"


def model_settings(trainer: Trainer) -> dict[str, Any]:
    """Returns the arguments with which a peer builds the trainer's model."""
    model = trainer.config.model
    (features,) = trainer.loaders.features.values()
    return {
        "name": model.name,
        "widths": [features.shape[0], *[model.hidden] * model.layers],
        "classes": trainer.data.target.width,
        "dropout": model.dropout,
        "heads": model.heads,
        "relations": [relation.name for relation in trainer.graph.manifest.relations],
    }


def _read_node_column(trainer: Trainer, name: str) -> Tensor:
    return read_column(trainer.graph.node_column(trainer.graph.ntypes[0], name))


class Peer:
    """DGL in this process, with the graph in CSC alone. NumPy allocates the arrays, and so gives them huge pages.

    Ids are 64-bit: on 32-bit ids, DGL 1.1.3's fused sampler returns blocks that point outside their nodes.
    """

    def __init__(self, trainer: Trainer) -> None:
        os.environ.setdefault("DGLBACKEND", "pytorch")
        import dgl

        dgl.utils.set_num_threads(torch.get_num_threads())
        graph = trainer.graph
        relations = {}
        for index, relation in enumerate(graph.manifest.relations):
            offsets, sources = read_csc(graph, index)
            relations[relation.key] = "csc", (offsets, torch.from_numpy(sources.numpy().astype(np.int64)), offsets[:0])
        self.graph = dgl.heterograph(relations, {graph.ntypes[0]: graph.num_nodes}).formats("csc")
        # DGL lists the outermost hop first.
        self.sampler = dgl.dataloading.NeighborSampler(trainer.loader.fanouts[::-1])
        self.features = _read_node_column(trainer, "feat")
        self.labels = _read_node_column(trainer, "label").long()
        self.model = PeerModel(**model_settings(trainer))
        self.optimizer = torch.optim.Adam(self.model.parameters(), trainer.config.train.lr)

    def sample(self, seeds: Tensor) -> tuple[Tensor, Tensor, list[Any]]:
        return self.sampler.sample_blocks(self.graph, seeds)

    def step(self, seeds: Tensor) -> float:
        inputs, _, blocks = self.sample(seeds)
        return train_step(self.model, self.optimizer, blocks, self.features.index_select(0, inputs), self.labels[seeds])


@contextmanager
def graphbolt(trainer: Trainer, seeds: Tensor) -> Iterator[Callable[[str, range], dict[str, Any]]]:
    """Starts GraphBolt's process, and yields the function that asks it to "sample" or to "step" for some steps."""
    offsets, sources = read_csc(trainer.graph)
    arrays = {"offsets": offsets, "sources": sources, "seeds": seeds}
    arrays |= {"features": _read_node_column(trainer, "feat"), "labels": _read_node_column(trainer, "label").long()}
    settings = {"threads": torch.get_num_threads(), "lr": trainer.config.train.lr, "model": model_settings(trainer)}
    env = os.environ | {"GLIBC_TUNABLES": _ALLOCATOR, "DGLBACKEND": "pytorch"}
    with tempfile.TemporaryDirectory() as folder:
        for name, values in arrays.items():
            np.save(Path(folder, name), values.numpy())
        Path(folder, "settings.json").write_text(json.dumps(settings | {"fanouts": trainer.loader.fanouts[::-1]}))
        command = [str(GRAPHBOLT), "-m", "benchmarks.graphbolt", folder]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=env) as process:

            def ask(what: str, steps: range) -> dict[str, Any]:
                assert process.stdin and process.stdout
                print(json.dumps([what, steps.start, steps.stop]), file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())

            yield ask
