"""Link prediction's batches: nothing that is to be predicted may be seen."""

from collections import Counter

import numpy as np
import pytest

from sampling.distributed.ranks import JobError
from tests.graphs import Stored, build, write
from tests.sampling.sampled import block_edges, dense_adjacency, loaders_for, matrix

LINKS = ["task.name=link_prediction", "model.name=gcn", "train.batch_size=200"]
SAMPLERS = [
    "sampler.fanouts=[3,3]",
    "sampler.fanouts=[-1,-1]",
    "sampler.weighted=true",
    "sampler.name=labor",
    "sampler.name=shadow",
    "sampler.name=full",
    "sampler.name=cluster",
    "sampler.name=saint sampler.coverage=2 sampler.subgraph_nodes=300",
]


def nodes_at(batch, rows):
    return np.concatenate(list(batch.seeds.values()))[rows.numpy()]


def targets_of(batches):
    return [
        tuple(pair) for batch in batches for pairs in batch.pairs for pair in nodes_at(batch, pairs.ends).T.tolist()
    ]


def targets_of_split(loaders, split):
    loader = loaders.build_planner(split)
    return targets_of(map(loader.plan, range(loader.steps_per_epoch)))


def both_ways(pairs):
    return {*pairs, *(pair[::-1] for pair in pairs)}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_no_hop_and_no_degree_holds_a_target_or_a_held_out_edge(stores, ranks, sampler):
    loaders = loaders_for(stores("plain"), ranks, *LINKS, *sampler.split())
    src, dst, weight = matrix(stores("plain"), "weight")
    held_out = both_ways(targets_of_split(loaders, "val") + targets_of_split(loaders, "test"))
    for batch in map(loaders.train.batch, range(3)):
        targets = targets_of([batch])
        hidden = held_out | both_ways(targets)
        is_visible = np.array([pair not in hidden for pair in zip(src, dst, strict=True)])
        if "cluster" in sampler:
            is_visible &= np.isin(src, batch.edge_filter.subgraph.nodes["node"])
        visible = dense_adjacency(src[is_visible], dst[is_visible], weight[is_visible], 600)
        nodes = batch.inputs["node"]
        for block in batch.blocks:
            drawn_edges = block_edges(batch, block)
            edges = block.edges
            assert targets and drawn_edges and not hidden & set(drawn_edges)
            np.testing.assert_allclose(edges.in_degree, visible.sum(1)[nodes[: edges.num_src]], atol=1e-4)
            assert edges.looped.tolist() == (visible.diagonal() > 0)[nodes[: edges.num_src]].tolist()
            if "-1" in sampler or "full" in sampler:
                into = is_visible & np.isin(dst, nodes[: edges.num_dst])
                assert Counter(drawn_edges) == Counter(zip(src[into], dst[into], strict=True))


def test_the_edges_that_are_left_are_drawn_alike(tmp_path, ranks):
    edges = {"src": [1, 2, 3, 3, 4, 5], "dst": [0] * 6, "split": ["train", "test", "train", "train", "train", "train"]}
    write(tmp_path / "tables", edges=edges)
    store = build(tmp_path, 1, directed=True)
    arguments = ["model.name=gat", "model.layers=1", "sampler.fanouts=[1]", "train.batch_size=1"]
    loader = loaders_for(store, ranks, *LINKS, *arguments).train
    ids = Stored(store).nodes()["id"]
    drawn = Counter()
    for batch in map(loader.batch, range(1500)):
        if ids[targets_of([batch])[0][0]] == 3:
            drawn[ids[block_edges(batch, batch.blocks[0])[0][0]]] += 1
    assert drawn.keys() == {1, 4, 5} and all(abs(count - 200) < 45 for count in drawn.values())


def test_a_typed_target_leaves_its_reverse_relation_too(stores, ranks):
    loaders = loaders_for(stores("typed"), ranks, *LINKS, "model.name=rgcn", "sampler.fanouts=[-1,-1]")
    users, items, splits = matrix(
        stores("typed"), "split:split", relation=loaders.graph.manifest.relations_named("buys", "")[0]
    )
    assert loaders.data.task.config.relations == ["user__buys__item"]
    assert sorted(targets_of_split(loaders, "test")) == sorted(zip(users[splits == 3], items[splits == 3], strict=True))
    batch = loaders.train.batch(0)
    left = set(zip(users[splits == 1], items[splits == 1], strict=True)) - set(targets_of([batch]))
    for block in batch.blocks:
        forth, back = (
            block_edges(batch, block, key) for key in [("user", "buys", "item"), ("item", "rev_buys", "user")]
        )
        assert forth and back and {*forth, *(pair[::-1] for pair in back)} <= left


