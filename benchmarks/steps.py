"""Sampling and training steps on the reference workload, beside DGL's and GraphBolt's: `build_trainer bench`.

Ours is the `Trainer` that launch/train.py builds. All have the same graph, seeds, threads and allocator settings.
It takes `key=value` overrides, and `model.name` runs one model alone.
"""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.peers import Peer, graphbolt, model_settings
from benchmarks.rounds import STEPS, Contender, milliseconds, time_steps, time_training
from benchmarks.workload import prepare, trainers, with_relations
from launch import console
from launch.config.settings import read_arguments
from launch.training.trainer import Trainer
from unified.ops.affine import Product, affine

MODELS = ("sage", "gcn", "gat", "rgcn")
RELATION_FANOUTS = "sampler.fanouts=[4,3,1]"  # for each of four, which gives about the reference's batches
CHECKED = range(8)


def collect_seeds(trainer: Trainer) -> list[Tensor]:
    """Returns the seeds of each of our batches, for the peers to use too. An epoch's last batch may be short."""
    ntype = trainer.graph.ntypes[0]
    return [torch.from_numpy(trainer.loader.plan(step).seeds[ntype]) for step in STEPS]


def check_edges(trainer: Trainer, peer_counts: list[list[int]], peer: str) -> None:
    """Exits unless the peer, with these edges in each block of each batch, samples within 2% of what we do."""
    our_counts = []
    for batch in map(trainer.loader.batch, CHECKED):
        our_counts.append([sum(len(edges.sources) for edges in block.relations.values()) for block in batch.blocks])
    ours = np.sum(our_counts, 0)
    theirs = np.sum(peer_counts, 0)
    if (abs(ours / theirs - 1) > 0.02).any():
        sys.exit(f"the samplers do different work: {ours} edges against {peer}'s {theirs}")


def time_products(trainer: Trainer, in_torch: bool) -> Contender:
    """A SAGE step's matrix products alone, forwards and backwards, with as many rows as its first batch has."""
    widths = model_settings(trainer)["widths"]
    layers = []
    for depth, block in enumerate(trainer.loader.batch(0).blocks):
        x = torch.randn(block.edges.num_dst, 2 * widths[depth], requires_grad=depth > 0)
        weight = torch.randn(widths[depth + 1], x.shape[1], requires_grad=True)
        layers.append((Product(x, weight), torch.randn(len(x), len(weight))))

    def step(_: int) -> None:
        for product, grad in layers:
            out = product.compute_in_torch() if in_torch else affine([product])
            torch.autograd.grad(out, [factor for factor in product if factor.requires_grad], grad)

    return time_steps(step)


def compare(trainer: Trainer) -> dict[str, Any]:
    """Times a step beside DGL's. For SAGE it also times sampling, GraphBolt, and the matrix products alone."""
    peer = Peer(trainer)
    seeds = collect_seeds(trainer)
    loader = trainer.loader
    name = str(trainer.config.model.name)
    check_edges(trainer, [[block.num_edges() for block in peer.sample(seeds[step])[2]] for step in CHECKED], "DGL")
    steps = {"ours": time_training(trainer), "dgl": time_steps(lambda step: peer.step(seeds[step]))}
    if name != "sage":
        return {name: with_ratios(milliseconds(steps))}
    relabelling = replace(loader, needs=replace(loader.needs, in_place=False))
    if len(set(map(len, seeds))) > 1:
        sys.exit(f"GraphBolt needs {len(STEPS)} batches of one size; raise `nodes`, or lower train.batch_size")
    with graphbolt(trainer, torch.stack(seeds)) as ask:
        check_edges(trainer, ask("sample", CHECKED)["edges"], "GraphBolt")
        samplers = {
            "ours": time_steps(lambda step: relabelling.sample(loader.plan(step), step)),
            "dgl": time_steps(lambda step: peer.sample(seeds[step])),
            "graphbolt": lambda steps: ask("sample", steps)["clock"],
        }
        steps["graphbolt"] = lambda steps: ask("step", steps)["clock"]
        steps |= {"our_products": time_products(trainer, False), "torchs_products": time_products(trainer, True)}
        return {"sampling": with_ratios(milliseconds(samplers)), name: with_ratios(milliseconds(steps))}


def with_ratios(times: dict[str, float]) -> dict[str, Any]:
    return {"ms": times, "over_ours": {name: ms / times["ours"] for name, ms in times.items() if name != "ours"}}


if __name__ == "__main__":
    arguments = sys.argv[1:]
    results: dict[str, Any] = {}
    chosen = read_arguments(arguments).get("model", {}).get("name")
    with trainers(arguments) as build_trainer:
        for name in [chosen] if chosen else MODELS:
            if name == "rgcn":
                config = with_relations(prepare(["model.name=rgcn", RELATION_FANOUTS, *arguments]))
            else:
                config = prepare([f"model.name={name}", *arguments])
            results |= compare(build_trainer(config))
    console.report(results, config.format)
