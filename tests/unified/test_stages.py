"""Models of several stages, against their layers composed by hand."""

from dataclasses import replace

import pytest
import torch
import torch_geometric.nn as pyg
from pydantic import ValidationError

from tests.unified.samples import HEADS, WIDTH, Weights, batched, randomized, sample
from tests.unified.test_plan import assert_planning_changes_nothing
from tests.unified.test_properties import blocks_around
from unified import ZOO, LayerError, Model, ModelConfig, UnifiedLayer, collect_losses
from unified.catalogue import describe
from unified.operations import rewiring
from unified.zoo.entry import entry

EDGE_STATES = {"channels": "heads", "propagation": "edge_state_attention", "mix": "concat", "update": "sum"}
NO_EDGES = {"layer": {"propagation": "identity"}}
ON_BLOCKS = {
    "chain": [{"name": "gat", "layers": 2}, {"name": "sgc", "hidden": 6}, "dirgnn", {"name": "gine", "norm": "layer"}],
    "tied": [{"name": "ggnn", "layers": 3, "tied": True}],
    "local_then_global": [{"name": "sage", "layers": 2}, {"name": "performer", "layers": 2, "tied": True}],
    "towers": [{"towers": ["sage", {"name": "gcn", "layers": 3, "weight": 0.8}, "chebnet"], "join": "concat"}],
    "global_tower": [
        "gin",
        {"towers": [{"name": "gcn", "layers": 2, "norm": "pair"}, {"name": "linear_transformer", "layers": 2}]},
        NO_EDGES,
    ],
    "repeated_towers": [{"towers": [NO_EDGES, {"name": "gcnii", "skip": True}], "join": "mean", "layers": 2}, "sage"],
    "edgeless_towers": ["gcn", {"towers": [NO_EDGES, "performer"]}, "sage"],
    "jumping": [{"name": "sage", "layers": 3, "jumping": "concat"}, "gcn"],
    "typed": ["rgcn", {"towers": [{"name": "hgt", "layers": 2}, "han"]}],
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def staged(given, stages, **settings):
    config = ModelConfig(stages=stages, hidden=WIDTH, heads=HEADS, **settings)
    return randomized(Model(config, given.x.shape[1], None, given.graph().schema), 0.3)


def test_one_stage_is_the_plain_model():
    given, results = sample("gcn", width=5), []
    for settings in ({"name": "gat", "layers": 3}, {"stages": [{"name": "gat", "layers": 3}]}):
        torch.manual_seed(0)
        results.append(given.run(Model(ModelConfig(**settings), 5, 3).double()))
    assert torch.equal(*results)


def test_stages_follow_each_other_with_their_own_widths():
    given = sample("gcn", width=5, loops=False)
    model = staged(given, [{"name": "gcn", "hidden": 6}, "graphconv"])
    first, second = pyg.GCNConv(5, 6).double(), pyg.GraphConv(6, WIDTH).double()
    ours = Weights(model)
    first.lin.weight, first.bias = ours["stack.0.message.0.map.weight"], ours["stack.0.update.outer.bias"]
    second.lin_rel.weight, second.lin_rel.bias = ours["stack.1.message.0.map.weight"], ours["stack.1.update.outer.bias"]
    second.lin_root.weight = ours["stack.1.ego.map.weight"]
    torch.testing.assert_close(given.run(model), second(first(given.x, given.index).relu(), given.index))


def test_tied_layers_are_one_set_of_weights():
    given = sample("gcn", width=5)
    model = staged(given, [{"name": "sage", "layers": 3, "tied": True}])
    (layer,), h = model.stack, model.encoders[0](given.x)
    for _ in range(3):
        h = layer(given.graph(), h)
    torch.testing.assert_close(given.run(model), h)
    assert model.config.layers == 3 and not any(name.startswith("stack.1") for name in model.state_dict())


@pytest.mark.parametrize("join", ["sum", "mean", "concat"])
def test_towers_read_one_input_and_are_joined(join):
    given = sample("gcn", width=5)
    towers = [{"name": "gcn", "layers": 2, "weight": 0.8}, {"name": "sage", "weight": 0.2}]
    model, graph = staged(given, [{"towers": towers, "join": join}, "gin"], jumping="concat"), given.graph()
    a, b, c, d = model.layers
    left, right = 0.8 * b(graph, a(graph, given.x)), 0.2 * c(graph, given.x)
    joined = {"sum": left + right, "mean": (left + right) / 2, "concat": torch.cat([left, right], 1)}[join]
    torch.testing.assert_close(given.run(model), torch.cat([joined, d(graph, joined)], 1))


@pytest.mark.parametrize("case", ON_BLOCKS)
def test_blocks_with_all_neighbours_equal_the_whole_graph(case):
    given = sample("hgt" if case == "typed" else "gcn", 40, 70, width=5)
    model, graph, x = staged(given, ON_BLOCKS[case], jumping="concat"), given.graph(), given.by_type(given.x)
    x = x if isinstance(x, dict) else {"node": x}
    count = None if model.global_support else 3  # A sum over the whole graph runs over the seeds.
    seeds = {ntype: torch.randperm(len(rows))[:count].tolist() for ntype, rows in x.items()}
    blocks, inputs = blocks_around(graph, seeds, model.num_blocks)
    whole, sampled = model(graph, x), model(blocks, {ntype: rows[inputs[ntype]] for ntype, rows in x.items()})
    torch.testing.assert_close(sampled, {ntype: whole[ntype][nodes] for ntype, nodes in seeds.items()})


def test_towers_read_as_far_as_the_longest():
    assert staged(sample("gcn"), ON_BLOCKS["towers"]).hops == [3]


def test_edge_states_pass_from_layer_to_layer_as_in_dgl():
    dgl = pytest.importorskip("dgl")
    given = sample("gcn", width=5)
    model = staged(given, [{"layer": EDGE_STATES, "layers": 3}])
    graph, h, e = dgl.graph((given.src, given.dst), num_nodes=len(given)), given.x, given.feat
    graph.in_degrees = lambda: torch.ones(1)  # DGL refuses nodes without in-edges, to which it would give 0 as we do.
    for layer in model.layers:
        ours, share = Weights(layer), WIDTH // HEADS
        weights = ours.renamed(fc_node_src="message.0.map", fc_ni="propagation.0.src", fc_nj="propagation.0.dst")
        weights |= {"fc_fij.weight": ours["propagation.0.edge.weight"], "bias": ours["propagation.0.edge.bias"]}
        weights |= {"attn": ours["propagation.0.vectors"][None], "fc_node_src.bias": torch.zeros(WIDTH).double()}
        conv = dgl.nn.EGATConv(h.shape[1], e.shape[1], share, share, HEADS).double()
        weights = {name: weights[name] for name, _ in conv.named_parameters()}
        h, e = (rows.flatten(1) for rows in torch.func.functional_call(conv, weights, (graph, h, e)))
    results = given.run(model), h
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), [*model.parameters()]) for out in results))
    assert not model.on_blocks


