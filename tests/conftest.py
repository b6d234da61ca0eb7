import os
from pathlib import Path

import pytest
import torch

from partition.build import build_store
from partition.config import DataConfig, PartitionConfig
from partition.generate import GraphShape, generate
from sampling.ranks import Ranks

os.environ.update(GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo", DGLBACKEND="pytorch")
os.environ["OMP_NUM_THREADS"] = "1"  # The suite runs a process on every core already.


def pytest_runtest_setup(item):
    torch.set_num_threads(1)
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("UGNN_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("UGNN_DATA does not name a folder of real graphs")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def ranks():
    ranks = Ranks()
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    """A small generated graph."""
    folder = tmp_path_factory.mktemp("tables")
    generate(GraphShape(nodes=1500, edges=9000, features=12, classes=4), str(folder))
    return folder


@pytest.fixture(scope="session")
def store(tables, tmp_path_factory):
    """That graph in four parts. Tests that damage it take a copy."""
    folder = tmp_path_factory.mktemp("store")
    build_store(DataConfig(dir=str(tables)), PartitionConfig(parts=4), str(folder))
    return folder
