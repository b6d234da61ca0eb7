"""Times contenders in alternating rounds, so that a machine's changes of speed fall on all alike."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from statistics import median
from typing import Any

from launch.training.trainer import Trainer
from sampling.loader import prefetch

ROUNDS, WARM_UP, TIMED = 5, 2, 5
STEPS = range(ROUNDS * (WARM_UP + TIMED))

Contender = Callable[[range], list[float]]
"""Does some steps, and gives the clock after each."""


def clocked(work: Callable[[range], Iterable[Any]]) -> Contender:
    return lambda steps: [time.perf_counter() for _ in work(steps)]


def each(step: Callable[[int], Any]) -> Contender:
    return clocked(lambda steps: map(step, steps))


def training(trainer: Trainer) -> Contender:
    def work(steps: range) -> Iterator[Any]:
        # The loader runs on past the round, so that the last timed steps pay for sampling like the others.
        with prefetch(trainer.loader.batch, range(steps.start, steps.stop + len(steps))) as batches:
            for step in steps:
                yield trainer.step(step, next(batches))

    return clocked(work)


def milliseconds(contenders: Mapping[str, Contender]) -> dict[str, float]:
    """Each one's median step."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for start in STEPS[:: WARM_UP + TIMED]:
        for name, contender in contenders.items():
            clock = contender(STEPS[start : start + WARM_UP + TIMED])
            times[name] += [1000 * (after - before) for before, after in pairwise(clock[WARM_UP - 1 :])]
    return {name: median(own) for name, own in times.items()}
