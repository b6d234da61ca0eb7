"""States with a memory."""

import pytest
import torch

from tests.unified.samples import WIDTH, randomized, sample
from unified import LayerError, Model, ModelConfig

HISTORY = {"domain": {"name": "nodes_with_memory", "rows": 2}}
CELL = {"domain": {"name": "nodes_with_memory", "rows": 1}, "ego": "with_memory", "update": "lstm"}


def build_model(name, layer, **settings):
    torch.manual_seed(0)
    config = ModelConfig(name=name, layer=layer, hidden=WIDTH, layers=3, encoder="linear", **settings)
    return randomized(Model(config, 5, None))


def compute_states(model, given):
    return [state.h["node"] for state in model.compute_states([given.graph()], {"node": given.x})]


@pytest.mark.parametrize("name", ["gat", "gcnii", "chebnet"])
def test_a_memory_that_no_filling_reads_changes_nothing(name):
    given = sample(name, width=5)
    plain, remembering = (build_model(name, layer, norm="layer", skip=True) for layer in ({}, HISTORY))
    torch.testing.assert_close(given.run(remembering), given.run(plain))


@pytest.mark.parametrize(("rows", "expected"), [(1, [3, 2]), (4, [3, 2, 1, 0, 0]), ("all", [3, 2, 1, 0])])
def test_the_memory_holds_the_earlier_states(rows, expected):
    model = build_model("gcn", {"domain": {"name": "nodes_with_memory", "rows": rows, "start": "initial"}})
    states = compute_states(model, sample("gcn", width=5))
    assert torch.equal(states[-1], torch.cat([states[number][:, :WIDTH] for number in expected], 1))


def test_the_update_lstm_equals_torch_s_cell():
    given = sample("gcn", width=5)
    model = build_model("gcn", CELL | {"propagation": "adjacency", "message": "identity"})
    h = compute_states(model, given)[0][:, :WIDTH]
    memory = torch.zeros_like(h)
    for layer in model.layers:
        cell = torch.nn.LSTMCell(WIDTH, WIDTH).double()
        cell.weight_ih, cell.bias_ih = layer.update.of_input.parameters()
        cell.weight_hh = layer.update.of_state.weight
        cell.bias_hh.data.zero_()
        h, memory = cell(given.matrix() @ h, (h, memory))
    torch.testing.assert_close(given.run(model), h)


@pytest.mark.parametrize(
    ("layer", "message"),
    [(CELL | {"domain": "nodes"}, "needs `nodes_with_memory`"), (CELL | HISTORY, "memory has `rows: 1`")],
)
def test_an_update_without_its_memory_is_refused(layer, message):
    with pytest.raises(LayerError, match=message):
        build_model("gcn", layer)
