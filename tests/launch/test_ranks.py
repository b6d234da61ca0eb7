"""The cluster does not change the answer. Real torchrun agents, on loopback."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from launch.console import flatten
from launch.inference.job import infer
from launch.training.job import train
from tests import jobs
from tests.architectures import NAMES, takes_blocks
from tests.graphs import awkward_graph, build, snapshot, write
from tests.jobs import config, history, losses, metrics
from tests.launch.cases import BASICS, CASES, DRAWN, arguments
from tests.launch.test_catalogue import stored


def copy_with(store, target, parts):
    shutil.copytree(store, target)
    for folder in target.glob("part-*"):
        if int(folder.name[5:]) not in parts:
            shutil.rmtree(folder)
    return target


def on_one_rank(ranks, arguments):
    train(config(*arguments), ranks)
    infer(config(*arguments), ranks)


def many(listed, *common):
    return ["-m", "tests.launch.many_jobs", json.dumps(listed), *common]


def assert_same_run(run, reference, embedded=True):
    assert losses(run) == pytest.approx(losses(reference), abs=1e-4), run.name
    assert dict(flatten(metrics(run))) == pytest.approx(dict(flatten(metrics(reference))), abs=1e-4), run.name
    for file in (reference / "predictions").rglob("*.parquet"):
        ours, theirs = (pq.read_table(own / file.relative_to(reference)) for own in (run, reference))
        keys = [name for name in ("id", "src", "dst", "relation", "time") if name in theirs.column_names]
        ours, theirs = (table.select(keys).sort_by([(key, "ascending") for key in keys]) for table in (ours, theirs))
        assert ours == theirs, run.name
    if embedded and (reference / "top_k").exists():
        order = [("src", "ascending"), ("rank", "ascending")]
        ours, theirs = (pq.read_table(own / "top_k").sort_by(order) for own in (run, reference))
        assert ours.drop_columns("score") == theirs.drop_columns("score"), run.name
        np.testing.assert_allclose(ours["score"], theirs["score"], atol=1e-3, err_msg=run.name)
        return
    for folder in {file.parent for file in (reference / "embeddings").rglob("*.parquet") if embedded}:
        ours, theirs = (pq.read_table(own / folder.relative_to(reference)).sort_by("id") for own in (run, reference))
        assert ours["id"] == theirs["id"]
        np.testing.assert_allclose(*(t["embedding"].to_pylist() for t in (ours, theirs)), atol=1e-3, err_msg=run.name)


@pytest.fixture(scope="module")
def reference(stores, ranks, tmp_path_factory):
    """A case's run on one rank."""
    folder = tmp_path_factory.mktemp("one")

    def run(name):
        if not (folder / name).exists():
            on_one_rank(ranks, arguments(name, stores(CASES[name][0]), folder))
        return folder / name

    return run


def test_two_hosts_that_lack_each_others_parts_equal_one_rank(store, ranks, tmp_path):
    on_one_rank(ranks, [*BASICS, DRAWN, f"store={store}", f"run={tmp_path / 'one'}"])
    copies = [copy_with(store, tmp_path / name, parts) for name, parts in (("a", [0, 1]), ("b", [2, 3]))]
    for script in ("launch/train.py", "launch/infer.py"):
        # The second host has no view of the first one's run folder either.
        runs = [f"run={tmp_path / 'two'}", f"run={tmp_path / 'unused'}"]
        hosts = [(1, [script, *BASICS, DRAWN, f"store={copy}", run]) for copy, run in zip(copies, runs, strict=True)]
        log = jobs.finish(*jobs.start_hosts(*hosts))[0].stderr
        assert "hosts: 2" in log and ("Placement: replicated" in log or "infer" in script)
    assert len(losses(tmp_path / "two")) == 20 and not (tmp_path / "unused").exists()
    assert_same_run(tmp_path / "two", tmp_path / "one")


