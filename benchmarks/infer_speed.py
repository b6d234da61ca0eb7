"""Our layer-wise inference beside DGL's, on the reference graph: `python -m benchmarks.infer_speed`.

Both run in this process with the same weights, and must agree. DGL's is the loop of its own examples, with every state
in memory, and our budget lets ours stay there too. Neither writes an output. It takes `key=value` overrides.
"""

import sys
import time
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import Peer
from benchmarks.workload import trainer_for
from launch import console
from launch.inference.layerwise import LayerwisePass
from launch.training.trainer import Trainer

PEER_BATCHES = (4096, 32_768)  # A round for each. Its faster round is set against our slower one.


def infer_with_ours(trainer: Trainer) -> Tensor:
    model: Any = trainer.model
    result = torch.empty(trainer.graph.num_nodes, model.width)
    exact = LayerwisePass(model, trainer.graph, trainer.loaders.features, trainer.config.infer.memory, trainer.device)
    for _, nodes, rows in exact.run(lambda share: None):
        result[nodes[0] : nodes[-1] + 1] = rows
    return result


def infer_with_dgl(peer: Peer, batch_size: int) -> Tensor:
    from dgl.dataloading import MultiLayerFullNeighborSampler

    sampler = MultiLayerFullNeighborSampler(1)
    h = peer.features
    convs: Any = peer.model.convs
    for conv in convs:
        result = torch.empty(len(h), convs[-1].fc_self.out_features)
        for seeds in torch.arange(len(h)).split(batch_size):
            inputs, _, (block,) = sampler.sample_blocks(peer.graph, seeds)
            rows = conv(block, h.index_select(0, inputs))
            result[seeds[0] : seeds[-1] + 1] = rows if conv is convs[-1] else rows.relu_()
        h = result
    return h


@torch.no_grad()
def compare(trainer: Trainer) -> dict[str, Any]:
    peer = Peer(trainer)
    model = trainer.model
    for depth, conv in enumerate(peer.model.convs):
        names = {
            "fc_neigh.weight": "message.0.map.weight",
            "fc_self.weight": "ego.map.weight",
            "fc_self.bias": "update.outer.bias",
        }
        conv.load_state_dict(
            {dgl_name: model.get_parameter(f"stack.{depth}.{name}") for dgl_name, name in names.items()}
        )
    our_seconds = []
    dgl_seconds = {}
    # The allocator keeps what is freed, so after this neither side pays for the first touch of its pages.
    torch.zeros(4, trainer.graph.num_nodes, trainer.config.model.hidden)
    for batch_size in PEER_BATCHES:
        start = time.perf_counter()
        our_rows = infer_with_ours(trainer)
        our_seconds.append(time.perf_counter() - start)
        start = time.perf_counter()
        expected = infer_with_dgl(peer, batch_size)
        dgl_seconds[str(batch_size)] = time.perf_counter() - start
        difference = float(our_rows.sub_(expected).abs_().max())
        if difference > 1e-4:
            sys.exit(f"the two differ by {difference}")
        del our_rows, expected
    return {
        "ours_seconds": our_seconds,
        "dgl_seconds": dgl_seconds,
        "ratio": min(dgl_seconds.values()) / max(our_seconds),
    }


if __name__ == "__main__":
    with trainer_for(["infer.memory=12GB", *sys.argv[1:]]) as trainer:
        console.report(compare(trainer), trainer.config.format)
