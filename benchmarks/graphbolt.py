"""GraphBolt's side of benchmarks/steps.py, run by its own environment's Python on a folder of arrays.

Each line of input is [what, first step, last step]. Each line of output has the clock after each step, and its edges.
"""

import json
import sys
import time
from pathlib import Path

import dgl
import dgl.graphbolt as gb
import numpy as np
import torch

from benchmarks.peer_model import PeerModel, train_step


def serve(folder: Path) -> None:
    settings = json.loads((folder / "settings.json").read_text())
    torch.set_num_threads(settings["threads"])
    dgl.utils.set_num_threads(settings["threads"])
    arrays = {file.stem: torch.from_numpy(np.load(file)) for file in folder.glob("*.npy")}
    graph = gb.fused_csc_sampling_graph(arrays["offsets"].int(), arrays["sources"])
    seeds = arrays["seeds"].int()
    features = gb.BasicFeatureStore({("node", None, "feat"): gb.TorchBasedFeature(arrays["features"])})
    model = PeerModel(**settings["model"])
    optimizer = torch.optim.Adam(model.parameters(), settings["lr"])
    for line in sys.stdin:
        what, first, last = json.loads(line)
        seed_nodes = seeds[first:last].flatten()
        items = gb.ItemSet((seed_nodes, arrays["labels"][seed_nodes]), names=("seed_nodes", "labels"))
        pipe = gb.ItemSampler(items, seeds.shape[1]).sample_neighbor(graph, settings["fanouts"])
        clock = []
        edges = []
        for batch in pipe.fetch_feature(features, ["feat"]) if what == "step" else pipe:
            if what == "step":
                train_step(model, optimizer, batch.blocks, batch.node_features["feat"], batch.labels)
            clock.append(time.perf_counter())
            edges.append([len(hop.sampled_csc.indices) for hop in batch.sampled_subgraphs])
        print(json.dumps({"clock": clock, "edges": edges}), flush=True)


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
