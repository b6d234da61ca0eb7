"""Every stage on file systems that have no more than an object store: whole objects, under flat keys."""

import io
import json
from typing import ClassVar

import fsspec
import pyarrow.parquet as pq
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launch.inference.job import infer
from launch.runs import logs
from launch.runs.folder import HISTORY
from launch.training.job import train
from partition.build import build_store
from partition.config import DataConfig, PartitionConfig
from partition.files.location import Location
from tests.jobs import config, embeddings, history, losses


class Upload(io.BytesIO):
    def __init__(self, bucket, key):
        super().__init__()
        self.bucket, self.key = bucket, key

    def close(self):
        if not self.closed:
            self.bucket.objects[self.key] = self.getvalue()
            self.bucket.uploads.append(len(self.getvalue()))
        super().close()


class Strict(fsspec.AbstractFileSystem):
    """It refuses to append and to rename, as Azure's does, and cannot even copy."""

    protocol = "strict"
    objects: ClassVar[dict[str, bytes]] = {}
    uploads: ClassVar[list[int]] = []

    def info(self, path, **_):
        if path in self.objects:
            return {"name": path, "size": len(self.objects[path]), "type": "file"}
        if any(key.startswith(f"{path}/") for key in list(self.objects)):
            return {"name": path, "size": 0, "type": "directory"}
        raise FileNotFoundError(path)

    def ls(self, path, detail=True, **_):
        self.info(path)
        below = [key.removeprefix(f"{path}/") for key in self.objects if key.startswith(f"{path}/")]
        names = sorted({f"{path}/{key.partition('/')[0]}" for key in below})
        return list(map(self.info, names)) if detail else names

    def _open(self, path, mode="rb", **_):
        if mode == "rb":
            file = io.BytesIO(self.objects[self.info(path)["name"]])
            file.size = len(file.getvalue())
            return file
        if mode != "wb":
            raise NotImplementedError(mode)
        return Upload(self, path)

    def rm_file(self, path):
        del self.objects[self.info(path)["name"]]

    def mv(self, *_, **__):
        raise PermissionError("there is no rename")


class Overwriting(Strict):
    """It takes an append for an overwrite, as Google's does."""

    protocol = "overwriting"

    def _open(self, path, mode="rb", **_):
        return super()._open(path, mode.replace("a", "w"))

    def cp_file(self, source, target, **_):
        self.objects[target] = self.objects[source]


@pytest.fixture(params=[Strict, Overwriting])
def bucket(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    fsspec.register_implementation(request.param.protocol, request.param)
    Strict.objects.clear()
    Strict.uploads.clear()
    return f"{request.param.protocol}://bucket"


def download(prefix, folder):
    for key, content in Strict.objects.items():
        if key.startswith(f"bucket/{prefix}/"):
            file = folder / key.removeprefix(f"bucket/{prefix}/")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
    return folder


@pytest.mark.parametrize("rewrite_bytes", [100, 1 << 20])
def test_partition_train_resume_and_infer(bucket, tables, ranks, tmp_path, monkeypatch, rewrite_bytes):
    monkeypatch.setattr(logs, "_REWRITE_BYTES", rewrite_bytes)
    edges = {"edge": {"path": str(tables / "edges.parquet")}}  # With no features, the run has learnable embeddings.
    build_store(DataConfig(edges=edges), PartitionConfig(parts=2, method="hash"), f"{bucket}/store")
    given = [f"store={bucket}/store", "device=cpu", "model.hidden=4", "task.name=link_prediction"]
    given += ["train.checkpoint_every=1", "task.negative_count=2"]
    for run, stops in ((f"{bucket}/run", [7, 12]), (tmp_path / "local", [12])):
        for steps in stops:
            train(config(*given, f"run={run}", f"train.max_steps={steps}"), ranks)
        infer(config(f"run={run}"), ranks)
    remote, local = download("run", tmp_path / "remote"), tmp_path / "local"
    assert losses(remote) == losses(local) and len(losses(local)) == 12
    assert history(remote, "validation") == history(local, "validation") != []
    assert embeddings(remote / "embeddings") == embeddings(local / "embeddings")
    assert pq.read_table(remote / "embeddings" / "node").num_rows > 1000
    events = EventAccumulator(str(remote / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(losses(local))
    assert {entry.name for entry in remote.iterdir()} == {entry.name for entry in local.iterdir()}


def test_a_long_log_costs_linearly_and_survives_a_kill(bucket, monkeypatch):
    monkeypatch.setattr(logs, "_REWRITE_BYTES", 200)
    root = Location.of(f"{bucket}/run")
    killed = logs.Logs(root, 0, tensorboard=True)
    for step in range(1, 1001):
        killed.add(HISTORY, {"step": step, "loss": 1 / step})
        killed.flush()
    assert sum(Strict.uploads) < 8 * sum(map(len, Strict.objects.values()))
    assert (root / HISTORY).read().count(b"\n") < 998
    logs.Logs(root, 998, tensorboard=False)
    assert [json.loads(line)["step"] for line in (root / HISTORY).read().splitlines()] == list(range(1, 999))
    assert not [key for key in Strict.objects if "pending" in key]
