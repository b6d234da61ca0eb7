"""Neighbour sampling: its distributions, and its blocks against whole-graph formulas."""

from collections import Counter

import numpy as np
import pytest
import torch

from launch.models.build import build_schema
from sampling.kernels import relabel
from sampling.neighbors.needs import Needs
from sampling.samplers import Demands, NeighborSampler, SamplerConfig
from tests import dense
from tests.graphs import awkward_graph, build, write
from tests.sampling.sampled import Sampled, directed
from unified import LayerSpec, Model, ModelConfig, UnifiedLayer


def test_the_first_fanout_is_the_seeds(tmp_path, ranks):
    children = np.arange(1, 1111)
    tree = directed(tmp_path, ranks, children, (children - 1) // 10)
    batch = tree.sample([0], [2, 5])
    (near,) = tree.neighbors(batch).values()
    far = tree.neighbors(batch, 1)
    assert len(set(near)) == 2 and far.keys() == {0, *near}
    assert all(
        len(set(neighbors)) == 5 and {(child - 1) // 10 for child in neighbors} == {node}
        for node, neighbors in far.items()
    )


def test_two_of_four_neighbours_gives_each_pair_alike(tmp_path, ranks):
    stars = directed(tmp_path, ranks, np.tile(np.arange(4), 600), np.repeat(np.arange(4, 604), 4))
    pairs = Counter(
        tuple(pair) for key in range(100) for pair in stars.neighbors(stars.sample(range(4, 604), [2], key)).values()
    )
    assert len(pairs) == 6 and all(abs(count - 10_000) <= 400 for count in pairs.values())


@pytest.mark.parametrize("fanout", [5, 45])  # one for each of the two algorithms
def test_every_neighbour_is_as_likely_and_none_repeats(tmp_path, ranks, fanout):
    stars = directed(tmp_path, ranks, np.tile(np.arange(60), 4000), np.repeat(np.arange(60, 4060), 60))
    neighbors = stars.neighbors(stars.sample(range(60, 4060), [fanout])).values()
    assert all(len(set(draw)) == fanout for draw in neighbors)
    chance = fanout / 60
    assert (
        np.abs(np.bincount(np.concatenate(list(neighbors))) - 4000 * chance).max()
        < 4 * (4000 * chance * (1 - chance)) ** 0.5
    )


def test_a_draw_depends_on_the_key_and_hop_but_not_on_batch_mates_or_threads(tmp_path, ranks):
    graph = directed(tmp_path, ranks, *np.random.default_rng(0).integers(20_000, size=(2, 400_000)))
    everyone = graph.sample(range(20_000), [6, 6], key=1)
    torch.set_num_threads(3)
    assert graph.neighbors(graph.sample(range(20_000), [6, 6], key=1), 1) == graph.neighbors(everyone, 1)
    for hop in (0, 1):
        assert graph.neighbors(graph.sample([77], [6, 6], key=1), hop).items() <= graph.neighbors(everyone, hop).items()
    assert graph.neighbors(everyone, 0)[77] != graph.neighbors(everyone, 1)[77]
    assert graph.neighbors(everyone)[77] != graph.neighbors(graph.sample([77], [6], key=2))[77]


def test_repeated_seeds_give_a_row_each_in_order(tmp_path, ranks):
    graph = directed(tmp_path, ranks, np.arange(9), np.arange(1, 10))
    batch = graph.sample([8, 3, 8], [1])
    assert graph.ids["node"][batch.seeds["node"][batch.targets.numpy()]].tolist() == [8, 3, 8]
    assert len(batch.seeds["node"]) == 2


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", ["gcn", "sage", "gat", "gin"])
def test_all_neighbours_equal_the_whole_graph_formula(tmp_path, ranks, name, in_place):
    nodes, x, weights, counts = dense.from_tables(awkward_graph(tmp_path / "tables"), directed=True)
    torch.manual_seed(0)
    model = Model(ModelConfig(name=name, hidden=8), 6, 3).eval()
    graph = Sampled(build(tmp_path, 3, directed=True), ranks, in_place=in_place, source_degrees=name == "gcn")
    expected = dense.model(name, model.state_dict(), x, weights, counts)[1]
    for rows in ([0, 89, 17, 61], [89]):  # The hub and an isolated node, which then comes alone.
        batch = graph.sample([nodes["id"][row] for row in rows], [-1, -1])
        torch.testing.assert_close(model(batch.blocks, graph.features(batch)), expected[rows], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "sampler_options", [{}, {"weighted": True}, {"by_source": True}, {"weighted": True, "by_source": True}], ids=str
)
@pytest.mark.parametrize("propagation", ["adjacency", "mean", "symmetric"])
def test_sampled_sums_are_unbiased(tmp_path, ranks, propagation, sampler_options):
    nodes = dense.from_tables(awkward_graph(tmp_path / "tables"), directed=True)[0]
    graph = Sampled(build(tmp_path, directed=True), ranks, sampler_options, source_degrees=True)
    layer = UnifiedLayer(LayerSpec.of(propagation=propagation, message="identity"), 6, 6, last=True)

    def output(fanout, key):
        batch = graph.sample(nodes["id"], [fanout], key)
        return layer(batch.blocks[0], graph.features(batch)[:] + 3).detach()

    draws = torch.stack([output(2, key) for key in range(400)])
    assert ((draws.mean(0) - output(-1, 0)).abs() <= 5 * draws.std(0) / 400**0.5 + 1e-4).all()
    assert draws.std(0).max() > 0.1


def test_typed_blocks_carry_each_relation_and_its_edge_data(tmp_path, ranks):
    write(
        tmp_path / "tables",
        edges_user__buys__item={"src": ["u", "v", "v"], "dst": ["i", "i", "j"], "time": [1, 2, 3]},
        edges_item__like__item={"src": ["k"], "dst": ["j"]},
    )
    graph = Sampled(build(tmp_path, 2), ranks, edge_data=("time",))
    batch = graph.sample(["i"], [-1, -1], node_type="item")
    buys = ("user", "buys", "item")
    bought = ("item", "rev_buys", "user")
    assert graph.neighbors(batch, 0, buys) == {"i": ["u", "v"]}
    assert graph.neighbors(batch, 0, ("item", "like", "item")) == {"i": []}
    assert graph.neighbors(batch, 0, bought) == {}
    assert graph.neighbors(batch, 1, bought) == {"u": ["i"], "v": ["i", "j"]}
    edges = batch.blocks[-1].relations[buys]
    users = graph.ids["user"][batch.inputs["user"][edges.sources.numpy()]]
    assert dict(zip(users, edges.data["time"].tolist(), strict=True)) == {"u": 1, "v": 2}


@pytest.mark.parametrize("bound", [50, 10**6, 2**31 - 1, 2**62])  # a direct table, then hashing
def test_relabel_keeps_first_appearances(bound):
    rng = np.random.default_rng(0)
    nodes = rng.choice(rng.integers(bound, size=3000), 10_000)
    nodes[::2] |= (bound > 2**31) << 61  # the same low bits, in another copy
    distinct, places = relabel(nodes)
    assert distinct.tolist() == list(dict.fromkeys(nodes.tolist())) and (distinct[places] == nodes).all()


def test_each_relation_may_have_its_own_fanouts(tmp_path, ranks):
    ends = {"src": np.arange(1, 21), "dst": np.zeros(20, int)}
    write(tmp_path / "tables", edges_node__a__node=ends, edges_node__b__node=ends)
    graph = Sampled(build(tmp_path, directed=True), ranks)
    config = SamplerConfig(name="neighbor", fanouts=[3, 4], relation_fanouts={"b": [-1, 0]})
    sampler = NeighborSampler(config, Demands("", "", [1, 1], Needs()), graph.graph.manifest)
    batch = graph.sample([0], sampler.block_fanouts())
    counts = [[len(graph.neighbors(batch, hop, ("node", name, "node"))[0]) for hop in (0, 1)] for name in "ab"]
    assert counts == [[3, 4], [20, 0]]


def test_a_weighted_draw_follows_the_weights_and_takes_the_fanout_exactly(tmp_path, ranks):
    weights = [0, 1, 1, 2, 4, 100]
    stars = 6000
    edges = {
        "src": np.tile(np.arange(6), stars),
        "dst": np.repeat(np.arange(6, 6 + stars), 6),
        "weight": weights * stars,
    }
    write(tmp_path / "tables", edges=edges)
    graph = Sampled(build(tmp_path, directed=True), ranks, {"weighted": True})
    neighbors = list(graph.neighbors(graph.sample(range(6, 6 + stars), [2])).values())
    assert all(len(set(draw)) == 2 for draw in neighbors)
    # The heaviest is certain, and the others share the one place that is left.
    assert np.bincount(np.ravel(neighbors)) / stars == pytest.approx([0, 1 / 8, 1 / 8, 2 / 8, 4 / 8, 1], abs=0.02)


def test_labor_reaches_fewer_nodes_with_as_many_edges(tmp_path, ranks):
    uniform = directed(tmp_path, ranks, *np.random.default_rng(0).integers([[5000], [200]], size=(2, 40_000)))
    labor = Sampled(tmp_path / "store", ranks, {"by_source": True})
    ours, theirs = ([graph.sample(range(200), [10], key).blocks[0] for key in range(20)] for graph in (labor, uniform))
    assert np.mean([len(block.edges.sources) for block in ours]) == pytest.approx(2000, rel=0.05)
    assert np.mean([block.edges.num_src for block in ours]) < np.mean([block.edges.num_src for block in theirs]) / 2


def test_a_relation_absent_from_the_batch_changes_no_row(stores, ranks):
    graph = Sampled(stores("typed"), ranks)
    torch.manual_seed(0)
    model = Model(ModelConfig(name="hgt", hidden=8), 3, 2, build_schema(graph.graph.manifest)).eval()

    def row(seeds):
        batch = graph.sample(seeds, [-1, -1], node_type="item")
        x = {
            ntype: torch.tensor(nodes[:, None] * [0.1, 0.2, 0.3]).sin().float() for ntype, nodes in batch.inputs.items()
        }
        return model(batch.blocks, x)["item"][0], len(batch.blocks[-1].relations["item", "rare", "item"].sources)

    (alone, without) = row([50])
    (together, with_it) = row([50, 1])
    assert (without, with_it) == (0, 1) and alone.isfinite().all()
    torch.testing.assert_close(alone, together)
