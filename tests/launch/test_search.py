"""Searches and ablations, as real processes."""

import csv
import json
import time

import psutil
import pytest
from scipy import stats

from launch.errors import ConfigError
from launch.search.space import list_suitable_architectures
from launch.search.suggestions import suggest_starts
from launch.training.job import train
from partition.store.reader import Store
from tests.jobs import TIMEOUT, UGNN, config, finish, metrics, start, ugnn
from tests.launch.test_analysis import with_other_labels
from unified import ZOO


def searched(store, run, *arguments):
    return json.loads(ugnn("search", f"store={store}", f"run={run}", "format=json", *arguments).stdout)


def leaderboard(run):
    return list(csv.DictReader((run / "search" / "leaderboard.csv").read_text().splitlines()))


@pytest.mark.slow
def test_the_winner_is_chosen_by_validation_alone_and_its_config_trains_it_again(tables, ranks, tmp_path):
    stores = [with_other_labels(tables, tmp_path / str(len(splits)), splits) for splits in ((), ("test",))]
    budget = "search.trials=9", "search.workers=1", "train.epochs=10"
    found, other = (searched(own, own.parent / "run", *budget) for own in stores)
    rows, best = leaderboard(stores[0].parent / "run"), found["best"]
    assert (
        rows == leaderboard(stores[1].parent / "run") and best["test"]["accuracy"] > other["best"]["test"]["accuracy"]
    )
    assert (
        best["val"]["accuracy"] == max(float(row["val_accuracy"]) for row in rows)
        and sum(found["trials"].values()) == 9
    )
    assert {key: best[key] for key in ("val", "test", "baseline")} == metrics(best["run"])
    assert all("homophily" in own["reason"] for own in found["suggestions"][:4])
    again = train(config(f"config={best['config']}"), ranks)
    assert (again["val"], again["test"]) == (pytest.approx(best["val"]), pytest.approx(best["test"]))


@pytest.mark.exhaustive
def test_a_killed_search_takes_its_workers_along_and_resumes(store, tmp_path):
    arguments = [f"store={store}", f"run={tmp_path}", "search.workers=2", "search.trials=12", "train.epochs=20"]
    process, began = start([*UGNN, "search", *arguments]), time.monotonic()
    while not (tmp_path / "search" / "trials" / "3").exists():
        assert process.poll() is None and time.monotonic() - began < TIMEOUT
        time.sleep(0.05)
    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate(timeout=TIMEOUT)  # The pipes close only once the workers have gone too.
    assert len(workers) >= 2
    found = json.loads(ugnn("search", *arguments, "format=json").stdout)
    assert found["trials"]["complete"] + found["trials"]["pruned"] in (12, 13)
    assert {own["name"] for own in found["suggestions"]} <= {row["start"] for row in leaderboard(tmp_path)}
    assert [run.name for run in (tmp_path / "search" / "trials").iterdir()] == [str(found["best"]["trial"])]
    assert "train.epochs is 20 there and 5 here" in ugnn("search", *arguments, "train.epochs=5", ok=False).stderr


def test_a_search_tries_named_architectures_with_their_own_defaults_and_changes_staged_ones(store, ranks, tmp_path):
    budget = "search.trials=3", "search.workers=1", "train.epochs=2"
    searched(store, tmp_path, "model.name=polynormer", "search.architectures=[sgformer,bernnet]", *budget)
    rows = {row["start"]: row for row in leaderboard(tmp_path)}
    assert sorted(rows) == ["bernnet", "polynormer", "sgformer"]
    for name in ("bernnet", "sgformer"):
        assert float(rows[name]["lr"]) == ZOO[name].training.get("lr", 0.01) and not rows[name]["changed"]


def test_a_search_draws_on_what_the_store_can_feed(store):
    manifest = Store(store).manifest
    small, large = (set(list_suitable_architectures(None, manifest, is_small)) for is_small in (True, False))
    assert {"gatv2", "bernnet", "sgformer"} <= large and "gdc" in small - large and "schnet" not in small
    assert "gcn" not in list_suitable_architectures(["spectral"], manifest, True)
    with pytest.raises(ConfigError, match="schnet does not suit"):
        list_suitable_architectures(["schnet"], manifest, True)


