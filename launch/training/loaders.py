"""A task's loaders: for training, for scoring in batches, and for scoring what a whole pass has computed."""

import math
from dataclasses import replace
from typing import Any

import torch

from launch.models.build import stored_features
from launch.tasks.budget import count_examples_at_once, share_memory
from launch.tasks.data import TaskData
from launch.training.placement import place_on_device, place_on_hosts
from sampling.batch import Batch
from sampling.data.chunks import estimate_edges_within, estimate_rows_reached
from sampling.data.learnable import EmbeddingTable
from sampling.distributed.channel import Channel
from sampling.examples.base import PlanOptions
from sampling.examples.schedules import PiecewiseSchedule, Schedule
from sampling.loader import Loader
from sampling.neighbors.needs import Needs
from sampling.samplers import SAMPLERS, Batching, NeighborSampler, Sampler
from sampling.samplers.base import fanouts_by_block

_BATCHES_AT_ONCE = 3  # The model has one, and the loader is two ahead.
_EXAMPLES_PLANNED_AT_ONCE = 1 << 16
_LINKS_PLANNED_AT_ONCE = 1 << 13  # Each comes with its candidates.
_TYPES_FOR_EACH_SIZE = 25  # A batch reads the candidates of every node type, which more links must then share.


class Loaders:
    """Building it, and every method, is collective."""

    def __init__(
        self,
        data: TaskData,
        sampler: Sampler,
        batching: Batching,
        learnable_width: int,
        shown_label_share: float | None = None,
    ) -> None:
        self.shown_label_share = shown_label_share
        self.data = data
        self.sampler = sampler
        self.batching = batching
        self.graph = data.messages
        self.ranks = data.graph.ranks
        self.features = stored_features(self.graph, learnable_width)
        self.hop_features: dict[Any, Any] = {}
        """All the loaders share this mapping, which the trainer fills if the sampler uses hop features."""
        self.embedding_tables: dict[str, EmbeddingTable] = {}
        """They share this one too, and plan the look-ups of the tables that the trainer puts in it."""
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
        lie_in_place = all(column.lies_in_place for column in self.features.values())
        return Loader(
            self.graph,
            sampler.build_schedule(self.data.examples[split], self.graph, batching),
            PlanOptions(channel, sampler.whole_graphs, self.data.timed, sampler.seeds_every_node),
            sampler,
            sampler.block_fanouts(),
            replace(needs, in_place=needs.in_place and lie_in_place and sampler.draws_neighbors),
            self.features,
            self.hop_features,
            embedding_tables=self.embedding_tables,
            shown_label_share=self.shown_label_share if split == "train" else None,
        )

    def build_sampled(self, split: str) -> Loader:
        """Returns a loader that samples a split from wherever training's edges and features now lie."""
        return self._place_like_training(self.build(split, self.ranks.background))

    def _place_like_training(self, loader: Loader) -> Loader:
        train = self.train
        return replace(
            loader, graph=train.graph, features=train.features, delivery=train.delivery, device_store=train.device_store
        )

    def build_exact(self, split: str, hidden_width: int, head_bytes: int = 0) -> Loader | None:
        """Returns batches that give exact outputs, if they are cheaper than a pass over the graph or the only way.

        `head_bytes` is what scoring holds for each example, once it has the embeddings.
        """
        if self.data.task.needs_all_embeddings:
            return None
        sampler, demands = self.sampler, self.sampler.demands
        loader = self._place_like_training(self.build(split, self.ranks.background))
        if sampler.whole_graphs or sampler.constant or (sampler.uses_hop_features and not demands.needs.global_support):
            return loader
        if not self.data.timed:
            return None
        # Each example has a past of its own, and so a neighbourhood of its own.
        width = max([hidden_width, *(column.shape[0] for column in self.features.values())])
        num_seeds = self.data.task.seeds_per_scored_example
        if self.data.recent:
            reached = (estimate_rows_reached(self.graph, ntype, sampler.exact_fanouts()) for ntype in self.graph.ntypes)
            num_edges = num_seeds * max(reached)
        else:
            num_edges = estimate_edges_within(self.graph, sum(demands.hops), num_seeds)
        example_bytes = 8 * width * num_edges + head_bytes
        size = max(1, min(self.batching.batch_size, self.batching.memory // (_BATCHES_AT_ONCE * example_bytes)))
        schedule = Schedule(self.data.examples[split], size, self.batching.seed)
        return replace(loader, schedule=schedule, fanouts=fanouts_by_block(sampler.exact_fanouts(), demands.hops))

    def build_planner(self, split: str, head_bytes: int = 0) -> Loader:
        """Returns batches that have their examples and seeds, and neither blocks nor features.

        A batch takes at most half of the budget, even if all its examples are of one host.
        """
        examples = self.data.examples[split]
        size = _LINKS_PLANNED_AT_ONCE if self.data.task.removes_examples else _EXAMPLES_PLANNED_AT_ONCE
        if self.data.task.removes_examples and not self.data.task.needs_all_embeddings:
            size = min(size * math.ceil(len(self.graph.ntypes) / _TYPES_FOR_EACH_SIZE), _EXAMPLES_PLANNED_AT_ONCE)
        piece_size = size
        if not self.data.task.needs_all_embeddings:  # Its negatives follow the step, and its head takes pieces itself.
            example_bytes = 1 + head_bytes + examples.planning_bytes
            fitting = count_examples_at_once(share_memory(self.batching.memory, 2), example_bytes, self.data.target)
            piece_size = min(self.ranks.main.gather_json(fitting))
        schedule = PiecewiseSchedule(examples, size, self.batching.seed, piece_size)
        options = PlanOptions(self.ranks.main, timed=self.data.timed)
        return Loader(self.graph, schedule, options, needs=Needs(time_inputs=self.data.time_inputs))

    def draw_trial_batch(self) -> Batch:
        """Returns a small batch, which needs no `prepare`."""
        schedule = Schedule(self.data.examples["train"], 2, self.batching.seed)
        planning = replace(self.train.options, channel=self.ranks.main)
        return replace(self.train, schedule=schedule, options=planning, fanouts=[1] * len(self.train.fanouts)).batch(0)

    def prepare(self, steps: int, device: torch.device) -> None:
        """Does the slow work that precedes these many steps. Afterwards, training's batches come on the device."""
        self.train.schedule.prepare()
        place_on_hosts(self.train, self.sampler, steps)
        if device.type != "cpu":
            place_on_device(self.train, self.sampler, device)

    def prepare_like(self, placed: "Loaders") -> None:
        """Does the same for another task of the run, whose batches read the edges and features where they now lie."""
        self.train.schedule.prepare()
        self.train.features = placed.train.features
        self.train.delivery = placed.train.delivery
        self.train.device_store = placed.train.device_store
        if not self.data.timed:  # With times, each task has a view of its own.
            self.train.graph = placed.train.graph
