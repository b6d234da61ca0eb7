"""The cluster does not change the answer, and a kill loses nothing. Real torchrun agents, on loopback."""

import json
import shutil
import time

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

from launch.inference.job import infer
from launch.training.job import train
from tests import jobs
from tests.graphs import awkward_graph, build, snapshot
from tests.jobs import config, embeddings, history, losses, metrics
from tests.launch.test_catalogue import stored

BASICS = ["device=cpu", "model.hidden=16", "model.dropout=0", "train.max_steps=20", "train.batch_size=50"]
SAMPLED = "sampler.fanouts=[4,3]"
CASES = {
    "gcn": ["model.name=gcn", SAMPLED, "infer.memory=2MB"],
    "sage": ["model.name=sage", SAMPLED, "train.validation=sampled"],
    "gat": ["model.name=gat", SAMPLED, "infer.memory=2MB"],
    "gin": ["model.name=gin", SAMPLED, "model.scaling=standardize"],
    "sgformer": ["model.name=sgformer", SAMPLED, "infer.memory=8MB"],
    "performer": ["model.name=performer", "model.norm=batch", "model.virtual_node=true", "infer.memory=20MB"],
    "chebnet": ["model.name=chebnet", "sampler.fanouts=[3,2,2,2]", "model.norm=graph", "infer.memory=8MB"],
    "sgformer-full": ["model.name=sgformer", "sampler.name=full"],
    "sage-full": ["model.name=sage", "sampler.name=full"],
    "fewer-seeds-than-ranks": ["model.name=sgformer", SAMPLED, "train.batch_size=2", "train.lr=0.001"],
    "early-stop": ["model.name=gcn", SAMPLED, "train.patience=1", "train.lr=0"],
}


def copy_with(store, target, parts):
    shutil.copytree(store, target)
    for folder in target.glob("part-*"):
        if int(folder.name[5:]) not in parts:
            shutil.rmtree(folder)
    return target


def cases(folder, names=CASES):
    return [[*BASICS, *CASES[name], f"run={folder / name}"] for name in names]


def on_one_rank(ranks, arguments):
    train(config(*arguments), ranks)
    infer(config(*arguments), ranks)


def assert_same_run(run, reference):
    assert losses(run) == pytest.approx(losses(reference), abs=1e-4), run.name
    for split, expected in metrics(reference).items():
        assert metrics(run)[split] == pytest.approx(expected, abs=1e-4), run.name
    ours, theirs = (embeddings(folder / "embeddings").to_pydict() for folder in (run, reference))
    assert ours["id"] == theirs["id"]
    np.testing.assert_allclose(ours["embedding"], theirs["embedding"], atol=1e-3, err_msg=run.name)


def test_two_hosts_that_lack_each_others_parts_equal_one_rank(store, ranks, tmp_path):
    on_one_rank(ranks, [*BASICS, SAMPLED, f"store={store}", f"run={tmp_path / 'one'}"])
    copies = [copy_with(store, tmp_path / name, parts) for name, parts in (("a", [0, 1]), ("b", [2, 3]))]
    for script in ("launch/train.py", "launch/infer.py"):
        # The second host has no view of the first one's run folder either.
        runs = [f"run={tmp_path / 'two'}", f"run={tmp_path / 'unused'}"]
        hosts = [(1, [script, *BASICS, SAMPLED, f"store={copy}", run]) for copy, run in zip(copies, runs, strict=True)]
        assert "hosts: 2" in jobs.finish(*jobs.start_hosts(*hosts))[0].stderr
    assert len(losses(tmp_path / "two")) == 20 and not (tmp_path / "unused").exists()
    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize("hosts", [[(3, [0, 1, 2, 3])], [(2, [1]), (1, [0, 2, 3])]], ids=["3 ranks", "2+1 ranks"])
