"""Each primitive, forwards and backwards, on both backends. `backend=auto` follows these figures.

The graph is the middle block of a reference batch. It takes `key=value` overrides.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any

import torch
from torch import Tensor

from benchmarks.workload import trainer_for
from launch import console
from unified import Adjacency, ops

REPEATS = 15
HEADS = 4


def compare(edges: Adjacency, width: int, device: torch.device) -> dict[str, Any]:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, requires_grad=True)

    x = random(edges.num_src, HEADS, width // HEADS)
    scores = random(len(edges.sources), HEADS)
    cases: dict[str, tuple[Callable[..., Tensor], list[Tensor]]] = {
        "aggregate": (ops.aggregate, [x]),
        "aggregate_weighted": (ops.aggregate, [x, scores]),
        "edge_score": (ops.edge_score, [random(edges.num_src, HEADS), random(edges.num_dst, HEADS)]),
        "edge_dot": (ops.edge_dot, [x, random(edges.num_dst, HEADS, width // HEADS)]),
        "maximum": (ops.maximum, [x]),
        "edge_softmax": (ops.edge_softmax, [scores]),
    }
    report = {}
    for name, (primitive, inputs) in cases.items():
        times: dict[ops.Backend, list[float]] = {"native": [], "dgl": []}
        for backend in list(times) * REPEATS:
            with ops.use_backend(backend):
                start = time.perf_counter()
                out = primitive(replace(edges), *inputs)  # A copy: each batch has to build its transpose anew.
                torch.autograd.grad(out, inputs, out.detach())[0][0].cpu()  # The copy waits for a GPU.
                times[backend].append(1000 * (time.perf_counter() - start))
        native, dgl = map(median, times.values())
        report[name] = {"native_ms": native, "dgl_ms": dgl, "ratio": dgl / native}
    return report


if __name__ == "__main__":
    with trainer_for(sys.argv[1:]) as trainer:
        blocks = trainer.loader.batch(0).blocks
        device = trainer.device
        figures = compare(blocks[len(blocks) // 2].edges.to(device), trainer.config.model.hidden, device)
        console.report(figures, trainer.config.format)
