import pytest
import torch
from pydantic import ValidationError

from tests.architectures import each_architecture
from tests.unified.samples import sample
from unified import ZOO, Graph, LayerError, LayerSpec, Model, ModelConfig, Schema, UnifiedLayer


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
        ({"ego": "identity"}, "the ego slot keeps width 5, but the update slot's `activation` needs width 6"),
        ({"update": "gru"}, "the ego slot keeps nothing, but the update slot's `gru`"),
        ({"channels": "hops"}, "the channels `hops` does not go with the propagation `mean`: it needs `polynomial`"),
        ({"propagation": "polynomial"}, "the propagation `polynomial` does not go with the channels `one`"),
        (
            {"propagation": "kernelized", "message": "gated"},
            "message `gated` .* propagation `kernelized`: .* each edge",
        ),
        ({"propagation": "symmetric", "channels": "relations"}, "propagation `symmetric` .* channels `relations`"),
        ({"domain": "typed_nodes"}, "the channels `one` does not go with the domain `typed_nodes`"),
        ({"domain": {"name": "points", "carry": "vectors"}}, "message `linear` .* domain `points`: .* hold vectors"),
        ({"message": "scalar_vector"}, "message `scalar_vector` does not go with the domain `nodes`"),
        ({"domain": "pairs", "message": "crystal"}, "message `crystal` .* domain `pairs`: it needs positions"),
        ({"domain": "directed_edges", "propagation": "cutoff"}, "propagation `cutoff` .* it needs positions"),
        ({"mix": "semantic_attention"}, "the mix `semantic_attention` does not go with the channels `one`"),
        ({"message": "edge_network"}, "the message `edge_network` needs edge features"),
        ({"message": "identity"}, "update `activation` cannot change"),
        ({"channels": "heads", "mix": "concat"}, "6 .* does not divide among 4 channels"),
    ],
)
def test_an_ill_formed_combination_is_refused_with_its_slots(slots, message):
    with pytest.raises(LayerError, match=message):
        UnifiedLayer(LayerSpec.of(**{"propagation": "mean"} | slots), 5, 6, schema=Schema(dimensions=3))


@each_architecture()
def test_an_architecture_is_nothing_but_its_slots(name):
    given = sample(name)

    def output(**settings):
        torch.manual_seed(0)
        model = Model(ModelConfig(**settings | {"hidden": 8, "heads": 2}), 8, 3, given.graph().schema).double().eval()
        assert {type(layer) for layer in model.layers} == {UnifiedLayer}
        return given.run(model)

    assert torch.equal(output(name=name), output(**ModelConfig(name=name).spelled_out() | {"name": None}))


@pytest.mark.architecture
def test_no_two_names_share_one_assignment():
    names_by_assignment = {}
    for name in ZOO:
        config = ModelConfig(name=name)
        assignment = str([(stack.layer, stack.tied) for stack in config.all_stacks()])
        names_by_assignment.setdefault(assignment, []).append(name)
    assert [names for names in names_by_assignment.values() if len(names) > 1] == []


def test_the_initial_state_reaches_every_layer():
    update = {"name": "activation", "function": "none"}
    spec = LayerSpec.of(
        propagation={"name": "adjacency", "share": 0.5},
        message="identity",
        ego={"name": "initial", "weight": 0.1},
        update=update,
    )
    model, x = Model(ModelConfig(layer=spec, hidden=4), 4, 2).eval(), torch.randn(2, 4)
    h0 = model.encoders[0](x)
    swapped = Graph.from_edges(torch.tensor([0, 1]), torch.tensor([1, 0]), 2)
    torch.testing.assert_close(model.embed(swapped, x), 0.5 * (0.5 * h0.flip(0) + 0.1 * h0).flip(0) + 0.1 * h0)
