"""Kernelized attention on 100,000 nodes and on ten times as many: `python -m benchmarks.attention_scale`.

One layer runs forwards and backwards. The two sizes are timed in turn, with the allocator set as in a job. Memory is
the peak of the bytes that torch holds, which unlike the size of the process does not depend on the heap's history.
"""

import time
from itertools import accumulate
from statistics import median

import torch
from torch.profiler import ProfilerActivity, profile

from launch import console, machine
from unified import FEATURE_MAPS, Graph, LayerSpec, UnifiedLayer

SIZES = (100_000, 1_000_000)
WIDTH = 64
ROUNDS = 5


def compare(features: str) -> dict[str, float | str]:
    propagation = {"name": "kernelized", "features": features, "count": 32, "samples": 1}
    spec = LayerSpec.of(channels="heads", propagation=propagation, mix="concat", update="sum")
    layer = UnifiedLayer(spec, WIDTH, WIDTH)
    none = torch.arange(0)
    inputs = {
        count: (Graph.from_edges(none, none, count), torch.randn(count, WIDTH).requires_grad_()) for count in SIZES
    }

    def seconds(count: int) -> float:
        start = time.perf_counter()
        torch.autograd.grad(layer(*inputs[count]).sum(), [inputs[count][1], *layer.parameters()])
        return time.perf_counter() - start

    def peak_bytes(count: int) -> int:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            seconds(count)
        assert profiler.profiler is not None
        events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))

    few, many = map(peak_bytes, SIZES)
    small, large = map(median, zip(*([seconds(count) for count in SIZES] for _ in range(ROUNDS)), strict=True))
    return {
        "features": features,
        "seconds": large,
        "gb": many / 1e9,
        "time_ratio": large / small,
        "memory_ratio": many / few,
    }


if __name__ == "__main__":
    machine.keep_freed_memory()
    console.report(list(map(compare, FEATURE_MAPS.classes)), "table")
