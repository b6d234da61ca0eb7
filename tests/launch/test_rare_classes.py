"""Focal loss, recall at a precision, the Brier score, and probabilities that are calibrated on validation."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, log_loss

from launch.tasks import calibration
from launch.tasks.class_objectives import Classes, Flags
from launch.tasks.target import Target
from sampling.distributed.ranks import JobError
from tests.graphs import build, write
from tests.jobs import history, metrics
from tests.launch.outputs import inferred, predictions

NODES = 3000
QUICK = "model.name=sage model.hidden=16 model.dropout=0 train.batch_size=1000 train.epochs=25 train.lr=0.02"


def build_fraud(folder, flips_test=False):
    """One node in twelve is a fraud, with a known chance. Returns the store and the chances."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(NODES, 2))
    chances = 1 / (1 + np.exp(3.5 - 1.8 * features[:, 0]))
    split = np.array(["train", "val", "test"])[np.arange(NODES) % 3]
    labels = (rng.random(NODES) < chances) ^ (flips_test & (split == "test"))
    nodes = {"id": np.arange(NODES), "feat": features.tolist(), "label": labels.astype(int), "split": split}
    write(folder / "tables", nodes=nodes, edges={"src": [0, 1], "dst": [1, 2]})
    return build(folder, 2, "hash"), chances


@pytest.fixture(scope="module")
def fraud(tmp_path_factory):
    return build_fraud(tmp_path_factory.mktemp("fraud"))


def read_chances(run, split="test"):
    rows = predictions(run, split)
    return np.array(rows["id"]), np.array(rows["label"]), np.array(rows["probabilities"])[:, 1]


@pytest.mark.parametrize("loss", ["task.class_weights=balanced", "task.focal_gamma=3"])
def test_calibration_undoes_the_bias_of_a_loss_wherever_probabilities_are_given(fraud, fit, ranks, loss):
    store, truth = fraud
    run, raw_run = fit(store, f"{QUICK} {loss}"), fit(store, f"{QUICK} {loss} task.calibrate=false", "raw")
    (ids, labels, calibrated), (_, _, raw) = read_chances(run), read_chances(raw_run)
    assert np.abs(calibrated - truth[ids]).mean() < 0.035 and np.abs(raw - truth[ids]).mean() > 0.12
    scores, raw_scores = metrics(run), metrics(raw_run)
    assert scores["test"]["brier"] == pytest.approx(brier_score_loss(labels, calibrated), abs=1e-6)
    assert scores["test"]["loss"] == pytest.approx(log_loss(labels, calibrated), abs=1e-5)
    assert scores["test"]["average_precision"] == raw_scores["test"]["average_precision"]
    assert scores["baseline"]["test"]["brier"] == pytest.approx(labels.var(), abs=1e-3)
    written = inferred(run, ranks, id=ids)
    by_id = dict(zip(written["id"], np.array(written["probabilities"])[:, 1], strict=True))
    np.testing.assert_allclose([by_id[node] for node in ids], calibrated, atol=1e-5)
    decided = predictions(raw_run)["prediction"] if "weights" in loss else (calibrated > 0.5).tolist()
    assert predictions(run)["prediction"] == decided


def test_test_labels_and_a_resume_change_no_probability(fraud, fit, tmp_path):
    arguments = f"{QUICK} task.metric=brier task.focal_gamma=2 train.epochs=6"
    whole = fit(fraud[0], arguments)
    assert metrics(whole)["val"]["brier"] == pytest.approx(min(line["brier"] for line in history(whole, "validation")))
    flipped, _ = build_fraud(tmp_path, flips_test=True)
    fit(flipped, f"{arguments} train.epochs=3", "resumed")
    np.testing.assert_allclose(read_chances(fit(flipped, arguments, "resumed"))[2], read_chances(whole)[2], atol=1e-6)
    fit(fraud[0], f"{QUICK} train.init={whole} task.calibrate=false train.epochs=1", "uncalibrated")
    fit(fraud[0], f"{QUICK} train.init={tmp_path / 'uncalibrated'} train.epochs=1", "again")


def test_recall_at_a_precision_is_that_of_the_best_threshold(fraud, fit):
    run = fit(fraud[0], f"{QUICK} task.metric=recall@precision40")
    _, labels, chances = read_chances(run)
    recalls = [labels[chances >= cut].sum() / labels.sum() for cut in chances if labels[chances >= cut].mean() >= 0.4]
    assert 0.2 < metrics(run)["test"]["recall@precision40"] == pytest.approx(max(recalls))
    with pytest.raises(JobError, match="recall@precision90"):
        fit(fraud[0], "task.metric=recall@precision0.9", "other")


@pytest.mark.parametrize("gamma", [0.5, 2])
def test_focal_loss_is_its_papers_and_has_a_slope_everywhere(gamma):
    logits = torch.tensor([[0.3, -1.0], [2.0, 0.5], [-200.0, 200.0]], requires_grad=True)
    classes = torch.tensor([0, 1, 1])
    right = logits.softmax(1)[range(3), classes]
    objective = Classes(Target(kind="class", classes=[0, 1], width=2), "accuracy", {"1": 3}, gamma)
    losses = objective.terms(logits, classes)[0]
    torch.testing.assert_close(losses, -torch.tensor([1, 3, 3]) * (1 - right) ** gamma * right.log())
    flags = torch.tensor([[1, 0], [-1, 1], [0, 1]], dtype=torch.int8)
    right = torch.where(flags == 1, logits, -logits).sigmoid()
    flag_losses = Flags(Target(kind="multi", classes=[0, 1], width=2), "micro_f1", None, gamma).terms(logits, flags)[0]
    torch.testing.assert_close(flag_losses, (-((1 - right) ** gamma) * right.log() * (flags >= 0)).sum(1))
    (losses + flag_losses).sum().backward()
    assert logits.grad.isfinite().all()


def test_a_flag_is_calibrated_as_by_logistic_regression_and_a_perfect_score_stays_finite():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(20_000, 1))
    flags = (rng.random(logits.shape) < 1 / (1 + np.exp(2 - 3 * logits))).astype(float)
    flags[::7] = -1
    objective = Flags(Target(kind="multi", classes=[0], width=1), "brier", is_calibrated=True)
    objective.fit_calibration(torch.from_numpy(logits), torch.from_numpy(flags))
    known = flags[:, 0] >= 0
    reference = LogisticRegression(C=1e9, tol=1e-8).fit(logits[known], flags[known, 0])
    fitted = [float(objective.calibration.scale), float(objective.calibration.bias)]
    assert fitted == pytest.approx([reference.coef_.item(), reference.intercept_.item()], abs=0.01)
    objective.fit_calibration(torch.tensor([[-1.0], [1.0]] * 10).double(), torch.tensor([[0.0], [1.0]] * 10).double())
    assert 1 < objective.calibration.scale < 6


def test_the_sample_to_calibrate_on_is_bounded_and_the_same_in_any_batches(ranks, monkeypatch):
    monkeypatch.setattr(calibration, "_MOST_LOGITS", 4000)

    def draw(size):
        batches = np.array_split(np.arange(10_000), 10_000 // size)
        rows = ((batch, torch.from_numpy(batch)[:, None].expand(-1, 2), torch.from_numpy(batch)) for batch in batches)
        return calibration.gather_sample(rows, 10_000, 2, ranks.main)[1]

    assert 1800 < len(draw(100)) < 2200 and torch.equal(draw(100), draw(2500))
