"""The commands, as users type them."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest

from launch.training.job import train
from tests.graphs import snapshot
from tests.jobs import config, embeddings, metrics, torchrun, ugnn


@pytest.mark.slow
def test_without_dgl_every_command_works_and_says_so(tmp_path):
    # None in sys.modules is how Python itself marks a module as absent.
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['dgl'] = None\n")
    env = {"PYTHONPATH": str(tmp_path)}
    tables, store, run = tmp_path / "tables", tmp_path / "store [1]", tmp_path / "run"
    ugnn("generate", f"out={tables}", "nodes=3000", "edges=30000", "features=8", "classes=3", "seed=1", **env)
    ugnn("partition", f"data.dir={tables}", f"store={store}", "partition.parts=3", **env)
    summary = json.loads(ugnn("inspect", f"store={store}", "format=json", **env).stdout)
    assert (summary["nodes"], summary["edges"], summary["parts"]) == (3000, 60_000, 3) and 0 < summary["edge_cut"] < 0.2
    trained = torchrun(2, "launch/train.py", f"store={store}", f"run={run}", "train.epochs=60", "format=json", **env)
    embedded = torchrun(2, "launch/infer.py", f"run={run}", **env)
    for result in (trained, embedded):
        assert result.stderr.count("backend: native (DGL is not installed)") == 1
    assert json.loads(trained.stdout)["test"] == metrics(run)["test"] and metrics(run)["test"]["accuracy"] > 0.8
    assert embeddings(run / "embeddings")["id"].to_pylist() == list(range(3000))
    refused = ugnn("infer", f"run={run}", "backend=dgl", ok=False, **env)
    assert refused.stderr.startswith("error: backend=dgl, but DGL is not installed")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "partition data.dir={tables} store={store} overwrite=true partition.prats=2",
            "did you mean 'partition.parts'?",
        ),
        ("partition data.edges.e.path={tables}/no.csv store={store} overwrite=true", "there is no file at"),
        (
            "partition data.edges.e.path={tables}/edges.parquet data.edges.e.src=a store={store} overwrite=true",
            "no column 'a'",
        ),
        ("train store={store} run={run} trian.epochs=9", "did you mean 'train.epochs'?"),
        ("inspect store={truncated}", "is truncated"),
        ("train store={truncated} run={run} train.epochs=9", "is truncated"),
        ("infer store={truncated} run={run}", "is truncated"),
        ("trian", "unknown command"),
    ],
)
def test_a_mistake_gives_one_message_and_touches_nothing(tables, store, ranks, tmp_path, arguments, message):
    paths = {name: shutil.copytree(store, tmp_path / name) for name in ("store", "truncated")}
    file = next(paths["truncated"].glob("part-00001/nodes-0.*"))
    file.write_bytes(file.read_bytes()[:-100])
    train(config(f"store={paths['store']}", f"run={tmp_path / 'run'}", "train.epochs=1"), ranks)
    before = snapshot(tmp_path)
    result = ugnn(*(word.format(tables=tables, run=tmp_path / "run", **paths) for word in arguments.split()), ok=False)
    *log, error = result.stderr.splitlines()
    assert error.startswith("error: ") and message in error
    assert all(line.startswith("Ranks:") for line in log) and not result.stdout
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "shown", "hidden"),
    [
        ("--help", "  partition  build a store", "train.lr"),
        ("train --help", "  train.lr=0.01\n", "serve.port"),
        ("help serve", "  serve.port=8000\n", "train.lr"),
        ("partition store=x -h", "  partition.memory=4GB\n", "model.name"),
    ],
)
def test_help_lists_a_commands_keys_and_imports_nothing_heavy(arguments, shown, hidden):
    result = ugnn(*arguments.split(), PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert shown in result.stdout and hidden not in result.stdout
    assert "launch.cli.usage" in imported and not imported & {"torch", "numpy", "pydantic"}


def test_models_lists_over_200_names_in_seven_families():
    listed = {model["name"]: model for model in json.loads(ugnn("models", "format=json").stdout)}
    families = Counter(model["family"] for model in listed.values())
    assert len(listed) >= 200 and len(families) == 7 and min(families.values()) >= 15
    assert [listed[name]["family"] for name in ("gcn", "gat", "sgformer")] == ["spatial", "attention", "transformer"]
    assert sum(model["fidelity"] == "exact" for model in listed.values()) >= 170
    assert all((model["fidelity"] == "variant") == bool(model["lacks"]) for model in listed.values())


@pytest.mark.exhaustive
def test_cora_on_four_parts_and_two_ranks_reaches_80_5(real_data, tmp_path):
    arguments = ["config=configs/cora_gcn.yaml", f"data.dir={real_data / 'cora'}", f"store={tmp_path / 'store'}"]
    assert json.loads(ugnn("partition", *arguments, "format=json").stdout)["parts"] == 4
    for seed in range(5):
        torchrun(2, "launch/train.py", *arguments, f"seed={seed}", f"run={tmp_path / str(seed)}", "device=cpu")
    accuracies = [metrics(tmp_path / str(seed))["test"]["accuracy"] for seed in range(5)]
    print(f"Cora test accuracy: {accuracies}, mean {np.mean(accuracies):.4f}")
    assert np.mean(accuracies) >= 0.805
