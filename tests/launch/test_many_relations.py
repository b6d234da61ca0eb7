"""A graph with many relations or node types is set up in linear time, and is described in a screenful."""

import cProfile
import json
import pstats
import resource

import numpy as np
import pytest
import torch

from launch.api import Job
from launch.cli.commands import run_alone
from launch.tasks.mirrors import find_mirrors
from launch.training.setup import set_up
from sampling.data.shards import ShardedGraph
from tests.graphs import build, write


def write_relations(folder, count, num_types):
    rng = np.random.default_rng(0)
    names = [f"edges_t{index % num_types}__r{index}__t{(index + 1) % num_types}" for index in range(count)]
    write(
        folder / "tables",
        **{name: dict(zip(("src", "dst"), rng.integers(80, size=(2, 40)), strict=True)) for name in names},
    )


def count_calls_to_first_batch(store):
    job = Job(store=str(store), device="cpu", model={"hidden": 4})
    with cProfile.Profile() as profile:
        set_up(job.config, job.graph, torch.device("cpu")).loaders.train.batch(0)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("has_many_types", [False, True])
def test_five_times_the_relations_take_five_times_the_calls_and_no_more_lines(tmp_path, capsys, has_many_types):
    calls = {}
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    for count in (2, 9, 45):  # The first compiles the kernels.
        folder = tmp_path / str(count)
        write_relations(folder, count, count if has_many_types else 1)
        capsys.readouterr()
        run_alone("partition", [f"data.dir={folder / 'tables'}", f"store={folder / 'store'}", "partition.parts=1"])
        printed = capsys.readouterr()
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))  # It is macOS's default.
        try:
            calls[count] = count_calls_to_first_batch(folder / "store")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert calls[45] < 5.2 * calls[9]
    assert len(printed.out.splitlines()) < 55 and "of 90 relations" in " ".join(printed.out.split())
    assert len(printed.err.splitlines()) < 65 and "21 more lines were left out" in printed.err
    run_alone("inspect", [f"store={folder / 'store'}", "format=json"])
    assert len(json.loads(capsys.readouterr().out)["relations"]) == 90


def test_mirrors_are_those_that_sets_of_pairs_give(tmp_path, ranks):
    """A target whose repeated edges outnumber all the sampled pairs is searched, and any other is scanned."""
    rng = np.random.default_rng(0)
    a, b, c, d = (rng.integers(60, size=(2, 100)) for _ in range(4))
    edges = {
        ("u", "large", "v"): np.tile(a, 15),
        ("v", "reversed", "u"): np.tile(a[::-1], 15),
        ("u", "small", "v"): b,
        ("v", "halves", "u"): np.hstack([a[::-1, :35], b[::-1, :35], c[:, :30]]),
        ("u", "apart", "v"): np.hstack([b[:, :20], d[:, :80]]),
        ("u", "within", "u"): np.tile(a, 15),
        ("u", "turned", "u"): a[::-1, :50],
    }
    write(tmp_path / "tables", **{"edges_" + "__".join(key): {"src": e[0], "dst": e[1]} for key, e in edges.items()})
    graph = ShardedGraph(str(build(tmp_path, 3)), ranks)
    pairs = {
        graph.manifest.find_relation(key): [frozenset([(key[0], u), (key[2], v)]) for u, v in ends.T.tolist()]
        for key, ends in edges.items()
    }

    def share(index, targets):
        joined = {pair for target in targets for pair in pairs[target]}
        return np.mean([pair in joined for pair in pairs[index]])

    indices = list(pairs)
    for targets in (indices, indices[:1], indices[1:3], [indices[0], indices[2], indices[5]], indices[6:]):
        expected = {}
        for index in indices:
            if index in targets:
                repeated = [t for t in targets if t != index and max(share(index, [t]), share(t, [index])) >= 0.9]
            else:
                repeated = [t for t in targets if share(index, [t]) and share(index, targets) >= 0.5]
            expected |= {index: sorted(repeated)} if repeated else {}
        assert expected and find_mirrors(graph, targets) == expected
