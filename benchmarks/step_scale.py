"""A step on the reference graph, and on one ten times as large at the same degree: `python -m benchmarks.step_scale`.

Building the larger takes 45 GB of disk and a quarter of an hour. It takes `key=value` overrides.
"""

import sys
from statistics import mean

from benchmarks.rounds import STEPS, milliseconds, time_training
from benchmarks.workload import prepare, trainers
from launch import console

if __name__ == "__main__":
    arguments = sys.argv[1:]
    edges = {}
    small = prepare(arguments)
    large = prepare([*arguments, f"nodes={10 * small.nodes}", f"edges={10 * (small.edges or 0)}"])
    with trainers(arguments) as build_trainer:
        both = {"reference": build_trainer(small), "ten_times": build_trainer(large)}
        for name, trainer in both.items():
            counts = []
            for batch in map(trainer.loader.batch, STEPS):
                counts.append(sum(len(block.edges.sources) for block in batch.blocks))
                batch.features[trainer.graph.ntypes[0]][:]  # As after a first epoch, the pages are in memory.
            edges[name] = mean(counts)
        times = milliseconds({name: time_training(trainer) for name, trainer in both.items()})
    ns_per_edge = {name: 1e6 * times[name] / edges[name] for name in both}
    ratio = ns_per_edge["ten_times"] / ns_per_edge["reference"]
    console.report({"ms": times, "sampled_edges": edges, "ns_an_edge": ns_per_edge, "ratio": ratio}, small.format)
