"""Training straight from a mock S3 server on loopback, and to it."""

import json
import sys

import pytest

from launch.training.job import train
from tests import jobs
from tests.jobs import config, losses
from tests.launch.cases import BASICS, DRAWN


def upload(s3, store):
    for file in filter(lambda path: path.is_file(), store.rglob("*")):
        s3.upload_file(str(file), "graphs", f"store/{file.relative_to(store)}")
    return "s3://graphs/store"


@pytest.mark.exhaustive
def test_each_host_fetches_its_own_parts_and_the_run_resumes_from_s3(s3, stores, ranks, tmp_path):
    given = [*BASICS, DRAWN, "model.name=rgcn", "train.checkpoint_every=4"]
    remote = [*given, f"store={upload(s3, stores('typed'))}", "run=s3://graphs/run"]
    hosts = [(1, ["launch/train.py", *remote, "train.max_steps=7"])] * 2
    jobs.finish(*jobs.start_hosts(*hosts, env=lambda host: {"XDG_CACHE_HOME": str(tmp_path / f"host{host}")}))
    fetched = [sorted(folder.name[-1] for folder in (tmp_path / f"host{host}").glob("*/*/part-*")) for host in (0, 1)]
    assert fetched == [["0", "1"], ["2", "3"]]
    jobs.ugnn("train", *remote)
    train(config(*given, f"store={stores('typed')}", f"run={tmp_path / 'local'}"), ranks)
    lines = s3.get_object(Bucket="graphs", Key="run/history.jsonl")["Body"].read().splitlines()
    assert [json.loads(line)["loss"] for line in lines] == pytest.approx(losses(tmp_path / "local"), abs=1e-4)


FORKING = """
import multiprocessing, sys
from launch.api import Job
from partition.store.reader import Store

remote, local = (Job(f"store={url}", "train.batch_size=20").loader() for url in sys.argv[1:])

def content(loader, step):
    batch = loader.batch(step)
    return batch.inputs["node"].tolist(), batch.features["node"].tolist(), batch.blocks[0].edges.sources.tolist()

def in_worker(step):
    Store(sys.argv[1]).verify()
    return content(remote, step)

first = content(remote, 0)
with multiprocessing.get_context("fork").Pool(2) as workers:
    found = workers.map(in_worker, range(4))
print(found == [content(local, step) for step in range(4)] and found[0] == first != found[1])
"""


def test_a_remote_store_read_by_the_parent_and_then_by_workers(s3, store):
    (result,) = jobs.finish(jobs.start([sys.executable, "-c", FORKING, upload(s3, store), store]))
    assert result.stdout == "True\n"
