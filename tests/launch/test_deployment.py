"""The files of docker/, and the Slurm script: checked, and their commands run on loopback."""

import json
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from tests import jobs
from tests.jobs import ROOT, config, losses

DOCKER = ROOT / "docker"
SMALL = ["train.max_steps=3", "device=cpu"]


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def kubernetes():
    return {found["kind"]: found for found in yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text())}


def run_hosts(commands, folder):
    logs = [result.stderr for result in jobs.finish(*(jobs.start(command, cwd=folder) for command in commands))]
    assert "hosts: 2" in "".join(logs)


def test_the_scripts_pass_shellcheck():
    subprocess.run([program("shellcheck"), *(ROOT / "launch").glob("*.sh"), ROOT / ".ci" / "run"], check=True)


@pytest.mark.parametrize("image", ["cpu", "cuda"])
def test_a_dockerfile_passes_its_linter(image):
    subprocess.run([program("dockerfile-utils"), "lint", DOCKER / f"Dockerfile.{image}"], check=True)


def test_compose_reads_its_file():
    command = [program("docker-compose"), "-f", DOCKER / "compose.yaml", "config", "--format=json"]
    services = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["services"]
    assert services["host0"]["command"] == services["host1"]["command"] and "--nnodes=2" in services["host0"]["command"]


def test_the_manifest_fits_the_schemas_of_kubernetes(tmp_path):
    found = kubernetes()
    for resource in found.values():
        kubernetes_validate.validate(resource, kubernetes_validate.utils.latest_version(), strict=True)
    job = found["Job"]["spec"]
    assert f"--nnodes={job['completions']}" in job["template"]["spec"]["containers"][0]["command"]
    assert job["parallelism"] == job["completions"]
    (tmp_path / "c.yaml").write_text(found["ConfigMap"]["data"]["ugnn.yaml"])
    assert config(f"config={tmp_path / 'c.yaml'}").run


@pytest.mark.exhaustive
def test_the_commands_of_the_compose_file_train(tmp_path):
    services, port = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"], jobs.free_port()
    for _ in range(2):  # The volume outlives the containers.
        jobs.finish(jobs.start(services["prepare"]["command"], cwd=tmp_path))
    commands = [services[host]["command"].replace("host0:29400", f"127.0.0.1:{port}") for host in ("host0", "host1")]
    run_hosts([[*command.split(), *SMALL] for command in commands], tmp_path)
    assert len(losses(tmp_path / "build" / "demo" / "sage")) == 3


@pytest.mark.exhaustive
def test_the_command_of_the_manifest_trains(store, tmp_path):
    found = kubernetes()
    (tmp_path / "ugnn.yaml").write_text(found["ConfigMap"]["data"]["ugnn.yaml"])
    command = " ".join(found["Job"]["spec"]["template"]["spec"]["containers"][0]["command"])
    here = {"nnodes=4": "nnodes=2", "=gpu": "=1", "ugnn-0.ugnn": "127.0.0.1", "29400": str(jobs.free_port())}
    for there, own in (here | {"/etc/ugnn/": ""}).items():
        command = command.replace(there, own)
    given = [*SMALL, f"store={store}", "run=run"]
    run_hosts([[*command.replace("$(INDEX)", index).split(), *given] for index in "01"], tmp_path)
    assert len(losses(tmp_path / "run")) == 3


SRUN = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift; done
"$@" & other=$!
"$@" && wait $other
"""


@pytest.mark.slow
def test_the_slurm_script_trains_under_a_mock_srun(store, tmp_path):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    env = {"SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "1"}
    env |= {"PATH": f"{tmp_path}:{jobs.environment()['PATH']}", "RENDEZVOUS": f"127.0.0.1:{jobs.free_port()}"}
    script = [ROOT / "launch" / "slurm.sh", "train", *SMALL, f"store={store}", "run=a run; $HOME"]
    assert "hosts: 2" in jobs.finish(jobs.start(script, cwd=tmp_path, **env))[0].stderr
    assert len(losses(tmp_path / "a run; $HOME")) == 3
