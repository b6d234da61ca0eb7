"""Stores, runs and outputs that were written by the release of each format, from tiny generated graphs."""

import shutil

import numpy as np
import pytest

from launch.inference.job import infer
from launch.runs.checkpoint import VERSION
from launch.training.job import train
from partition.store.reader import Store
from tests.jobs import ROOT, config, embeddings, history, losses

TRAINED_WITH = {
    1: "model.name=sign model.hidden=8 train.batch_size=2",
    2: "model.name=gcn model.hidden=4 train.batch_size=20 task.name=link_prediction task.negative_count=4",
    3: "model.name=gine model.hidden=4 train.batch_size=20",
}


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_released_run_embeds_as_it_did_and_goes_on(tmp_path, ranks, version):
    old = shutil.copytree(ROOT / "tests" / "released" / f"format-{version}", tmp_path / "old")
    Store(old / "store").verify()
    given = [f"store={old / 'store'}", f"run={old / 'run'}", "device=cpu"]
    infer(config(*given), ranks)
    now, then = (embeddings(folder / "embeddings").to_pydict() for folder in (old / "run", old))
    np.testing.assert_allclose(now["embedding"], then.pop("embedding"), atol=1e-5, rtol=1.3e-6)
    assert {name: now[name] for name in then} == then
    train(config(*given, *TRAINED_WITH[version].split(), "model.dropout=0", "train.max_steps=12"), ranks)
    assert losses(old / "run") == pytest.approx([line["loss"] for line in history(old, "twelve_steps")], abs=1e-5)
