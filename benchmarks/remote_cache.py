"""The rows that two hosts fetch, with no cache, with ours, and with the best: `python -m benchmarks.remote_cache`.

It makes all the batches of the reference run, on two torchrun agents on loopback. The best fixed cache is chosen with
hindsight: it holds the rows that those very batches needed most. It takes `key=value` overrides.
"""

import os
import sys
from typing import Any

import numpy as np

from benchmarks.measure import on_hosts
from benchmarks.workload import prepare, trainer_for
from launch import console
from launch.training.trainer import Trainer


def count(trainer: Trainer) -> dict[str, Any]:
    loader, ((kind, features),) = trainer.loader, trainer.loaders.features.items()
    needed, fetched = np.zeros(trainer.graph.num_nodes, np.int64), 0
    for batch in map(loader.batch, range(trainer.total_steps)):
        needed[batch.inputs[kind][features.rows(batch.inputs[kind]).addresses == 0]] += 1
        fetched += batch.costs["remote_rows"]  # type: ignore[assignment]
    cached = len(features.cache[0]) if features.cache else 0
    own = [len(trainer.graph.local_nodes(kind)), cached, needed.sum(), fetched, np.sort(needed)[::-1][cached:].sum()]
    rows, cached, without, ours, best = np.sum(trainer.ranks.main.gather_json(list(map(int, own))), 0).tolist()
    return {
        "steps": trainer.total_steps,
        "cached_share_of_own_rows": cached / rows,
        "rows_fetched_a_step": {
            "no_cache": without // trainer.total_steps,
            "ours": ours // trainer.total_steps,
            "best": best // trainer.total_steps,
        },
        "share_left": {"ours": ours / without, "best": best / without},
    }


if __name__ == "__main__":
    if "RANK" not in os.environ:
        prepare(sys.argv[1:])
        sys.exit(on_hosts(2, ["-m", "benchmarks.remote_cache", *sys.argv[1:]]))
    with trainer_for(sys.argv[1:]) as trainer:
        found = count(trainer)
        if trainer.ranks.rank == 0:
            console.report(found, trainer.config.format)
