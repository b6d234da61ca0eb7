"""The centroids that `codebook_attention` keeps up in training."""

import torch

from unified import Graph, LayerSpec, UnifiedLayer


def test_training_finds_the_clusters_and_inference_leaves_them():
    torch.manual_seed(0)
    propagation = {"name": "codebook_attention", "count": 2, "decay": 0.5}
    layer = UnifiedLayer(LayerSpec.of(propagation=propagation), 2, 4)
    codebook, centres = layer.propagation[0], torch.tensor([[5.0, 0.0], [9.0, 4.0]])
    codebook.centroids.copy_(torch.tensor([[-0.1, 0.0], [0.1, 0.0]]))
    x = centres.repeat_interleave(torch.tensor([300, 100]), 0)
    graph = Graph.from_edges(*torch.empty(2, 0, dtype=torch.long), len(x))
    for _ in range(80):
        layer(graph, x)
    layer.eval()(graph, -x)
    torch.testing.assert_close(codebook.whiten.undo(codebook.centroids), centres, atol=0.02, rtol=0)
    torch.testing.assert_close(codebook.sizes, torch.tensor([300.0, 100.0]))
