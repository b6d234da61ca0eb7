import json
import shutil
import sys
from collections import Counter

import fsspec
import numpy as np
import pytest

from partition.build import build_store
from partition.config import DataConfig, PartitionConfig
from partition.errors import DataError
from partition.files.location import Location
from partition.store.reader import Store
from partition.store.summary import summarize
from tests.graphs import Stored, awkward_graph, build, snapshot, write
from tests.jobs import finish, start


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("method", ["auto", "multilevel", "streaming", "hash"])
def test_any_small_graph_comes_back_whole(tmp_path, monkeypatch, method, seed):
    if seed % 4 < 2:  # Every sort goes through disk.
        monkeypatch.setattr("partition.external.budget._CHUNK_BYTES", (300, 300))
    rng = np.random.default_rng([seed, len(method), ord(method[0])])
    count, directed = int(rng.integers(1, 40)), bool(seed % 2)
    ids = [f"n{i}" if seed % 3 else int(i) * 7 for i in rng.permutation(count)]
    rows = [
        (ids[rng.integers(count)], ids[rng.integers(count)], float(rng.integers(1, 3)))
        for _ in range(rng.integers(1, 200))
    ]
    features = rng.integers(9, size=(count, 3)).tolist()
    edges = dict(zip(("src", "dst", "weight"), zip(*rows, strict=True), strict=True))
    write(tmp_path / "tables", nodes={"id": ids, "feat": features}, edges=edges)
    stored = Stored(build(tmp_path, int(rng.choice([1, 2, 5, 50])), method, directed=directed))

    expected = Counter(rows) if directed else Counter(rows) | Counter((v, u, w) for u, v, w in rows)
    assert Counter(stored.edges("weight")) == expected
    assert stored.by_id("feat") == dict(zip(ids, features, strict=True))
    assert stored.by_list("in_degree") == {i: sum(e[2] for e in expected.elements() if e[1] == i) for i in ids}
    assert stored.by_list("looped") == {i: any(e[:2] == (i, i) for e in expected) for i in ids}
    part = {i: p for p, table in enumerate(stored.files("nodes")) for i in table["id"].to_pylist()}
    cut = sum(part[u] != part[v] for u, v, _ in expected.elements()) / expected.total()
    assert summarize(Store(stored.root))["edge_cut"] == pytest.approx(cut)


def test_listing_edges_once_or_both_ways_gives_the_same_store(tmp_path):
    src, dst = np.unique(np.sort(np.random.default_rng(0).integers(200, size=(900, 2))), axis=0).T
    write(tmp_path / "once" / "tables", edges={"src": src, "dst": dst})
    write(tmp_path / "both" / "tables", edges={"src": np.r_[dst, src[src != dst]], "dst": np.r_[src, dst[src != dst]]})
    once, both = (Store(build(tmp_path / name, 4)).manifest for name in ("once", "both"))
    assert once.fingerprint == both.fingerprint


def test_a_typed_graph_gets_reverse_relations(tmp_path):
    write(
        tmp_path / "tables",
        nodes_user={"id": [0, 1, 2]},
        nodes_item={"id": [0, 1], "feat": [[1], [2]]},
        edges_user__buys__item={"src": [2, 0], "dst": [0, 1], "weight": [5, 6]},
        edges_user__knows__user={"src": [0], "dst": [1]},
    )
    stored = Stored(build(tmp_path, 3))
    assert [r["name"] for r in stored.manifest["relations"]] == ["buys", "knows", "rev_buys", "rev_knows"]
    assert stored.edges("weight", relation=0) == [(0, 1, 6), (2, 0, 5)]
    assert stored.edges("weight", relation=2) == [(0, 2, 5), (1, 0, 6)]
    assert (stored.edges(relation=1), stored.edges(relation=3)) == ([(0, 1)], [(1, 0)])
    assert stored.by_id("feat", "item") == {0: [1], 1: [2]}


def test_a_directed_graph_can_keep_its_out_edges(tmp_path):
    write(tmp_path / "tables", edges={"src": [0, 1], "dst": [1, 2]})
    stored = Stored(build(tmp_path, directed=True, reverse=True))
    assert stored.relations() == {"edge": [(0, 1), (1, 2)], "rev_edge": [(1, 0), (2, 1)]}


