"""Inference along meta-paths stays exact, and inside its budget, wherever on a path a hub lies."""

import numpy as np
import torch

from launch.inference.layerwise import LayerwisePass
from launch.models.build import stored_features
from sampling.data.shards import ShardedGraph
from tests.graphs import build, write
from tests.sampling.sampled import matrix
from unified import Graph, Model, ModelConfig

NODES = 1500


def test_a_hub_at_the_end_or_in_the_middle_of_a_walk_is_taken_in_pieces(tmp_path, ranks):
    rng = np.random.default_rng(0)
    edges = {"src": np.r_[np.arange(NODES), np.arange(NODES - 1)], "dst": np.r_[np.zeros(NODES, int), 1:NODES]}
    write(tmp_path / "tables", nodes={"id": range(NODES), "feat": rng.normal(size=(NODES, 3)).tolist()}, edges=edges)
    store = build(tmp_path, 2, "hash")
    graph = ShardedGraph(str(store), ranks)
    torch.manual_seed(0)
    model = Model(ModelConfig(name="han", hidden=4, heads=2), 3, None).eval()
    x = torch.from_numpy(np.concatenate(list(graph.node_column("node", "feat").pieces.values())))
    expected = model(Graph.from_edges(*map(torch.from_numpy, matrix(store)), NODES), x)

    sizes = []
    model.layers[0].register_forward_pre_hook(lambda _, given: sizes.extend(len(b.edges.sources) for b in given[0]))
    exact = LayerwisePass(model, graph, stored_features(graph), 4 * 10**6, torch.device("cpu"))
    for _, nodes, found in exact.run(lambda share: None):
        torch.testing.assert_close(found, expected[nodes], atol=1e-4, rtol=1e-4)
    assert 100 < max(sizes) < NODES
