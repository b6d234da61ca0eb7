"""Scoring and predicting stay inside `infer.memory`, and their results do not depend on it."""

import json
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

from launch.tasks.curves import RankedScores
from sampling.examples.schedules import PiecewiseSchedule
from tests import jobs
from tests.graphs import build, write
from tests.launch.cases import CASES, arguments
from tests.launch.test_ranks import assert_same_run, on_one_rank

MEASURED_JOBS = """
import json, resource, sys
from launch.api import Job

def run(store, folder):
    job = Job(f"store={store}", f"run={folder}", *sys.argv[4:])
    job.train()
    job.infer()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

print(json.dumps([run(store, f"{sys.argv[3]}/{number}") for number, store in enumerate(sys.argv[1:3])]))
"""
IN_SMALL_PIECES = """
import runpy, launch.tasks.budget
launch.tasks.budget._LEAST_SHARE = 1
runpy.run_module("tests.launch.many_jobs", run_name="__main__")
"""


def score_by_sklearn(metric, flags, scores):
    if metric == "recall@precision60":
        precision, recall, _ = metrics.precision_recall_curve(flags, scores)
        return recall[precision >= 0.6].max()
    return getattr(metrics, f"{metric}_score")(flags, scores)


@pytest.mark.parametrize("metric", ["roc_auc", "average_precision", "recall@precision60"])
@pytest.mark.parametrize("memory", [1, 20_000, 10**8])
def test_areas_from_merged_runs_are_those_of_sklearn(ranks, metric, memory):
    rng = np.random.default_rng(0)
    flags = rng.choice([-1, 0, 1], (150, 4), p=[0.1, 0.6, 0.3])
    flags[:, 2] = 0  # A column without positives does not count.
    scores = (rng.normal(size=flags.shape) + flags).astype(np.float32)
    scores[:, 1] = scores[:, 1].round()  # It has ties, and both signs of zero.
    ranked = RankedScores(memory)
    for batch in np.array_split(np.stack([flags, scores], 1).astype(np.float32), 7):
        ranked.add(batch)
    known = flags >= 0
    expected = [score_by_sklearn(metric, flags[known[:, c], c], scores[known[:, c], c]) for c in (0, 1, 3)]
    assert ranked.compute_mean_area(metric, ranks.main) == pytest.approx(np.mean(expected), abs=1e-12)


@pytest.mark.parametrize(
    ("store", "keys"),
    [
        ("plain", "task.metric=brier"),
        ("plain", "task.name=edge_classification task.decoder=distmult task.metric=roc_auc"),
        ("bare", "task.name=link_prediction"),
    ],
)
def test_pieces_give_the_same_scores_and_the_same_rows_in_order(stores, fit, monkeypatch, store, keys):
    keys += " train.max_steps=2 model.hidden=2"
    monkeypatch.setattr("launch.training.loaders._EXAMPLES_PLANNED_AT_ONCE", 100)
    whole = fit(stores(store), keys, "whole")
    monkeypatch.setattr("launch.tasks.budget._LEAST_SHARE", 1)
    monkeypatch.setattr("launch.tasks.budget._OUTPUTS_AT_ONCE", 60)
    sizes = []
    choose = PiecewiseSchedule.choose
    monkeypatch.setattr(PiecewiseSchedule, "choose", lambda *given: sizes.append(given[0].piece_size) or choose(*given))
    pieces = fit(stores(store), f"{keys} infer.memory=20kB", "pieces")
    assert 1 < max(sizes) < 100
    expected, found = jobs.metrics(whole), jobs.metrics(pieces)
    for split in ("val", "test"):
        assert found[split] == pytest.approx(expected[split], abs=1e-5)
        assert found["baseline"][split] == pytest.approx(expected["baseline"][split], abs=1e-6)
        ours, theirs = (pq.read_table(run / "predictions" / f"{split}.parquet") for run in (pieces, whole))
        exact = [name for name in ours.column_names if name in ("id", "src", "dst", "label", "src_rank", "dst_rank")]
        assert ours.schema == theirs.schema and ours.select(exact).equals(theirs.select(exact))
        if "probabilities" in ours.column_names:
            np.testing.assert_allclose(*(table["probabilities"].to_pylist() for table in (ours, theirs)), atol=1e-4)


@pytest.mark.exhaustive
def test_two_hosts_that_score_in_pieces_equal_one_rank(stores, ranks, tmp_path):
    names = ["focal", "links", "links-lightgcn"]

    def list_arguments(folder):
        return [[*arguments(name, stores(CASES[name][0]), folder), "train.max_steps=2"] for name in names]

    for listed in list_arguments(tmp_path / "one"):
        on_one_rank(ranks, listed)
    keys = ["infer.memory=60kB", "sampler.placement=sharded"]
    command = ["-c", IN_SMALL_PIECES, json.dumps(list_arguments(tmp_path / "two")), *keys]
    jobs.finish(*jobs.start_ranks_on_hosts((0, command), (1, command)))
    for name in names:
        assert_same_run(tmp_path / "two" / name, tmp_path / "one" / name)


def build_classes(folder, num_nodes, num_classes):
    rng = np.random.default_rng(0)
    labels = rng.permutation(num_nodes) % num_classes
    nodes = {
        "id": np.arange(num_nodes),
        "feat": rng.normal(size=(num_nodes, 4)).tolist(),
        "label": [f"c{label}" for label in labels],
        "split": rng.choice(["train", "val", "test"], num_nodes, p=[0.1, 0.05, 0.85]),
    }
    src, dst = rng.integers(num_nodes, size=(2, num_nodes))
    write(folder / "tables", nodes=nodes, edges={"src": src, "dst": dst})
    return build(folder, 1)


@pytest.mark.slow
def test_many_classes_are_scored_and_predicted_inside_the_budget(tmp_path):
    """One copy of the logits has 96 MB. The job with three classes takes all that does not follow the classes."""
    few, many = (build_classes(tmp_path / str(count), 8000, count) for count in (3, 3000))
    keys = "device=cpu model.hidden=8 train.max_steps=1 train.batch_size=16 task.calibrate=true infer.memory=40MB"
    command = [sys.executable, "-c", MEASURED_JOBS, few, many, tmp_path / "runs", *keys.split()]
    before, after = json.loads(jobs.finish(jobs.start(command))[0].stdout)
    assert after - before < 90e6
    run = tmp_path / "runs" / "1"
    scored = pq.read_table(run / "predictions" / "test.parquet", columns=["id", "label", "prediction"]).sort_by("id")
    inferred = pq.read_table(run / "embeddings" / "node", columns=["id", "prediction"]).sort_by("id")
    assert inferred["prediction"].take(scored["id"]).equals(scored["prediction"])
    accuracy = metrics.accuracy_score(scored["label"].to_pylist(), scored["prediction"].to_pylist())
    assert jobs.metrics(run)["test"]["accuracy"] == pytest.approx(accuracy)
