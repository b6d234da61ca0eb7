"""The planner changes no result, and takes the fast paths that it promises."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import unified
from tests.architectures import each_architecture, takes_blocks
from tests.sampling.sampled import trainer_for
from tests.unified.primitives import assert_same
from tests.unified.samples import model_for, randomized, sample
from unified import ZOO, Adjacency, Graph, Model, ModelConfig, UnifiedLayer, unplanned
from unified.ops import affine, cpu


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    torch.manual_seed(0)
    for limit in ("_MIN_ROWS", "_MIN_WORK", "_MIN_COLUMNS"):
        monkeypatch.setattr(affine, limit, 1)
    monkeypatch.setattr(affine, "HOLDS_TILE", True)


@pytest.fixture
def calls(monkeypatch):
    """Of the kernels, with the shapes of their results."""
    found = []

    def watch(owner, name):
        inner = getattr(owner, name)

        def watched(*args):
            result = inner(*args)
            found.append((name, tuple((result[0] if name == "attend" else result).shape)))
            return result

        monkeypatch.setattr(owner, name, watched)

    for owner, name in ((cpu, "sum_rows"), (cpu, "attend"), (affine.Affine, "apply")):
        watch(owner, name)
    return found


def assert_planning_changes_nothing(model, run, *inputs):
    results = []
    for way in (nullcontext, unplanned):
        with way():
            found = run()
        found = torch.cat(list(found.values())) if isinstance(found, dict) else found
        # Every weight then has a gradient, and one scale serves the comparison of them all.
        weights = [*inputs, *(weight for weight in model.parameters() if weight.requires_grad)]
        direction = torch.randn(found.shape, generator=torch.Generator().manual_seed(0))
        gradients = torch.autograd.grad(found, weights, direction, materialize_grads=True)
        results.append((found.detach(), torch.cat([gradient.flatten() for gradient in gradients])))
    for ours, plain in zip(*results, strict=True):
        assert plain.abs().max() > 1e-3
        torch.testing.assert_close(ours, plain, rtol=0, atol=1e-4 * float(plain.abs().max()))


@each_architecture()
def test_on_a_whole_graph(name):
    given = sample(name, width=3)
    given = replace(
        given, **{k: getattr(given, k).float() for k in ("x", "feat", "pos") if getattr(given, k) is not None}
    )
    model = randomized(model_for(name, given), 0.3).float()
    assert_planning_changes_nothing(model, lambda: given.run(model), given.x.requires_grad_())


@each_architecture(lambda name: takes_blocks(name) and ZOO[name].family in ("spatial", "attention", "heterogeneous"))
def test_on_sampled_blocks(name, stores, ranks):
    store = stores("typed" if ZOO[name].family == "heterogeneous" else "plain")
    settings = f"model.name={name}", "model.hidden=16", "train.batch_size=8", "sampler.name=neighbor"
    trainer = trainer_for(store, ranks, *settings)
    batch, model = trainer.loader.batch(0), trainer.model.eval()
    learned = {
        ntype: torch.randn(len(batch.inputs[ntype]), 16, requires_grad=True) for ntype in trainer.embedding_tables
    }
    assert_planning_changes_nothing(model, lambda: model(batch.blocks, batch.features | learned), *learned.values())


def block(relations=1, edges=300):
    """From 200 sources to 20 destinations."""
    keys = [("node", f"r{index}", "node") for index in range(relations)]
    own = [Adjacency.of(torch.randint(200, (edges,)), torch.randint(20, (edges,)), 200, 20) for _ in keys]
    own = [replace(one, in_degree=torch.full((200,), 3.0), looped=torch.zeros(200, dtype=bool)) for one in own]
    return Graph({"node": 200}, {"node": 20}, dict(zip(keys, own, strict=True)))


@pytest.mark.parametrize(
    ("name", "sums"),
    [("sage", ("sum_rows", (40, 1, 64))), ("gcn", ("sum_rows", (20, 1, 64))), ("gat", ("attend", (20, 2, 64)))],
)
def test_a_layer_is_one_pass_over_edges_and_one_over_rows(name, sums, calls):
    layer = UnifiedLayer(name, 64, 256, heads=2, dropout=0.5, schema=block().schema)
    layer(block(), torch.randn(200, 64))
    assert [call for call in calls if call[1] != (200, 4)] == [sums, ("apply", (20, 256))]  # gat projects its sources


def test_a_wide_state_is_transformed_first(calls):
    UnifiedLayer("gcn", 512, 8)(Graph.from_edges(*torch.randint(50, (2, 900)), 50), torch.randn(50, 512))
    assert ("sum_rows", (50, 1, 8)) in calls


def test_relations_are_batched_and_sparse_ones_skip_the_rows_that_they_miss(calls):
    graph = block(12, edges=2)
    model, x = Model(ModelConfig(name="rgcn", layers=1, hidden=32), 16, None, graph.schema).eval(), torch.randn(200, 16)
    found = model([graph], x.requires_grad_())
    reached = sum(len(edges.targets.unique()) for edges in graph.relations.values())
    assert [shape for name, shape in calls if name == "sum_rows"] == [(reached + 20, 1, 16)]
    with unplanned():
        assert_same(found, model([graph], x), [x, *model.parameters()])


def test_hgt_maps_its_sources_once_for_all_relations(calls):
    graph = block(5)
    layer, x = UnifiedLayer("hgt", 32, 32, schema=graph.schema), torch.randn(200, 32, requires_grad=True)
    layer(graph, x)
    assert [shape for name, shape in calls if name == "apply" and shape[0] == 200] == [(200, 32)] * 2  # keys, values
    assert_planning_changes_nothing(layer, lambda: layer(graph, x), x)


@pytest.mark.parametrize("name", ["rgcn", "hgt"])
def test_the_gradients_memory_follows_the_number_of_relations(name):
    def allocated(relations):
        graph = block(relations, edges=2)
        out = UnifiedLayer(name, 64, 64, heads=1, schema=graph.schema)(graph, torch.randn(200, 64))
        with torch.profiler.profile(profile_memory=True) as profile:
            out.sum().backward()
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    assert allocated(100) < 12 * allocated(10)


def test_a_users_fillings_are_planned_too(calls, monkeypatch):
    monkeypatch.setitem(
        unified.slots.registry.FILLINGS, "propagation", {**unified.slots.registry.FILLINGS["propagation"]}
    )

    @unified.filling("propagation", "halved")
    class Halved(unified.Local):
        """Half of the sum."""

        fixed = linear = True

        def weigh(self, incoming, values):
            return unified.Weights(edge=incoming.edges.weights() / 2)

    @unified.filling("propagation", "similar")
    class Similar(unified.Attending):
        """By the states' dot product."""

        def __init__(self, shape):
            super().__init__(shape)

        def score(self, incoming, values):
            return unified.Score(incoming.src[:, None], incoming.dst[:, None])

    graph, x = block(), torch.randn(200, 16)
    for own, kernel in (("halved", "sum_rows"), ("similar", "attend")):
        calls.clear()
        layer = UnifiedLayer(ModelConfig(name="sage", layer={"propagation": own}).spec, 16, 32, schema=graph.schema)
        layer(graph, x)
        assert Counter(name for name, _ in calls if name != "apply") == {kernel: 1}
        assert_planning_changes_nothing(layer, lambda layer=layer: layer(graph, x))
