"""Common layers beside the library's that their tests compare them with: `python -m benchmarks.architectures`.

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
from tests.unified.samples import Weights, sample
from unified import Model, ModelConfig, UnifiedLayer

COMMON = [
    *("schnet", "fagcn", "gin", "gine", "egnn", "egc", "gat", "unimp", "monet"),
    *("rgcn", "agnn", "mixhop", "pointnet", "dirgnn", "tagcn", "graphconv", "hgt", "sage"),
    *("cgcnn", "sgc", "gcnii", "pna", "chebnet", "gatv2", "gcn", "hetero_sage", "ssgc"),
    *("lightgcn", "appnp", "sage_pool", "feast", "gatedgcn", "arma", "rgat"),
]
WIDTH = 64
HEADS = 4
REPEATS = 3
LARGE = 100_000, 1_000_000
SMALL = {"rgat": (10_000, 100_000)}
"""The nodes and edges, where the oracle would not fit in memory on the large graph."""


def graph_for(name: str) -> Any:
    nodes, edges = SMALL.get(name, LARGE)
    loops = REFERENCES[name].loops
    width = WIDTH + 3 * (name == "egnn")
    case = sample(name, nodes, edges, width, loops)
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
    reference = REFERENCES[name]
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
    rows = [compare(name) for name in sys.argv[1:] or COMMON]
    means = {key: geometric_mean(row[key] for row in rows) for key in ("ours_ms", "oracle_ms", "ratio")}
    console.report([*sorted(rows, key=lambda row: row["ratio"]), {"name": "geometric mean", **means}], "table")
