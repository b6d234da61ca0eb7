"""What the release of 0.1 was run on to make tests/released/layers.safetensors. Nothing here is drawn at random."""

import torch

from unified import Adjacency, Graph


def graph_and_features(typed):
    nodes = torch.arange(8)
    src, dst = torch.cat([nodes, (nodes + 1) % 8, nodes[:4]]), torch.cat([(nodes + 1) % 8, nodes, nodes[:4] + 2])
    x = torch.arange(24, dtype=torch.float64).reshape(8, 3).sin()
    if not typed:
        return Graph.from_edges(src, dst, 8), {"node": x}
    relations = {("a", "to", "b"): Adjacency.of(src, dst, 8, 8), ("b", "back", "a"): Adjacency.of(dst, src, 8, 8)}
    return Graph.of({"a": 8, "b": 8}, relations), {"a": x, "b": x.cos()}


def outputs(model, typed):
    graph, features = graph_and_features(typed)
    dtype = next(model.parameters()).dtype
    return torch.cat(list(model(graph, {ntype: x.to(dtype) for ntype, x in features.items()}).values()))


def take_step(model, optimizer, typed):
    optimizer.zero_grad()
    found = outputs(model, typed)
    (found - torch.arange(found.numel(), dtype=found.dtype).reshape(found.shape).cos()).square().mean().backward()
    optimizer.step()
