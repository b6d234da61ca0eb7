"""Taking all relations together changes no loss, score or embedding, on one rank or on several hosts."""

import numpy as np
import pytest

from sampling.data import shards
from tests import jobs
from tests.graphs import build, write
from tests.launch.cases import BASICS
from tests.launch.test_ranks import assert_same_run, copy_with, many, on_one_rank

COMMON = [*BASICS, "train.max_steps=4", "train.batch_size=16"]
CASES = {
    "default": [],
    "hubs": ["model.name=hgt", "infer.memory=1MB"],
    "paths": ["model.name=hpn", "sampler.fanouts=[2,2,2,2]"],
    "links": ["task.name=link_prediction"],
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Nine relations and their reverses among four types. Node 0 of `a` is a hub in three of them."""
    folder = tmp_path_factory.mktemp("bundled")
    rng = np.random.default_rng(0)
    tables = {f"nodes_{name}": {"id": np.arange(200), "feat": rng.normal(size=(200, 3)).tolist()} for name in "abcd"}
    tables["nodes_a"]["label"] = rng.choice(["x", "y", "z"], 200)
    for index, (src, dst) in enumerate(["aa", "ba", "ca", "bb", "bc", "cd", "aa", "ab", "dd"]):
        ends = rng.integers(200, size=(2, [400, 30][index % 2]))
        if index < 3:
            ends = np.hstack([ends, [np.arange(200), np.zeros(200, int)]])
        tables[f"edges_{src}__r{index}__{dst}"] = {"src": ends[0], "dst": ends[1]}
    write(folder / "tables", **tables)
    return build(folder, 4)


@pytest.fixture(scope="module")
def reference(store, ranks, tmp_path_factory):
    """A case's run with each relation by itself."""
    folder = tmp_path_factory.mktemp("separate")

    def run(name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shards, "MOST_SEPARATE_RELATIONS", 100)
            if not (folder / name).exists():
                on_one_rank(ranks, [*COMMON, *CASES[name], f"store={store}", f"run={folder / name}"])
        return folder / name

    return run


@pytest.mark.parametrize("name", CASES)
def test_a_run_equals_one_that_keeps_relations_apart(store, reference, ranks, tmp_path, name):
    assert shards.ShardedGraph(str(store), ranks).lists_by_node is not None
    on_one_rank(ranks, [*COMMON, *CASES[name], f"store={store}", f"run={tmp_path / name}"])
    assert_same_run(tmp_path / name, reference(name))


@pytest.mark.slow
def test_uneven_hosts_equal_one_rank_under_any_placement(store, reference, tmp_path):
    runs = [("default", "sharded"), ("hubs", "replicated"), ("links", "sharded"), ("links", "edges")]
    commands = []
    for count, parts in [(2, [1]), (1, [0, 2, 3])]:
        copy = copy_with(store, tmp_path / f"store-{count}", parts)
        listed = [
            [*CASES[name], f"sampler.placement={placement}", f"run={tmp_path / placement / name}"]
            for name, placement in runs
        ]
        commands.append((count, many(listed, *COMMON, f"store={copy}")))
    jobs.finish(*jobs.start_hosts(*commands))
    for name, placement in runs:
        assert_same_run(tmp_path / placement / name, reference(name))
