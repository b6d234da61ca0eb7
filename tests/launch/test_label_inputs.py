"""`model.label_inputs`. What it must not show is in test_leaks.py."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from launch.inference.job import infer
from launch.training.job import train
from tests.graphs import build, write
from tests.jobs import config, losses, metrics, weights

BASICS = ["device=cpu", "model.name=unimp", "model.hidden=8", "model.layers=1", "train.lr=0.1", "model.dropout=0"]
BASICS += ["model.input_dropout=0"]
NODES = 240


def write_cliques(folder, kind="class", is_labelled=True):
    """Twelve nodes make a clique and share their label, of which their features tell nothing."""
    ids = np.arange(NODES)
    classes = ids // 12 % 2
    nodes = {
        "id": ids,
        "feat": np.full((NODES, 4), 0.5).tolist(),
        "split": np.resize(["train"] * 4 + ["val", "test"], NODES),
    }
    if is_labelled:
        nodes["label"] = classes if kind == "class" else np.stack([classes, 1 - classes, classes], 1).tolist()
    src, dst = np.nonzero(np.triu(ids[:, None] // 12 == ids // 12, 1))
    write(folder / "tables", nodes=nodes, edges={"src": src, "dst": dst})
    return build(folder, 2)


@pytest.mark.parametrize("kind", ["class", "multi"])
def test_labels_are_learned_from_those_of_neighbours(tmp_path, ranks, kind):
    given = [*BASICS, f"store={write_cliques(tmp_path, kind)}", "train.max_steps=15", "task.metric=micro_f1"]
    given += ["model.name=sage", "train.lr=0.05"]
    for share in (0, 0.5):
        train(config(*given, f"model.label_inputs={share}", f"run={tmp_path / str(share)}"), ranks)
    assert metrics(tmp_path / "0")["test"]["micro_f1"] < 0.7 < 0.99 < metrics(tmp_path / "0.5")["test"]["micro_f1"]


def test_a_run_resumes_with_the_same_masks_and_embeds_a_store_without_labels(tmp_path, ranks, caplog):
    given = [*BASICS, f"store={write_cliques(tmp_path)}"]
    for run, steps in (("whole", 4), ("halves", 2), ("halves", 4)):
        train(config(*given, f"train.max_steps={steps}", f"run={tmp_path / run}"), ranks)
    assert losses(tmp_path / "halves") == losses(tmp_path / "whole")
    unlabelled = write_cliques(tmp_path / "new", is_labelled=False)
    infer(config(f"run={tmp_path / 'whole'}", f"store={unlabelled}", "device=cpu"), ranks)
    embeddings = np.array(pq.read_table(tmp_path / "whole" / "embeddings" / "node")["embedding"].to_pylist())
    assert "it is shown none" in caplog.text and np.ptp(embeddings, axis=0).max() < 1e-5


def test_another_task_starts_from_the_weights_and_takes_no_labels(tmp_path, ranks):
    given = [*BASICS, f"store={write_cliques(tmp_path)}", "train.max_steps=1", "model.label_inputs=0.5"]
    train(config(*given, f"run={tmp_path / 'nodes'}"), ranks)
    links = [*given, "task.name=link_prediction", "task.candidates=5", f"run={tmp_path / 'links'}"]
    train(config(*links, f"train.init={tmp_path / 'nodes'}"), ranks)
    infer(config(*links), ranks)
    assert "label_embedding.weight" in weights(tmp_path / "nodes").keys() - weights(tmp_path / "links").keys()