def test_every_layer_and_sampler_equals_one_rank(store, ranks, tmp_path, hosts):
    script = ["tests/launch/many_jobs.py", json.dumps(cases(tmp_path / "many"))]
    copies = [copy_with(store, tmp_path / f"copy{i}", parts) for i, (_, parts) in enumerate(hosts)]
    jobs.finish(
        *jobs.start_hosts(*((n, [*script, f"store={copy}"]) for (n, _), copy in zip(hosts, copies, strict=True)))
    )
    for name, arguments in zip(CASES, cases(tmp_path / "one"), strict=True):
        on_one_rank(ranks, [*arguments, f"store={store}"])
        assert_same_run(tmp_path / "many" / name, tmp_path / "one" / name)
    assert len(losses(tmp_path / "many" / "early-stop")) < 20


@pytest.mark.parametrize("parts", [1, 5], ids=["a host with no parts", "weights and loops cross hosts"])
def test_an_awkward_graph_on_two_hosts(ranks, tmp_path, parts):
    awkward_graph(tmp_path / "tables")
    names, store = ["gcn", "sage", "gat", "sgformer-full"], f"store={build(tmp_path, parts, directed=True)}"
    script = ["tests/launch/many_jobs.py", json.dumps(cases(tmp_path / "many", names)), store]
    jobs.finish(*jobs.start_hosts((1, script), (1, script)))
    for name, arguments in zip(names, cases(tmp_path / "one", names), strict=True):
        on_one_rank(ranks, [*arguments, store])
        assert_same_run(tmp_path / "many" / name, tmp_path / "one" / name)


def test_a_typed_graph_on_two_hosts(ranks, tmp_path):
    given = [*BASICS, SAMPLED, f"store={stored(tmp_path, 'han')[1]}", "train.batch_size=4", "model.name=han"]
    on_one_rank(ranks, [*given, f"run={tmp_path / 'one'}"])
    for script in ("launch/train.py", "launch/infer.py"):
        jobs.finish(*jobs.start_hosts(*[(1, [script, *given, f"run={tmp_path / 'two'}"])] * 2))
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)
    for kind in "ab":
        two, one = (pq.read_table(tmp_path / run / "embeddings" / kind).sort_by("id") for run in ("two", "one"))
        np.testing.assert_allclose(two["embedding"].to_pylist(), one["embedding"].to_pylist(), atol=1e-3)


def test_a_killed_rank_stops_every_host_and_the_run_resumes_on_other_ranks(store, ranks, tmp_path):
    run, straight = tmp_path / "run", tmp_path / "straight"
    arguments = [
        *BASICS,
        SAMPLED,
        f"store={store}",
        "train.checkpoint_every=7",
        "train.patience=null",
        "train.lr=0.001",
    ]
    endless = ["launch/train.py", *arguments, f"run={run}", "train.max_steps=null", "train.epochs=100000"]
    agents = jobs.start_hosts((1, endless), (1, endless))
    try:
        deadline, file = time.monotonic() + jobs.TIMEOUT, run / "history.jsonl"
        while not (file.exists() and file.read_text().count("\n") > 9):
            assert time.monotonic() < deadline and all(agent.poll() is None for agent in agents)
            time.sleep(0.01)
        workers = [worker for agent in agents for worker in psutil.Process(agent.pid).children()]
        workers[-1].kill()
        jobs.finish(*agents, ok=False)
    finally:
        for agent in agents:
            if agent.poll() is None:
                jobs.kill(agent)
    assert not any(worker.is_running() for worker in workers)
    steps = file.read_text().count("\n") + 10
    for folder in (run, straight):
        train(config(*arguments, f"run={folder}", f"train.max_steps={steps}"), ranks)
    assert [line["step"] for line in history(run)] == list(range(1, steps + 1))
    assert losses(run) == pytest.approx(losses(straight), abs=1e-4)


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
        assert "launch/commands.py" not in result.stderr  # torchrun adds a report of its own, but no rank does.
    assert snapshot(tmp_path) == before
