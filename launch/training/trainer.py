"""A model, its task, its optimiser and its loader: takes a step."""

import math
import time
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from launch.config import Config
from launch.errors import ConfigError
from launch.inference.layerwise import LayerwisePass
from launch.models import Traits, build_model, learnable_kinds
from launch.tasks.baseline import MOST_FEATURES
from launch.tasks.heads import head_for
from launch.tasks.task import Task, target_of
from launch.training.feed import Feed
from launch.training.network import Network, outputs_of, with_learned
from launch.training.optimizer import Optimizer
from launch.training.pairing import paired
from partition.manifest import Manifest
from partition.mixing import random_key
from sampling.batch import Batch
from sampling.examples import summed_width
from sampling.learnable import LearnedRows
from sampling.ranks import JobError, in_contact
from sampling.runs import members_of
from sampling.shards import ShardedGraph
from unified import Model
from unified.scaling import Scaler

_FIT_VALUES = 1 << 22
_LEARNABLE = 7  # a stream of randomness


def fed(config: Config, graph: ShardedGraph, traits: Traits | None = None) -> Feed:
    """The loaders for a model with these traits, or for the user's own module. Its config is resolved. Collective."""
    manifest, sampler = graph.manifest, config.sampler
    with graph.ranks.together():
        traits = traits or Traits.of_module(sampler, config.model.layers, manifest)
        task = config.task.resolved(manifest, sampler.temporal)
        config = config.model_copy(update={"task": task, "sampler": paired(sampler, traits, task, manifest)})
    return Feed(config, Task(task, graph, config.seed, sampler.temporal, config.infer.memory), traits)


def _with_pooling(config: Config, manifest: Manifest) -> Config:
    task, model = config.task.resolved(manifest, config.sampler.temporal), config.model
    if task.level == "graph" and model.pooling == "none":
        model = model.model_copy(update={"pooling": "sum"})
    elif task.level != "graph" and model.pooling != "none":
        raise ConfigError(f"model.pooling gives a row for each graph, which does not suit {task.name}")
    if task.name == "graph_regression" and task.baseline is None:  # Only a model that sums can undo a sum.
        narrow = summed_width(manifest) <= MOST_FEATURES
        task = task.model_copy(update={"baseline": narrow and model.pooling == "sum"})
    return config.model_copy(update={"task": task, "model": model})


