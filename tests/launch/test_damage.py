"""One flipped bit in anything that a job reads is refused by the name of its file."""

import importlib
import re
import shutil
import zlib
from contextlib import suppress

import fsspec
import pytest
import safetensors.torch
import torch

from launch.api import Job
from launch.cli.commands import run_alone
from launch.inference.job import infer
from launch.runs.checkpoint import Checkpoint, Meta, Target
from launch.tools import TOOLS
from launch.training.job import train
from partition.errors import DataError
from partition.store.reader import Store
from sampling.distributed.ranks import JobError
from tests import jobs
from tests.jobs import config, last_checkpoint

QUICK = ["device=cpu", "model.hidden=4", "train.max_steps=2"]


def flip_bit(file, position):
    content = bytearray(file.read_bytes())
    content[position] ^= 1
    file.write_bytes(content)


def test_every_bit_of_a_checkpoint_is_checked():
    meta = Meta(settings={"seed": 0}, store="abc", features={"node": None}, relations={}, target=Target(kind="link"))
    weight = torch.arange(6.0).reshape(2, 3)
    content = Checkpoint(meta, {"model": {"weight": weight}}).encode()
    assert Checkpoint.decode(content, "best").meta == meta
    assert torch.equal(safetensors.torch.load(content)["model/weight"], weight)
    for bit in range(8 * len(content)):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(DataError, match="best is truncated or damaged"):
            Checkpoint.decode(bytes(damaged), "best")


def test_a_flipped_bit_in_learnable_embeddings_is_refused(stores, ranks, tmp_path):
    given = [*QUICK, f"store={stores('bare')}", f"run={tmp_path}", "task.name=link_prediction"]
    train(config(*given), ranks)
    for file in (tmp_path / "learnable").iterdir():
        flip_bit(file, file.stat().st_size // 2)
    name = last_checkpoint(tmp_path).meta.learnable["model"]["node"][0]
    with pytest.raises(JobError, match=f"{name} is truncated or damaged"):
        train(config(*given), ranks)
    with pytest.raises(JobError, match=r"learnable/.*\.arrow is truncated or damaged"):
        infer(config(f"run={tmp_path}"), ranks)


@pytest.fixture(scope="module")
def trained(store, ranks, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained")
    train(config(*QUICK, f"store={store}", f"run={run}"), ranks)
    return run


@pytest.fixture
def damaged(store, tmp_path):
    """A copy of the store with one bit of its features flipped."""
    copy = shutil.copytree(store, tmp_path / "store")
    file = next(copy.glob("part-00002/nodes-0.*"))
    flip_bit(file, file.stat().st_size // 2)
    return copy


DAMAGED_PART = r"part-00002/nodes-0\.\w+\.arrow is damaged"


@pytest.mark.parametrize("command", ["train", "infer", "Job", "search", "profile", "diagnose", "explain"])
def test_every_job_refuses_a_damaged_part_and_writes_nothing(damaged, trained, ranks, tmp_path, command):
    run = tmp_path / "run"
    if command in ("infer", "diagnose"):
        shutil.copytree(trained, run)
    before = sorted(run.rglob("*"))
    given = [f"store={damaged}", f"run={run}", *QUICK]
    with pytest.raises(JobError, match=DAMAGED_PART):
        if command == "Job":
            Job(*given, ranks=ranks).loader()
        else:
            module = {"train": "training.job", "infer": "inference.job", **TOOLS}[command]
            getattr(importlib.import_module(f"launch.{module}"), command)(config(*given), ranks)
    assert sorted(run.rglob("*")) == before


@pytest.mark.slow
def test_one_hosts_damaged_copy_stops_every_host_before_any_write(store, damaged, tmp_path):
    hosts = [(2, ["launch/train.py", *QUICK, f"store={copy}", f"run={tmp_path / 'run'}"]) for copy in (store, damaged)]
    for result in jobs.finish(*jobs.start_hosts(*hosts), ok=False):
        assert len(re.findall(DAMAGED_PART, result.stderr)) == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_run_that_rank_0_cannot_see_is_not_begun_anew(store, trained, tmp_path):
    hosts = [(1, ["launch/train.py", *QUICK, f"store={store}", f"run={run}"]) for run in (tmp_path / "run", trained)]
    for result in jobs.finish(*jobs.start_hosts(*hosts), ok=False):
        assert "is on the host of rank 1" in result.stderr


def test_the_workers_of_a_host_check_each_file_once(store, monkeypatch):
    read = []
    monkeypatch.setattr(
        "partition.store.reader.compute_crc32", lambda file: read.append(file.path) or zlib.crc32(file.read())
    )
    for worker in range(3):
        Store(store).prepare([1, 2], worker=worker, workers=3)
    assert sorted(read) == sorted(map(str, store.glob("part-0000[12]/*")))


def test_a_saved_config_does_not_switch_the_check_off(damaged, ranks, tmp_path):
    run = tmp_path / "run"
    train(config(*QUICK, f"store={damaged}", f"run={run}", "verify=false"), ranks)
    with (run / "config.yaml").open("a") as saved:
        saved.write("verify: false\n")  # As the first release saved it.
    for given in (f"run={run}", f"config={run / 'config.yaml'}"):
        for job in (train, infer):
            with pytest.raises(JobError, match=DAMAGED_PART):
                job(config(given), ranks)


@pytest.mark.parametrize("command", ["init", "generate", "models", "designs", "explain"])
def test_verify_is_refused_where_there_is_nothing_to_check(command, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_alone(command, ["verify=true", f"out={tmp_path / 'out.yaml'}"])
    assert "no store's parts to verify" in capsys.readouterr().err


def test_a_damaged_copy_in_the_cache_is_fetched_again(store, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(str(store), url, recursive=True)
    Store(url).map([1])
    (copy,) = tmp_path.rglob("nodes-0.arrow")
    flip_bit(copy, copy.stat().st_size // 2)
    Store(url).map([1])
    assert copy.read_bytes() == next(store.glob("part-00001/nodes-0.*")).read_bytes()


def test_no_flipped_bit_of_a_manifest_changes_what_a_store_means(store, tmp_path):
    content, expected = (store / "_manifest.json").read_bytes(), Store(store).manifest
    for position in range(len(content)):
        (tmp_path / "_manifest.json").write_bytes(content)
        flip_bit(tmp_path / "_manifest.json", position)
        with suppress(DataError):
            assert Store(tmp_path).manifest == expected