def test_later_layers_of_any_kind_read_the_edge_states():
    given = sample("gcn", width=5)
    model, graph = staged(given, [{"layer": EDGE_STATES}, "sage", "gatedgcn"]), given.graph()
    first, second, third = model.layers
    states = first(graph, {"node": given.x})
    edges = graph.edges
    with_states = replace(given, src=edges.sources, dst=edges.targets, feat=states["node", "edge", "node"]).graph()
    torch.testing.assert_close(given.run(model), third(with_states, second(graph, states["node"])))
    model = model.float()
    given = replace(given, x=given.x.float(), feat=given.feat.float())
    assert_planning_changes_nothing(model, lambda: given.run(model))


@pytest.mark.parametrize("jumping", ["last", "concat"])
def test_top_k_between_stages_equals_torch_geometric(jumping):
    given = batched(sample("gcn", 6, 12), sample("gcn"))
    model = staged(given, [{"name": "graphconv", "pool": "top_k"}, "graphconv"], pooling="mean", jumping=jumping)
    pool = pyg.TopKPooling(WIDTH, 0.5).double()
    pool.select.weight.data = model.coarsenings[0].direction.data[None]
    x, index, _, batch, kept, _ = pool(model.layers[0](given.index, given.x), given.index, batch=given.batch)
    states = [x, model.layers[1](index, x)][jumping == "last" :]
    torch.testing.assert_close(given.run(model), pyg.global_mean_pool(torch.cat(states, 1), batch))
    model.pool = None
    nodes = given.run(model)
    torch.testing.assert_close(nodes[kept], torch.cat(states, 1))
    assert nodes.any(1).sum() <= len(kept)


