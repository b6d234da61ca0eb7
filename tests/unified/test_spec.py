import pytest
import torch
from pydantic import ValidationError

from unified import ZOO, Graph, LayerError, LayerSpec, Model, ModelConfig, UnifiedLayer


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ({"propagation": "symetric"}, "'symetric' is not a filling of propagation; choose from .*symmetric"),
        ({"propagation": {"name": "attention", "slop": 1}}, "attention has no option 'slop'; its options: .*slope"),
        ({"propagation": {"name": "attention", "dropout": 2}}, "option 'dropout' of attention"),
        ({"propagation": ["mean"] * 2, "channels": ["one"] * 3}, "different numbers of groups"),
    ],
)
def test_a_wrong_filling_is_named(slots, message):
    with pytest.raises(ValidationError, match=message):
        LayerSpec.of(**slots)


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ({"ego": "identity"}, "the ego slot keeps width 5, but the mix slot gives 6"),
        ({"message": "identity"}, "update `activation` cannot change"),
        ({"channels": "heads", "mix": "concat"}, "6 .* does not divide among 4 channels"),
    ],
)
def test_slots_that_disagree_on_a_width_are_named(slots, message):
    with pytest.raises(LayerError, match=message):
        UnifiedLayer(LayerSpec.of(propagation="mean", **slots), 5, 6)


@pytest.mark.parametrize("name", ZOO)
def test_an_architecture_is_nothing_but_its_slots(name):
    def output(config):
        torch.manual_seed(0)
        model = Model(config, 5, 3).eval()
        assert {type(layer) for layer in model.layers} == {UnifiedLayer}
        return model(Graph.from_edges(*torch.randint(10, (2, 30)), 10), torch.randn(10, 5))

    assert torch.equal(output(ModelConfig(name=name)), output(ModelConfig(layer=ZOO[name].layer.model_dump())))


def test_the_initial_state_reaches_every_layer():
    update = {"name": "activation", "function": "none"}
    spec = LayerSpec.of(
        propagation={"name": "adjacency", "share": 0.5},
        message="identity",
        ego={"name": "initial", "weight": 0.1},
        update=update,
    )
    model, x = Model(ModelConfig(layer=spec, hidden=4), 4, 2).eval(), torch.randn(2, 4)
    assert model.encoder is not None
    h0 = model.encode(x)
    swapped = Graph.from_edges(torch.tensor([0, 1]), torch.tensor([1, 0]), 2)
    torch.testing.assert_close(model.embed(swapped, x), 0.5 * (0.5 * h0.flip(0) + 0.1 * h0).flip(0) + 0.1 * h0)
