"""Any number of ranks build the store that one does, and it holds the user's graph."""

import logging
import os
import time
from collections import Counter

import numpy as np
import pytest

from partition.build import build_store
from partition.config import DataConfig, PartitionConfig
from partition.errors import DataError
from partition.external import budget
from partition.external.team import TeamError
from partition.files.location import Location
from partition.store.reader import Store
from partition.store.write.draft import Draft
from tests.graphs import Stored, awkward_graph, fingerprint, snapshot, write
from tests.teams import run_team


def build_on(size, tables, store, hosts=None, data=None, **settings):
    """`store` may be a list with a path for each rank."""

    def build(team):
        path = store[team.rank] if isinstance(store, list) else store
        config = DataConfig(dir=str(tables), **data or {})
        return build_store(config, PartitionConfig(**settings), str(path), threads=2, team=team)

    return run_team(size, build, hosts)[0]


def holds_only_the_store(root):
    files = Store(root).manifest.files
    return set(snapshot(root)) == {*files, *(name.partition("/")[0] for name in files), "_manifest.json"}


@pytest.fixture
def small_pieces(monkeypatch):
    """Every sort goes through disk, and every level is shared among the ranks, in several blocks."""
    monkeypatch.setattr(budget, "_CHUNK_BYTES", (6000, 6000))
    sizes = {"_PIECE_EDGES": 100, "_LEAST_BLOCK_EDGES": 2000, "_GATHERED_NODES": 300, "_GATHERED_EDGES": 500}
    for name, size in sizes.items():
        monkeypatch.setattr(f"partition.assign.levels.{name}", size)
    monkeypatch.setattr("partition.assign.placement._TRY_EDGES", 4000)
    monkeypatch.setattr("partition.assign.placement._CYCLES", 0)
    monkeypatch.setattr("partition.assign.placement._COARSE_EDGES", 500)


@pytest.mark.parametrize("method", ["multilevel", "streaming", "hash"])
def test_a_large_graph_is_placed_alike_on_any_ranks(tmp_path, small_pieces, method):
    tables = awkward_graph(tmp_path / "tables", nodes=400, edges=2000)
    built = [build_on(size, tables, tmp_path / str(size), parts=4, method=method) for size in (1, 2, 3)]
    assert len({store.manifest.fingerprint for store in built}) == 1
    assert Stored(tmp_path / "3").edges("weight") == Stored(tmp_path / "1").edges("weight")
    assert holds_only_the_store(tmp_path / "3")


@pytest.mark.parametrize("name", ["timed", "bare", "typed", "purchases", "graphs", "columns"])
def test_every_kind_of_graph_gives_the_same_store(stores, tmp_path, name):
    alone = stores(name)
    data = {}
    if name == "columns":
        features = [{"column": "text", "encode": "text", "width": 14_000}, "town", "born", "income"]
        data = {"nodes": {"node": {"features": features, "time": ""}}}
    for hosts in ([[0], [1]], [[0, 1], [2]]):
        size = sum(map(len, hosts))
        store = build_on(size, alone.parent / "tables", tmp_path / str(size), hosts, data, parts=4)
        assert store.manifest.fingerprint == fingerprint(alone)


def test_an_expander_is_the_same_on_any_ranks(tables, tmp_path):
    one, three = (build_on(size, tables, tmp_path / str(size), data={"expander": 2}, method="hash") for size in (1, 3))
    assert one.manifest.fingerprint == three.manifest.fingerprint


def write_typed_graph(folder, seed):
    """Returns the features and the edges that its store should have. Tables that share a file lie apart."""
    rng = np.random.default_rng(seed)
    ids = {
        "a": [f"a{'x' * (i % 40)}{i}" for i in range(130)],
        "b": list(range(5, 75)),
        "c": [f"c{i}" for i in range(3)],
    }
    features = {ntype: rng.integers(9, size=(len(ids[ntype]), 2)).tolist() for ntype in ids}
    write(folder, **{f"nodes_{ntype}": {"id": ids[ntype], "feat": features[ntype]} for ntype in ids})
    expected = Counter()
    for src_type, dst_type, count, num_relations, column in (
        ("a", "a", 900, 1, "weight"),
        ("a", "b", 700, 12, "time"),
        ("b", "b", 300, 5, "weight"),
        ("b", "c", 200, 2, "time"),
    ):
        src, dst = ([ids[end][i] for i in rng.integers(len(ids[end]), size=count)] for end in (src_type, dst_type))
        names = [f"r{int(code)}" for code in num_relations * rng.random(count) ** 3]
        values = rng.integers(1, 4, count).tolist()
        table = {"src": src, "dst": dst, "relation": names, column: values}
        write(folder, **{f"edges_{src_type}__e__{dst_type}": table})
        for u, v, name, value in zip(src, dst, names, values, strict=True):
            expected[src_type, name, dst_type, u, v, value] += 1
            expected[dst_type, f"rev_{name}", src_type, v, u, value] += 1
    return {ntype: dict(zip(ids[ntype], features[ntype], strict=True)) for ntype in ids}, expected


