"""Sampling and training steps on the reference workload, beside the peers': `python -m benchmarks.steps`.

Ours is the `Trainer` that launch/train.py builds. All have the same graph, seeds, threads and allocator settings.
It takes `key=value` overrides. `model.name` runs one model alone, and `task.name=link_prediction` that step alone.
"""

import sys
from dataclasses import replace
from statistics import mean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.peak import count_multiply_adds, multiply_and_add
from benchmarks.peers import Ask, Peer, collect_link_examples, model_settings, start_peers
from benchmarks.rounds import STEPS, Contender, milliseconds, time_steps, time_training
from benchmarks.workload import prepare, trainers, with_relations
from launch import console
from launch.config.settings import read_arguments
from launch.training.trainer import Trainer
from unified.ops.affine import Product, affine

MODELS = ("sage", "gcn", "gat", "rgcn")
RELATION_FANOUTS = "sampler.fanouts=[4,3,1]"  # for each of four, which gives about the reference's batches
LINKS = "task.name=link_prediction"
CHECKED = range(8)
TOLERANCES = {
    "dgl": 0.02,
    "graphbolt": 0.02,
    "pyg": 0.1,  # It draws for a node once, and not at each hop.
    "dgl with exclusion": 0.04,  # It drops excluded edges from its draw, where we draw others in their place.
}


def collect_seeds(trainer: Trainer) -> list[Tensor]:
    """Returns the seeds of each of our batches, for the peers to use too. An epoch's last batch may be short."""
    ntype = trainer.graph.ntypes[0]
    return [torch.from_numpy(trainer.loader.plan(step).seeds[ntype]) for step in STEPS]


def check_edges(trainer: Trainer, peer_counts: list[list[int]], peer: str) -> None:
    """Exits unless the peer, with these edges in each block of each batch, samples about as many as we do."""
    our_counts = []
    for batch in map(trainer.loader.batch, CHECKED):
        our_counts.append([sum(len(edges.sources) for edges in block.relations.values()) for block in batch.blocks])
    ours = np.sum(our_counts, 0)
    theirs = np.sum(peer_counts, 0)
    if (abs(ours / theirs - 1) > TOLERANCES[peer]).any():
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


def time_floor(trainer: Trainer) -> Contender:
    """The multiply-adds of a step's products, at the processor's peak."""
    count = mean(count_multiply_adds(trainer, model_settings(trainer)["widths"], step) for step in CHECKED)
    return time_steps(lambda _: multiply_and_add(int(count)))


def time_peer(ask: Ask, what: str) -> Contender:
    return lambda steps: ask(what, steps)["clock"]


def compare(trainer: Trainer) -> dict[str, Any]:
    """Times a step beside DGL's. For SAGE it also times sampling, the other peers, and the matrix products alone."""
    peer = Peer(trainer)
    seeds = collect_seeds(trainer)
    loader = trainer.loader
    name = str(trainer.config.model.name)
    check_edges(trainer, [[block.num_edges() for block in peer.sample(seeds[step])[2]] for step in CHECKED], "dgl")
    steps = {"ours": time_training(trainer), "dgl": time_steps(lambda step: peer.step(seeds[step]))}
    steps["floor"] = time_floor(trainer)
    if name != "sage":
        return {name: with_ratios(milliseconds(steps))}
    if len(set(map(len, seeds))) > 1:
        sys.exit(f"the peers need {len(STEPS)} batches of one size; raise `nodes`, or lower train.batch_size")
    relabelling = replace(loader, needs=replace(loader.needs, in_place=False))
    samplers = {
        "ours": time_steps(lambda step: relabelling.sample(loader.plan(step), step)),
        "dgl": time_steps(lambda step: peer.sample(seeds[step])),
    }
    steps |= {"our_products": time_products(trainer, False), "torchs_products": time_products(trainer, True)}
    with start_peers(trainer, torch.stack(seeds), ("graphbolt", "pyg")) as asks:
        for other, ask in asks.items():
            check_edges(trainer, ask("sample", CHECKED)["edges"], other)
            samplers[other] = time_peer(ask, "sample")
            steps[other] = time_peer(ask, "step")
        return {"sampling": with_ratios(milliseconds(samplers)), name: with_ratios(milliseconds(steps))}


def compare_links(trainer: Trainer) -> dict[str, Any]:
    """Times a step of link prediction beside DGL's. Both leave the step's edges out of its blocks."""
    peer = Peer(trainer)
    examples = collect_link_examples(trainer, STEPS)
    seeds = collect_seeds(trainer)
    samples = (peer.sample(seeds[step], examples[step].excluded) for step in CHECKED)
    check_edges(trainer, [[block.num_edges() for block in blocks] for _, _, blocks in samples], "dgl with exclusion")
    steps = {"ours": time_training(trainer), "dgl": time_steps(lambda step: peer.link_step(examples[step]))}
    return {"links": with_ratios(milliseconds(steps | {"floor": time_floor(trainer)}))}


def with_ratios(times: dict[str, float]) -> dict[str, Any]:
    print({name: round(ms, 1) for name, ms in times.items()}, file=sys.stderr)  # The whole run takes many minutes.
    return {"ms": times, "over_ours": {name: ms / times["ours"] for name, ms in times.items() if name != "ours"}}


if __name__ == "__main__":
    arguments = sys.argv[1:]
    results: dict[str, Any] = {}
    chosen = read_arguments(arguments).get("model", {}).get("name")
    with trainers(arguments) as build_trainer:
        for name in [] if LINKS in arguments else [chosen] if chosen else MODELS:
            if name == "rgcn":
                config = with_relations(prepare(["model.name=rgcn", RELATION_FANOUTS, *arguments]))
            else:
                config = prepare([f"model.name={name}", *arguments])
            results |= compare(build_trainer(config))
        if LINKS in arguments or not chosen:
            config = prepare([*arguments, LINKS])
            results |= compare_links(build_trainer(config))
    console.report(results, config.format)
