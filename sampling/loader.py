"""Makes the batch of any step, and prepares batches ahead of the model on a thread of their own."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from partition.mixing import random_key
from sampling.batch import Batch
from sampling.data.column import Column
from sampling.data.known_labels import KNOWN_LABEL, LabelMask, hide_labels
from sampling.data.learnable import EmbeddingTable
from sampling.data.shards import ShardedGraph
from sampling.data.stack import StackedEdges
from sampling.device.delivery import Delivery
from sampling.distributed.order import LOADER_THREAD
from sampling.distributed.ranks import JobError
from sampling.examples.base import PlanOptions
from sampling.examples.schedules import DRAWS, PLANS, SHOWN_LABELS, Schedule
from sampling.neighbors.blocks import BlockSampler, Fanout
from sampling.neighbors.draws import EdgeSampler
from sampling.neighbors.history import History
from sampling.neighbors.needs import Needs
from sampling.samplers import Sampler

if TYPE_CHECKING:  # It needs Triton.
    from sampling.device.store import DeviceStore

_BATCHES_AHEAD = 2


@dataclass
class Loader:
    """Makes a step's batch in three stages: `plan`, `sample` and `fetch`. All three are collective.

    Every rank takes every step, even if it has no seeds. Steps count from 0 and run on through the epochs.
    """

    graph: ShardedGraph
    """The view of the store whose edges carry messages."""
    schedule: Schedule
    """Says which examples each step takes."""
    options: PlanOptions
    sampler: Sampler | None = None
    """With none, a batch has its examples and seeds, and no blocks."""
    fanouts: Sequence[Fanout] = ()
    """The fanout of each block, from the seeds outwards."""
    needs: Needs = field(default_factory=Needs)
    features: Mapping[str, Column] = field(default_factory=dict)
    """The feature column of each node type that has one."""
    terms: Mapping[Any, Sequence[Column]] = field(default_factory=dict)
    """For models such as SGC, each propagation's precomputed hop features, which stand in for the edges."""
    embedding_tables: Mapping[str, EmbeddingTable] = field(default_factory=dict)
    """The learnable embeddings, whose look-ups it plans. Their rows change in every step, so it reads none."""
    shown_label_share: float | None = None
    """With labels as inputs, the share of them that a training step shows. With None, all the known ones are shown."""
    delivery: Delivery | None = None
    """If it is set, batches come on a GPU."""
    device_store: "DeviceStore | None" = None
    """What that GPU keeps of the graph."""

    @property
    def steps_per_epoch(self) -> int:
        return self.schedule.steps_per_epoch

    @property
    def constant(self) -> bool:
        """Whether every step has the same batch, which is then made once."""
        has_draws = self.schedule.examples.draw_views or self.shown_label_share
        return self.sampler is not None and self.sampler.constant and not has_draws

    def epoch(self, epoch: int = 0) -> Generator[Batch, None, None]:
        """Yields the batches of an epoch, which are prepared ahead if the loader has the background channel."""
        steps = range(epoch * self.steps_per_epoch, (epoch + 1) * self.steps_per_epoch)
        if self.options.channel is self.graph.ranks.main:  # No other thread may use that channel.
            yield from map(self.batch, steps)
            return
        with prefetch(self.batch, steps) as batches:
            yield from batches

    def batch(self, step: int) -> Batch:
        """Returns this rank's share of a step's batch. Steps may be asked for in any order."""
        if self.constant:
            return replace(self._constant_batch, costs={})
        return self._build_batch(step)

    @cached_property
    def _constant_batch(self) -> Batch:
        return self._build_batch(0)

    def _build_batch(self, step: int) -> Batch:
        def run_stages() -> Batch:
            batch = self.plan(step)
            if draw_views := self.schedule.examples.draw_views:
                return draw_views(self, batch, step)
            return self.sample_and_fetch(batch, step)

        costs_before = self._costs_so_far()
        batch = self.delivery.deliver(run_stages) if self.delivery else run_stages()
        seconds, exchange_seconds, remote_rows = (self._costs_so_far() - costs_before).tolist()
        batch.costs = {
            "sampling": seconds - exchange_seconds,
            "exchange": exchange_seconds,
            "remote_rows": int(remote_rows),
        }
        return batch

    def plan(self, step: int) -> Batch:
        """Returns a batch that has the step's examples, their labels and their seeds, and no edges yet."""
        host_examples, subgraph = self.schedule.choose(step, self.options.channel)
        if label_mask := self._draw_label_mask(step):
            host_examples = host_examples[~label_mask.is_shown(host_examples)]
        key = random_key(self.schedule.seed, PLANS, step)
        options = self.options
        if self.needs.time_inputs:
            options = replace(options, history=History(self.graph, self.needs.time_inputs, options.channel))
        batch = self.schedule.examples.plan(host_examples, subgraph, key, options)
        removed = batch.edge_filter.removed
        if removed and self.graph.is_multi_host and self.graph.has_all_edges:  # It will draw other hosts' edges too.
            stack = self.graph.stack
            of_all_hosts = self.options.channel.union(stack.stack_edges(removed))
            batch.edge_filter = replace(batch.edge_filter, removed=StackedEdges(stack, list(removed), of_all_hosts))
        batch.has_local_seeds = self.schedule.examples.has_local_seeds
        batch.weights = self.schedule.weights(batch.examples)
        if label_mask and batch.weights is not None:
            batch.weights = batch.weights / (1 - label_mask.shown_share)
        return batch

    def _draw_label_mask(self, step: int) -> LabelMask | None:
        if self.shown_label_share is None:
            return None
        return LabelMask(self.shown_label_share, random_key(self.schedule.seed, SHOWN_LABELS, step))

    def sample(self, batch: Batch, step: int) -> Batch:
        """Draws the blocks around the batch's seeds, and sets `batch.blocks` and `batch.inputs`."""
        if self.sampler is None:
            return batch
        key = random_key(self.schedule.seed, DRAWS, step)
        self.sampler.draw_blocks(batch, self._build_block_sampler(batch, self.sampler), self.fanouts, key)
        return batch

    def sample_and_fetch(self, batch: Batch, step: int) -> Batch:
        """Runs the stages sample and fetch, on the GPU as far as it can."""
        batch = self.fetch(self._sample_on_device(batch, step) if self.device_store else self.sample(batch, step))
        if self.needs.labelled_type is not None:
            self._attach_known_labels(batch, self.needs.labelled_type, step)
        return batch

    def _attach_known_labels(self, batch: Batch, ntype: str, step: int) -> None:
        nodes = batch.inputs[ntype]
        labels = self.graph.read(self.graph.node_column(ntype, KNOWN_LABEL), nodes, self.options.channel)
        if label_mask := self._draw_label_mask(step):
            labels = hide_labels(labels, label_mask.is_shown(nodes))
        batch.blocks = [replace(batch.blocks[0], known_labels=torch.from_numpy(labels)), *batch.blocks[1:]]

    def fetch_nodes(self, nodes: dict[str, np.ndarray]) -> Batch:
        """Returns a batch that has only these nodes of every type as its inputs, and their features."""
        batch = Batch(np.empty(0, np.int64), {}, inputs=nodes)
        if self.device_store:
            self.device_store.fetch(batch, self.options.channel)
        return self.fetch(batch)

    def _sample_on_device(self, batch: Batch, step: int) -> Batch:
        """Makes the very same draws as `sample`, on the GPU if it can. It also sets the features that are there."""
        store = self.device_store
        assert store is not None and self.sampler is not None
        if self.sampler.draws_uniformly and store.can_draw(batch, self.fanouts):
            key = random_key(self.schedule.seed, DRAWS, step)
            host = self._build_block_sampler(batch, self.sampler)
            store.sample_and_fetch(batch, host, self.fanouts, key, self.embedding_tables)
        else:
            store.fetch(self.sample(batch, step), self.options.channel)
        return batch

    def _build_block_sampler(self, batch: Batch, sampler: Sampler) -> BlockSampler:
        edge_sampler = EdgeSampler(
            self.graph,
            self.options.channel,
            batch.edge_filter,
            data=self.needs.edge_data,
            weighted=sampler.config.weighted,
        )
        needs = replace(self.needs, labelled_type=None)  # Labels reach a batch only through the step's mask.
        local_seeds = batch.seeds if batch.has_local_seeds else None
        return BlockSampler(edge_sampler, needs, local_seeds=local_seeds, may_bundle=True)

    def fetch(self, batch: Batch) -> Batch:
        """Sets `batch.features` to the features of `batch.inputs`, from whichever hosts have them."""
        channel = self.options.channel
        for ntype, column in self.features.items():
            if ntype not in batch.features:
                rows = self.graph.fetch(column, batch.inputs[ntype], channel)
                batch.features[ntype] = rows if self.needs.in_place else rows[:]  # Slicing copies them to a tensor.
        for ntype, table in self.embedding_tables.items():
            if ntype in batch.inputs and ntype not in batch.embedding_requests:
                batch.embedding_requests[ntype] = table.plan(batch.inputs[ntype], channel)
        if self.terms:
            self._attach_hop_features(batch)
        return batch

    def _attach_hop_features(self, batch: Batch) -> None:
        (seeds,) = batch.inputs.values()
        terms = {}
        for propagation, columns in self.terms.items():
            terms[propagation] = [torch.from_numpy(column.take(seeds)).float() for column in columns]
        batch.blocks = [replace(batch.blocks[0], terms=terms, hop_features=True)]

    def _costs_so_far(self) -> np.ndarray:
        """Returns the clock, the seconds spent in collectives, and the number of remote rows fetched."""
        remote_rows = sum(column.fetched for column in self.features.values())
        return np.array([time.perf_counter(), self.options.channel.seconds, remote_rows])


@contextmanager
def prefetch(make: Callable[[int], Batch], steps: range) -> Iterator[Iterator[Batch]]:
    """Gives an iterator of `make(step)` for each step, which the loader's thread computes ahead.

    The consumer alone decides which steps are started. So ranks that stop at one step have all started the same ones,
    and can finish them without leaving a rank inside a collective. After an error on one rank alone, nothing waits.
    """
    started = deque(LOADER_THREAD.start(make, step) for step in steps[:_BATCHES_AHEAD])

    def batches() -> Iterator[Batch]:
        for index in range(len(steps)):
            batch = LOADER_THREAD.collect(started.popleft())
            if index + _BATCHES_AHEAD < len(steps):
                started.append(LOADER_THREAD.start(make, steps[index + _BATCHES_AHEAD]))
            yield batch

    try:
        yield batches()
        wait(started)
    except (JobError, GeneratorExit):
        wait(started)
        raise
    finally:
        for future in started:
            future.cancel()
            LOADER_THREAD.forget(future)
