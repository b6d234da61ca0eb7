"""The reference graph built by one host of one core, and by two: `python -m benchmarks.partition_hosts`.

The hosts are network namespaces, each pinned to a core and with scratch files of its own. They share the disk of the
tables and the store. Both sides are timed as whole commands, torchrun's start included. Two separate builds at once
show the most that two cores of one machine allow. It takes `key=value` overrides of the reference config, and removes
what it writes but for the tables.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import mean, median
from typing import Any

from benchmarks.measure import UGNN, free_port
from benchmarks.workload import REFERENCE
from launch import console
from launch.config import Config
from launch.config.settings import read_arguments
from partition.generate import GraphShape, generate
from tests.namespaces import Host, two_hosts

ROUNDS = 3
_INTERVAL = 0.1
_WARM_UP = GraphShape(nodes=40_000, edges=4_500_000)  # Large enough to need every kernel.


def _count_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(os.path.join(parent, name)).st_size
    return total


def time_build(hosts: list[Host], keys: list[str], parent: Path, first_core: int = 0) -> dict[str, Any]:
    """Builds a store with one rank on each host. Returns its summary, the time, and the most scratch on any host."""
    cores = sorted(os.sched_getaffinity(0))[first_core:]
    options = [f"--nnodes={len(hosts)}", f"--master-addr={hosts[0].address}", f"--master-port={free_port()}"]
    os.sync()  # What the last build left to be written is not this one's cost.
    with tempfile.TemporaryDirectory(dir=parent) as name, tempfile.TemporaryFile("w+") as output:
        scratch_folders = [Path(name, f"scratch-{index}") for index in range(len(hosts))]
        start = time.perf_counter()
        agents = []
        for index, (host, scratch) in enumerate(zip(hosts, scratch_folders, strict=True)):
            torchrun = [sys.executable, "-m", "torch.distributed.run", *options, f"--node-rank={index}", "--no-python"]
            job = [*UGNN, "partition", *keys, f"store={name}/store", f"partition.scratch={scratch}", "format=json"]
            command = host.running("taskset", "--cpu-list", cores[index], *torchrun, *job)
            agents.append(subprocess.Popen(command, stdout=output))
        peak = 0
        while any(agent.poll() is None for agent in agents):
            peak = max(peak, *map(_count_bytes, scratch_folders))
            time.sleep(_INTERVAL)
        seconds = time.perf_counter() - start
        if any(agent.returncode for agent in agents):
            sys.exit("a build failed")
        output.seek(0)
        return json.load(output) | {"seconds": seconds, "scratch_gb": peak / 1e9}


def time_separate_builds(hosts: list[Host], keys: list[str], parent: Path) -> float:
    """Returns the mean time of builds that each host makes by itself, while the others make theirs."""
    with ThreadPoolExecutor(len(hosts)) as pool:
        builds = [pool.submit(time_build, [host], keys, parent, core) for core, host in enumerate(hosts)]
    return mean(build.result()["seconds"] for build in builds)


def compare(arguments: list[str]) -> None:
    keys = [f"config={REFERENCE}", *arguments]
    config = Config.of(read_arguments(keys))
    folder = Path(config.path("out")).parent / "-".join(map(str, [*config.shape.model_dump().values(), config.seed]))
    tables = folder / "tables"
    if not (tables / "edges.parquet").exists():
        generate(config.shape, str(tables), config.seed, overwrite=True)
    with two_hosts() as hosts:
        with tempfile.TemporaryDirectory(dir=folder) as small:
            generate(_WARM_UP, small)
            time_build(list(hosts), [*keys, f"data.dir={small}", "partition.method=streaming"], folder)
        keys.append(f"data.dir={tables}")
        rounds = []
        separate_seconds = []
        for _ in range(ROUNDS):
            rounds.append([time_build(list(hosts[:count]), keys, folder) for count in (1, 2)])
            separate_seconds.append(time_separate_builds(list(hosts), keys, folder))
    report: dict[str, Any] = {}
    for name, builds in zip(("one_host", "two_hosts"), zip(*rounds, strict=True), strict=True):
        report[name] = {
            "seconds": median(build["seconds"] for build in builds),
            "each_round": [build["seconds"] for build in builds],
            "scratch_gb": max(build["scratch_gb"] for build in builds),
            **{key: builds[0][key] for key in ("method", "edge_cut", "balance")},
        }
    one, two = report["one_host"], report["two_hosts"]
    report["speed_up"] = one["seconds"] / two["seconds"]
    report["separate_builds"] = {"seconds": median(separate_seconds), "each_round": separate_seconds}
    report["most_speed_up"] = 2 * one["seconds"] / median(separate_seconds)
    report["share_of_scratch"] = two["scratch_gb"] / one["scratch_gb"]
    report["same_store"] = len({build["fingerprint"] for builds in rounds for build in builds}) == 1
    console.report(report, config.format)


if __name__ == "__main__":
    compare(sys.argv[1:])
