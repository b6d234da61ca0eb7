"""A model, its optimiser and its loader: takes a step, and scores the model."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from launch.config import Config
from launch.inference.layerwise import LayerwisePass
from launch.models import build_model, features_of, needs_of
from launch.training.task import NodeClassification
from sampling.batch import Batch
from sampling.loader import LOADERS, NeighborLoader
from sampling.ranks import Channel, JobError
from sampling.shards import ShardedGraph
from unified import Population
from unified.ops.compiled import random_key
from unified.scaling import Scaler

_CHEAP_PASS = 10**7  # edges read
_FIT_VALUES = 1 << 22


class Trainer:
    """Building it, and every method, is collective."""

    def __init__(self, config: Config, graph: ShardedGraph, device: torch.device) -> None:
        self.config, self.graph, self.device, self.ranks = config, graph, device, graph.ranks
        manifest = graph.manifest
        with self.ranks.together():
            task = config.task.resolved(manifest)
            nodes = manifest.node_type(str(task.node_type))
            torch.manual_seed(config.seed)
            self.model = build_model(config.model, manifest, len(nodes.classes)).to(device)
            self.fanouts = config.sampler.for_hops([layer.hops for layer in reversed(self.model.layers)])
        self.task = NodeClassification(task, graph)
        if not len(self.task.examples["train"]):
            raise JobError(f"no labelled node is in the training split ({self.task.source})")
        for kind, scaler in zip(self.model.schema.node_types, self.model.scalers, strict=False):
            self._fit(kind, scaler)  # type: ignore[arg-type]
        in_place = self.model.reads_in_place and all(f.dtype == "float32" for f in features_of(manifest).values())
        self.needs = needs_of(self.model.layers[0], in_place, device, self.model.global_support)
        self.loader = self._loader("train", LOADERS[config.sampler.name], self.ranks.background)
        self.parallel = DistributedDataParallel(self.model, process_group=self.ranks.gradient_group(device))
        self.optimizer = torch.optim.Adam(
            self.model.parameters(), config.train.lr, weight_decay=config.train.weight_decay
        )

    def _fit(self, kind: str, scaler: Scaler) -> None:
        """On the training rows alone or, for a type without labels, on all."""
        features = self.graph.node_column(kind, "feat")
        nodes = self.task.examples["train"].on_host if kind == self.task.node_type else self.graph.on_host(kind)
        nodes = self.ranks.share(nodes)
        chunks = np.array_split(nodes, 1 + len(nodes) * features.shape[0] // _FIT_VALUES)
        own = [scaler.summarize(torch.from_numpy(features.take(chunk))).numpy() for chunk in chunks]
        scaler.fit(torch.from_numpy(np.concatenate(self.ranks.main.gather(np.stack(own)))))

    def _loader(self, split: str, kind: type[NeighborLoader], channel: Channel) -> NeighborLoader:
        examples, config = self.task.examples[split], self.config
        return kind(self.graph, examples, self.fanouts, self.needs, config.train.batch_size, config.seed, channel)

    def _forward(self, model: nn.Module, batch: Batch) -> Tensor:
        # Whole-graph sums run over the global batch's seeds, which lead the rows of every block.
        population = Population({kind: len(seeds) for kind, seeds in batch.seeds.items()}, self.ranks.main)
        blocks = [replace(block, population=population) for block in batch.blocks]
        return model(blocks, batch.features)[self.task.node_type]

    def step(self, step: int, batch: Batch) -> float:
        """Trains on one batch, and returns the loss of the global batch."""
        torch.manual_seed(random_key(self.config.seed, step, self.ranks.rank))  # A resumed run repeats its dropout.
        self.model.train().set_step(step)
        batch = batch.to(self.device)
        share = self.task.loss(self._forward(self.parallel, batch), batch)
        if len(self.model.schema.node_types) > 1:  # DDP waits for every gradient, even of types that reach no label.
            share = share + 0 * sum(parameter.sum() for parameter in self.model.parameters())
        self.optimizer.zero_grad()
        (share * self.ranks.size).backward()  # DDP takes the mean over ranks.
        loss = self.ranks.main.sum(share.detach().double()).item()
        if not np.isfinite(loss):
            raise JobError(f"the loss is {loss} at step {step + 1}; a lower train.lr, or scaled features, may help")
        self.optimizer.step()
        return loss

    @property
    def validates_exactly(self) -> bool:
        """By default, unless a pass over the whole graph would read more edges than an epoch can."""
        if self.config.train.validation != "auto":
            return self.config.train.validation == "exact"
        whole = sum(relation.count for relation in self.graph.manifest.relations) * len(self.fanouts)
        reach = np.cumprod([np.inf if fanout < 0 else fanout + 1.0 for fanout in self.fanouts]).sum()
        examples = len(self.task.examples["train"]) + len(self.task.examples["val"])
        return whole <= max(_CHEAP_PASS, examples * reach)

    def validate(self, watch: Callable[[float], None]) -> dict[str, float]:
        if self.validates_exactly:
            return self.score(["val"], watch)["val"]
        self.model.eval()
        loader, scores = (
            self._loader("val", LOADERS[self.config.sampler.name], self.ranks.main),
            self.task.scores(),
        )
        with torch.no_grad():
            for step in range(loader.steps_per_epoch):  # The same draws every time, so that epochs compare.
                batch, name = loader.batch(step), self.task.node_type
                rows = batch.targets[name]
                scores.add(batch.seeds[name][rows.numpy()], self._forward(self.model, batch.to(self.device))[rows])
                watch((step + 1) / loader.steps_per_epoch)
        return scores.result()

    @torch.no_grad()
    def score(self, splits: list[str], watch: Callable[[float], None]) -> dict[str, dict[str, float]]:
        """Metrics from exact inference over all neighbours, for those of the splits that have examples."""
        members = {split: self.task.examples[split].on_host for split in splits if len(self.task.examples[split])}
        if not members:
            return {}
        scores = {split: self.task.scores() for split in members}
        exact = LayerwisePass(self.model, self.graph, self.config.infer.memory, self.device)
        wanted = {self.task.node_type: np.unique(np.concatenate(list(members.values())))}
        for chunk, nodes, embeddings in exact.run(watch, wanted):
            logits = self.model.readout(embeddings).cpu()
            for split, of_split in members.items():
                rows = np.searchsorted(nodes, chunk.among(of_split))
                scores[split].add(nodes[rows], logits[rows])
        return {split: found.result() for split, found in scores.items()}
