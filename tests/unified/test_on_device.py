"""On the stand-in GPU, layers give the CPU's results, never wait, and sum in a fixed order."""

import json
import sys
from contextlib import contextmanager

import pytest
import torch

from tests.architectures import NAMES, takes_blocks
from tests.jobs import finish, start
from tests.unified.on_stand_in import VARIANTS, count_pass
from unified import ops

pytest.importorskip("triton")

COMMON = ["sage", "gcn", "gat", "rgcn", "hgt", "nodeformer", "sage_pool", "feast", "pointnet", "magnet", *VARIANTS]
DENSE = [f"dense:{name}" for name in ("sage", "gat", "gatv2", "unimp", "sage_pool")]
BUNDLED = [f"bundle:{name}" for name in ("rgcn", "hgt", "compgcn", "hetsann", "regcn", "iehgcn", "tgat")]
ATOMIC = {"index_add", "index_add_", "scatter_add", "scatter_add_"}
WAITING = {
    "h2gcn",  # It lists the nodes at a distance of exactly two, whose number only the device knows.
    "sage_lstm",  # Each step of its LSTM takes the nodes that have neighbours left, which the device must count.
    "hetgnn",  # Likewise.
}


def count_passes(backend, names):
    (result,) = finish(start([sys.executable, "-m", "tests.unified.on_stand_in", backend, *names]))
    return json.loads(result.stdout)


def assert_no_waits_or_atomics(counts):
    assert {name: counted["waits"] for name, counted in counts.items() if counted["waits"]} == {}
    assert [name for name, counted in counts.items() if ATOMIC & set(counted["launches"])] == []


def test_common_layers_never_wait_and_give_no_edge_a_row():
    counts = count_passes("auto", [*COMMON, *DENSE, *BUNDLED])
    assert_no_waits_or_atomics(counts)
    for name in DENSE:  # A row for each edge would take 4,000 x 64 x 2 bytes.
        assert 200 * 64 * 2 <= counts[name]["largest_tensor"] < 4000 * 64, name


@pytest.mark.exhaustive
@pytest.mark.architecture
@pytest.mark.parametrize("backend", ["triton", "sparse"])
def test_no_layer_that_takes_blocks_waits(backend):
    names = [name for name in NAMES if name not in WAITING and takes_blocks(name)]
    assert_no_waits_or_atomics(count_passes(backend, names))


@contextmanager
def refusing_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("name", COMMON)
def test_on_a_real_gpu_common_layers_give_the_cpus_results_and_never_wait(name):
    device = torch.device("cuda", 0)
    ops.choose_kernels(device)  # As a job does before its first step.
    count_pass(name, "auto", device, refusing_waits)
