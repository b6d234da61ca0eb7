"""Each architecture beside the library layer that its test compares it with: `python -m benchmarks.architectures`.

Both go forwards and backwards with the same weights, in float32, and must agree. Ours starts from the bare edges each
time, as with a new batch. The arguments, if any, are the architectures to run.
"""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor

from launch import console, machine
from tests.unified.references import REFERENCES
from tests.unified.samples import Weights, batched, sample
from unified import Model, ModelConfig, UnifiedLayer

ORACLES = {
    name: reference
    for name, reference in REFERENCES.items()
    if reference.is_oracle and reference.package in (None, "dgl") and name != "sage_lstm"
}
"""The test of `sage_lstm` calls its oracle once for each node, which is no fair measure of that oracle's speed."""
WIDTH = 64
HEADS = 4
REPEATS = 3
LARGE = 1, 100_000, 1_000_000
SMALL = {
    "mpnn": (1024, 25, 50),
    "dgn": (1, 512, 4096),
    "dimenet": (256, 20, 60),
    "dimenet_pp": (256, 20, 60),
    "visnet": (1024, 25, 50),
    "graphormer": (1, 512, 4096),
    "egt": (1, 128, 1024),
    "rgat": (1, 10_000, 100_000),
}
"""Graphs, and nodes and edges in each, where the oracle or the layer is for small ones."""


def graph_for(name: str) -> Any:
    count, nodes, edges = SMALL.get(name, LARGE)
    loops = ORACLES[name].loops
    width = WIDTH + 3 * (name == "egnn")
    graphs = [sample(name, nodes, edges, width, loops) for _ in range(count)]
    case = batched(*graphs) if count > 1 else graphs[0]
    case.pos = None if case.pos is None else case.pos * (0.5 if name.startswith("dimenet") else 1)  # Within its cutoff.
    order = case.dst.argsort(stable=True)  # The oracles are faster on sorted edges, and ours are sorted.
    case = replace(
        case, **{k: v[order] for k in ("src", "dst", "feat", "relation") if (v := getattr(case, k)) is not None}
    )
    return replace(case, **{k: v.float() for k in ("x", "feat", "pos") if (v := getattr(case, k)) is not None})


def contenders(name: str) -> tuple[Callable[[], Tensor], Callable[[], Tensor], list[Tensor]]:
    case = graph_for(name)
    graph = case.graph()
    x = case.x.requires_grad_()
    module: Any
    reference = ORACLES[name]
    config = ModelConfig(**{"name": name, "layers": 2} | reference.settings | {"hidden": WIDTH, "heads": HEADS})
    if reference.of == "layer":
        module = UnifiedLayer(config.spec, x.shape[1], WIDTH, heads=HEADS, schema=graph.schema).eval()
    else:
        module = Model(config, WIDTH, None, graph.schema).eval()
    reference.prepare(module)

    def ours() -> Tensor:
        fresh = replace(graph, relations={key: replace(edges) for key, edges in graph.relations.items()})
        if reference.of == "model":
            return reference.finish(module.embed(fresh, x))
        states = x if case.is_b is None else dict(zip("ab", x.split(list(graph.num_src.values())), strict=True))
        out = module(fresh, states, x.flip(1) if module.reads_initial else None)
        return out if case.is_b is None else torch.cat(list(out.values()))

    def theirs() -> Tensor:
        return reference.compute(Weights(module, "", WIDTH, HEADS), case)

    return ours, theirs, [x, *(weight for weight in module.parameters() if weight.requires_grad)]


def compare(name: str) -> dict[str, Any]:
    *both, inputs = contenders(name)
    times, results = ([], []), []  # type: ignore[var-annotated]
    for repeat in range(1 + REPEATS):
        for durations, run in zip(times, both, strict=True):
            start = time.perf_counter()
            out = run()
            torch.autograd.grad(out, inputs, out.detach(), allow_unused=True)
            durations.append(1000 * (time.perf_counter() - start))
            if repeat == 0:
                results.append(out.detach())
    if not (results[0] - results[1]).norm() < 1e-3 * results[1].norm():
        sys.exit(f"{name} differs from its oracle")
    ours, oracle = (median(durations[1:]) for durations in times)
    print(f"{name}: {oracle / ours:.2f}", file=sys.stderr)
    return {"name": name, "ours_ms": ours, "oracle_ms": oracle, "ratio": oracle / ours}


if __name__ == "__main__":
    os.environ.setdefault("DGLBACKEND", "pytorch")
    machine.keep_freed_memory()
    torch.manual_seed(0)
    torch.zeros(3 * 10**9)  # The allocator keeps it, so that neither side pays for the first touch of its pages.
    rows = [compare(name) for name in sys.argv[1:] or ORACLES]
    means = {key: geometric_mean(row[key] for row in rows) for key in ("ours_ms", "oracle_ms", "ratio")}
    console.report([*sorted(rows, key=lambda row: row["ratio"]), {"name": "geometric mean", **means}], "table")
