"""A store of many relations is sampled in all of them at once, with the draws of one relation at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sampling.batch import Batch
from sampling.corruptions import drop_edges
from sampling.data.chunks import Chunker
from sampling.data.coverage import Coverage
from sampling.data.shards import ShardedGraph
from sampling.data.views import build_edge_view
from sampling.neighbors.blocks import BlockSampler
from sampling.neighbors.draws import EdgeSampler
from sampling.neighbors.filters import EdgeFilter
from sampling.neighbors.needs import Needs
from tests.graphs import build, write
from unified.graph.bundle import Bundle

SIZES = {"a": 90, "b": 40, "c": 7, "d": 30}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Some relations list every node and some few; some have weights or loops; and `d` is linked to `c` alone."""
    folder = tmp_path_factory.mktemp("bundles")
    rng = np.random.default_rng(0)
    tables = {}
    for index, (src, dst) in enumerate(["aa", "ab", "ba", "bb", "ac", "cd", "aa", "ab", "cc", "ba"]):
        count = [600, 5, 60][index % 3]
        edges = {"src": rng.integers(SIZES[src], size=count), "dst": rng.integers(SIZES[dst], size=count)}
        edges |= {"time": rng.integers(100, size=count), "feat": rng.normal(size=(count, 2)).tolist()}
        if index % 4 == 0:
            edges["weight"] = rng.uniform(0.5, 2, count)
        tables[f"edges_{src}__r{index}__{dst}"] = edges
    write(folder / "tables", **tables)
    return build(folder, 3)


@pytest.fixture
def graph(store, ranks):
    return ShardedGraph(str(store), ranks)


def assert_same_blocks(blocks, expected_blocks):
    for block, expected in zip(blocks, expected_blocks, strict=True):
        assert isinstance(block.relations, Bundle) and isinstance(expected.relations, dict)
        assert (block.num_src, block.num_dst) == (expected.num_src, expected.num_dst)
        assert list(block.relations) == list(expected.relations)
        for key, edges in expected.relations.items():
            ours = block.relations[key]
            assert ours.data.keys() == edges.data.keys()
            for name in ("offsets", "sources", "in_degree", "counts"):
                torch.testing.assert_close(getattr(ours, name), getattr(edges, name))
            torch.testing.assert_close(ours.inverse_probabilities(), edges.inverse_probabilities())
            assert torch.equal(ours.looped, edges.looped)
            torch.testing.assert_close(ours.data, edges.data)


def compare(sampler, sample):
    blocks, inputs = sample(replace(sampler, may_bundle=True))
    expected_blocks, expected_inputs = sample(sampler)
    assert_same_blocks(blocks, expected_blocks)
    assert list(inputs) == list(expected_inputs)
    assert all(np.array_equal(inputs[ntype], nodes) for ntype, nodes in expected_inputs.items())
    return blocks, expected_blocks, inputs


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("case", ["plain", "removed", "hidden", "window", "pruned", "no seeds"])
def test_a_bundle_has_the_draws_of_each_relation(graph, case, in_place):
    rng = np.random.default_rng(1)
    edge_filter = EdgeFilter()
    by_relation = tuple(rng.choice([-1, 0, 1, 3], len(graph.lists)).tolist())
    fanouts = [2, by_relation, -1]
    if case == "removed":
        counts = [relation.count for relation in graph.manifest.relations]
        edge_filter = EdgeFilter(
            {i: np.flatnonzero(rng.random(count) < 0.4) for i, count in enumerate(counts) if i != 2}
        )
    elif case == "hidden":
        graph = build_edge_view(graph, lambda index, edges, src, dst: (src + dst + index) % 3 == 0, False, 10**6)
    elif case == "window":
        edge_filter = EdgeFilter(window=(5, 30))
    needs = Needs(in_place=in_place, edge_data=("weight", "feat"))
    sampler = BlockSampler(EdgeSampler(graph, graph.ranks.main, edge_filter, needs.edge_data), needs)
    seeds = {"b": np.array([30, 2, 11]), "a": np.array([5, 80])}
    if case == "pruned":
        sampler, seeds = replace(sampler, prunes=True), {"d": np.array([3, 1, 20])}
    elif case == "no seeds":
        seeds, fanouts = {"a": np.empty(0, np.int64)}, [2, 2]
    blocks, _, _ = compare(sampler, lambda sampler: sampler.expand(seeds, fanouts, key=7))
    assert (len(blocks[0].relations.edges.sources) > 20) == (case != "no seeds")


@pytest.mark.parametrize("most_recent", [False, True])
def test_a_temporal_bundle_has_the_draws_of_each_relation(graph, most_recent):
    view = build_edge_view(graph, None, True, 10**6)
    sampler = BlockSampler(EdgeSampler(view, view.ranks.main, data=("weight",)), Needs(most_recent=most_recent))
    seeds, times = {"a": np.array([5, 5, 80, 9])}, {"a": np.array([20, 90, 90, 0])}
    compare(sampler, lambda sampler: sampler.sample_temporal_blocks(seeds, times, [3, 2], key=4))


def test_dropping_edges_of_a_bundle_drops_the_same_edges(graph):
    sampler = BlockSampler(EdgeSampler(graph, graph.ranks.main), Needs())
    seeds = {"a": np.arange(20)}
    *both, inputs = compare(sampler, lambda sampler: sampler.expand(seeds, [3, 3]))
    dropped = [drop_edges(graph, Batch(seeds["a"], seeds, blocks=blocks, inputs=inputs), 0.4, 1) for blocks in both]
    assert_same_blocks(*dropped)
    assert len(dropped[0][0].relations.edges.sources) < 0.8 * len(both[0][0].relations.edges.sources)


def test_chunks_and_neighbourhoods_follow_from_the_index_as_from_each_relation(graph):
    degrees = sum(np.diff(graph.spans[index].take(np.arange(90)))[:, 0] for index in graph.relations_into("a"))
    chunks = Chunker(graph, memory=4 * 10**8).cut("a", node_bytes=0, edge_bytes=10**6)
    assert np.array_equal(np.concatenate([chunk.nodes() for chunk in chunks]), np.arange(90))
    assert 80 < max(degrees[chunk.nodes()].sum() for chunk in chunks) <= 100

    separate = graph.with_columns({})
    separate.lists_by_node = None
    ours, expected = (Coverage(view, {"b": np.array([3])}) for view in (graph, separate))
    assert len(expected.nodes(1, "a")) > 0
    assert all(np.array_equal(ours.nodes(1, ntype), expected.nodes(1, ntype)) for ntype in graph.ntypes)