@pytest.mark.parametrize("name", ["typed", "graphs-number"])
def test_when_time_is_up_the_trial_so_far_counts(stores, tmp_path, name):
    task = ["task.name=graph_regression"] * (name != "typed")
    found = searched(stores(name), tmp_path, "search.minutes=0.001", "search.workers=1", *task)
    assert found["trials"]["complete"] == 1 and found["best"]["model"]["name"] == (
        "rgcn" if name == "typed" else "schnet"
    )
    assert config(f"config={found['best']['config']}").train.max_steps == 1


def test_suggestions_follow_the_profile(store):
    def names(**figures):
        usual = {"labelled_nodes": 10**4, "labelled_edges": 500, "label_informativeness": 0.0, "spectral_gap": 0.3}
        return {own.name for own in suggest_starts(usual | figures, Store(store).manifest, is_small=True)}

    alike, unlike = names(adjusted_homophily=0.7), names(adjusted_homophily=0.0)
    assert {"appnp", "gcnii"} <= alike - unlike and "gprgnn" in unlike - alike
    assert names(adjusted_homophily=0.0, labelled_edges=3) == alike


@pytest.mark.exhaustive
def test_an_ablation_gives_each_effect_with_its_interval(store, ranks, tmp_path):
    common = "model.name=sage", "train.epochs=15", "sampler.name=full"
    changes = "search.changes={propagation: [identity], ego: [none]}"
    found = searched(store, tmp_path, *common, "search.mode=ablation", "search.seeds=3", changes)
    assert [(row["slot"], row["filling"]) for row in found["effects"]] == [("propagation", "identity"), ("ego", "none")]

    def scores(name, *more):
        runs = (
            config(f"store={store}", f"run={tmp_path / name / str(s)}", f"seed={s}", *common, *more) for s in range(3)
        )
        return [train(own, ranks)["val"]["accuracy"] for own in runs]

    interval = stats.ttest_rel(
        scores("blind", "model.layer.propagation=identity"), scores("whole")
    ).confidence_interval()
    assert found["effects"][0]["interval"] == pytest.approx(list(interval)) and found["effects"][0]["effect"] < 0
    refused = ugnn(
        "search", f"store={store}", f"run={tmp_path}", "search.mode=ablation", "search.changes.ego=[linear]", ok=False
    )
    assert "is the model's own" in refused.stderr


def test_the_journal_holds_no_credential(store, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    output = "infer.output=${oc.env:MY_TOKEN}/embeddings"
    searched(store, tmp_path, "search.trials=1", "search.workers=1", "train.max_steps=1", output)
    journal = (tmp_path / "search" / "study.jsonl").read_text()
    assert "***/embeddings" in journal and "hunter2" not in journal


GREEDY_PLUGIN = """
import os, signal, torch
from pathlib import Path
from torch.distributed.distributed_c10d import get_pg_count
from launch.training.loop import TrainingLoop

run = TrainingLoop.run

def run_greedily(loop, initial):
    trial = loop.folder.root.name
    with open("trials.txt", "a") as record:
        print(os.getpid(), get_pg_count(), file=record)
    if trial == "0":
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")
    if trial == "1":
        os.kill(os.getpid(), signal.SIGKILL)  # As the kernel does when a host's memory runs out.
    return run(loop, initial)

TrainingLoop.run = run_greedily
"""


@pytest.mark.slow
def test_a_trial_that_runs_out_of_memory_fails_alone_and_takes_its_process_along(store, tmp_path):
    (tmp_path / "greedy.py").write_text(GREEDY_PLUGIN)
    arguments = ["plugins=[greedy]", "search.trials=4", "search.workers=1", "train.max_steps=1", "backend=torch"]
    result = finish(start([*UGNN, "search", f"store={store}", "run=run", "format=json", *arguments], cwd=tmp_path))[0]
    assert json.loads(result.stdout)["trials"] == {"complete": 2, "pruned": 0, "fail": 2}
    assert "Trial 0 failed, and the search goes on: out of GPU memory; lower search.workers" in result.stderr
    assert "Trial 1 failed, and the search goes on: a worker was killed" in result.stderr
    trials = [line.split() for line in (tmp_path / "trials.txt").read_text().splitlines()]
    assert len({process for process, _ in trials}) == 3
    assert trials[2] == trials[3]  # One process, and no more process groups than before.
    assert not {"0", "1"} & {run.name for run in (tmp_path / "run" / "search" / "trials").iterdir()}
