"""A step's floor: the time in which the processor does its products' multiply-adds, if it does nothing else."""

import numpy as np

from launch.training.trainer import Trainer
from partition.caching import compiled
from unified.ops.compiled import in_parallel
from unified.ops.cpu.lanes import lanes_for, load, splat, total
from unified.ops.cpu.processor import PANEL

_LANES = lanes_for(np.dtype(np.float32), PANEL)
_SUMS = 6


def count_multiply_adds(trainer: Trainer, widths: list[int], step: int) -> int:
    """Counts those of the layers' dense products in one step, forwards and backwards, where the sums come first."""
    has_ego = trainer.config.model.name in ("sage", "rgcn")
    count = 0
    for depth, block in enumerate(trainer.loader.batch(step).blocks):
        num_matrices = len(block.relations) + has_ego
        num_passes = 3 if depth else 2  # The features need no gradient.
        count += num_passes * sum(block.num_dst.values()) * num_matrices * widths[depth] * widths[depth + 1]
    return count


def multiply_and_add(count: int) -> None:
    """Does so many multiply-adds on all the threads, in registers that wait neither for memory nor for each other."""
    in_parallel(_repeat, count // (_SUMS * PANEL), np.float32(0.5), np.arange(_SUMS * PANEL, dtype=np.float32))


@compiled
def _repeat(first: int, last: int, value: np.float32, initial: np.ndarray) -> float:
    """The sums start from memory, or the compiler would see that they are equal."""
    x = splat(_LANES, value)
    at = np.int64(initial.ctypes.data)
    size = 4 * PANEL
    s0, s1, s2 = load(_LANES, at, PANEL), load(_LANES, at + size, PANEL), load(_LANES, at + 2 * size, PANEL)
    at += 3 * size
    s3, s4, s5 = load(_LANES, at, PANEL), load(_LANES, at + size, PANEL), load(_LANES, at + 2 * size, PANEL)
    for _ in range(first, last):
        s0, s1, s2 = s0 * x + x, s1 * x + x, s2 * x + x
        s3, s4, s5 = s3 * x + x, s4 * x + x, s5 * x + x
    return total(s0 + s1 + s2 + s3 + s4 + s5)