def test_dense_assignment_and_its_losses_equal_torch_geometric():
    parts = sample("gcn", 6, 12), sample("gcn")
    given, pool = batched(*parts), {"name": "dense_assignment", "clusters": 3, "link_loss": 2, "entropy_loss": 0.5}
    model = staged(given, [{"name": "sage", "pool": pool}, "graphconv"], pooling="sum")
    with collect_losses() as losses:
        ours = given.run(model)
    rows, link, entropy, last = [], 0, 0, Weights(model.layers[1])
    for part in parts:
        h = model.layers[0](part.index, part.x)
        (x,), (a,), links, entropies = pyg.dense_diff_pool(h, part.matrix(), model.coarsenings[0].assign(h))
        rows.append(
            (last.linear("message.0.map", a @ x) + last.linear("ego.map", x) + last["update.outer.bias"]).sum(0)
        )
        link, entropy = link + links / 2, entropy + entropies / 2
    torch.testing.assert_close(ours, torch.stack(rows))
    expected = {"link": 2 * link.float(), "entropy": 0.5 * entropy.float()}
    torch.testing.assert_close(losses.by_name(), expected)
    weight = model.coarsenings[0].assign.weight
    torch.testing.assert_close(*(torch.autograd.grad(x, weight) for x in (losses.total(), sum(expected.values()))))


@pytest.mark.parametrize(
    ("name", "rewire", "function"),
    [
        ("schnet", {"name": "nearby", "nearest": 3}, lambda graph: rewiring.nearby(graph, nearest=3)),
        ("gcn", {"name": "diffusion", "top": 4}, lambda graph: rewiring.diffusion(graph, top=4)),
        (
            "han",
            {"name": "meta_paths", "paths": {"aba": ["x", "b__rev_x__a"], "ab": ["y", "x"]}},
            lambda graph: rewiring.meta_paths(
                graph, {"ab": [("a", "y", "a"), ("a", "x", "b")], "aba": [("a", "x", "b"), ("b", "rev_x", "a")]}
            ),
        ),
    ],
)
def test_a_model_rewires_its_graph(name, rewire, function):
    given = sample(name)
    graph, x = given.graph(), given.by_type(given.x)
    model = randomized(Model(ModelConfig(name=name, rewire=rewire), WIDTH, 3, graph.schema), 0.2)
    plain = Model(ModelConfig(name=name), WIDTH, 3, function(graph).schema).double().eval()
    plain.load_state_dict(model.state_dict())
    torch.testing.assert_close(model(graph, x), plain(function(graph), x))


def test_edges_are_dropped_in_training_alone():
    given = sample("gcn", edges=2000)
    layer = {"propagation": "adjacency", "message": "identity", "update": "sum"}
    model, ones = Model(ModelConfig(layer=layer, layers=1, edge_dropout=0.25), 1, None), torch.ones(len(given), 1)
    assert model(given.index, ones).sum() == pytest.approx(0.75 * len(given.src), rel=0.05)
    assert model.eval()(given.index, ones).sum() == len(given.src)