def test_an_expander_is_the_same_for_any_parts_and_moves_no_node(tables, store, tmp_path):
    four, seven = (Stored(build(tmp_path / str(parts), parts, dir=str(tables), expander=2)) for parts in (4, 7))
    assert four.relations() == seven.relations() and four.nodes()["id"] == Stored(store).nodes()["id"]
    assert list(four.by_list("in_degree", 1).values()).count(4) > 1490  # Two cycles may share an edge.


def test_the_library_finds_communities_and_clusters_tile_the_parts(tables, store, tmp_path):
    hashed = build(tmp_path, 4, "hash", dir=str(tables))
    assert summarize(Store(store))["edge_cut"] < 0.2 < 0.6 < summarize(Store(hashed))["edge_cut"]
    stored = Stored(store)
    bounds = stored.manifest["node_types"][0]["bounds"]
    for part, table in enumerate(stored.files("clusters")):
        sizes = np.diff([*table["start"].to_pylist(), bounds[part + 1]])
        assert table["start"][0].as_py() == bounds[part] and sizes.min() >= 1 and 10 < sizes.max() <= 256


@pytest.mark.parametrize("method", ["multilevel", "streaming", "hash"])
def test_training_nodes_in_one_community_are_shared_out(tmp_path, method):
    rng = np.random.default_rng(0)
    src, dst = rng.integers(100, size=(2, 4000)) + 100 * rng.integers(4, size=4000)
    nodes = {"id": range(400), "label": [0, 1] * 200, "split": ["train"] * 80 + ["test"] * 320}
    write(tmp_path / "tables", nodes=nodes, edges={"src": src, "dst": dst})
    stored = Stored(build(tmp_path, 4, method))
    assert max(table["split:split"].to_pylist().count(1) for table in stored.files("nodes")) <= 22
    assert max(summarize(Store(stored.root))["balance"].values()) <= 1.1


def test_a_graph_over_the_memory_budget_is_refused(tables, tmp_path):
    with pytest.raises(DataError, match=r"takes about 4[\d.]+ MB of memory; partition.memory is 0.1 MB"):
        build_store(DataConfig(dir=str(tables)), PartitionConfig(memory="100kB"), str(tmp_path / "store"))
    assert not snapshot(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), r"part-00002/edges-0\..* is truncated"),
        (lambda file: file.unlink(), r"part-00002/edges-0\..* is missing"),
        (lambda file: file.write_bytes(bytes(file.stat().st_size)), r"part-00002/edges-0\..* is damaged"),
    ],
)
def test_a_damaged_file_is_refused_by_name(store, tmp_path, damage, message):
    copy = shutil.copytree(store, tmp_path / "store")
    damage(next(copy.glob("part-00002/edges-0.*")))
    Store(copy).map([0, 1])
    with pytest.raises(DataError, match=message):
        Store(copy).map([2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "_manifest.json is truncated"),
        (
            lambda text: json.dumps(json.loads(text) | {"version": 99}),
            "format version 99; this release reads 1 to 2",
        ),
        (lambda text: json.dumps(json.loads(text) | {"files": {"../other": {}}}), "outside its folder"),
    ],
)
def test_a_bad_manifest_is_refused(store, tmp_path, change, message):
    (tmp_path / "_manifest.json").write_text(change((store / "_manifest.json").read_text()))
    with pytest.raises(DataError, match=message):
        Store(tmp_path)


def test_a_store_is_replaced_only_on_request_and_only_its_files_go(tmp_path):
    awkward_graph(tmp_path / "tables")
    root = build(tmp_path, 4)
    (root / "part-00003" / "notes.txt").write_text("mine")
    before = snapshot(root)
    with pytest.raises(DataError, match="overwrite=true"):
        build(tmp_path, overwrite=False)
    with Location.of(root).locked(), pytest.raises(DataError, match="another job is writing"):
        build(tmp_path)
    assert snapshot(root) == before
    files = Stored(build(tmp_path, 2)).manifest["files"]
    assert {name for name, content in snapshot(root).items() if content} == {
        *files,
        "_manifest.json",
        "part-00003/notes.txt",
    }


KILLED = """
import os, sys
from launch.cli import main
replace, left = os.replace, int(sys.argv[1])
def dying(*paths):
    global left
    left -= 1
    os.kill(os.getpid(), 9) if left < 0 else replace(*paths)
os.replace = dying
main(sys.argv[2:])
"""


