"""The commands work in a folder whose own files are named like our packages."""

import json

import pytest

from tests.jobs import UGNN, embeddings, finish, on_one_host, start

PLUGIN = """
import unified
from my_constants import POWER


@unified.filling("propagation", "damped")
class Damped(unified.Local):
    fixed = linear = True

    def weigh(self, link, values):
        return unified.Weights(edge=link.edges.weights(), dst=(1 + link.edges.counts) ** -POWER)
"""


@pytest.fixture
def folder(tmp_path, store):
    """The plugin is `sampling.py`, and imports a file beside it."""
    for name in ("launch", "partition", "unified"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")
    (tmp_path / "sampling.py").write_text(PLUGIN)
    (tmp_path / "my_constants.py").write_text("POWER = 0.5")
    model = {"name": "sage", "layer": {"propagation": "damped"}}
    settings = {"plugins": ["sampling"], "store": str(store), "run": "run", "model": model, "train": {"epochs": 1}}
    (tmp_path / "ugnn.yaml").write_text(json.dumps(settings))
    return tmp_path


@pytest.mark.slow
def test_two_ranks_train_and_infer(folder):
    for command in (["train", "config=ugnn.yaml"], ["infer", "run=run"]):
        finish(start(on_one_host(2, "--no-python", "ugnn", *command), cwd=folder))
    assert embeddings(folder / "run" / "embeddings").num_rows == 1500


@pytest.mark.slow
def test_the_workers_of_a_search_start(folder):
    ablation = ["search.mode=ablation", "search.seeds=2", "search.changes={ego: [none]}", "search.workers=2"]
    (result,) = finish(start([*UGNN, "search", "config=ugnn.yaml", *ablation, "format=json"], cwd=folder))
    assert "ego" in result.stdout