@pytest.mark.parametrize(("size", "parts", "key_bits"), [(1, 5, 61), (2, 5, 61), (3, 2, 61), (1, 3, 15), (5, 12, 15)])
def test_a_typed_graph_comes_back_whole(tmp_path, monkeypatch, size, parts, key_bits):
    """With few bits, the keys have no room for the sources, as with thousands of relations among a billion nodes."""
    monkeypatch.setattr(budget, "_CHUNK_BYTES", (1500, 1500))
    monkeypatch.setattr("partition.external.csc._KEY_BITS", key_bits)
    features, expected = write_typed_graph(tmp_path / "tables", size)
    store = build_on(size, tmp_path / "tables", tmp_path / "store", parts=parts, method="hash")
    stored = Stored(tmp_path / "store")
    assert {ntype: stored.by_id("feat", ntype) for ntype in features} == features
    store.map(list(range(parts)))
    store.check_lists()
    ids = {ntype: stored.nodes(ntype)["id"] for ntype in features}
    part_of = {
        (nodes.name, node): np.searchsorted(nodes.bounds, number, "right")
        for nodes in store.manifest.node_types
        for number, node in enumerate(ids[nodes.name])
    }
    found = Counter()
    for index, relation in enumerate(store.manifest.relations):
        src_type, _, dst_type = relation.key
        edges = stored.edges(*relation.columns, relation=index)
        found.update((*relation.key, *edge) for edge in edges)
        assert relation.cut == sum(part_of[src_type, u] != part_of[dst_type, v] for u, v, _ in edges)
        loops = [v for u, v, _ in edges if u == v and src_type == dst_type]
        assert relation.self_loops == len(loops)
        degrees = Counter()
        for _, v, value in edges:
            degrees[v] += value if relation.columns == ["weight"] else 1
        assert stored.by_list("in_degree", index) == {node: degrees[node] for node in ids[dst_type]}
        assert stored.by_list("looped", index) == {node: node in loops for node in ids[dst_type]}
        for lists, rows in zip(stored.files("offsets", index), stored.files("edges", index), strict=True):
            offsets = lists["offset"].to_numpy()
            neighbours = np.split(rows["src"].to_numpy(), offsets[1:-1] - offsets[0])
            assert all((np.diff(sources) >= 0).all() for sources in neighbours)
    assert found == expected
    assert len(store.manifest.files) == 6 * parts


def test_a_rank_that_all_the_rows_go_to_gets_them_in_rounds(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_CHUNK_BYTES", (3000, 3000))
    tables = awkward_graph(tmp_path / "tables", nodes=600, edges=2000)
    largest = []

    def build(team):
        exchange = team.exchange

        def watch_exchange(rows, counts):
            received = exchange(rows, counts)
            largest.append(received[0].nbytes * (rows.dtype == np.int64 and rows.ndim == 1 and counts[-1] == len(rows)))
            return received

        team.exchange = watch_exchange
        config = PartitionConfig(parts=1, method="hash")
        return build_store(DataConfig(dir=str(tables)), config, str(tmp_path / "5"), team=team)

    shared = run_team(5, build)[0]
    assert (
        shared.manifest.fingerprint == build_on(1, tables, tmp_path / "1", parts=1, method="hash").manifest.fingerprint
    )
    assert 1000 < max(largest) <= 3000


def test_hosts_that_do_not_share_the_folder_are_refused_before_they_read(tables, tmp_path):
    with pytest.raises(TeamError, match=r"the host of rank 2 does not see what rank 0 writes .* shared disk"):
        build_on(3, tables, [tmp_path / "one", tmp_path / "one", tmp_path / "other"])
    assert not snapshot(tmp_path)


def test_ranks_with_other_keys_are_refused(tables, tmp_path):
    def build(team):
        build_store(DataConfig(dir=str(tables)), PartitionConfig(parts=4 + team.rank), str(tmp_path), team=team)

    with pytest.raises(TeamError, match=r"partition.parts is 4 on rank 0 and 5 on rank 1"):
        run_team(2, build)


@pytest.mark.parametrize("size", [1, 3])
def test_tables_with_no_rows_or_fewer_than_the_ranks(tmp_path, size):
    no_ids = np.empty(0, np.int64)
    edges = {"edges_a__one__a": {"src": [7], "dst": [8]}, "edges_a__none__a": {"src": no_ids, "dst": no_ids}}
    tables = write(tmp_path / "tables", nodes_a={"id": [8, 7]}, **edges)
    build_on(size, tables, tmp_path / "store", parts=3)
    expected = {"none": [], "one": [(7, 8)], "rev_none": [], "rev_one": [(8, 7)]}
    assert Stored(tmp_path / "store").relations() == expected


def test_the_ranks_of_a_host_share_its_memory(tables, tmp_path):
    with pytest.raises(DataError, match=r"about 1.3 GB of memory for a host's 3 ranks; partition.memory is 1.0 GB"):
        build_on(3, tables, tmp_path / "store", [[0, 1, 2]], memory="1GB")
    assert not snapshot(tmp_path)
    build_on(3, tables, tmp_path / "store", memory="1GB", method="hash")


def fail_to_write(patch, failing):
    """The disk is full at the file of this part and role."""
    write_batch = Draft.write_batch

    def write_or_fail(draft, part, role, *arguments):
        if (part, role) == failing:
            raise OSError(28, "No space left on device", "some file")
        return write_batch(draft, part, role, *arguments)

    patch.setattr(Draft, "write_batch", write_or_fail)


@pytest.fixture
def interrupted(tmp_path, monkeypatch, caplog):
    """Tables, and a build of six parts on two ranks that has stopped at the last one's nodes."""
    tables = awkward_graph(tmp_path / "tables")
    with monkeypatch.context() as patch, pytest.raises(TeamError, match="the disk is full at some file"):
        fail_to_write(patch, (5, "nodes"))
        build_on(2, tables, tmp_path / "store", parts=6, method="hash")
    logger = logging.getLogger("partition")
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.INFO, "partition")
    return tables


