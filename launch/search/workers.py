"""Processes that each train one model at a time, on one rank."""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import torch

from launch import console
from launch.config import Config
from partition.external.budget import usable_cores
from partition.store.manifest import Manifest

_SMALL_NODES, _SMALL_EDGES = 50_000, 1_000_000
_MOST_BY_DEFAULT = 8


def is_small(manifest: Manifest) -> bool:
    """A step on the whole graph takes a fraction of a second."""
    nodes, edges = (sum(own.count for own in tables) for tables in (manifest.node_types, manifest.relations))
    return manifest.graphs is None and nodes <= _SMALL_NODES and edges <= _SMALL_EDGES


def worker_count(config: Config, manifest: Manifest) -> int:
    """By default one for each GPU; or for each core, unless the graph is large, and so would be the workers."""
    gpus = torch.cuda.device_count() if config.device != "cpu" else 0
    light = is_small(manifest) or manifest.graphs is not None
    return config.search.workers or gpus or (min(usable_cores(), _MOST_BY_DEFAULT) if light else 1)


def shared_settings(config: Config) -> dict[str, Any]:
    """What the user has set that bears on training."""
    sections = {
        "store",
        "plugins",
        "model",
        "backend",
        "device",
        "sampler",
        "task",
        "train",
        "learnable",
        "infer",
        "seed",
    }
    return config.model_dump(mode="json", exclude_unset=True, include=sections)


def _begin(lifeline: Connection, numbers: Any, devices: list[str], threads: int) -> None:
    def follow_parent() -> None:
        lifeline.poll(None)  # Nothing is ever sent, so this waits for its other end to close.
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    if devices:
        os.environ["CUDA_VISIBLE_DEVICES"] = devices[numbers.get() % len(devices)]
    torch.set_num_threads(threads)
    console.start_logging(False)


@contextmanager
def pool(config: Config, count: int) -> Iterator[Executor]:
    """They share out the cores and the GPUs, and end at once on an error here, or if this process is killed."""
    context = multiprocessing.get_context("spawn")
    numbers, visible = context.SimpleQueue(), os.environ.get("CUDA_VISIBLE_DEVICES")
    for number in range(count):
        numbers.put(number)
    devices = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))
    lifeline, held = context.Pipe(duplex=False)
    given = lifeline, numbers, devices, config.threads or max(1, usable_cores() // count)
    with ProcessPoolExecutor(count, context, _begin, given) as executor:
        try:
            yield executor
        except BaseException:
            held.close()
            raise