class Trainer:
    """Building it, and every method, is collective."""

    def __init__(self, config: Config, graph: ShardedGraph, device: torch.device, module: nn.Module | None = None):
        """A `module` of the user's takes the place of the config's model."""
        self.graph, self.device, self.ranks, traits = graph, device, graph.ranks, None
        torch.manual_seed(config.seed)
        if module is None:
            with self.ranks.together():
                config = _with_pooling(config, graph.manifest)
                outputs = None if config.task.on_edges else target_of(config.task, graph).width
                module = build_model(config.model, graph.manifest, outputs, config.learnable_width)
                traits = Traits.of(module, graph.manifest, device)
                if config.model.pooling == "sum":  # Or the first outputs would grow with a graph's size.
                    nn.init.zeros_(module.get_parameter("readout.weight"))
        self.model, self.own_module = module.to(device), traits is None
        self.feed = fed(config, graph, traits)
        self.task, self.loader, config = self.feed.task, self.feed.train, self.feed.config
        self.total = min(config.train.epochs * self.loader.steps_per_epoch, config.train.max_steps or 2**62)
        if config.train.schedule != "constant" and config.train.decay_steps is None:
            config = config.model_copy(update={"train": config.train.model_copy(update={"decay_steps": self.total})})
        self.config = config
        self.learned = {
            kind: LearnedRows(graph, kind, config.learnable_width, random_key(config.seed, _LEARNABLE, index))
            for index, kind in enumerate(learnable_kinds(graph.manifest))
        }
        self.width = self._output_width()
        with self.ranks.together():
            head = head_for(self.task.target, config.task, self.width)
        self.task.fit(head)
        if isinstance(module, Model):
            for kind, scaler in zip(module.schema.node_types, module.scalers, strict=False):
                self._fit(kind, scaler)  # type: ignore[arg-type]
        self.network = Network(self.model, head.to(device), self.ranks.main, config.train.precision == "bfloat16")
        self.parallel = DistributedDataParallel(self.network, process_group=self.ranks.gradient_group(device))
        self.optimizer = Optimizer(config, self.network, self.learned, self.ranks.main)

    @torch.no_grad()
    def _output_width(self) -> int:
        """The user's module is tried on a batch, which also gives lazy modules their weights."""
        if not self.own_module:
            return self.model.width if self.task.config.on_edges else self.task.target.width  # type: ignore[return-value]
        batch = with_learned(self.feed.trial(), self.learned, self.device)[0]
        width = outputs_of(self.model.eval(), batch, self.ranks.main).shape[-1]
        if not self.task.config.on_edges and width != self.task.target.width:
            raise JobError(f"the module gives {width} outputs, and the task has {self.task.target.width}")
        return width

    def _fit(self, kind: str, scaler: Scaler) -> None:
        """On the training nodes, or those of the training graphs; for any other type or task, on all the nodes."""
        if kind in self.learned:
            return
        task, features, examples = self.task.config, self.feed.features[kind], self.task.examples["train"].members
        if task.level == "graph":
            nodes = members_of(self.graph.runs_of(kind, examples.on_host))
        else:
            nodes = examples.on_host if kind == task.node_type else self.graph.on_host(kind)
        nodes = self.ranks.share(nodes)
        chunks = np.array_split(nodes, 1 + len(nodes) * features.shape[0] // _FIT_VALUES)
        own = [scaler.summarize(torch.from_numpy(features.take(chunk))).numpy() for chunk in chunks]
        scaler.fit(torch.from_numpy(np.concatenate(self.ranks.main.gather(np.stack(own)))))

    def prepare(self, steps: int) -> None:
        """The slow work that precedes these many steps. It needs the scalings, so it follows any loading of weights."""
        if self.config.sampler.name == "precomputed" and isinstance(self.model, Model):
            exact = LayerwisePass(
                self.model, self.feed.graph, self.feed.features, self.config.infer.memory, self.device
            )
            self.feed.terms |= exact.hop_features()
        if steps:
            self.feed.prepare(steps)
            if self.device.type == "cuda":
                self.feed.place(self.device)

    def step(self, step: int, batch: Batch) -> dict[str, Any]:
        """Trains on one batch. Returns the loss of the global batch, and what this rank's share of it cost."""
        channel, size, start = self.ranks.main, self.ranks.size, (time.perf_counter(), self.ranks.main.seconds)
        torch.manual_seed(random_key(self.config.seed, step, self.ranks.rank))  # A resumed run repeats its dropout.
        self.network.train()
        if isinstance(self.model, Model):
            self.model.set_step(step)
        batch, lookups = with_learned(batch, self.learned, self.device)
        with in_contact():
            share, weight = self.parallel(batch, self.device)
            # The whole batch's weight is known only afterwards. It is usually this, and the gradients then stand.
            expected = 1 if weight is None else self.loader.schedule.size
            self.optimizer.zero_grad()
            (share * (size / expected)).backward()  # DDP takes the mean over ranks.
        own = [float(share.detach()), 1 / size if weight is None else float(weight)]
        total, weight = channel.sum(torch.tensor(own, dtype=torch.float64)).tolist()
        loss, scale = (total / weight, expected / weight) if weight else (total, 0.0)
        for rows, lookup in zip(self.learned.values(), lookups, strict=True):
            rows.collect(lookup, scale / size)
        norm = self.optimizer.gradient_norm(scale)
        if not math.isfinite(loss + norm):
            found = f"loss is {loss}" if not math.isfinite(loss) else f"gradient's norm is {norm}"
            raise JobError(f"the {found} at step {step + 1}; a lower train.lr, or model.scaling, may help")
        if weight:  # A subgraph may hold no example.
            self.optimizer.step(step, norm)
        exchange, costs = channel.seconds - start[1], {"sampling": 0.0, "exchange": 0.0, "remote_rows": 0} | batch.costs
        costs |= {"exchange": costs["exchange"] + exchange, "compute": time.perf_counter() - start[0] - exchange}
        return {
            "loss": loss,
            "lr": self.config.train.lr * self.optimizer.share_at(step),
            "gradient_norm": norm,
            **costs,
        }