def test_a_random_split_is_of_unordered_pairs(stores, ranks):
    loaders = loaders_for(stores("plain"), ranks, *LINKS)
    (src, dst) = matrix(stores("plain"))
    splits = [targets_of_split(loaders, split) for split in ("train", "val", "test")]
    assert sorted(pair for pairs in splits for pair in pairs) == sorted(
        zip(src[src <= dst], dst[src <= dst], strict=True)
    )
    assert sum(len(both_ways(pairs)) for pairs in splits) == len(set(zip(src, dst, strict=True)))
    assert [len(pairs) / (src <= dst).sum() for pairs in splits] == pytest.approx([0.85, 0.05, 0.1], abs=0.02)
    assert sorted(targets_of(loaders.train.epoch())) == sorted(splits[0])


def test_a_pair_in_two_splits_is_an_error_unless_its_directions_differ(tmp_path, ranks):
    write(tmp_path / "tables", edges={"src": list("abb"), "dst": list("bac"), "split": ["train", "test", "train"]})
    with pytest.raises(JobError, match=r"between '[ab]' and '[ab]' is in two splits, train and test.*data.directed"):
        loaders_for(build(tmp_path), ranks, *LINKS)
    assert len(loaders_for(build(tmp_path, directed=True), ranks, *LINKS).data.examples["test"]) == 1


def test_a_reverse_relation_without_the_split_loses_the_held_out_edges_too(tmp_path, ranks):
    forth = {"src": [0, 1, 2], "dst": [0, 1, 2], "split": ["train", "test", "train"]}
    write(tmp_path / "tables", edges_a__to__b=forth, edges_b__rev_to__a={"src": [0, 1, 2], "dst": [0, 1, 2]})
    store = build(tmp_path, directed=True)
    graph = loaders_for(store, ranks, *LINKS, "model.name=rgcn").graph
    (back,) = graph.manifest.relations_named("rev_to", "")
    degrees = np.diff(graph.spans[back].take(np.arange(3)))[:, 0]
    assert dict(zip(Stored(store).nodes("a")["id"], degrees, strict=True)) == {0: 1, 1: 0, 2: 1}


def test_in_time_a_link_sees_only_what_came_before(tmp_path, ranks):
    edges = {"src": [0] * 4, "dst": [1] * 4, "time": [1, 2, 2, 3], "split": ["train"] * 3 + ["test"]}
    write(tmp_path / "tables", edges=edges | {"weight": [1, 10, 10, 100]})
    loaders = loaders_for(build(tmp_path), ranks, *LINKS, "sampler.temporal=true")
    for split, expected in (("train", [0, 1, 1]), ("test", [21])):
        batch = loaders.build(split, ranks.main).batch(0)
        assert sorted(batch.blocks[-1].edges.in_degree[batch.pairs[0].ends[0]].tolist()) == expected


@pytest.mark.parametrize("method", ["uniform", "degree", "in_batch"])
def test_negatives_follow_their_distribution(tmp_path, ranks, method):
    write(tmp_path / "tables", edges={"src": [0] * 9, "dst": range(1, 10), "split": ["train"] * 8 + ["test"]})
    store = build(tmp_path)
    arguments = [f"task.negatives={method}", "task.negative_count=4", "train.batch_size=2"]
    loader = loaders_for(store, ranks, *LINKS, *arguments).train
    ids = np.array(Stored(store).nodes()["id"])
    drawn = []
    for batch in map(loader.plan, range(500)):
        drawn += [ids[nodes_at(batch, negatives)].ravel() for negatives in batch.pairs[0].negatives]
        assert method != "in_batch" or set(drawn[-1]) == set(ids[nodes_at(batch, batch.pairs[0].ends)].ravel())
    expected = [0.1] * 10 if method == "uniform" else [1 / 2, *[1 / 16] * 8, 0]
    assert np.bincount(np.ravel(drawn), minlength=10) / 4000 == pytest.approx(expected, abs=0.03)