CLUSTERS = {
    "2 ranks": ([(2, [0, 1, 2, 3])], 0, "auto"),
    "3 ranks": ([(3, [0, 1, 2, 3])], 0, "auto"),
    "2 hosts without a cache": ([(1, [0, 1]), (1, [2, 3])], 0, "sharded"),
    "2 uneven hosts with a cache": ([(2, [1]), (1, [0, 2, 3])], 0.3, "sharded"),
    "2 hosts with all the edges": ([(1, [0, 1]), (1, [2, 3])], 0.3, "edges"),
    "2 hosts with the whole graph": ([(2, [1]), (1, [0, 2, 3])], 0, "replicated"),
}


@pytest.mark.parametrize(
    "cluster",
    [pytest.param(name, marks=pytest.mark.slow if "uneven" in name else pytest.mark.exhaustive) for name in CLUSTERS],
)
def test_every_sampler_and_task_equals_one_rank(stores, reference, tmp_path, cluster):
    (hosts, cache, placement), commands = CLUSTERS[cluster], []
    for host, (count, parts) in enumerate(hosts):
        used = {store for store, _ in CASES.values()}
        copies = {store: copy_with(stores(store), tmp_path / f"{store}-{host}", parts) for store in used}
        listed = [arguments(name, copies[store], tmp_path / "runs") for name, (store, _) in CASES.items()]
        keys = [f"sampler.cache={cache}", f"sampler.placement={placement}"]
        commands.append((count, many(listed, *keys, *["no-infer"] * (not cache))))
    jobs.finish(*jobs.start_hosts(*commands))
    for name in CASES:
        assert_same_run(tmp_path / "runs" / name, reference(name), embedded=cache > 0)
        assert len(losses(reference(name))) == 20 or name == "early-stop"
    assert len(losses(tmp_path / "runs" / "early-stop")) < 20


@pytest.mark.exhaustive
def test_a_cache_saves_fetches_within_its_budget(store, tmp_path):
    budgets = {"off": "cache=0", "few": "cache_memory=2800", "some": "cache=0.2", "all": "cache=5"}
    listed = [[*BASICS, DRAWN, f"sampler.{budget}", f"run={tmp_path / name}"] for name, budget in budgets.items()]
    log = jobs.finish(
        *jobs.start_hosts(*[(1, many(listed, f"store={store}", "format=json", "sampler.placement=sharded"))] * 2)
    )[0].stderr
    off, few, some, most = (sum(line["remote_rows"] for line in history(tmp_path / name)) for name in budgets)
    assert off > few > some > most and losses(tmp_path / "all") == losses(tmp_path / "off")
    own = jobs.manifest(store)["node_types"][0]["bounds"][2]
    assert "caches 50 rows" in log and f"caches {own // 5} rows" in log  # 12 floats and a number make 56 bytes.
    assert all(line["exchange"] > 0 and line["sampling"] > 0 for line in history(tmp_path / "off"))


@pytest.mark.exhaustive
@pytest.mark.architecture
def test_every_architecture_trains_on_two_ranks(stores, ranks, tmp_path):
    listed = {}
    for name in NAMES:
        # Those for small graphs get one graph a step, so that one rank has none.
        own = [f"store={stores('graphs')}", "task.name=graph_classification", "train.batch_size=1"]
        own = own if not takes_blocks(name) else [f"store={stored(tmp_path / name, name)[1]}", "train.batch_size=8"]
        listed[name] = [*BASICS, *own, f"model.name={name}", "train.max_steps=2", "train.lr=1e-3"]
    jobs.torchrun(2, *many([[*own, f"run={tmp_path / name / 'two'}"] for name, own in listed.items()], "no-infer"))
    for name, own in listed.items():
        train(config(*own, f"run={tmp_path / name / 'one'}"), ranks)
        assert losses(tmp_path / name / "two") == pytest.approx(losses(tmp_path / name / "one"), abs=1e-4), name


