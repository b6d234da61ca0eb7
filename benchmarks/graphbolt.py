"""GraphBolt's side of benchmarks/steps.py, run by its own environment's Python."""

from collections.abc import Iterator
from typing import Any

import dgl
import dgl.graphbolt as gb
import torch
from torch import Tensor

from benchmarks.peer_model import PeerModel, train_step
from benchmarks.peer_process import RunSteps, serve


def set_up(settings: dict[str, Any], arrays: dict[str, Tensor]) -> RunSteps:
    dgl.utils.set_num_threads(settings["threads"])
    graph = gb.fused_csc_sampling_graph(arrays["offsets"].int(), arrays["sources"])
    features = gb.BasicFeatureStore({("node", None, "feat"): gb.TorchBasedFeature(arrays["features"])})
    model = PeerModel(**settings["model"])
    optimizer = torch.optim.Adam(model.parameters(), settings["lr"])

    def run_steps(seeds: Tensor, trains: bool) -> Iterator[list[int]]:
        seed_nodes = seeds.flatten().int()
        items = gb.ItemSet((seed_nodes, arrays["labels"][seed_nodes]), names=("seed_nodes", "labels"))
        pipe = gb.ItemSampler(items, seeds.shape[1]).sample_neighbor(graph, settings["fanouts"][::-1])
        for batch in pipe.fetch_feature(features, ["feat"]) if trains else pipe:
            if trains:
                train_step(model, optimizer, batch.blocks, batch.node_features["feat"], batch.labels)
            yield [len(hop.sampled_csc.indices) for hop in batch.sampled_subgraphs]

    return run_steps


if __name__ == "__main__":
    serve(set_up)
