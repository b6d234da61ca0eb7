"""Exact inference on the stand-in GPU: the CPU's results, and what is copied and waited for on the way."""

import json
import sys

import numpy as np
import pytest

from tests import jobs
from tests.graphs import build, write
from tests.sampling.sampled import matrix

SCRIPT = "tests/launch/device_passes.py"
NODES, FEATURES, HIDDEN, PARTS = 240, 5, 8, 2
ROOMY = 1 << 30
SAGE = {"name": "sage", "layers": 3}
WIDE = {"name": "gcn", "layers": 1, "hidden": 64, "encoder": "linear"}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A random graph with weights, in which the last node is also joined twice to every other."""
    folder = tmp_path_factory.mktemp("hub")
    rng = np.random.default_rng(0)
    src = np.r_[rng.integers(NODES, size=700), np.arange(2 * NODES) // 2]
    dst = np.r_[rng.integers(NODES, size=700), np.full(2 * NODES, NODES - 1)]
    nodes = {"id": range(NODES), "feat": rng.normal(size=(NODES, FEATURES)).tolist()}
    edges = {"src": src, "dst": dst, "weight": rng.uniform(0.5, 2, len(src)).astype(np.float32)}
    write(folder / "tables", nodes=nodes, edges=edges)
    return str(build(folder, PARTS, "hash"))


def list_families(hub, stores):
    """Every way in which a pass reads the states that the GPUs keep."""
    few_edges = {"gpu": ROOMY, "memory": 120_000}  # The host's budget cuts the hub into pieces.
    return [
        {"store": hub, "model": {"name": "gat"}, **few_edges},
        {"store": hub, "model": {"name": "gcnii", "jumping": "concat"}, "gpu": ROOMY, "runs": True},
        {"store": hub, "model": {"name": "chebnet", "layers": 1}, **few_edges, "runs": True},
        {"store": hub, "model": {"name": "sgformer"}, "gpu": ROOMY},
        {"store": hub, "model": {"name": "h2gcn", "layers": 1}, "gpu": ROOMY},
        {"store": hub, "model": {"name": "gcn"}, "gpu": ROOMY, "only": [3, 200]},
        {"store": hub, "model": {"name": "gcn"}, "gpu": ROOMY, "method": "blockwise"},
        {"store": str(stores("graphs")), "model": {"name": "gine"}, "gpu": ROOMY, "method": "graphwise"},
        {"store": str(stores("typed")), "model": {"name": "rgcn"}, "gpu": ROOMY},
    ]


def run_alone(passes):
    (result,) = jobs.finish(jobs.start([sys.executable, SCRIPT, json.dumps(passes)], PYTHONPATH=str(jobs.ROOT)))
    return [counts for (counts,) in json.loads(result.stdout)]


def test_one_gpu_gives_the_cpus_results_and_copies_each_row_once(hub, stores):
    src, dst = matrix(hub)
    one_layer = {"name": "sage", "layers": 1}
    resident, streamed, bounded, small, *_ = run_alone(
        [
            {"store": hub, "model": SAGE, "gpu": ROOMY},
            {"store": hub, "model": one_layer, "gpu": ROOMY, "only": list(range(10))},
            {"store": hub, "model": SAGE, "gpu": ROOMY, "memory": 200_000},
            {"store": hub, "model": WIDE, "gpu": 110_000},  # Neither a state fits, nor the hub's edges.
            *list_families(hub, stores),
        ]
    )
    # The features go to the device once, the embeddings come back, and no state travels.
    assert resident["chunks"] == PARTS
    for counts in (resident, bounded):
        assert counts["float_bytes_to_device"] == 4 * NODES * FEATURES
        assert counts["bytes_to_host"] == 4 * NODES * HIDDEN
    assert bounded["chunks"] > 2 * PARTS
    # The model's thread waits only for a chunk's embeddings, a chunk late. The loader's waits twice for a chunk.
    assert resident["waits"] == {"synchronize in sampling/device/copies.py:wait": PARTS}
    assert sum(resident["loader_waits"].values()) == 2 * PARTS * SAGE["layers"]

    distinct = np.union1d(src[dst < 10], np.arange(10))
    assert streamed["chunks"] == 1 and len(distinct) < 10 + (dst < 10).sum()
    assert streamed["float_bytes_to_device"] == 4 * len(distinct) * FEATURES

    assert small["bytes_to_host"] > 2 * 4 * NODES * WIDE["hidden"]
    assert small["largest_tensor"] < 110_000 / 4 < 4 * NODES * WIDE["hidden"]


@pytest.mark.exhaustive
def test_the_gpus_of_several_hosts_share_the_states(hub, stores):
    too_small_on_one_host = {"store": hub, "model": WIDE, "gpu": 50_000}
    passes = [{"store": hub, "model": SAGE, "gpu": ROOMY}, too_small_on_one_host, *list_families(hub, stores)]
    passes += [  # Along paths, with the hub in pieces.
        {"store": hub, "model": {"name": "han"}, "gpu": ROOMY, "memory": 600_000},
        {"store": hub, "model": {"name": "gtn"}, "gpu": ROOMY, "memory": 120_000},
    ]
    processes = jobs.start_ranks_on_hosts(*[(host, [SCRIPT, json.dumps(passes)]) for host in (0, 0, 1)])
    resident, streamed, *others = json.loads(jobs.finish(*processes)[0].stdout)
    assert not any(counts["collectives"] for counts in streamed)
    assert sum(counts["float_bytes_to_device"] for counts in resident) == 4 * NODES * FEATURES
    # Beside the embeddings, a chunk sends the host only how many rows it asks of each rank.
    assert 0 < sum(counts["bytes_to_host"] for counts in resident) - 4 * NODES * HIDDEN <= 8 * 4 * 3 * SAGE["layers"]
    for counts in resident:
        assert counts["waits"] == {"synchronize in sampling/device/copies.py:wait": counts["chunks"]}
        assert counts["collectives"] == 2 * SAGE["layers"]
    assert not any(counts["loader_collectives"] for by_rank in (resident, *others) for counts in by_rank)