@pytest.mark.exhaustive
@pytest.mark.parametrize("parts", [1, 5], ids=["a host with no parts", "weights and loops cross hosts"])
@pytest.mark.parametrize("placement", ["replicated", "sharded"])
def test_an_awkward_graph_on_two_hosts(ranks, tmp_path, parts, placement):
    awkward_graph(tmp_path / "tables")
    names, store = ["gcn", "labor", "cluster", "kernelized-full", "links"], build(tmp_path, parts, directed=True)
    script = many([arguments(name, store, tmp_path / "many") for name in names], f"sampler.placement={placement}")
    jobs.finish(*jobs.start_hosts((1, script), (1, script)))
    for name in names:
        on_one_rank(ranks, arguments(name, store, tmp_path / "one"))
        assert_same_run(tmp_path / "many" / name, tmp_path / "one" / name)


@pytest.mark.exhaustive
def test_each_example_counts_once_on_any_ranks(ranks, tmp_path):
    """With no learning, an epoch's losses add up to the loss of all its seeds at once."""
    rng, listed = np.random.default_rng(0), {}
    for seeds in (4097, 2):
        x = np.r_[rng.normal(size=seeds), np.ones(10)]
        labels = np.r_[np.arange(seeds) % 2, [0] * 7, [1] * 3]
        nodes = {"id": range(len(x)), "feat": x, "label": labels, "split": ["train"] * seeds + ["test"] * 10}
        write(tmp_path / str(seeds) / "tables", nodes=nodes, edges={"src": [0], "dst": [1]})
        listed[seeds] = [f"store={build(tmp_path / str(seeds), 4)}", *BASICS, "train.epochs=1", "train.lr=0"]
    for count in (3, 4):
        runs = [[*own, f"run={tmp_path / f'{n}-{count}'}", "train.batch_size=1024"] for n, own in listed.items()]
        jobs.torchrun(count, *many(runs, "no-infer"))
    for seeds, own in listed.items():
        whole = train(config(*own, f"run={tmp_path / f'{seeds}-1'}", "sampler.name=full"), ranks)
        # The ten test nodes are alike, so all get one class: seven are right, or the other three.
        assert whole["test"]["accuracy"] in (0.7, 0.3)
        for run in (tmp_path / f"{seeds}-{count}" for count in (3, 4)):
            sizes = [1024] * 4 + [1] if seeds > 2 else [2]
            assert np.average(losses(run), weights=sizes) == pytest.approx(losses(tmp_path / f"{seeds}-1")[0], abs=1e-6)
            assert metrics(run)["test"]["accuracy"] == whole["test"]["accuracy"]


def test_a_relation_that_one_rank_sees_leaves_the_weights_equal(tmp_path):
    users = {"id": range(8), "feat": np.arange(8.0), "label": np.arange(8) % 2, "split": ["train"] * 8}
    buys, rare = {"src": range(8), "dst": range(8)}, {"src": [8], "dst": [0]}
    write(tmp_path / "tables", nodes_user=users, edges_user__buys__item=buys, edges_item__rare__item=rare)
    jobs.torchrun(2, "tests/launch/own_module.py", f"store={build(tmp_path)}", f"run={tmp_path / 'run'}", tmp_path)
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first["weights"] == second["weights"] and first["weights"]["rare"] != first["start"]["rare"]
    assert sorted([first["saw_rare"], second["saw_rare"]]) == [False, True]


def test_one_hosts_truncated_part_is_reported_once_on_each(store, tmp_path):
    copies = [copy_with(store, tmp_path / name, parts) for name, parts in (("a", [0, 1]), ("b", [2, 3]))]
    file = next(copies[1].glob("part-00003/nodes-0.*"))
    file.write_bytes(file.read_bytes()[:1000])
    before = snapshot(tmp_path)
    hosts = [
        (n, ["launch/train.py", f"store={copy}", f"run={tmp_path / 'run'}"])
        for n, copy in zip((2, 1), copies, strict=True)
    ]
    for result in jobs.finish(*jobs.start_hosts(*hosts), ok=False):
        assert result.stderr.count(f"error: {file} is truncated") == 1
        assert "launch/cli/commands.py" not in result.stderr  # torchrun adds a report of its own, but no rank does.
    assert snapshot(tmp_path) == before
