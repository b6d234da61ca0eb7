"""All that has dense weights: the model, or the user's module, and the task's head."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from launch.errors import ConfigError
from launch.models.build import call_model
from launch.tasks import Head, Task
from sampling.batch import Batch
from sampling.data.learnable import EmbeddingTable, Lookup
from sampling.distributed.channel import Channel
from unified import GlobalReduction, collect_losses


def add_learned_rows(
    batch: Batch, learned: Mapping[str, EmbeddingTable], device: torch.device
) -> tuple[Batch, list[Lookup]]:
    """The batch on the device, with the learnable embeddings, as they now are, among its features. Collective."""
    lookups = [rows.look_up(batch.inputs[kind], device) for kind, rows in learned.items()]
    batch = batch.to(device)
    found = {kind: own.rows.index_select(0, own.places) for kind, own in zip(learned, lookups, strict=True)}
    return replace(batch, features=batch.features | found), lookups


def encode_batch(model: nn.Module, batch: Batch, channel: Channel) -> Tensor:
    """A row for each seed, type after type; or for each graph. Collective."""
    # Whole-graph sums run over the global batch's seeds, which lead the rows of every block.
    rows = {kind: len(seeds) for kind, seeds in batch.seeds.items()}
    population = GlobalReduction(rows, channel, numbers=batch.seeds)
    if batch.seed_rows is not None:
        population = GlobalReduction(None, channel, apart=True, numbers=batch.inputs)
    found = call_model(model, [replace(block, population=population) for block in batch.blocks], batch.features)
    if not batch.seeds:
        return found.float()
    block = batch.blocks[-1]
    found = found if isinstance(found, Mapping) else {next(iter(batch.seeds)): found}
    for kind in batch.seeds:
        if kind not in found or found[kind].ndim != 2 or len(found[kind]) != block.num_dst[kind]:
            raise ConfigError(f"the module must give a row for each {kind!r} destination of the last block")
    return torch.cat(
        [found[k] if batch.seed_rows is None else found[k][batch.seed_rows[k]] for k in batch.seeds]
    ).float()


def gather_outputs(outputs: Tensor, batch: Batch, channel: Channel) -> Tensor:
    """In an edge task, the rows of all the ranks."""
    return outputs if batch.seeds_per_rank is None else channel.concat(outputs, batch.seeds_per_rank)


class Network(nn.Module):
    def __init__(self, model: nn.Module, head: Head, task: Task, channel: Channel, half: bool) -> None:
        super().__init__()
        self.model = model
        self.head = head
        self.task = task
        self.channel = channel
        self.in_half = half

    def forward(self, batch: Batch, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Returns the batch's loss as `Head.loss` does."""

        def encode(view: Batch) -> Tensor:
            with torch.autocast(device.type, torch.bfloat16, enabled=self.in_half):
                outputs = encode_batch(self.model, view, self.channel)
            return gather_outputs(outputs, view, self.channel)

        with collect_losses() as extra:
            loss, weight = self.task.compute_loss(encode, self.head, batch)
        if extra.terms:  # Every rank has the same total, and the ranks' shares of it add up to it once.
            loss = loss + extra.total(self.channel) * (1 / self.channel.size if weight is None else weight.detach())
        # DDP waits for every gradient, even of a type or a relation that this rank does not see.
        unseen = [parameter.reshape(-1)[:0] for parameter in self.parameters() if parameter.requires_grad]
        return loss + torch.cat([loss.new_empty(0), *unseen]).sum(), weight
