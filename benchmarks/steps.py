"""Sampling and training steps on the reference workload, beside DGL's and GraphBolt's: `make bench`.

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
from benchmarks.rounds import STEPS, Contender, each, milliseconds, training
from benchmarks.workload import prepare, trainers, with_relations
from launch import console
from launch.config.settings import read_arguments
from launch.training.trainer import Trainer
from unified.ops.affine import Product, affine

MODELS = ("sage", "gcn", "gat", "rgcn")
RELATION_FANOUTS = "sampler.fanouts=[4,3,1]"  # for each of four, which gives about the reference's batches
CHECKED = range(8)


def seeds_of(trainer: Trainer) -> Tensor:
    return torch.from_numpy(np.stack([trainer.loader.plan(step).seeds[trainer.graph.ntypes[0]] for step in STEPS]))


def check_edges(trainer: Trainer, theirs: list[list[int]], peer: str) -> None:
    batches = map(trainer.loader.batch, CHECKED)
    ours = np.sum([[sum(len(e.sources) for e in block.relations.values()) for block in b.blocks] for b in batches], 0)
    if (abs(ours / np.sum(theirs, 0) - 1) > 0.02).any():
        sys.exit(f"the samplers do different work: {ours} edges against {peer}'s {np.sum(theirs, 0)}")


def products(trainer: Trainer, in_torch: bool) -> Contender:
    """A SAGE step's matrix products alone, forwards and backwards, with as many rows as its first batch has."""
    widths, layers = model_settings(trainer)["widths"], []
    for depth, block in enumerate(trainer.loader.batch(0).blocks):
        x = torch.randn(block.edges.num_dst, 2 * widths[depth], requires_grad=depth > 0)
        weight = torch.randn(widths[depth + 1], x.shape[1], requires_grad=True)
        layers.append((Product(x, weight), torch.randn(len(x), len(weight))))

    def step(_: int) -> None:
        for product, grad in layers:
            out = product.compute_in_torch() if in_torch else affine([product])
            torch.autograd.grad(out, [factor for factor in product if factor.requires_grad], grad)

    return each(step)


def compare(trainer: Trainer) -> dict[str, Any]:
    peer, seeds, loader, name = Peer(trainer), seeds_of(trainer), trainer.loader, str(trainer.config.model.name)
    check_edges(trainer, [[block.num_edges() for block in peer.sample(seeds[step])[2]] for step in CHECKED], "DGL")
    steps = {"ours": training(trainer), "dgl": each(lambda step: peer.step(seeds[step]))}
    if name != "sage":
        return {name: with_ratios(milliseconds(steps))}
    relabelling = replace(loader, needs=replace(loader.needs, in_place=False))
    with graphbolt(trainer, seeds) as ask:
        check_edges(trainer, ask("sample", CHECKED)["edges"], "GraphBolt")
        samplers = {
            "ours": each(lambda step: relabelling.sample(loader.plan(step), step)),
            "dgl": each(lambda step: peer.sample(seeds[step])),
            "graphbolt": lambda steps: ask("sample", steps)["clock"],
        }
        steps["graphbolt"] = lambda steps: ask("step", steps)["clock"]
        steps |= {"our_products": products(trainer, False), "torchs_products": products(trainer, True)}
        return {"sampling": with_ratios(milliseconds(samplers)), name: with_ratios(milliseconds(steps))}


def with_ratios(times: dict[str, float]) -> dict[str, Any]:
    return {"ms": times, "over_ours": {name: own / times["ours"] for name, own in times.items() if name != "ours"}}


if __name__ == "__main__":
    arguments, found = sys.argv[1:], dict[str, Any]()
    chosen = read_arguments(arguments).get("model", {}).get("name")
    with trainers(arguments) as make:
        for name in [chosen] if chosen else MODELS:
            config = prepare([f"model.name={name}", *[RELATION_FANOUTS] * (name == "rgcn"), *arguments])
            found |= compare(make(with_relations(config) if name == "rgcn" else config))
    console.report(found, config.format)
