"""What a GPU keeps and draws gives the batches that the host does."""

import json
import sys

import numpy as np
import pytest
import torch

from sampling import kernels
from sampling.spans import offsets_of
from tests import jobs
from tests.graphs import awkward_graph, build

pytest.importorskip("triton")
DEVICES = ["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)]
SCRIPT = "tests/sampling/device_batches.py"
LINKS = "task.name=link_prediction task.negative_count=4"


@pytest.mark.parametrize("fanout", [1, 5, 15, 17, 25, 70])
def test_draws_are_those_of_the_cpu(fanout):
    """It runs on a GPU if there is one, and otherwise in Triton's interpreter."""
    from sampling.device.blocks import RelationDraw
    from sampling.device.reads import PaddedNodes, Reader
    from sampling.device.topology import DeviceRelation

    degrees = np.r_[np.arange(330), 10**6, 0, 0]
    nodes = np.random.default_rng(0).permutation(len(degrees))
    bounds = offsets_of(degrees)
    key = 2**63 - 5
    stored = np.arange(bounds[-1], dtype=np.int32)
    offsets = offsets_of(degrees[nodes].clip(max=fanout))
    edges = np.empty(offsets[-1], np.int64)
    spans = np.c_[bounds[nodes], bounds[nodes + 1]]
    lists = stored.ctypes.data + 4 * bounds[nodes]
    kernels.draw_edges(0, len(nodes), nodes, spans, lists, offsets, key, edges, np.empty(len(edges), np.int32))

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tables = bounds, degrees.astype(np.int32), degrees.astype(np.float32), np.zeros(len(degrees), np.uint8), stored
    *node_tables, sources = (torch.from_numpy(table).to(device) for table in tables)
    relation = DeviceRelation(*node_tables, {"src": sources}, None)
    dst = PaddedNodes.from_host(nodes, device)
    draw = RelationDraw(relation, dst, fanout, key, None, Reader(device))
    assert draw.destinations.offsets.tolist() == offsets.tolist()
    assert draw.read_edges()["src"].tolist() == edges.tolist()


def listed(stores, cases):
    return json.dumps([(kept, [f"store={stores(name)}", *keys.split()]) for name, keys, kept in cases])


@pytest.fixture(scope="module")
def stores(stores, tmp_path_factory):
    """Adds a directed graph with weights, self-loops and repeated edges."""
    folder = tmp_path_factory.mktemp("awkward")
    awkward_graph(folder / "tables")
    awkward = build(folder, 5, directed=True)
    return lambda name: awkward if name == "awkward" else stores(name)


@pytest.mark.parametrize("device", DEVICES)
def test_batches_are_those_of_the_cpu(device, stores):
    cases = [
        ("plain", "model.name=gat model.layers=3", "all the edges, and all the features"),
        ("plain", "model.name=edge_gat sampler.fanouts=[3,0]", "all the edges"),
        ("plain", "model.name=edge_gat sampler.fanouts=[3,-1]", "all the edges"),
        ("plain", "model.name=fagcn task.name=edge_classification", "all the edges"),
        ("plain", "model.name=fagcn sampler.device_memory=7kB", "more in pinned memory"),
        ("plain", "model.name=fagcn sampler.device_memory=7kB no-pinning", "with 0% more in pinned memory"),
        ("plain", "model.name=gat sampler.name=labor sampler.device_memory=0", "none of the features"),
        ("awkward", f"model.name=gcn model.layers=3 sampler.fanouts=[2,2,-1] {LINKS}", "all the edges"),
        ("typed", "model.name=rgcn sampler.relation_fanouts.knows=[1,2]", "all the edges"),
        ("typed", f"model.name=rgcn task.relations=buys {LINKS}", "all the edges"),
    ]
    jobs.finish(jobs.start([sys.executable, SCRIPT, device, listed(stores, cases)], PYTHONPATH=str(jobs.ROOT)))


SHARED = [
    ("plain", "model.name=gat model.layers=3 sampler.placement=replicated", "all the edges, and all the features"),
    ("plain", "model.name=gcn sampler.placement=edges", "all the edges, and 100% of its share"),
    ("plain", "model.name=edge_gat model.layers=3 sampler.placement=sharded", "its share of its host's edges"),
    ("plain", "sampler.name=labor sampler.placement=replicated sampler.device_memory=5kB", "in pinned memory"),
    ("plain", "sampler.name=labor sampler.placement=sharded sampler.device_memory=5kB no-pinning", "with 0% more"),
    ("awkward", f"model.name=gcn sampler.fanouts=[2,2] sampler.placement=sharded {LINKS}", "its host's edges"),
    ("awkward", f"model.name=gcn sampler.fanouts=[2,2] sampler.placement=replicated {LINKS}", "all the edges"),
    ("typed", f"model.name=rgcn task.relations=buys sampler.placement=sharded {LINKS}", "its host's edges"),
    ("plain", "sampler.placement=sharded train.batch_size=1", "its host's edges"),
]


@pytest.mark.slow
def test_gpus_that_ask_one_another_give_the_hosts_batches_and_their_kernels_compile(stores, tmp_path):
    """Two hosts, of two GPUs and of one."""
    script = ["-m", "tests.sampling.compile_kernels"]
    hosts = [(count, [*script, "record", listed(stores, SHARED)]) for count in (2, 1)]
    launches = jobs.finish(*jobs.start_hosts(*hosts))[1].stdout
    compiler = jobs.start(
        [sys.executable, *script, "compile", launches], TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)
    )
    assert len(set(jobs.finish(compiler)[0].stdout.split())) == 9
