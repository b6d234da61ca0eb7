"""A run keeps the model that it was trained with, whatever has become of its name in the catalogue.

tests/released/catalogue.json has every architecture as checkpoint format 3 first recorded it, and what
`compute_outputs` then gave. That file never changes.
"""

import json
import zlib

import pytest
import torch

from tests.jobs import ROOT
from unified import Adjacency, Graph, Model, ModelConfig

RELEASED = json.loads((ROOT / "tests" / "released" / "catalogue.json").read_text())


def wave(seed, *shape):
    """Numbers that owe nothing to a random generator."""
    steps = torch.arange(1, torch.Size(shape).numel() + 1).double()
    return (steps.square() * 0.37 + seed % 1000).sin().reshape(shape)


def build_inputs(settings):
    src = torch.tensor([0, 1, 1, 2, 2, 0, 2, 3, 3, 4, 4, 5, 5, 2, 0])
    dst = torch.tensor([1, 0, 2, 1, 0, 2, 3, 2, 4, 3, 5, 4, 2, 5, 4])
    if settings["layer"]["domain"]["name"] == "typed_nodes":
        ends = {("a", "x", "b"): (src, dst), ("b", "rev_x", "a"): (dst, src), ("a", "y", "a"): (src[:9], dst[:9])}
        graph = Graph.of({"a": 6, "b": 6}, {key: Adjacency.of(*pair, 6, 6) for key, pair in ends.items()})
        return graph, {"a": wave(1, 6, 5), "b": wave(2, 6, 5)}
    graph = Graph.from_edges(src, dst, 6, feat=wave(3, len(src), 3), pos=wave(4, 6, 3))
    if settings["name"] == "exphormer":
        graph.relations["node", "expander", "node"] = Adjacency.of(src[:6] + 3, dst[:6], 6, 6)
    return graph, wave(1, 6, 5)


def compute_outputs(config, settings):
    """Each weight follows from its name. An optimiser's state goes by position, so their order is hashed too."""
    graph, features = build_inputs(settings)
    model = Model(config, 5, 2, graph.schema).double().eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(0.3 * wave(zlib.crc32(name.encode()), *tensor.shape))
    outputs = model(graph, features)
    order = " ".join(name for name, _ in model.named_parameters())
    rows = outputs["a"] if isinstance(outputs, dict) else outputs
    return {"order": zlib.crc32(order.encode()), "outputs": rows[:3].flatten().tolist()}


@pytest.mark.parametrize("name", RELEASED)
def test_a_recorded_model_has_the_same_weights_and_gives_the_same_outputs(name):
    settings = RELEASED[name]["model"]
    computed = compute_outputs(ModelConfig.from_record(settings), settings)
    assert computed["order"] == RELEASED[name]["order"]
    assert computed["outputs"] == pytest.approx(RELEASED[name]["outputs"], rel=1e-6, abs=1e-7)
