"""torch-geometric's side of benchmarks/steps.py, with pyg-lib, run by its own environment's Python.

Its sampler draws a node's neighbours only at the hop that first reaches it, and each layer reads all the hops so far.
A layer is given only the rows that later ones read, and its edges as a sparse matrix, which is its fastest way.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch_geometric
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import SAGEConv
from torch_geometric.sampler import NeighborSampler, NodeSamplerInput

from benchmarks.peer_model import train_step
from benchmarks.peer_process import RunSteps, serve


class Sage(nn.Module):
    def __init__(self, widths: list[int], classes: int, dropout: float) -> None:
        super().__init__()
        self.convs = nn.ModuleList(SAGEConv(*pair) for pair in pairwise(widths))
        self.dropout = nn.Dropout(dropout)
        self.readout = nn.Linear(widths[-1], classes)

    def forward(self, sample: Any, h: Tensor) -> Tensor:
        nodes_within = list(accumulate(sample.num_sampled_nodes))
        offsets = torch.searchsorted(sample.col, torch.arange(nodes_within[-2] + 1))
        for conv, num_dst in zip(self.convs, reversed(nodes_within[:-1]), strict=True):
            sources = sample.row[: offsets[num_dst]]
            matrix = torch.sparse_csr_tensor(
                offsets[: num_dst + 1], sources, torch.ones(len(sources)), (num_dst, len(h))
            )
            h = conv((h, h[:num_dst]), matrix)
            if conv is not self.convs[-1]:
                h = self.dropout(h.relu_())
        return self.readout(h)


def set_up(settings: dict[str, Any], arrays: dict[str, Tensor]) -> RunSteps:
    assert torch_geometric.typing.WITH_PYG_LIB
    degrees = arrays["offsets"].diff()
    edge_index = torch.stack([arrays.pop("sources").long(), torch.repeat_interleave(degrees)])
    sampler = NeighborSampler(Data(edge_index=edge_index, num_nodes=len(degrees)), settings["fanouts"], is_sorted=True)
    model = Sage(*(settings["model"][key] for key in ("widths", "classes", "dropout")))
    optimizer = torch.optim.Adam(model.parameters(), settings["lr"])

    def run_steps(seeds: Tensor, trains: bool) -> Iterator[list[int]]:
        for nodes in seeds:
            sample = sampler.sample_from_nodes(NodeSamplerInput(None, nodes))
            if trains:
                x = arrays["features"].index_select(0, sample.node)
                train_step(model, optimizer, sample, x, arrays["labels"][nodes])
            yield list(accumulate(sample.num_sampled_edges))[::-1]

    return run_steps


if __name__ == "__main__":
    serve(set_up)
