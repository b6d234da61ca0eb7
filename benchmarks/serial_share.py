"""How much of a build and of a step only one core can do: `python -m benchmarks.serial_share`.

With a serial share s, n cores are at most 1 / (s + (1 - s) / n) times as fast as one. It takes `key=value` overrides.
"""

import cProfile
import pstats
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workload import prepare, trainer_for
from launch import console
from launch.config import Config
from launch.training.trainer import Trainer
from partition.build import build_store

_STEPS = range(1, 9)


def describe(seconds: dict[str, np.ndarray]) -> dict[str, Any]:
    """Each stage comes with its serial seconds, and all its seconds."""
    return {stage: {"seconds": total, "serial_share": serial / total} for stage, (serial, total) in seconds.items()}


def measure_build(config: Config) -> dict[str, Any]:
    """A build hands all that it can to other threads, so the main thread's share of the processor time is serial."""
    seconds: dict[str, np.ndarray] = defaultdict(partial(np.zeros, 2))

    @contextmanager
    def watch(stage: str) -> Iterator[Callable[[float], None]]:
        seconds[stage] -= time.thread_time(), time.process_time()
        yield lambda share: None
        seconds[stage] += time.thread_time(), time.process_time()

    with tempfile.TemporaryDirectory(dir=Path(config.path("store")).parent) as folder, watch("all"):
        build_store(config.data, config.partition, folder, config.seed, watch=watch)
    whole = seconds.pop("all")
    return describe(seconds | {"the rest": whole - sum(seconds.values()), "all": whole})


def profile_serial_part(work: Callable[[], Any]) -> tuple[Any, np.ndarray]:
    """Runs `work` on one thread. All outside `in_parallel` counts as serial, though torch shares out some of it."""
    with cProfile.Profile() as profile:
        result = work()
    summary = pstats.Stats(profile).get_stats_profile()
    return result, np.array([summary.total_tt - summary.func_profiles["in_parallel"].cumtime, summary.total_tt])


def measure_step(trainer: Trainer) -> dict[str, Any]:
    """The loader has a thread of its own, so its serial part runs beside the model's."""
    trainer.step(0, trainer.loader.batch(0))
    batches, loading = profile_serial_part(lambda: list(map(trainer.loader.batch, _STEPS)))
    _, computing = profile_serial_part(lambda: list(map(trainer.step, _STEPS, batches)))
    return describe({"loader": loading / len(_STEPS), "model": computing / len(_STEPS)})


if __name__ == "__main__":
    config = prepare(sys.argv[1:])
    results = {"build": measure_build(config)}
    with trainer_for([*sys.argv[1:], "threads=1"]) as trainer:
        results["step"] = measure_step(trainer)
    console.report(results, config.format)
