"""A trainer's work as DGL, GraphBolt and torch-geometric do it."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.peer_model import PeerModel, descend, train_step
from benchmarks.workload import read_column, read_csc
from launch.training.trainer import Trainer
from sampling.spans import find_segment, offsets_of, span_lengths

ROOT = Path(__file__).parent.parent
# What `keep_freed_memory` sets.
_ALLOCATOR = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**63 - 1}:glibc.malloc.arena_max=1"

Ask = Callable[[str, range], dict[str, Any]]
"""Asks a peer's process to "sample" or to "step" for some steps."""


def model_settings(trainer: Trainer) -> dict[str, Any]:
    """Returns the arguments with which a peer builds the trainer's model."""
    model = trainer.config.model
    (features,) = trainer.loaders.features.values()
    return {
        "name": model.name,
        "widths": [features.shape[0], *[model.hidden] * model.layers],
        "classes": getattr(trainer.model.readout, "out_features", 0),
        "dropout": model.dropout,
        "heads": model.heads,
        "relations": [relation.name for relation in trainer.graph.manifest.relations],
    }


def _read_node_column(trainer: Trainer, name: str) -> Tensor:
    return read_column(trainer.graph.node_column(trainer.graph.ntypes[0], name))


class LinkExamples(NamedTuple):
    """One step of link prediction, by the store's numbers of nodes."""

    ends: Tensor
    """[2, edges]"""
    negatives: Tensor
    """[2, count]: for each end, those that all the edges share."""
    excluded: Tensor
    """The ids, in `read_csc`'s order, of the edges and their reverses."""


def collect_link_examples(trainer: Trainer, steps: range) -> list[LinkExamples]:
    """Returns the examples of each of our batches."""
    spans = read_column(trainer.loader.graph.spans[0]).numpy()
    starts = spans[:, 0].copy()
    num_hidden_before = starts - offsets_of(span_lengths(spans))[:-1]
    examples = []
    for batch in map(trainer.loader.plan, steps):
        (seeds,) = map(torch.from_numpy, batch.seeds.values())
        (pairs,) = batch.pairs
        (removed,) = batch.edge_filter.removed.values()
        excluded = torch.from_numpy(removed - num_hidden_before[find_segment(starts, removed)])
        examples.append(LinkExamples(seeds[pairs.ends], seeds[torch.cat(pairs.negatives)], excluded))
    return examples


class Peer:
    """DGL in this process, with the graph in CSC alone. NumPy allocates the arrays, and so gives them huge pages.

    Ids are 64-bit: on 32-bit ids, DGL 1.1.3's fused sampler returns blocks that point outside their nodes.
    """

    def __init__(self, trainer: Trainer) -> None:
        os.environ.setdefault("DGLBACKEND", "pytorch")
        import dgl

        dgl.utils.set_num_threads(torch.get_num_threads())
        graph = trainer.loader.graph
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

    def sample(self, seeds: Tensor, excluded: Tensor | None = None) -> tuple[Tensor, Tensor, list[Any]]:
        return self.sampler.sample_blocks(self.graph, seeds, excluded)

    def step(self, seeds: Tensor) -> float:
        inputs, _, blocks = self.sample(seeds)
        return train_step(self.model, self.optimizer, blocks, self.features.index_select(0, inputs), self.labels[seeds])

    def link_step(self, examples: LinkExamples) -> float:
        """Sets each end of an edge against the negatives, by a softmax of dot products."""
        seeds, rows = torch.cat([examples.ends, examples.negatives], 1).unique(return_inverse=True)
        inputs, _, blocks = self.sample(seeds, examples.excluded)
        embeddings = self.model(blocks, self.features.index_select(0, inputs))
        ends, negatives = embeddings[rows].split([examples.ends.shape[1], examples.negatives.shape[1]], 1)
        positive = ends.prod(0).sum(1, keepdim=True).expand(2, -1, -1)
        scores = torch.cat([positive, ends.flip(0) @ negatives.mT], 2)
        return descend(self.optimizer, -scores.log_softmax(2)[..., 0].mean())


@contextmanager
def start_peers(trainer: Trainer, seeds: Tensor, names: Sequence[str]) -> Iterator[dict[str, Ask]]:
    """Starts each peer in its environment, build/NAME, and yields the functions that ask them for steps."""
    offsets, sources = read_csc(trainer.graph)
    arrays = {"offsets": offsets, "sources": sources, "seeds": seeds}
    arrays |= {"features": _read_node_column(trainer, "feat"), "labels": _read_node_column(trainer, "label").long()}
    settings = {"threads": torch.get_num_threads(), "lr": trainer.config.train.lr, "model": model_settings(trainer)}
    env = os.environ | {"GLIBC_TUNABLES": _ALLOCATOR, "DGLBACKEND": "pytorch"}
    env["GOMP_SPINCOUNT"] = "300000"  # OpenMP's own default
    with tempfile.TemporaryDirectory() as folder, ExitStack() as processes:
        for name, values in arrays.items():
            np.save(Path(folder, name), values.numpy())
        Path(folder, "settings.json").write_text(json.dumps(settings | {"fanouts": trainer.loader.fanouts}))
        asks: dict[str, Ask] = {}
        for name in names:
            command = [str(ROOT / "build" / name / "bin" / "python"), "-m", f"benchmarks.{name}", folder]
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=env)
            asks[name] = partial(_ask, processes.enter_context(process))
        yield asks


def _ask(process: subprocess.Popen[str], what: str, steps: range) -> dict[str, Any]:
    assert process.stdin and process.stdout
    print(json.dumps([what, steps.start, steps.stop]), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())
