"""Generated architectures are counted rightly, and work."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch
from pydantic import ValidationError

from tests.unified.samples import HEADS, WIDTH, randomized, sample
from unified import ZOO, LayerError, LayerSpec, Model, ModelConfig, UnifiedLayer
from unified.analysis.anatomy import multiply_adds
from unified.analysis.space import Constraints, DesignSpace
from unified.slots.registry import FILLINGS, SLOTS


def graph_of(kind):
    """With edge features and positions, or with types, or with neither."""
    given = sample("rgcn" if kind == "typed" else "gcn", nodes=9, edges=16, width=5)
    return replace(given, feat=None, pos=None) if kind == "bare" else given


@cache
def space_of(kind, **constraints):
    return DesignSpace(Constraints(graph_of(kind).graph().schema, WIDTH, HEADS, **constraints))


def layer_of(spec, kind, depth=1):
    return UnifiedLayer(spec, WIDTH, WIDTH, heads=HEADS, schema=graph_of(kind).graph().schema, depth=depth)


def assert_works(spec, kind):
    torch.manual_seed(0)
    given = graph_of(kind)
    model = Model(ModelConfig(layer=spec, hidden=WIDTH, heads=HEADS, dropout=0.1), 5, 3, given.graph().schema).double()
    before, optimizer = [weight.clone() for weight in model.parameters()], torch.optim.Adam(model.parameters(), 0.01)
    torch.nn.functional.cross_entropy(given.run(model), torch.arange(9) % 3).backward()
    optimizer.step()
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert not all(map(torch.equal, before, model.parameters()))
    model, order = randomized(model, 0.3), torch.randperm(9)
    if model.equivariant:
        torch.testing.assert_close(given.relabelled(order).run(model), given.run(model)[order], atol=1e-6, rtol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "count", "constraints"), [("rich", 350, {}), ("rich", 75, {"symmetry": "euclidean"}), ("typed", 75, {})]
)
def test_500_samples_build_take_a_step_and_are_equivariant(kind, count, constraints):
    specs, failures = space_of(kind, **constraints).sample(count), []
    assert len({spec.model_dump_json() for spec in specs}) == count
    for spec in specs:
        try:
            assert_works(spec, kind)
        except Exception as error:
            failures.append(f"{[next(iter(own.values())) for own in spec.by_group()[0].values()]}: {error!r:.200}")
    assert not failures, "\n".join(failures)


def test_the_space_holds_just_what_builds_and_keeps_its_width():
    space, rng, verdicts = space_of("bare", large=True), random.Random(0), []

    def is_listed(names):
        return sum(names in layers for layers in space._products)

    for start in space.sample(600):  # Near its members, since few assignments at random are well formed.
        names = {slot: own["name"] for slot, own in start.by_group()[0].items()}
        names |= {slot: rng.choice(list(FILLINGS[slot])) for slot in rng.sample(SLOTS[1:], 2)}
        try:
            layers = [layer_of(LayerSpec.of(**names), "bare", depth) for depth in (0, 1)]
            fits = all(layer.width == WIDTH and layer.on_blocks for layer in layers)
        except (LayerError, ValidationError):  # The second is for a filling that has options without defaults.
            fits = False
        assert is_listed(names) == fits, names
        verdicts.append(fits)
    assert 0.1 < sum(verdicts) / len(verdicts) < 0.9
    for name in ("gcn", "sage", "gat"):
        assert is_listed({slot: own["name"] for slot, own in ZOO[name].layer.by_group()[0].items()})


def test_constraints_hold():
    narrow = space_of("bare", large=True, hops=1, cost=400)
    assert 0 < len(narrow) < len(space_of("bare", large=True))
    for layer in (layer_of(spec, "bare") for spec in narrow.sample(200)):
        assert layer.hops <= 1 and layer.on_blocks and not layer.needs & {"positions", "edge_features"}
        assert multiply_adds({slot: getattr(layer, slot) for slot in SLOTS}, 1, 1, 10 * layer.hops) <= 400
    for spec in space_of("rich", symmetry="euclidean").sample(30):
        config = ModelConfig(layer=spec, hidden=WIDTH, heads=HEADS)
        given = graph_of("rich")
        model = randomized(Model(config, 5, 3, given.graph().schema), 0.3)
        moved = replace(given, pos=given.pos @ torch.linalg.qr(torch.randn(3, 3).double()).Q + 1)
        torch.testing.assert_close(moved.run(model), given.run(model), atol=1e-6, rtol=1e-6)
