"""A user's script for torchrun: a typed module that skips the weights of a relation which it does not see."""

import json
import sys
from pathlib import Path

import torch
from torch import nn

from launch.api import Job


class Typed(nn.Module):
    def __init__(self, widths, outputs):
        super().__init__()
        self.user, self.item = nn.Linear(widths["user"], outputs), nn.Linear(widths["item"], outputs)
        self.rare, self.saw_rare = nn.Parameter(torch.ones(outputs)), False

    def forward(self, blocks, features):
        items, rare = self.item(features["item"]), blocks[0].relations["item", "rare", "item"]
        if len(rare.sources):
            self.saw_rare |= self.training
            items = items.index_add(0, rare.targets, self.rare * items[rare.sources])
        bought = blocks[1].relations["item", "rev_buys", "user"]
        return {
            "user": self.user(features["user"][: bought.num_dst]).index_add(0, bought.targets, items[bought.sources])
        }


if __name__ == "__main__":
    job = Job(*sys.argv[1:3], device="cpu", sampler={"fanouts": [-1, -1]}, train={"epochs": 3})
    torch.manual_seed(0)
    module = Typed(job.in_width, job.out_width)
    found = {"start": {name: value.tolist() for name, value in module.state_dict().items()}}
    job.train(module)
    found |= {"weights": {name: value.tolist() for name, value in module.state_dict().items()}}
    Path(sys.argv[3], f"rank-{job.ranks.rank}.json").write_text(json.dumps(found | {"saw_rare": module.saw_rare}))
