"""Cuts and balance, against KaMinPar and against graphs whose best cut is known."""

import sys

import numpy as np
import pytest

from benchmarks.partition_cut import compare
from partition.build import build_store
from partition.config import DataConfig, PartitionConfig
from partition.store.summary import summarize
from tests import jobs
from tests.graphs import write


def summary(folder, src, dst, **settings):
    data = DataConfig(dir=str(write(folder / "tables", edges={"src": src, "dst": dst})))
    return summarize(build_store(data, PartitionConfig(**settings), str(folder / "store")))


@pytest.mark.parametrize("name", ["cora", "facebook_pages", "slashdot"])
def test_streaming_cuts_about_what_kaminpar_does(real_data, tmp_path, name):
    pytest.importorskip("kaminpar")
    result = compare(real_data / name, tmp_path)
    assert result["worst_ratio"] <= 1.15 and result["uneven"] <= 0.03 and result["default_uneven"] <= 0.1


@pytest.fixture
def without_kaminpar(monkeypatch):
    monkeypatch.setitem(sys.modules, "kaminpar", None)


def test_without_kaminpar_a_grid_is_cut_nearly_straight(tmp_path, without_kaminpar):
    ids = np.random.default_rng(0).permutation(100 * 100).reshape(100, 100)
    src, dst = np.r_[ids[1:].flat, ids[:, 1:].flat], np.r_[ids[:-1].flat, ids[:, :-1].flat]
    result = summary(tmp_path, src, dst, parts=4, balance=["nodes"])
    assert result["method"] == "multilevel" and result["balance"]["nodes"] <= 1.03
    assert result["edge_cut"] * len(src) < 1.5 * 200  # Two straight cuts: 200.


@pytest.mark.parametrize("method", ["multilevel", "streaming"])
@pytest.mark.parametrize("shape", ["star", "pairs", "short path"])
def test_without_kaminpar_awkward_graphs_are_shared_out(tmp_path, without_kaminpar, method, shape):
    leaves = np.arange(1, 9 if shape == "short path" else 4000)
    hubs = {"star": 0 * leaves, "pairs": -leaves, "short path": leaves - 1}[shape]
    result = summary(tmp_path, hubs, leaves, parts=3, method=method, balance=["nodes"])
    assert result["balance"]["nodes"] <= 1.03
    assert shape != "pairs" or result["edge_cut"] < 0.01


@pytest.mark.slow
def test_no_job_imports_kaminpar():
    imports = "import sys, launch.api, launch.cli.commands, launch.serving.server; sys.exit('kaminpar' in sys.modules)"
    jobs.finish(jobs.start([sys.executable, "-c", imports]))


def test_a_grid_through_several_levels_and_a_thinned_graph(tmp_path, monkeypatch):
    monkeypatch.setattr("partition.assign.placement._COARSE_NODES", 0)
    monkeypatch.setattr("partition.assign.placement._COARSE_EDGES", 700)
    ids = np.random.default_rng(0).permutation(200 * 200).reshape(200, 200)
    src, dst = np.r_[ids[1:].flat, ids[:, 1:].flat], np.r_[ids[:-1].flat, ids[:, :-1].flat]
    result = summary(tmp_path, src, dst, parts=4, method="streaming", balance=["nodes"])
    assert result["edge_cut"] * len(src) < 1.75 * 400 and result["balance"]["nodes"] <= 1.03  # Two straight cuts: 400.


@pytest.mark.parametrize("method", ["multilevel", "streaming", "hash"])
def test_a_star_is_shared_out(tmp_path, method):
    result = summary(tmp_path, np.zeros(100_000, int), np.arange(1, 100_001), method=method, balance=["nodes"])
    assert result["balance"]["nodes"] <= 1.03


@pytest.mark.parametrize("method", ["multilevel", "streaming", "hash"])
def test_parallel_edges_count_in_the_balance(tmp_path, method):
    rng = np.random.default_rng(0)
    src, dst = rng.integers(500, size=(2, 20_000)) + 500 * rng.integers(8, size=20_000)
    copies = np.where(src < 500, 12, 1)
    assert max(summary(tmp_path, src.repeat(copies), dst.repeat(copies), method=method)["balance"].values()) <= 1.1


@pytest.mark.parametrize("method", ["multilevel", "streaming"])
def test_the_slack_of_many_parts_drains_none(tmp_path, method):
    rng = np.random.default_rng(0)
    src, dst = rng.integers(105, size=(2, 40_000)) + 105 * rng.integers(38, size=40_000)  # 38 communities would fit.
    assert min(summary(tmp_path, src, dst, parts=40, method=method)["lightest"].values()) >= 0.9
