"""A task's loaders: for training, for scoring in batches, and for scoring what a whole pass has computed."""

import logging
import math
from dataclasses import replace
from typing import Any

import torch

from launch.config import Config
from launch.models import Traits, stored_features
from launch.tasks.task import Task
from sampling.batch import Batch
from sampling.cache import fill_cache
from sampling.chunks import reach
from sampling.config import DRAWING, for_blocks
from sampling.device.placement import Placement
from sampling.draws import ALL
from sampling.examples import NodeExamples, Planning
from sampling.loader import Loader
from sampling.pages import use_huge_pages
from sampling.ranks import Channel, JobError
from sampling.saint import Saint
from sampling.schedules import ByGraph, Clusters, Schedule

log = logging.getLogger(__name__)

_PLANNED_AT_ONCE = {"node": 1 << 16, "edge": 1 << 15, "link": 1 << 13}
_LEAST_TRIALS = 4
_STEPS_WORTH_HUGE_PAGES = 200  # A shorter run may not read most of the store.


class Feed:
    """Building it, and every method, is collective."""

    def __init__(self, config: Config, task: Task, traits: Traits) -> None:
        """The config's task and sampler have been resolved."""
        self.config, self.sampler, self.task, self.traits = config, config.sampler, task, traits
        self.graph, self.ranks, name = task.messages, task.graph.ranks, config.sampler.name
        if not len(task.examples["train"]):
            noun = "edge" if task.config.level == "link" else f"labelled {task.config.level}"
            raise JobError(f"no {noun} is in the training split ({task.splits.source})")
        self.whole = traits.whole or name == "graphs" or task.config.level == "graph"
        self.features = stored_features(self.graph)
        self.terms: dict[Any, Any] = {}
        self.everything = for_blocks([ALL] * sum(traits.hops), traits.hops)
        self.train = self.loader("train", self.ranks.background)

    def loader(self, split: str, channel: Channel) -> Loader:
        """As training samples. Subgraphs are for training alone, and other splits then get the default fanouts."""
        sampler, traits, name = self.sampler, self.traits, self.sampler.name
        if split != "train" and name in ("cluster", "saint"):
            name = "neighbor"
        drawn = sampler.by_relation(sampler.for_depth(sum(traits.hops)), self.graph.manifest) if name in DRAWING else []
        everyone = name == "full" and traits.needs.global_support and not self.whole
        constant = name == "full" and self.task.config.level != "link"
        fanouts = for_blocks(drawn, traits.hops) if name in ("neighbor", "labor") else self.everything
        return Loader(
            self.graph,
            self._schedule(split, str(name)),
            Planning(channel, self.whole, sampler.temporal, everyone),
            [0] if name == "precomputed" else fanouts,
            replace(traits.needs, in_place=traits.needs.in_place and name in DRAWING),
            self.features,
            shadow=drawn if name == "shadow" else (),
            weighted=sampler.weighted,
            by_source=name == "labor",
            terms=self.terms,
            constant=constant,
        )

    def _schedule(self, split: str, name: str) -> Schedule:
        config, sampler, examples = self.config, self.sampler, self.task.examples[split]
        share = (split == "train" and self.task.config.target_share) or 1.0
        if name == "full":
            return Schedule(examples, max(1, math.ceil(share * len(examples))), config.seed)
        if name == "graphs" and isinstance(examples, NodeExamples):
            return ByGraph(examples, config.train.batch_size, config.seed)
        if name not in ("cluster", "saint"):
            return Schedule(examples, config.train.batch_size, config.seed)
        size = sampler.subgraph_nodes or math.ceil(config.train.batch_size * self.graph.count / len(examples))
        given = (examples, min(size, self.graph.count), config.seed, share)
        if name == "cluster":
            return Clusters(*given)
        return Saint(*given, self.graph, sampler.method, sampler.walk_length, sampler.coverage, config.infer.memory)

    def prepare(self, steps: int) -> None:
        """The slow work that precedes these many steps."""
        self.train.schedule.prepare()
        if steps >= _STEPS_WORTH_HUGE_PAGES:
            edges = [self.graph.edge_column(index, "src") for index in range(len(self.graph.spans))]
            use_huge_pages([*edges, *self.features.values()])
        trials = max(_LEAST_TRIALS, steps // 2)
        if cached := fill_cache(self.train, self.sampler.cache, self.sampler.cache_memory, trials):
            log.info(f"The first host caches {cached:,} rows of the others")

    def place(self, device: torch.device) -> None:
        """From now on training batches come on the device, which keeps what it can of the graph."""
        loader, given = self.train, self.sampler.device_memory
        room = 0 if loader.constant else torch.cuda.mem_get_info(device)[0] // 2 if given is None else given
        plain = self.sampler.name == "neighbor" and not (loader.weighted or self.sampler.temporal or self.whole)
        fanouts = loader.fanouts if plain and self.task.config.level != "link" else ()
        loader.placement = Placement(self.graph, device, room, self.features, loader.needs, fanouts)
        log.info(f"The device holds {loader.placement}")

    def exact(self, split: str) -> Loader | None:
        """Batches that give what a pass over the whole graph would, where they are the cheaper way or the only one."""
        name, loader = self.sampler.name, self.loader(split, self.ranks.main)
        if self.whole or loader.constant or (name == "precomputed" and not self.traits.needs.global_support):
            return loader
        if not self.sampler.temporal:
            return None
        widths = [column.shape[0] for column in self.features.values()]
        copies = 1 + self.task.config.on_edges + 2 * (self.task.config.candidates or 0)
        example_bytes = (
            16 * max([self.config.model.hidden, *widths]) * copies * reach(self.graph, sum(self.traits.hops))
        )
        size = max(1, min(self.config.train.batch_size, self.config.infer.memory // example_bytes))
        return replace(loader, schedule=replace(loader.schedule, size=size), fanouts=self.everything)

    def trial(self) -> Batch:
        """A small batch, which needs no `prepare`."""
        schedule = Schedule(self.task.examples["train"], 2, self.config.seed)
        how = replace(self.train.how, channel=self.ranks.main)
        return replace(self.train, schedule=schedule, how=how, fanouts=[1] * len(self.everything), shadow=()).batch(0)

    def plans(self, split: str) -> Loader:
        """Batches with neither blocks nor features."""
        schedule = Schedule(self.task.examples[split], _PLANNED_AT_ONCE[self.task.config.level], self.config.seed)
        return Loader(self.graph, schedule, Planning(self.ranks.main))
