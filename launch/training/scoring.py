"""Scores a trainer's model on the validation and test examples."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from launch.inference.blockwise import BlockwisePass
from launch.inference.layerwise import LayerwisePass
from launch.tasks.scores import metrics_of
from launch.training.network import outputs_of, shared, with_learned
from launch.training.trainer import Trainer
from sampling.batch import Batch
from sampling.config import DRAWING
from sampling.loader import Loader
from sampling.scratch import HostFile
from unified import Model

Watch = Callable[[float], None]
"""Hears what share of the work is done, equally often on every rank."""
Metrics = dict[str, float]

_CHEAP_PASS = 10**7  # edges read


class Scorer:
    """Every method is collective."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.feed, self.task, self.ranks = trainer, trainer.feed, trainer.task, trainer.ranks
        self._exact = cache(self.feed.exact)

    @property
    def validates_exactly(self) -> bool:
        """By default, unless a pass over the whole graph would read more edges than an epoch can."""
        config, task = self.trainer.config, self.task
        if config.train.validation != "auto":
            return config.train.validation == "exact"
        if config.sampler.temporal or config.sampler.name not in DRAWING:
            return not config.sampler.temporal
        if task.config.level == "link":  # Each batch would have to embed all the candidates.
            return True
        whole = sum(relation.count for relation in task.graph.manifest.relations) * len(self.feed.everything)
        reach = np.cumprod([np.inf if fanout < 0 else fanout + 1.0 for fanout in config.sampler.fanouts or [0]]).sum()
        return whole <= max(_CHEAP_PASS, (len(task.examples["train"]) + len(task.examples["val"])) * reach)

    def validate(self, watch: Watch) -> Metrics:
        if self.validates_exactly:
            return self.score(["val"], watch)["val"]
        # The same draws every time, so that epochs compare.
        return self._metrics(self.feed.loader("val", self.ranks.main), self._computed, watch)

    def score(self, splits: list[str], watch: Watch) -> dict[str, Metrics]:
        """From exact inference over all neighbours, for those of the splits that have examples."""
        splits = [split for split in splits if len(self.task.examples[split])]
        if loaders := {split: loader for split in splits if (loader := self._exact(split))}:
            return {split: self._metrics(loader, self._computed, watch) for split, loader in loaders.items()}
        found = self._pass(splits, watch) if splits else {}
        return {
            s: self._metrics(self.feed.plans(s), partial(self._looked_up, found), lambda _: watch(1)) for s in splits
        }

    @torch.no_grad()
    def _metrics(self, loader: Loader, outputs: Callable[[Batch], Tensor], watch: Watch) -> Metrics:
        head, tallies = self.trainer.network.eval().head, []
        for step in range(loader.steps_per_epoch):
            batch = loader.batch(step)
            tallies.append(head.tally(shared(outputs(batch), batch, self.ranks.main), batch.to(self.trainer.device)))
            watch((step + 1) / loader.steps_per_epoch)
        return metrics_of(tallies, head, str(self.task.config.metric), self.ranks)

    def _computed(self, batch: Batch) -> Tensor:
        trainer = self.trainer
        return outputs_of(trainer.model, with_learned(batch, trainer.learned, trainer.device)[0], self.ranks.main)

    def _looked_up(self, found: dict[str, tuple[np.ndarray, np.ndarray]], batch: Batch) -> Tensor:
        own = [found[k][1][np.searchsorted(found[k][0], seeds)] for k, seeds in batch.seeds.items() if k in found]
        return torch.from_numpy(np.concatenate(own)).to(self.trainer.device)

    @torch.no_grad()
    def _pass(self, splits: list[str], watch: Watch) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """By type, this host's nodes that the examples may need, and their outputs."""
        trainer, graph, config = self.trainer, self.feed.graph, self.task.config
        if config.on_edges:
            ends = {kind for _, i in config.tables(graph.manifest) for kind in graph.manifest.relations[i].key[::2]}
            wanted = {kind: graph.on_host(kind) for kind in graph.kinds if kind in ends}
        else:
            wanted = {
                str(config.node_type): np.sort(np.concatenate([self.task.examples[s].members.on_host for s in splits]))
            }
        features = self.feed.features | {kind: rows.column() for kind, rows in trainer.learned.items()}
        given, model = (graph, features, trainer.config.infer.memory, trainer.device, wanted), trainer.model
        if isinstance(model, Model) and not trainer.own_module:
            chunks, readout = LayerwisePass(model, *given).run(watch), model.readout
        else:
            chunks, readout = BlockwisePass(model, self.feed.traits, *given).run(watch), torch.nn.Identity()
        files, width = {kind: HostFile(self.ranks) for kind in wanted}, trainer.width
        for table, nodes, rows in chunks:
            first = int(np.searchsorted(wanted[kind := graph.about(table).name], nodes[0]))
            files[kind].write(4 * width * first, readout(rows).float().cpu().numpy())
        return {kind: (wanted[kind], file.finish(np.float32).reshape(-1, width)) for kind, file in files.items()}