def list_reused_stages(caplog):
    return {message.split("'")[1] for message in caplog.messages if "finished by an earlier run" in message}


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_placement_and_the_finished_files_serve_any_ranks(interrupted, tmp_path, caplog, size):
    finished = {file.name: file.stat().st_ino for file in (tmp_path / "store").glob(".staging/part-00001/*es-0*.tmp")}
    next((tmp_path / "store").glob(".staging/part-00002/edges-0*.arrow.tmp")).unlink()
    store = build_on(size, interrupted, tmp_path / "store", parts=6, method="hash")
    assert list_reused_stages(caplog) == ({"nodes", "edges", "placement"} if size == 2 else {"placement"})
    assert "10 files of the parts were written by an earlier run" in caplog.messages
    for file in (tmp_path / "store").glob("part-00001/*es-0*"):
        assert file.stat().st_ino == finished[f"{file.name}.tmp"]
    store.verify()
    assert holds_only_the_store(tmp_path / "store")
    assert (
        fingerprint(store.root.path)
        == build_on(1, interrupted, tmp_path / "1", parts=6, method="hash").manifest.fingerprint
    )


@pytest.mark.parametrize("change", ["tables", "parts"])
def test_what_was_made_from_other_inputs_is_not_used(interrupted, tmp_path, caplog, change):
    parts = 6 if change == "tables" else 5
    if change == "tables":
        awkward_graph(interrupted, seed=1)
    store = build_on(2, interrupted, tmp_path / "store", parts=parts, method="hash")
    assert "placement" not in list_reused_stages(caplog) and holds_only_the_store(tmp_path / "store")
    alone = build_on(1, interrupted, tmp_path / "1", parts=parts, method="hash")
    assert store.manifest.fingerprint == alone.manifest.fingerprint


def test_a_stage_that_one_rank_has_lost_is_done_again_by_all(interrupted, tmp_path, caplog):
    next((tmp_path / "store").glob(".ugnn-scratch-1/nodes-*/done.json")).unlink()
    build_on(2, interrupted, tmp_path / "store", parts=6, method="hash").verify()
    assert list_reused_stages(caplog) == {"placement"}


def test_a_store_in_s3_goes_on_with_no_scratch_left(s3, tmp_path, monkeypatch):
    tables = awkward_graph(tmp_path / "tables")
    cache = tmp_path / "cache" / "ugnn"
    with monkeypatch.context() as patch, pytest.raises(TeamError, match="the disk is full"):
        fail_to_write(patch, (2, "nodes"))
        build_on(3, tables, "s3://graphs/out", parts=3, method="hash")
    assert len(list(cache.iterdir())) == 3
    store = build_on(2, tables, "s3://graphs/out", parts=3, method="hash")
    store.verify()
    assert (
        store.manifest.fingerprint == build_on(1, tables, tmp_path / "1", parts=3, method="hash").manifest.fingerprint
    )
    keys = {entry["Key"].removeprefix("out/") for entry in s3.list_objects_v2(Bucket="graphs")["Contents"]}
    assert keys == {*store.manifest.files, "_manifest.json"} and not list(cache.iterdir())


def test_a_build_removes_the_scratch_that_others_have_abandoned_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    names = {"old": "0" * 16, "old rank": "0" * 16 + "-1", "recent": "1" * 16, "held": "2" * 16, "not ours": "mine"}
    folders = {kind: tmp_path / "ugnn" / f"ugnn-scratch-{name}" for kind, name in names.items()}
    for kind, folder in folders.items():
        (folder / "write").mkdir(parents=True)
        (folder / "write" / "0").write_text("rows")
        for path in [folder, folder / "write", *[folder / "write" / "0"] * (kind != "recent")]:
            os.utime(path, (time.time() - 3 * 24 * 3600,) * 2)
    with Location.of(folders["held"]).locked():
        build_on(1, awkward_graph(tmp_path / "tables"), tmp_path / "store", parts=1)
    assert {kind for kind, folder in folders.items() if folder.exists()} == {"recent", "held", "not ours"}
