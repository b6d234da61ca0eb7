"""Batches by step number, prepared ahead of the model on a thread of their own."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from partition.mixing import random_key
from sampling.batch import Batch
from sampling.data.column import Column
from sampling.data.shards import ShardedGraph
from sampling.device.placement import Placement
from sampling.distributed.ranks import JobError
from sampling.examples.base import PlanOptions
from sampling.examples.schedules import DRAWS, PLANS, Schedule
from sampling.neighbors.blocks import BlockSampler, Fanout
from sampling.neighbors.draws import EdgeSampler
from sampling.neighbors.filters import EdgeFilter
from sampling.neighbors.needs import Needs
from sampling.samplers import Sampler

_AHEAD = 2


@dataclass
class Loader:
    """Every rank takes every step, even with no seeds. Steps count from 0 and run on through the epochs."""

    graph: ShardedGraph
    """The view whose edges carry messages."""
    schedule: Schedule
    options: PlanOptions
    sampler: Sampler | None = None
    """With none, a batch has its examples and seeds, and no blocks."""
    fanouts: Sequence[Fanout] = ()
    """For each block, from the seeds outwards."""
    needs: Needs = field(default_factory=Needs)
    features: Mapping[str, Column] = field(default_factory=dict)
    terms: Mapping[Any, Sequence[Column]] = field(default_factory=dict)
    """Hop features, which stand in for the edges."""
    placement: Placement | None = None
    """If set, batches come on its device."""

    @property
    def steps_per_epoch(self) -> int:
        return self.schedule.steps_per_epoch

    @property
    def constant(self) -> bool:
        """Whether every step has the same batch, which is then made once."""
        return self.sampler is not None and self.sampler.constant

    def plan(self, step: int) -> Batch:
        schedule = self.schedule
        chosen = schedule.choose(step, self.options.channel)
        batch = schedule.examples.plan(*chosen, random_key(schedule.seed, PLANS, step), self.options)
        batch.weights = schedule.weights(batch.examples)
        return batch

    def sample(self, batch: Batch, step: int) -> Batch:
        """Draws the blocks around the batch's seeds."""
        if self.sampler is None:
            return batch
        key = random_key(self.schedule.seed, DRAWS, step)
        if self.placement and self.placement.topology and batch.edge_filter == EdgeFilter():
            batch.blocks, batch.inputs = self.placement.topology.expand(batch.seeds, self.fanouts, key)
            return batch
        edge_sampler = EdgeSampler(
            self.graph, self.options.channel, batch.edge_filter, self.needs.edge_data, self.sampler.config.weighted
        )
        self.sampler.draw_blocks(batch, BlockSampler(edge_sampler, self.needs), self.fanouts, key)
        return batch

    def fetch(self, batch: Batch) -> Batch:
        for kind, column in self.features.items():
            if self.placement and kind in self.placement.rows:
                batch.features[kind] = self.placement.rows[kind].gather(batch.inputs[kind], self.options.channel)
                continue
            rows = self.graph.fetch(column, batch.inputs[kind], self.options.channel)
            batch.features[kind] = rows if self.needs.in_place else rows[:]
        if self.terms:
            (seeds,) = batch.inputs.values()
            terms = {
                key: [torch.from_numpy(term.take(seeds)).float() for term in own] for key, own in self.terms.items()
            }
            batch.blocks = [replace(batch.blocks[0], terms=terms, hop_features=True)]
        return batch

    def batch(self, step: int) -> Batch:
        return replace(self._only_batch, costs={}) if self.constant else self._make(step)

    def epoch(self, epoch: int = 0) -> Iterator[Batch]:
        """Its batches, prepared ahead."""
        steps = range(epoch * self.steps_per_epoch, (epoch + 1) * self.steps_per_epoch)
        with prefetch(self.batch, steps) as batches:
            yield from batches

    @cached_property
    def _only_batch(self) -> Batch:
        return self._make(0)

    def _make(self, step: int) -> Batch:
        before = self._meters()

        def make() -> Batch:
            return self.fetch(self.sample(self.plan(step), step))

        batch = self.placement.deliver(make) if self.placement else make()
        seconds, exchange, rows = (self._meters() - before).tolist()
        batch.costs = {"sampling": seconds - exchange, "exchange": exchange, "remote_rows": int(rows)}
        return batch

    def _meters(self) -> np.ndarray:
        return np.array(
            [time.perf_counter(), self.options.channel.seconds, sum(c.fetched for c in self.features.values())]
        )


@contextmanager
def prefetch(make: Callable[[int], Batch], steps: range) -> Iterator[Iterator[Batch]]:
    """Gives `make(step)` for each step, working ahead.

    The consumer alone decides which steps are started, so ranks that stop at one step have all started the same
    ones, and these are finished without leaving a rank inside a collective. An error of one rank alone waits for none.
    """
    pool = ThreadPoolExecutor(1, thread_name_prefix="loader")
    started: deque[Future[Batch]] = deque(pool.submit(make, step) for step in steps[:_AHEAD])

    def batches() -> Iterator[Batch]:
        for index in range(len(steps)):
            batch = started.popleft().result()
            started.extend(pool.submit(make, step) for step in steps[index + _AHEAD : index + _AHEAD + 1])
            yield batch

    try:
        yield batches()
    except (JobError, GeneratorExit):
        pool.shutdown()
        raise
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    pool.shutdown()
