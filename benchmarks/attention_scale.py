"""Kernelized attention on 100,000 nodes and on ten times as many: `python -m benchmarks.attention_scale`.

Each case is a process of its own, which runs one layer forwards and backwards. Its memory is the peak above what the
process held before. The allocator is set as in a job.
"""

import json
import resource
import subprocess
import sys
import time
from statistics import median
from typing import get_args

import torch

from launch import console, machine
from unified import Graph, LayerSpec, UnifiedLayer
from unified.slots.propagation.kernelized import FeatureMap

SIZES, WIDTH, REPEATS = (100_000, 1_000_000), 64, 5


def run(features: str, nodes: int) -> dict[str, float]:
    machine.keep_freed_memory()
    propagation = {"name": "kernelized", "features": features, "count": 32, "samples": 1}
    layer = UnifiedLayer(
        LayerSpec.of(channels="heads", propagation=propagation, mix="concat", update="sum"), WIDTH, WIDTH
    )

    def step(count: int) -> float:
        graph, x = Graph.from_edges(torch.arange(0), torch.arange(0), count), torch.randn(count, WIDTH)
        start = time.perf_counter()
        layer(graph, x.requires_grad_()).sum().backward()
        return time.perf_counter() - start

    step(100)
    before, _ = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, step(nodes)
    kibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return {"seconds": median(step(nodes) for _ in range(REPEATS)), "gb": kibibytes * 1024 / 1e9}


def compare(features: str) -> dict[str, float | str]:
    commands = ([sys.executable, "-m", __spec__.name, features, str(nodes)] for nodes in SIZES)
    small, large = (json.loads(subprocess.run(command, capture_output=True, check=True).stdout) for command in commands)
    return {
        "features": features,
        **large,
        "time_ratio": large["seconds"] / small["seconds"],
        "memory_ratio": large["gb"] / small["gb"],
    }


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(run(sys.argv[1], int(sys.argv[2]))))
    else:
        console.report(list(map(compare, get_args(FeatureMap))), "table")