@pytest.mark.parametrize("renames", [4, 8, 12])
def test_a_kill_while_replacing_leaves_the_old_store_and_no_lasting_litter(tmp_path, renames):
    tables = awkward_graph(tmp_path / "tables")
    root = build(tmp_path, 3)
    before = Stored(root)
    edges = before.edges("weight")
    arguments = ["partition", f"data.dir={tables}", f"store={root}", "partition.parts=2", "overwrite=true"]
    finish(start([sys.executable, "-c", KILLED, renames, *arguments]), ok=False)
    assert (root / ".staging").exists()
    assert Stored(root).manifest == before.manifest and Stored(root).edges("weight") == edges
    files = Stored(build(tmp_path, 2)).manifest["files"]
    assert {name for name, content in snapshot(root).items() if content} == {*files, "_manifest.json"}


def test_tables_and_store_at_urls(tables, store, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(str(tables), f"{url}/tables", recursive=True)
    remote, local = build_store(DataConfig(dir=f"{url}/tables"), PartitionConfig(parts=4), f"{url}/store"), Store(store)
    assert remote.manifest.fingerprint == local.manifest.fingerprint
    remote.map([1])
    local.map([1])
    assert remote.table(1, "nodes").equals(local.table(1, "nodes"))
    assert {file.parent.name for file in tmp_path.rglob("*.arrow")} == {"part-00001"}


# Nodes, edge rows, loops that have no mirror image, and graphs, as their makers count them.
PUBLISHED = {
    "acm": (11_246, 13_407 + 4019, 0, None),
    "actor": (7600, 26_659, 0, None),
    "chameleon_filtered": (890, 8854, 0, None),
    "cora": (2708, 5278, 0, None),
    "esol": (14_991, 15_428, 0, 1128),
    "exp": (58_442, 72_530, 0, 1200),
    "facebook_pages": (22_470, 171_002, 179, None),
    "imdb": (4278 + 2081 + 5257, 4278 + 12_828, 0, None),
    "minesweeper": (10_000, 39_402, 0, None),
    "mutag": (3371, 3721, 0, 188),
    "proteins": (43_471, 81_044, 0, 1113),
    "qm7": (109_600, 107_105, 0, 7101),
    "slashdot": (82_168, 504_230 + 78_303, 78_303, None),
    "sr25": (375, 2250, 0, 15),
    "wn18rr": (40_943, 93_003, 0, None),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_real_graphs_have_their_published_counts(real_data, tmp_path, name):
    nodes, edges, loops, graphs = PUBLISHED[name]
    summary = summarize(Store(build(tmp_path, 8, dir=str(real_data / name))))
    assert (summary["nodes"], summary["edges"], summary.get("graphs")) == (nodes, 2 * edges - loops, graphs)
    assert name == "sr25" or max(summary["balance"].values()) < 1.1
    assert name not in ("cora", "acm", "wn18rr") or summary["edge_cut"] < 0.25


def test_original_files_build_as_they_are(real_data, tmp_path):
    raw = real_data / "raw"
    nodes = {"paper": {"path": str(raw / "cora/cora.content"), "features": ["1..1433"], "label": 1434}}
    cora = Store(build(tmp_path, nodes=nodes, edges={"cites": {"path": str(raw / "cora/cora.cites")}})).manifest
    (papers,) = cora.node_types
    assert (papers.count, papers.features.width, len(papers.classes), cora.relations[0].count) == (
        2708,
        1433,
        7,
        10_556,
    )
    edges = {"e": {"path": str(raw / "slashdot/soc-Slashdot0902.txt.gz")}}
    (links,) = Store(build(tmp_path, edges=edges, directed=True)).manifest.relations
    assert (links.count, links.self_loops) == (948_464, 78_303)
    nodes = {"page": {"path": str(raw / "facebook_pages/facebook_target.csv"), "label": "page_type"}}
    edges = {"likes": {"path": str(raw / "facebook_pages/facebook_edges.csv")}}
    facebook = Store(build(tmp_path, nodes=nodes, edges=edges)).manifest
    (pages,), (likes,) = facebook.node_types, facebook.relations
    assert (pages.count, likes.count, likes.self_loops) == (22_470, 2 * 171_002 - 179, 179)
    assert pages.classes == ["company", "government", "politician", "tvshow"]