def test_a_cycle_is_its_stacks_in_turn():
    given, outputs = sample("gcn"), []
    for stages in ([{"cycle": ["sage", "gat"], "layers": 2}], ["sage", "gat", "sage", "gat"]):
        torch.manual_seed(0)
        model = staged(given, stages)
        outputs.append(given.run(model))
        assert model.config.layers == 4
    assert torch.equal(*outputs)


def test_an_architecture_can_be_stages(monkeypatch):
    towers = [{"layer": {"propagation": "symmetric"}, "layers": None}, {"layer": {"propagation": "kernelized"}}]
    monkeypatch.setitem(ZOO, "two", entry("transformer", "two", "", stages=[{"towers": towers}]))
    config = ModelConfig(name="two")
    assert [layer.hops for layer in Model(config, 4, 2).layers] == [1, 1, 0]
    assert describe("two")["propagation"] == "symmetric; kernelized" and describe("two")["support"] == "global"
    changed = Model(ModelConfig(name="two", layers=3, layer={"propagation": "mean"}), 4, 2)
    assert [layer.spec.propagation[0]["name"] for layer in changed.layers] == ["mean"] * 3 + ["kernelized"]
    assert UnifiedLayer("two", 4, 4).hops == 1
    saved = config.spelled_out()
    monkeypatch.setitem(ZOO, "two", entry("transformer", "two", "", stages=[towers[0]]))
    assert ModelConfig.model_validate(saved).spelled_out() == saved


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stages": ["sagee"]}, "a stage's name is 'sagee'; did you mean 'sage'"),
        ({"stages": [{"layers": 2}]}, "a stage needs a `name` or a `layer`"),
        ({"stages": ["gcn"], "layer": {"propagation": "mean"}}, "model.layer or model.stages, not both"),
        ({"stages": ["gcn"], "name": "gat"}, "model.name or model.stages, not both"),
        ({"stages": ["gcn"], "layers": 3}, "model.layers is 3, but the stages have 1"),
        ({"stages": [{"name": "gcn", "pool": "topk"}]}, "'topk' is not a pooling step; choose from top_k"),
        ({"stages": [{"towers": ["gcn", {"name": "sage", "hidden": 3}]}]}, r"towers of one width, .* \[64, 3\]"),
        ({"stages": ["gcn", {"name": "sage", "hidden": 3, "layers": 2, "tied": True}]}, "stage 2 of .* from 64 to 3"),
        ({"stages": [{"layer": EDGE_STATES, "layers": 2, "tied": True}]}, "keep the edge states' width"),
        ({"stages": [{"cycle": ["gcn", {"layers": 2}]}]}, "each stack of a `cycle` needs a `name` or a `layer`"),
        ({"stages": ["gcn", "kgnn"]}, "the stages must have the same rows"),
        ({"stages": [{"name": "painn", "pool": "top_k"}]}, "whose states are scalars"),
        ({"rewire": "nearby"}, "needs a `radius` or `nearest`"),
        ({"rewire": {"name": "meta_paths", "paths": {"p": ["cites"]}}}, "'cites' names 0 of the graph's relations"),
    ],
    ids=str,
)
def test_a_wrong_model_is_explained(settings, message):
    with pytest.raises((LayerError, ValidationError), match=message):
        Model(ModelConfig(**settings), 4, 2, sample("gcn").graph().schema)


@pytest.mark.parametrize(
    ("settings", "subject"), [({"name": "gcn"}, "the model gcn"), ({"stages": ["rgcn", "gat"]}, "the stage gat")]
)
def test_a_plain_layer_on_a_typed_graph_names_the_model_and_the_way_on(settings, subject):
    with pytest.raises(LayerError, match=f"{subject} takes one node type .* a, b and 4 relations; .*rgcn"):
        Model(ModelConfig(**settings), 4, 2, sample("rgcn").graph().schema)
