"""A store of many relations, as the release of each format wrote it from the tables that `write_tables` makes."""

import numpy as np
import pytest

from partition.store.manifest import VERSION
from sampling.data.shards import ShardedGraph
from sampling.neighbors.blocks import BlockSampler
from sampling.neighbors.draws import ALL, EdgeSampler
from sampling.neighbors.needs import Needs
from tests.graphs import write
from tests.jobs import ROOT

SIZES = {"a": 11, "b": 7}


def list_edges():
    """Returns (source, destination, weight) by relation. The first relations have few edges, and the last many."""
    edges = {}
    for k, (src, dst) in enumerate(["ab", "aa", "ba", "bb", "ab", "aa", "ba"]):
        rows = [((i * (k + 2)) % SIZES[src], (i * i + k) % SIZES[dst], 1.0 + i * (k % 2)) for i in range(1 + 3 * k)]
        edges[src, f"r{k}", dst] = rows
    return edges


def write_tables(folder):
    tables = {f"nodes_{name}": {"id": range(size), "feat": np.arange(size) / 4} for name, size in SIZES.items()}
    for k, (key, rows) in enumerate(list_edges().items()):
        names = ["src", "dst", "weight"] if k % 2 else ["src", "dst"]
        tables["edges_" + "__".join(key)] = dict(zip(names, zip(*rows, strict=True), strict=False))
    return write(folder, **tables)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_released_store_has_its_whole_graph(ranks, version):
    graph = ShardedGraph(str(ROOT / "tests" / "released" / f"store-{version}"), ranks)
    assert graph.manifest.version == version and graph.lists_by_node is not None
    nodes = {name: np.arange(size) for name, size in SIZES.items()}
    ids = {name: graph.user_ids(graph.nodes(name), rows).to_numpy() for name, rows in nodes.items()}
    for name, rows in nodes.items():
        assert graph.node_column(name, "feat").take(rows).ravel().tolist() == (ids[name] / 4).tolist()

    expected = list_edges()
    expected |= {
        (dst, f"rev_{name}", src): [(v, u, w) for u, v, w in rows] for (src, name, dst), rows in expected.items()
    }
    sampler = BlockSampler(EdgeSampler(graph, ranks.main, data=("weight",)), Needs(), may_bundle=True)
    block, _ = sampler.sample_block(nodes, ALL, key=0, distinct=True)
    assert set(block.relations) == set(expected)
    for key, edges in block.relations.items():
        src, dst = ids[key[0]][edges.sources.numpy()], ids[key[2]][edges.targets.numpy()]
        assert sorted(zip(src, dst, edges.weights().tolist(), strict=True)) == sorted(expected[key])
        degrees = [sum(weight for _, v, weight in expected[key] if v == node) for node in ids[key[2]]]
        assert edges.in_degree.tolist() == degrees
