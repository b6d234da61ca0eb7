"""Scoring and predicting stay inside `infer.memory`, and their results do not depend on it."""

import json
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sklearn import metrics

from launch.tasks import Target
from launch.tasks.class_objectives import Classes
from launch.tasks.cross_entropy import compute_cross_entropies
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
MEASURED_STAGES = """
import json, pathlib, sys, time
from benchmarks.stages import Stages

peaks = []
for folder in sys.argv[1:4]:
    stages = Stages(pathlib.Path(folder), sys.argv[4:], time.process_time)
    stages.partition()
    stages.train_and_infer()
    peaks.append({stage: cost.bytes for stage, cost in stages.costs.items()})
print(json.dumps(peaks))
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


def test_the_cross_entropy_of_many_classes_has_torchs_derivatives():
    logits = torch.randn(7, 300, dtype=torch.float64, requires_grad=True)
    labels = torch.randint(300, (7,))
    results = []
    for losses in (compute_cross_entropies(logits, labels), -logits.log_softmax(1)[range(7), labels]):
        (first,) = torch.autograd.grad(losses @ torch.arange(7.0).double(), logits, retain_graph=True)
        (recorded,) = torch.autograd.grad(losses.square().sum(), logits, create_graph=True)
        results.append([losses, first, *torch.autograd.grad(recorded.square().sum(), logits)])
    torch.testing.assert_close(*results)


def test_the_baseline_of_many_classes_is_that_of_its_rows():
    objective = Classes(Target(kind="class", classes=list(range(300)), width=300), "brier", "balanced", 2.0)
    labels = torch.randint(40, (500,), dtype=torch.int32) * 7
    summary = objective.summarize(labels[:400])
    objective.fit(summary, 400)
    outputs = objective.constant_outputs(summary).float()
    ours, by_row = objective.tally_constant(outputs, labels), objective.tally(outputs.repeat(500, 1), labels)
    torch.testing.assert_close([ours.loss, ours.sums], [by_row.loss, by_row.sums], rtol=1e-5, atol=1e-7)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_memory_of_ranking_does_not_follow_the_test_edges(tmp_path):
    """All nodes are candidates, so every edge is a known one. Keeping 24 bytes for each would add 10 MB."""
    rng = np.random.default_rng(0)
    folders = {count: tmp_path / str(count) for count in (2000, 70_000, 490_000)}  # The first warms the process.
    for count, folder in folders.items():
        relations, src, dst = np.unravel_index(rng.choice(50 * 120 * 120, count, replace=False), (50, 120, 120))
        splits = rng.choice(["train", "val", "test"], count, p=[0.19, 0.01, 0.8])
        edges = {"src": src, "dst": dst, "relation": np.char.add("r", relations.astype(str)), "split": splits}
        write(folder / "tables", edges=edges)
    keys = "model.hidden=4 model.layers=1 sampler.fanouts=[1] task.mirrors={} infer.memory=50MB threads=1"
    command = [sys.executable, "-c", MEASURED_STAGES, *folders.values(), *keys.split()]
    _, few, many = json.loads(jobs.finish(jobs.start(command))[0].stdout)
    assert many["set-up"] < 50e6 and many["scoring"] < min(50e6, few["scoring"] + 8e6)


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
    assert after - before < 40e6
    run = tmp_path / "runs" / "1"
    scored = pq.read_table(run / "predictions" / "test.parquet", columns=["id", "label", "prediction"]).sort_by("id")
    inferred = pq.read_table(run / "embeddings" / "node", columns=["id", "prediction"]).sort_by("id")
    assert inferred["prediction"].take(scored["id"]).equals(scored["prediction"])
    accuracy = metrics.accuracy_score(scored["label"].to_pylist(), scored["prediction"].to_pylist())
    assert jobs.metrics(run)["test"]["accuracy"] == pytest.approx(accuracy)
