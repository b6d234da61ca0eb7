"""Takes a forward and a backward pass of some architectures on the stand-in device, and prints what it counts as JSON.

Each must give the CPU's results. The arguments are a backend, and the names of architectures. A name after
`dense:` is only counted, on a graph with many more edges than nodes. One after `bundle:` runs on a `Bundle`.
"""

import json
import sys
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch

from tests import stand_in
from tests.unified.bundles import as_bundle, draw_block, list_relations
from tests.unified.samples import batched, model_for, randomized, sample
from unified import Model, ModelConfig, Schema, ops
from unified.graph.indexing import upload
from unified.ops import strips

VARIANTS = {
    "norms": ("gcn", {"norm": "batch", "virtual_node": True, "scaling": "auto"}),
    "pooled": ("gin", {"norm": "graph", "pooling": "attention"}),
    "pooled_performer": ("performer", {"pooling": "mean"}),
}


def run_pass(model, graph, x):
    model.set_step(1000)  # Random features are redrawn.
    out = model(graph, x)
    out = torch.cat(list(out.values())) if isinstance(out, dict) else out
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return [out, *torch.autograd.grad((out / out.detach().abs().max()).sin().sum(), weights, materialize_grads=True)]


def count_pass(name, backend, device, watch=nullcontext):
    """The sample has self-loops on some nodes, and on some that have lost them as in a sampled block."""
    torch.manual_seed(0)
    name, settings = VARIANTS.get(name, (name, {}))
    given = batched(sample(name), sample(name, nodes=5, edges=9)) if "pooling" in settings else sample(name)
    model = randomized(model_for(name, given, dropout=0.0, input_dropout=0.0, **settings)).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    for scaler in model.scalers:
        scaler.knee[::2] = 0.5
    graph = given.graph()
    if given.is_b is None and model.on_blocks:
        graph.edges.looped[-3:] = True  # As if their loops had not been drawn. Two of them then have no edges at all.
    graph = replace(graph, population=replace(graph.population, numbers={"node": torch.arange(len(given)).numpy()}))
    x = given.by_type(given.x)
    move = partial(upload, device=device)
    on_device = deepcopy(model).to(device), graph.moved(move), torch.utils._pytree.tree_map(move, x)
    expected = run_pass(model, graph, x)
    with ops.use_backend(backend), stand_in.LEDGER.counting() as counted, watch():
        found = run_pass(*on_device)
    torch.testing.assert_close(
        [tensor.cpu() for tensor in found], expected, rtol=1e-5, atol=1e-6, msg=lambda text: f"{name}: {text}"
    )
    return vars(counted.training)


def count_bundled_pass(name, backend, device):
    torch.manual_seed(0)
    schema = Schema(("a", "b"), list_relations(("a", "b"), 6))
    counts = {"a": 6, "b": 5}
    graph = as_bundle(draw_block(schema, counts, counts, 8, weighted=True), schema)
    config = ModelConfig(name=name, hidden=8, heads=2, layers=1, dropout=0.0, input_dropout=0.0).for_schema(schema)
    model = randomized(Model(config, 4, 3, schema))
    x = {ntype: torch.randn(count, 4).double() for ntype, count in counts.items()}
    move = partial(upload, device=device)
    on_device = (
        deepcopy(model).to(device),
        [graph.moved(move)] * model.num_blocks,
        torch.utils._pytree.tree_map(move, x),
    )
    expected = run_pass(model, [graph] * model.num_blocks, x)
    with patch.object(strips, "MIN_STRIP_VALUES", 1), ops.use_backend(backend), stand_in.LEDGER.counting() as counted:
        found = run_pass(*on_device)
    torch.testing.assert_close([tensor.cpu() for tensor in found], expected, rtol=1e-5, atol=1e-6)
    return vars(counted.training)


def count_dense_pass(name, backend, device):
    """Counts a pass in bfloat16 over 4,000 edges among 200 nodes, with states of width 64."""
    given = sample(name, nodes=200, edges=4000, width=64)
    graph = replace(given, feat=None).graph()
    model = Model(ModelConfig(name=name, hidden=64, heads=4), 64, 3).to(device)
    inputs = graph.to(device), given.x.bfloat16().to(device)
    with ops.use_backend(backend), stand_in.LEDGER.counting() as counted:
        with torch.autocast(device.type, torch.bfloat16):
            out = model(*inputs)
        out.float().sum().backward()
    return vars(counted.training)


if __name__ == "__main__":
    device = stand_in.install()
    backend, *names = sys.argv[1:]
    counts = {}
    for name in names:
        form, _, architecture = name.rpartition(":")
        count = {"": count_pass, "dense": count_dense_pass, "bundle": count_bundled_pass}[form]
        counts[name] = count(architecture, backend, device)
    print(json.dumps(counts))
