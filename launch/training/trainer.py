"""A model, its task, its optimiser and its loader: takes a step."""

import math
import time
from typing import Any

import torch
from torch import nn

from launch.config import Config
from launch.inference.layerwise import LayerwisePass
from launch.models.build import list_learnable_types
from launch.training.network import Network, add_learnable_embeddings, encode_batch
from launch.training.optimizer import Optimizer
from launch.training.setup import set_up
from partition.mixing import random_key
from sampling.batch import Batch
from sampling.data.learnable import EmbeddingTable
from sampling.data.shards import ShardedGraph
from sampling.distributed.channel import explain_lost_contact
from sampling.distributed.ranks import JobError
from unified import Model

_EMBEDDING_STREAM = 7  # a stream of randomness


class Trainer:
    """Holds all that a training step needs. Every rank must build it, and call the same methods."""

    def __init__(self, config: Config, graph: ShardedGraph, device: torch.device, module: nn.Module | None = None):
        """A `module` of the user's takes the place of the config's model."""
        self.graph = graph
        self.device = device
        self.ranks = graph.ranks
        self.is_users_module = module is not None
        setup = set_up(config, graph, device, module)
        self.config = config = setup.config
        self.data = setup.data
        self.task = setup.data.task
        self.model = setup.model.to(device)
        self.traits = setup.traits
        self.table_scalers = setup.table_scalers
        self.loaders = setup.loaders
        self.loader = setup.loaders.train
        self.total_steps = setup.total_steps
        self.embedding_tables = {
            ntype: EmbeddingTable(
                graph, ntype, config.learnable_width, random_key(config.seed, _EMBEDDING_STREAM, index)
            )
            for index, ntype in enumerate(list_learnable_types(graph.manifest))
        }
        """The learnable embeddings of the node types that have no features."""
        self.width = self._find_output_width()
        with self.ranks.fail_together():
            head = self.task.build_head(self.data.target, self.width)
        self.task.fit_head(head, self.data)
        in_bfloat16 = config.train.precision == "bfloat16"
        self.network = Network(self.model, head.to(device), self.task, self.ranks.main, in_bfloat16)
        self.parallel = self.ranks.replicate(self.network, device)
        self.optimizer = Optimizer(
            config.train, config.learnable.lr, self.network, self.embedding_tables, self.ranks.main
        )

    @torch.no_grad()
    def _find_output_width(self) -> int:
        """The user's module is tried on a batch, which also gives lazy modules their weights."""
        wanted = self.task.readout_width(self.data.target)
        if isinstance(self.model, Model) and self.traits.is_declared:
            width = getattr(self.model.readout, "out_features", self.model.width)
        else:
            batch, _ = add_learnable_embeddings(self.loaders.draw_trial_batch(), self.embedding_tables, self.device)
            width = encode_batch(self.model.eval(), batch, self.ranks.main).shape[-1]
        if wanted not in (None, width):
            raise JobError(f"the module gives {width} outputs, and the task has {wanted}")
        return width

    def prepare(self, steps: int) -> None:
        """Does the slow work that precedes these many steps. It needs the scalings, so it follows any loading."""
        loaders = self.loaders
        if loaders.sampler.uses_hop_features and isinstance(self.model, Model):
            exact = LayerwisePass(self.model, loaders.graph, loaders.features, self.config.infer.memory, self.device)
            loaders.hop_features |= exact.compute_hop_features()
        if steps:
            loaders.prepare(steps)
            if self.device.type == "cuda":
                loaders.place_on(self.device)

    def step(self, step: int, batch: Batch) -> dict[str, Any]:
        """Trains on one batch. Returns the loss of the global batch, and what this rank's share of it cost."""
        channel = self.ranks.main
        num_ranks = self.ranks.size
        start_time = time.perf_counter()
        exchange_before = channel.seconds
        torch.manual_seed(random_key(self.config.seed, step, self.ranks.rank))  # A resumed run repeats its dropout.
        self.network.train()
        if isinstance(self.model, Model):
            self.model.set_step(step)
        batch, lookups = add_learnable_embeddings(batch, self.embedding_tables, self.device)

        # The loss is a weighted mean over the global batch, whose weight is known only after the ranks have met.
        # So the backward pass assumes the usual weight, and the gradients are scaled afterwards if it was another.
        with explain_lost_contact():
            local_loss, local_weight = self.parallel(batch, self.device)
            expected_weight = 1 if local_weight is None else self.loader.schedule.size
            self.optimizer.zero_grad()
            (local_loss * (num_ranks / expected_weight)).backward()  # DDP takes the mean over ranks.
        local_sums = [float(local_loss.detach()), 1 / num_ranks if local_weight is None else float(local_weight)]
        loss, weight = channel.sum(torch.tensor(local_sums, dtype=torch.float64)).tolist()
        gradient_scale = 0.0
        if weight:
            loss /= weight
            gradient_scale = expected_weight / weight

        for table, lookup in zip(self.embedding_tables.values(), lookups, strict=True):
            table.collect(lookup, gradient_scale / num_ranks)
        norm = self.optimizer.gradient_norm(gradient_scale)
        if not math.isfinite(loss + norm):
            problem = f"loss is {loss}" if not math.isfinite(loss) else f"gradient's norm is {norm}"
            raise JobError(f"the {problem} at step {step + 1}; a lower train.lr, or model.scaling, may help")
        if weight:  # A subgraph may hold no example.
            self.optimizer.step(step, norm)

        exchange_seconds = channel.seconds - exchange_before
        costs = {"sampling": 0.0, "exchange": 0.0, "remote_rows": 0} | batch.costs
        costs["exchange"] += exchange_seconds
        costs["compute"] = time.perf_counter() - start_time - exchange_seconds
        lr = self.config.train.lr * self.optimizer.lr_factor(step)
        return {"loss": loss, "lr": lr, "gradient_norm": norm, **costs}
