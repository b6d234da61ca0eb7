"""The files of docker/, and the Slurm script: checked, and their commands run on loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import torch
import yaml
from torch.distributed.run import config_from_args, parse_args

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
    # The API server refuses these two with any other policy, which its schemas do not say.
    assert "backoffLimit" not in job and job["backoffLimitPerIndex"] > 0 and job["maxFailedIndexes"] == 0
    assert job["template"]["spec"]["restartPolicy"] == "Never"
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


def launch_config(script, folder, monkeypatch, **env):
    """Runs a script up to torchrun, and returns what torchrun's own parser makes of the arguments and variables."""
    mocks = {
        "torchrun": 'printf "%s\\n" "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT" "$@"',
        "nvidia-smi": "printf 'GPU 0: A100\\n  MIG 1g.5gb Device 0\\nGPU 1: A100\\nGPU 2: A100\\n'",
        # As Slurm does, it sets the variable anew for a step that has GPUs, and otherwise leaves it alone.
        "srun": 'shift 2; SLURM_GPUS_ON_NODE=${ASKED:-$SLURM_GPUS_ON_NODE} exec "$@"',
    }
    for name, code in mocks.items():
        (folder / name).write_text(f"#!/bin/sh\n{code}\n")
        (folder / name).chmod(0o755)
    env |= {"PATH": f"{folder}:{jobs.environment()['PATH']}", "RENDEZVOUS": "127.0.0.1:1", "NODES": "2"}
    output = subprocess.run([ROOT / "launch" / script, "train"], env=env, check=True, capture_output=True, text=True)
    seconds, *arguments = output.stdout.splitlines()
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", seconds)
    return config_from_args(parse_args(arguments))[0]


@pytest.mark.parametrize(("visible", "count"), [(None, 3), ("2,0", 2), ("", 1), ("-1", 1)])
def test_a_host_starts_a_rank_for_each_visible_gpu(tmp_path, monkeypatch, visible, count):
    program("ip")
    env = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    assert launch_config("nodes.sh", tmp_path, monkeypatch, **env).nproc_per_node == count


@pytest.mark.parametrize(("asked", "count"), [("4", 4), ("", 1)])
def test_slurm_starts_a_rank_for_each_gpu_that_was_asked_for(tmp_path, monkeypatch, asked, count):
    env = {"SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "1", "SLURM_GPUS_ON_NODE": "8"}
    found = launch_config("slurm.sh", tmp_path, monkeypatch, ASKED=asked, **env)
    assert found.nproc_per_node == count
    assert torch.__version__ < "2.13" or 30 < found.shutdown_timeout < 120


def test_torchrun_gives_ranks_nearly_all_of_a_containers_grace_period():
    pod = kubernetes()["Job"]["spec"]["template"]["spec"]
    variables = {entry["name"]: entry.get("value") for entry in pod["containers"][0]["env"]}
    assert 0 < pod["terminationGracePeriodSeconds"] - int(variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) <= 10
    host = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]["host0"]
    grace_seconds = 60 * int(host["stop_grace_period"].removesuffix("m"))
    assert 0 < grace_seconds - int(host["environment"]["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) <= 10


@pytest.mark.exhaustive
def test_after_the_images_script_a_job_compiles_no_kernel(tmp_path):
    cache = tmp_path / "kernels"
    env = {"NUMBA_CACHE_DIR": str(cache), "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    jobs.finish(jobs.start(["sh", ROOT / "launch" / "compile_kernels.sh"], **env))
    compiled = set(cache.rglob("*.nbc"))
    paths = f"store={tmp_path / 'store'}", f"run={tmp_path / 'run'}"
    jobs.ugnn("generate", f"out={tmp_path / 'tables'}", "nodes=5000", "features=100", **env)
    jobs.ugnn("partition", f"data.dir={tmp_path / 'tables'}", paths[0], **env)
    jobs.ugnn("train", *paths, *SMALL, **env)
    jobs.ugnn("infer", paths[1], "device=cpu", **env)
    assert compiled and [file.name for file in set(cache.rglob("*.nbc")) - compiled] == []
