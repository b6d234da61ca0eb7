"""launch/nodes.sh on hosts with networks of their own, one of which is cut off. The first has the mock S3 server."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from launch.training.job import train
from tests import jobs
from tests.jobs import ROOT, S3_KEYS, config, history, last_checkpoint, losses, metrics, running, steps_logged, wait_for
from tests.launch.cases import BASICS, DRAWN
from tests.namespaces import two_hosts

STEPS, TIMEOUT = 200, 20
GIVEN = [*BASICS, DRAWN, f"train.max_steps={STEPS}", "train.batch_size=2", "train.lr=1e-3", "train.checkpoint_every=7"]
S3 = """
import sys, s3fs
from moto.server import ThreadedMotoServer

ThreadedMotoServer(sys.argv[1], 9000, verbose=False).start()
files = s3fs.S3FileSystem(endpoint_url=f"http://{sys.argv[1]}:9000")
files.mkdir("graphs")
files.put(sys.argv[2], "graphs/store", recursive=True)
print("ready", flush=True)
sys.stdin.read()
"""


class Cluster:
    def __init__(self, hosts, folder):
        self.hosts, self.folder, self.run = hosts, folder, folder / "run"

    def start(self, **settings):
        first, agents = self.hosts[0].address, []
        env = {key: value for key, value in jobs.environment().items() if key != "GLOO_SOCKET_IFNAME"}
        env |= S3_KEYS | {"FSSPEC_S3_ENDPOINT_URL": f"http://{first}:9000", "RENDEZVOUS": first, "RANKS": "1"}
        env["RENDEZVOUS_CONF"] = "read_timeout=20,last_call_timeout=10,keep_alive_interval=3"
        for number, host in enumerate(self.hosts):
            given = [*GIVEN, "store=s3://graphs/store", f"run={self.run}", f"timeout={TIMEOUT}"]
            command = host.running(ROOT / "launch" / "nodes.sh", "train", *given)
            own = env | settings | {"XDG_CACHE_HOME": str(self.folder / f"cache{number}")}
            with (self.folder / f"log{number}").open("a") as log:
                agents.append(subprocess.Popen(command, cwd=self.folder, env=own, stdout=log, stderr=log))
        return running(*agents)

    def log(self, number):
        return (self.folder / f"log{number}").read_text()

    def cached(self, number):
        return sorted(int(part.name[5:]) for part in (self.folder / f"cache{number}").glob("ugnn/*/part-*"))

    def cut_in_mid_epoch(self, agents):
        wait_for(lambda: steps_logged(self.run) > 15, *agents)
        self.hosts[1].plug(False)
        assert "hosts: 2" in self.log(0) and not history(self.run, "validation")
        assert (self.cached(0), self.cached(1)) == ([0, 1], [2, 3])


@contextmanager
def cluster_with(store, folder):
    with two_hosts() as hosts:
        server = hosts[0].running(sys.executable, "-c", S3, hosts[0].address, store)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(server, env=os.environ | S3_KEYS, text=True, **pipes) as s3:
            assert s3.stdout.readline() == "ready\n"
            yield Cluster(hosts, folder)


@pytest.fixture
def cluster(store, ranks, tmp_path):
    with cluster_with(store, tmp_path) as cluster:
        train(config(*GIVEN, f"store={store}", f"run={tmp_path / 'unbroken'}"), ranks)
        yield cluster


def assert_as_unbroken(run):
    unbroken = run.with_name("unbroken")
    assert [line["step"] for line in history(run)] == list(range(1, STEPS + 1))
    assert losses(run) == pytest.approx(losses(unbroken), abs=1e-4)
    assert metrics(run)["test"] == pytest.approx(metrics(unbroken)["test"], abs=1e-4)
    torch.testing.assert_close(jobs.weights(run, "last"), jobs.weights(unbroken, "last"), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_job_that_loses_a_host_fails_within_its_timeout_and_resumes(cluster):
    with cluster.start(NODES="2", RESTARTS="0") as agents:
        cluster.cut_in_mid_epoch(agents)
        assert agents[0].wait(3 * TIMEOUT) != 0
        wait_for(lambda: "error: lost contact" in cluster.log(1), seconds=3 * TIMEOUT)
        cluster.hosts[1].plug(True)
        assert agents[1].wait(12 * TIMEOUT) != 0
    assert "error: lost contact" in cluster.log(0) and 0 < last_checkpoint(cluster.run).meta.standing.step < STEPS
    with cluster.start(NODES="2", RESTARTS="0") as agents:
        assert [agent.wait(12 * TIMEOUT) for agent in agents] == [0, 0], cluster.log(0)
    assert_as_unbroken(cluster.run)


@pytest.mark.exhaustive
def test_an_elastic_job_goes_on_without_the_lost_host(cluster):
    with cluster.start(NODES="1:2") as agents:
        cluster.cut_in_mid_epoch(agents)
        assert agents[0].wait(12 * TIMEOUT) == 0, cluster.log(0)
    assert "hosts: 1" in cluster.log(0).rpartition("hosts: 2")[2] and cluster.cached(0) == [0, 1, 2, 3]
    assert_as_unbroken(cluster.run)
