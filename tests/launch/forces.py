"""A script for torchrun: second derivatives through the collectives, and a job whose module differentiates itself."""

import sys

import numpy as np
import torch
from torch import nn
from torch.autograd import grad

from launch.api import Job
from unified import UnifiedLayer


def check_collectives(channel):
    """Each rank's loss penalises a gradient. The reference computes all of them in one process, with no collective."""
    torch.manual_seed(0)
    counts = np.arange(channel.size) + 2
    rows = [torch.randn(count, 3, dtype=torch.double, requires_grad=True) for count in counts]

    def energy(rank, joined, total):
        return ((rank + 1) * joined).sin().sum() * total.cos().sum()

    total = sum(part.square().sum(0) for part in rows)
    forces = grad(sum(energy(rank, torch.cat(rows), total) for rank in range(channel.size)), rows, create_graph=True)
    expected = grad(sum(force.square().sum() for force in forces), rows)[channel.rank]

    local = rows[channel.rank]
    local_energy = energy(channel.rank, channel.concat(local, counts), channel.sum(local.square().sum(0)))
    (force,) = grad(local_energy, local, create_graph=True)
    torch.testing.assert_close(grad(force.square().sum(), local)[0], expected)


class Forces(nn.Module):
    """Predicts from the gradient of an energy alone, so its layer learns only through second derivatives."""

    def __init__(self, in_width, out_width):
        super().__init__()
        self.layer = UnifiedLayer("gat", in_width, 8)
        self.head = nn.Linear(in_width, out_width)

    def forward(self, blocks, features):
        with torch.enable_grad():
            x = features.detach().requires_grad_()
            energies = self.layer(blocks[0], x).sin()
            (slope,) = grad(energies.sum(), x, create_graph=self.training)
        return self.head(slope[: len(energies)])


if __name__ == "__main__":
    job = Job(*sys.argv[1:], device="cpu", sampler={"fanouts": [3]}, train={"max_steps": 3})
    check_collectives(job.ranks.main)
    torch.manual_seed(0)
    module = Forces(job.in_width, job.out_width)
    before = nn.utils.parameters_to_vector(module.layer.parameters()).clone()
    job.train(module)
    assert (nn.utils.parameters_to_vector(module.layer.parameters()) != before).all()
