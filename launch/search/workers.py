"""Processes that each train one model at a time, on one rank."""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from launch import console
from launch.config import Config
from launch.config.search import SearchConfig
from launch.config.settings import merged
from partition.external.budget import usable_cores
from partition.store.manifest import Manifest

_SMALL_NODES = 50_000
_SMALL_EDGES = 1_000_000
_MAX_DEFAULT_WORKERS = 8


def is_small(manifest: Manifest) -> bool:
    """Tells whether a step on the whole graph takes only a fraction of a second."""
    num_nodes = sum(nodes.count for nodes in manifest.node_types)
    num_edges = sum(relation.count for relation in manifest.relations)
    return manifest.graphs is None and num_nodes <= _SMALL_NODES and num_edges <= _SMALL_EDGES


def count_workers(config: SearchConfig, device: str, manifest: Manifest) -> int:
    """By default there is one for each GPU; or for each core, unless a large graph would make the workers large."""
    if config.workers:
        return config.workers
    if device != "cpu" and torch.cuda.device_count():
        return torch.cuda.device_count()
    if is_small(manifest) or manifest.graphs is not None:
        return min(usable_cores(), _MAX_DEFAULT_WORKERS)
    return 1


def build_trial_config(settings: dict[str, Any], run: Path) -> Config:
    """Returns the config of one training run in a search, whose store has been verified already."""
    return Config.of(merged(settings, {"run": str(run), "verify": False, "train": {"tensorboard": False}}))


def _set_up_worker(lifeline: Connection, worker_ids: Any, devices: list[str], threads: int) -> None:
    def exit_with_parent() -> None:
        lifeline.poll(None)  # Nothing is ever sent, so this waits for its other end to close.
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    if devices:
        os.environ["CUDA_VISIBLE_DEVICES"] = devices[worker_ids.get() % len(devices)]
    torch.set_num_threads(threads)
    console.start_logging(False)


@contextmanager
def start_workers(num_workers: int, threads: int | None) -> Iterator[Executor]:
    """The workers share out the cores and the GPUs. They end at once on an error here, or if this process is killed."""
    context = multiprocessing.get_context("spawn")
    worker_ids = context.SimpleQueue()
    for worker_id in range(num_workers):
        worker_ids.put(worker_id)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))
    lifeline, parent_end = context.Pipe(duplex=False)
    threads = threads or max(1, usable_cores() // num_workers)
    with ProcessPoolExecutor(num_workers, context, _set_up_worker, (lifeline, worker_ids, devices, threads)) as pool:
        try:
            yield pool
        except BaseException:
            parent_end.close()
            raise
