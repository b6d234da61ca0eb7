"""A run goes on with the model that it began with, though the catalogue has since given its name to another."""

import pytest

from launch.inference.job import infer
from launch.training.job import train
from sampling.distributed.ranks import JobError
from tests.jobs import config, embeddings, losses, weights
from unified import ZOO
from unified.zoo.entry import entry

BEFORE = entry("spatial", "moving", "", propagation="mean", ego="linear", training={"lr": 0.02})
AFTER = {
    "other slots": entry("spatial", "moving", "", propagation="symmetric", defaults={"hidden": 32, "skip": True}),
    "stages": entry(
        "spatial",
        "moving",
        "",
        stages=[{"layer": {"propagation": "symmetric"}, "layers": None}, {"layer": {"propagation": "kernelized"}}],
        defaults={"norm": "layer", "jumping": "concat"},
        training={"lr": 0.001, "weight_decay": 0.1, "clip": 0.5},
    ),
}


@pytest.mark.parametrize("given", [[], ["model.layer.update=mlp"]], ids=["a name", "a name and a slot"])
@pytest.mark.parametrize("change", AFTER)
def test_a_run_resumes_and_infers_as_if_its_entry_had_not_changed(store, ranks, tmp_path, monkeypatch, change, given):
    def arguments(run):
        return f"store={store}", f"run={tmp_path / run}", "model.name=moving", *given, "device=cpu"

    monkeypatch.setitem(ZOO, "moving", BEFORE)
    for run, steps in {"straight": 4, "same command": 2, "run alone": 2}.items():
        train(config(*arguments(run), f"train.max_steps={steps}"), ranks)
    infer(config(*arguments("straight")), ranks)
    monkeypatch.setitem(ZOO, "moving", AFTER[change])
    train(config(*arguments("same command"), "train.max_steps=4"), ranks)
    train(config(f"run={tmp_path / 'run alone'}", "train.max_steps=4"), ranks)
    for run in ("same command", "run alone"):
        infer(config(*arguments(run)), ranks)
        assert losses(tmp_path / run) == losses(tmp_path / "straight")
        assert embeddings(tmp_path / run / "embeddings").equals(embeddings(tmp_path / "straight" / "embeddings"))
    with pytest.raises(JobError, match="contradicts"):
        train(config(*arguments("same command"), "model.layer.propagation=max", "train.max_steps=6"), ranks)
    train(config(*arguments("started from it"), f"train.init={tmp_path / 'straight'}", "train.max_steps=1"), ranks)
    assert weights(tmp_path / "started from it").keys() == weights(tmp_path / "straight").keys()


def test_an_architectures_rates_are_defaults_that_the_user_overrides(store, ranks, tmp_path, monkeypatch):
    monkeypatch.setitem(ZOO, "moving", BEFORE)
    runs = {"own": ["model.name=moving"], "same": ["model.name=sage", "train.lr=0.02"]}
    runs["other"] = ["model.name=moving", "train.lr=0.01"]
    for run, given in runs.items():
        train(config(f"store={store}", f"run={tmp_path / run}", "train.max_steps=3", *given), ranks)
    assert losses(tmp_path / "own") == losses(tmp_path / "same") != losses(tmp_path / "other")
