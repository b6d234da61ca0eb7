"""Label propagation on a graph that is large enough for its nodes to take turns."""

import numpy as np
import pytest

from partition.assign import levels
from partition.assign.clusters import find_clusters, order_by_community
from partition.assign.levels import Level, write_adjacency
from partition.external.budget import Budget, Size
from partition.external.workspace import Workspace

SIDE = 200
CAP = 64


def cluster_a_grid(folder, threads, shuffled=False):
    """Unless they are shuffled, its nodes are numbered row by row, so that neighbours are in one block."""
    ids = np.random.default_rng(0).permutation(SIDE * SIDE) if shuffled else np.arange(SIDE * SIDE)
    ids = ids.astype(np.int32).reshape(SIDE, SIDE)
    one, other = np.r_[ids[1:].flat, ids[:, 1:].flat], np.r_[ids[:-1].flat, ids[:, :-1].flat]
    nodes, neighbours = np.r_[one, other], np.r_[other, one]
    order = np.lexsort((neighbours, nodes))
    work = Workspace(folder / "scratch", Budget(2 * 10**9, threads))
    work.budget.plan(Size(ids.size))
    with work.hold():
        adjacency = write_adjacency(work, ids.size, [(nodes[order], neighbours[order], np.empty(0, np.float32))])
        sizes = np.ones(ids.size, np.float32)
        clusters = find_clusters(Level(work, adjacency, sizes[:, None]), sizes, CAP, 5, 0, np.empty(0, np.int16))
    return clusters, np.mean(clusters[nodes] != clusters[neighbours])


@pytest.fixture
def one_by_one(tmp_path):
    """Turns visit the nodes in a random order, and so do these single moves."""
    return cluster_a_grid(tmp_path, 1, shuffled=True)


def test_turns_cluster_as_well_as_single_moves_on_any_threads(one_by_one, tmp_path, monkeypatch):
    monkeypatch.setattr(levels, "_PIECE_EDGES", 1000)
    monkeypatch.setattr("partition.assign.clusters._TURN_PIECE_EDGES", 10_000)
    clusters, cut = cluster_a_grid(tmp_path, 1)
    assert (clusters == cluster_a_grid(tmp_path, 3)[0]).all()
    assert np.bincount(clusters).max() <= CAP
    assert cut < 1.1 * one_by_one[1]


def test_the_clusters_of_a_community_follow_each_other():
    clusters = np.array([0, 1, 2, 3, 0, 2], np.int32)
    communities = np.array([1, 0, 1, 0, 1, 1], np.int32)
    assert order_by_community(clusters, communities).tolist() == [2, 0, 3, 1, 2, 3]
