"""A task's loaders: for training, for scoring in batches, and for scoring what a whole pass has computed."""

import logging
from dataclasses import replace
from typing import Any

import torch

from launch.models.build import stored_features
from launch.tasks.data import TaskData
from sampling.batch import Batch
from sampling.cache import fill_cache
from sampling.data.chunks import estimate_edges_within
from sampling.data.pages import use_huge_pages
from sampling.device.placement import Placement
from sampling.distributed.channel import Channel
from sampling.examples.base import PlanOptions
from sampling.examples.schedules import Schedule
from sampling.loader import Loader
from sampling.samplers import SAMPLERS, Batching, NeighborSampler, Sampler
from sampling.samplers.base import fanouts_by_block

log = logging.getLogger(__name__)

_EXAMPLES_PLANNED_AT_ONCE = 1 << 16
_LINKS_PLANNED_AT_ONCE = 1 << 13  # Each comes with its candidates.
_LEAST_TRIALS = 4
_STEPS_WORTH_HUGE_PAGES = 200  # A shorter run may not read most of the store.


class Loaders:
    """Building it, and every method, is collective."""

    def __init__(self, data: TaskData, sampler: Sampler, batching: Batching) -> None:
        self.data = data
        self.sampler = sampler
        self.batching = batching
        self.graph = data.messages
        self.ranks = data.graph.ranks
        self.features = stored_features(self.graph)
        self.hop_features: dict[Any, Any] = {}
        """All the loaders share this mapping, which the trainer fills if the sampler uses hop features."""
        self.train = self.build("train", self.ranks.background)

    def build(self, split: str, channel: Channel) -> Loader:
        """Returns a loader that samples this split as training does."""
        sampler, batching = self.sampler, self.batching
        if split == "train":
            batching = replace(batching, share=self.data.task.step_share)
        elif sampler.training_only:
            sampler = NeighborSampler(
                SAMPLERS.narrow(sampler.config, NeighborSampler.name), sampler.demands, sampler.manifest
            )
        needs = sampler.demands.needs
        return Loader(
            self.graph,
            sampler.build_schedule(self.data.examples[split], self.graph, batching),
            PlanOptions(channel, sampler.whole_graphs, self.data.timed, sampler.seeds_every_node),
            sampler,
            sampler.block_fanouts(),
            replace(needs, in_place=needs.in_place and sampler.draws_neighbors),
            self.features,
            self.hop_features,
        )

    def build_exact(self, split: str, hidden_width: int) -> Loader | None:
        """Returns batches that give exact outputs, if they are cheaper than a pass over the graph or the only way."""
        sampler, demands = self.sampler, self.sampler.demands
        loader = self.build(split, self.ranks.main)
        if sampler.whole_graphs or sampler.constant or (sampler.uses_hop_features and not demands.needs.global_support):
            return loader
        if not self.data.timed:
            return None
        # Each example has a past of its own, and so a neighbourhood of its own.
        width = max([hidden_width, *(column.shape[0] for column in self.features.values())])
        num_edges = estimate_edges_within(self.graph, sum(demands.hops), self.data.task.seeds_per_scored_example)
        example_bytes = 8 * width * num_edges
        size = max(1, min(self.batching.batch_size, self.batching.memory // example_bytes))
        schedule = Schedule(self.data.examples[split], size, self.batching.seed)
        return replace(loader, schedule=schedule, fanouts=fanouts_by_block(sampler.exact_fanouts(), demands.hops))

    def build_planner(self, split: str) -> Loader:
        """Returns batches that have their examples and seeds, and neither blocks nor features."""
        size = _LINKS_PLANNED_AT_ONCE if self.data.task.removes_examples else _EXAMPLES_PLANNED_AT_ONCE
        schedule = Schedule(self.data.examples[split], size, self.batching.seed)
        return Loader(self.graph, schedule, PlanOptions(self.ranks.main, timed=self.data.timed))

    def draw_trial_batch(self) -> Batch:
        """Returns a small batch, which needs no `prepare`."""
        schedule = Schedule(self.data.examples["train"], 2, self.batching.seed)
        planning = replace(self.train.options, channel=self.ranks.main)
        return replace(self.train, schedule=schedule, options=planning, fanouts=[1] * len(self.train.fanouts)).batch(0)

    def prepare(self, steps: int) -> None:
        """Does the slow work that precedes these many steps."""
        self.train.schedule.prepare()
        if steps >= _STEPS_WORTH_HUGE_PAGES:
            edges = [self.graph.edge_column(index, "src") for index in range(len(self.graph.spans))]
            use_huge_pages([*edges, *self.features.values()])
        config = self.sampler.config
        if num_cached := fill_cache(self.train, config.cache, config.cache_memory, max(_LEAST_TRIALS, steps // 2)):
            log.info(f"The first host caches {num_cached:,} rows of the others")

    def place_on(self, device: torch.device) -> None:
        """From now on training batches come on the device, which keeps what it can of the graph."""
        loader, sampler = self.train, self.sampler
        room = 0 if sampler.constant else sampler.config.device_memory
        if room is None:
            room = torch.cuda.mem_get_info(device)[0] // 2
        can_draw = sampler.draws_uniformly and not sampler.demands.removes_examples
        fanouts = loader.fanouts if can_draw else ()
        loader.placement = Placement(self.graph, device, room, self.features, loader.needs, fanouts)
        log.info(f"The device holds {loader.placement}")
