"""Batches by step number, prepared ahead of the model on a thread of their own."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import BaseModel, Field

from sampling.batch import Batch, Needs
from sampling.neighbor import ALL, NeighborSampler
from sampling.ranks import Channel
from sampling.seeds import NodeSet
from sampling.shards import ShardedGraph
from unified import LayerError
from unified.ops.compiled import random_key

Fanout = Annotated[int, Field(ge=ALL, lt=2**31)]
_DEFAULT_FANOUTS = (15, 10, 5, 2)  # The last serves every further hop.
_ORDER, _DRAWS = range(2)  # separate streams of randomness
_AHEAD = 2


class SamplerConfig(BaseModel, extra="forbid"):
    name: Literal["neighbor", "full"] = "neighbor"
    fanouts: list[Fanout] | None = None

    def for_hops(self, hops: list[int]) -> list[int]:
        """A fanout for each block, from the seeds outwards, given each layer's hops. 0 for one that has none."""
        depth = sum(hops)
        if self.name == "full":
            fanouts = [ALL] * depth
        elif self.fanouts is None:
            fanouts = [_DEFAULT_FANOUTS[min(hop, len(_DEFAULT_FANOUTS) - 1)] for hop in range(depth)]
        elif depth and len(self.fanouts) != depth:
            raise LayerError(f"sampler.fanouts has {len(self.fanouts)} numbers, but the model reads {depth} hops")
        else:
            fanouts = list(self.fanouts)
        return [fanouts.pop(0) if reads else 0 for reads in hops for _ in range(max(reads, 1))]


class NeighborLoader:
    """Steps count from 0 and run on through the epochs. Every rank takes every step, even with no seeds."""

    def __init__(
        self,
        graph: ShardedGraph,
        examples: NodeSet,
        fanouts: list[int],
        needs: Needs,
        batch_size: int,
        seed: int,
        channel: Channel,
    ) -> None:
        self.graph, self.examples, self.fanouts, self.seed = graph, examples, fanouts, seed
        self.sampler, self.batch_size = NeighborSampler(graph, needs, channel), batch_size

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.examples) // self.batch_size)

    def sample(self, step: int) -> Batch:
        epoch, index = divmod(step, self.steps_per_epoch)
        first, last = index * self.batch_size, min((index + 1) * self.batch_size, len(self.examples))
        nodes = self.examples.share(first, last, random_key(self.seed, _ORDER, epoch))
        batch = self.sampler.sample({self.examples.node_type: nodes}, self.fanouts, random_key(self.seed, _DRAWS, step))
        return replace(batch, size=last - first)

    def fetch(self, batch: Batch) -> Batch:
        for node_type in self.graph.manifest.node_types:
            name = node_type.name
            if node_type.features:
                rows = self.graph.fetch(self.graph.node_column(name, "feat"), batch.inputs[name], self.sampler.channel)
                batch.features[name] = rows if self.sampler.needs.in_place else rows[:]
            if node_type.label and name in batch.targets:
                examples = batch.seeds[name][batch.targets[name].numpy()]
                batch.labels[name] = torch.from_numpy(self.graph.node_column(name, "label").take(examples))
        return batch

    def batch(self, step: int) -> Batch:
        return self.fetch(self.sample(step))


class FullLoader(NeighborLoader):
    """Every example with all its neighbours, one step an epoch. Whole-graph sums run over every node."""

    @property
    def steps_per_epoch(self) -> int:
        return 1

    def sample(self, step: int) -> Batch:
        name, needs = self.examples.node_type, self.sampler.needs
        seeds = self.graph.ranks.share(self.graph.on_host(name) if needs.global_support else self.examples.on_host)
        sampler = replace(self.sampler, needs=replace(needs, in_place=False))
        targets = torch.from_numpy(np.flatnonzero(np.isin(seeds, self.examples.on_host)))
        return replace(sampler.sample({name: seeds}, self.fanouts, 0), targets={name: targets}, size=len(self.examples))

    @cached_property
    def _only_batch(self) -> Batch:
        return super().batch(0)

    def batch(self, step: int) -> Batch:
        return self._only_batch


LOADERS = {"neighbor": NeighborLoader, "full": FullLoader}


def prefetch(make: Callable[[int], Batch], steps: range) -> Generator[Batch, None, None]:
    """Yields `make(step)` for each step, working ahead. Close it after the last step that is taken.

    The consumer alone decides which steps are started, so ranks that stop at one step have all started the same
    ones, and closing finishes these without leaving a rank inside a collective.
    """
    pool = ThreadPoolExecutor(1, thread_name_prefix="loader")
    started: deque[Future[Batch]] = deque(pool.submit(make, step) for step in steps[:_AHEAD])
    try:
        for index in range(len(steps)):
            batch = started.popleft().result()
            started.extend(pool.submit(make, step) for step in steps[index + _AHEAD : index + _AHEAD + 1])
            yield batch
    except Exception:
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    except GeneratorExit:
        pool.shutdown()
        raise
    pool.shutdown()
