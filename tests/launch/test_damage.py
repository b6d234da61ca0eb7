"""One flipped bit in anything that a job reads is refused by the name of its file."""

import pytest
import safetensors.torch
import torch

from launch.checkpoint import Checkpoint, Meta, Target
from launch.inference.job import infer
from launch.training.job import train
from partition.errors import DataError
from sampling.ranks import JobError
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
