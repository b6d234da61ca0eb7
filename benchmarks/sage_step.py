"""Our sampler and SAGE step beside DGL's NeighborSampler and SAGEConv: `make bench`.

Ours is the `Trainer` that launch/train.py builds. Both sides run in this process, so with the same threads and
allocator settings, on the same seeds, in alternating rounds. It takes `key=value` overrides.
"""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, pairwise
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workload import dgl_graph, trainer_for, whole
from launch import console
from launch.training.trainer import Trainer
from sampling.batch import Batch
from sampling.loader import prefetch

ROUNDS, WARM_UP, TIMED = 4, 3, 10


class PeerModel(nn.Module):
    """The same network as ours, on `dgl.nn.SAGEConv`."""

    def __init__(self, widths: list[int], classes: int, dropout: float) -> None:
        from dgl.nn import SAGEConv

        super().__init__()
        self.convs = nn.ModuleList(SAGEConv(before, after, "mean") for before, after in pairwise(widths))
        self.dropout, self.readout = nn.Dropout(dropout), nn.Linear(widths[-1], classes)

    def forward(self, blocks: list[Any], h: Tensor) -> Tensor:
        for conv, block in zip(self.convs, blocks, strict=True):
            h = conv(block, h)
            if block is not blocks[-1]:
                h = self.dropout(h.relu_())
        return self.readout(h)


class Peer:
    def __init__(self, trainer: Trainer) -> None:
        self.graph = dgl_graph(trainer.graph)
        from dgl.dataloading import NeighborSampler

        config, node_type = trainer.config, trainer.graph.kinds[0]
        self.sampler = NeighborSampler(trainer.loader.fanouts[::-1])  # DGL lists the outermost hop first.
        self.features = whole(trainer.graph.node_column(node_type, "feat"))
        self.labels = whole(trainer.graph.node_column(node_type, "label")).long()
        widths = [self.features.shape[1], *[config.model.hidden] * config.model.layers]
        self.model = PeerModel(widths, trainer.task.target.width, config.model.dropout)
        self.optimizer = torch.optim.Adam(self.model.parameters(), config.train.lr)

    def sample(self, seeds: Tensor) -> tuple[Tensor, Tensor, list[Any]]:
        return self.sampler.sample_blocks(self.graph, seeds)

    def step(self, seeds: Tensor) -> float:
        inputs, _, blocks = self.sample(seeds)
        loss = nn.functional.cross_entropy(
            self.model(blocks, self.features.index_select(0, inputs)), self.labels[seeds]
        )
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def milliseconds(work: Iterator[Any]) -> list[float]:
    """The times between the results of one round, after its warm-up."""
    clock = [time.perf_counter() for _ in islice(work, WARM_UP + TIMED)]
    return [1000 * (after - before) for before, after in pairwise(clock[WARM_UP - 1 :])]


def compare(trainer: Trainer) -> dict[str, Any]:
    peer, loader, length = Peer(trainer), trainer.loader, WARM_UP + TIMED
    relabelling, (kind,) = replace(loader, needs=replace(loader.needs, in_place=False)), trainer.graph.kinds
    seeds = [torch.from_numpy(loader.plan(step).seeds[kind]) for step in range(ROUNDS * length)]

    def sampled(step: int) -> Batch:
        return loader.sample(loader.plan(step), step)

    def relabelled(step: int) -> Batch:
        return relabelling.sample(loader.plan(step), step)

    def our_steps(steps: range) -> Iterator[Any]:
        # The loader runs on past the round, so that the last timed steps pay for sampling like the others.
        with prefetch(loader.batch, range(steps.start, steps.stop + length)) as batches:
            for step in steps:
                yield trainer.step(step, next(batches))

    ours = torch.tensor([[len(b.edges.sources) for b in sampled(step).blocks] for step in range(length)]).sum(0)
    theirs = torch.tensor([[b.num_edges() for b in peer.sample(batch)[2]] for batch in seeds[:length]]).sum(0)
    if ((ours - theirs).abs() > 0.02 * theirs).any():
        sys.exit(f"the samplers do different work: {ours.tolist()} edges against DGL's {theirs.tolist()}")
    contenders: dict[str, Callable[[range], Iterator[Any]]] = {
        "sample": lambda steps: map(sampled, steps),
        "relabelled": lambda steps: map(relabelled, steps),
        "dgl_sample": lambda steps: (peer.sample(seeds[step]) for step in steps),
        "step": our_steps,
        "dgl_step": lambda steps: (peer.step(seeds[step]) for step in steps),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for start in range(0, ROUNDS * length, length):
        for name, work in contenders.items():
            times[name] += milliseconds(work(range(start, start + length)))

    def row(ours: str, theirs: str) -> dict[str, float]:
        ours_ms, dgl_ms = median(times[ours]), median(times[theirs])
        return {"ours_ms": ours_ms, "dgl_ms": dgl_ms, "ratio": dgl_ms / ours_ms}

    return {
        "threads": torch.get_num_threads(),
        "input_nodes": len(relabelled(0).inputs[kind]),
        "edges_per_batch": {"ours": (ours // length).tolist(), "dgl": (theirs // length).tolist()},
        "sample": row("sample", "dgl_sample"),
        "sample_fully_relabelled": row("relabelled", "dgl_sample"),
        "step": row("step", "dgl_step"),
    }


if __name__ == "__main__":
    with trainer_for(sys.argv[1:]) as trainer:
        console.report(compare(trainer), trainer.config.format)
