"""All that has dense weights: the model, or the user's module, and the task's head."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launch.errors import ConfigError
from launch.models.build import call_model, is_plain_model
from launch.tasks import Head, Task
from launch.tasks.encoder import Inputs
from sampling.batch import Batch
from sampling.data.learnable import EmbeddingTable, Lookup
from sampling.distributed.channel import Channel
from unified import GlobalReduction, collect_losses
from unified.model import PreparedInputs
from unified.ops.rows import Rows, dense


def add_learnable_embeddings(
    batch: Batch, tables: Mapping[str, EmbeddingTable], device: torch.device
) -> tuple[Batch, dict[str, list[Lookup]]]:
    """Moves the batch to the device, and adds the current learnable embeddings to its features and its views'.

    Returns that batch, and each table's look-ups, through which its gradients go back. Every rank must call it.
    """
    lookups: dict[str, list[Lookup]] = {ntype: [] for ntype in tables}

    def add_to(reader: Batch) -> Batch:
        reader = reader.to(device)
        features = dict(reader.features)
        for ntype, table in tables.items():
            if ntype in reader.inputs:
                request = reader.embedding_requests.get(ntype)
                if request is None:  # The batch is not from one of the trainer's loaders.
                    request = table.plan(reader.inputs[ntype], table.graph.ranks.main)
                lookups[ntype].append(table.look_up(request, device))
                features[ntype] = _append_embeddings(features.get(ntype), lookups[ntype][-1].rows)
        return replace(reader, features=features, views={name: add_to(view) for name, view in reader.views.items()})

    return add_to(batch), lookups


def _append_embeddings(features: Tensor | Rows | None, embeddings: Tensor) -> Tensor:
    return embeddings if features is None else torch.cat([dense(features), embeddings], 1)


def _run_model(model: nn.Module, batch: Batch, channel: Channel, inputs: Inputs | None) -> Any:
    """Returns what the model does: a row for each destination of the last block, or for each graph."""
    if batch.seed_rows is None:
        # Whole-graph sums run over the global batch's seeds, which lead the rows of every block.
        num_seeds = {ntype: len(seeds) for ntype, seeds in batch.seeds.items()}
        reduction = GlobalReduction(num_seeds, channel, numbers=batch.seeds)
    else:
        reduction = GlobalReduction(None, channel, apart=True, numbers=batch.inputs)
    blocks = [replace(block, population=reduction) for block in batch.blocks]
    if inputs is not None and is_plain_model(model):
        return model(blocks, PreparedInputs(inputs))
    return call_model(model, blocks, inputs or batch.features)


def encode_batch(model: nn.Module, batch: Batch, channel: Channel, inputs: Inputs | None = None) -> Tensor:
    """Runs the model. Returns a row for each seed, type after type, or for each graph. Every rank must call it."""
    outputs = _run_model(model, batch, channel, inputs)
    if not batch.seeds:
        return outputs.float()
    if not isinstance(outputs, Mapping):
        outputs = {next(iter(batch.seeds)): outputs}
    seed_outputs = []
    for ntype in batch.seeds:
        rows = outputs.get(ntype)
        if rows is None or rows.ndim != 2 or len(rows) != batch.blocks[-1].num_dst[ntype]:
            raise ConfigError(f"the module must give a row for each {ntype!r} destination of the last block")
        seed_outputs.append(rows if batch.seed_rows is None else rows[batch.seed_rows[ntype]])
    return (seed_outputs[0] if len(seed_outputs) == 1 else torch.cat(seed_outputs)).float()


def gather_outputs(outputs: Tensor, batch: Batch, channel: Channel) -> Tensor:
    """Returns the rows of all ranks in an edge task, whose ends may be on any rank, and otherwise this rank's."""
    return outputs if batch.seeds_per_rank is None else channel.concat(outputs, batch.seeds_per_rank)


@dataclass(frozen=True)
class BatchEncoder:
    """The `Encoder` that a task is given, which describes these methods."""

    module: nn.Module
    channel: Channel
    autocast: Callable[[], torch.autocast]

    def __call__(self, batch: Batch, inputs: Inputs | None = None) -> Tensor:
        with self.autocast():
            outputs = encode_batch(self.module, batch, self.channel, inputs)
        return gather_outputs(outputs, batch, self.channel)

    def prepare_inputs(self, batch: Batch) -> Inputs:
        features = self.module.prepare_inputs(batch.features) if is_plain_model(self.module) else batch.features
        return {ntype: dense(rows) for ntype, rows in features.items()}

    def embed_destinations(self, batch: Batch, inputs: Inputs) -> dict[str, Tensor]:
        with self.autocast():
            outputs = _run_model(self.module, batch, self.channel, inputs)
        by_type = outputs if isinstance(outputs, Mapping) else {next(iter(batch.seeds)): outputs}
        return {ntype: rows.float() for ntype, rows in by_type.items()}

    def using(self, module: nn.Module) -> "BatchEncoder":
        return replace(self, module=module)


class Network(nn.Module):
    """The model and the head as one module: from a batch to its loss."""

    def __init__(self, model: nn.Module, head: Head, task: Task, channel: Channel, in_bfloat16: bool) -> None:
        super().__init__()
        self.model = model
        self.head = head
        self.task = task
        self.channel = channel
        self.in_bfloat16 = in_bfloat16

    def forward(self, batch: Batch, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Returns the batch's loss as `Head.loss` does."""
        autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=self.in_bfloat16)
        encode = BatchEncoder(self.model, self.channel, autocast)
        with collect_losses() as extra:
            loss, weight = self.task.compute_loss(encode, self.head, batch)
        if extra.terms:  # Every rank has the same total, and the ranks' shares of it add up to it once.
            loss = loss + extra.total(self.channel) * (1 / self.channel.size if weight is None else weight.detach())
        return loss, weight
