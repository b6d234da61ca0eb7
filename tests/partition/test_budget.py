"""Memory is a setting, and a kill or a full disk loses no finished stage."""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from benchmarks.measure import UGNN, measure
from partition.build import build_store
from partition.config import DataConfig, PartitionConfig
from partition.errors import DataError
from partition.external import budget
from partition.external.spill import Spill
from partition.generate import GraphShape, generate
from partition.store.reader import Store
from tests.databases import execute
from tests.graphs import awkward_graph, build, fingerprint, snapshot, write
from tests.jobs import finish, start, ugnn

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads memory from /proc")


def measured(folder, *arguments):
    keys = [f"data.dir={folder / 'tables'}", f"store={folder / 'store'}", "format=json", "overwrite=true"]
    return measure([*UGNN, "partition", *keys, *arguments], folder)


@pytest.mark.parametrize("method", ["multilevel", "streaming", "hash"])
@pytest.mark.parametrize("with_nodes", [True, False])
def test_chunks_and_threads_change_nothing(tmp_path, monkeypatch, method, with_nodes):
    tables = awkward_graph(tmp_path / "tables", nodes=400, edges=3000)
    if not with_nodes:
        (tables / "nodes.parquet").unlink()
    monkeypatch.setattr("partition.assign.levels._PIECE_EDGES", 500)
    data, config = DataConfig(dir=str(tables)), PartitionConfig(parts=3, method=method)
    whole = build_store(data, config, str(tmp_path / "whole"), threads=1)
    monkeypatch.setattr(budget, "_CHUNK_BYTES", (2000, 2000))
    assert (
        build_store(data, config, str(tmp_path / "chunked"), threads=3).manifest.fingerprint
        == whole.manifest.fingerprint
    )


@pytest.mark.slow
@on_linux
def test_a_graph_larger_than_the_budget_stays_inside_it(tmp_path):
    generate(GraphShape(nodes=400_000, edges=8_000_000, features=256), str(tmp_path / "tables"))
    run = measured(tmp_path, "partition.memory=480MB")
    summary = json.loads(run.output)
    assert run.peak_bytes < 480e6 < summary["sizes"]["total_bytes"]
    assert (summary["edges"], summary["method"]) == (16_000_000, "streaming") and summary["edge_cut"] < 0.14
    shutil.rmtree(tmp_path)


@pytest.mark.exhaustive
@on_linux
def test_one_long_id_among_a_million_adds_little_memory(tmp_path):
    ids, peaks = [f"n{i}" for i in range(1_000_000)], []
    for count, middle in ((1000, "n"), (len(ids), "n"), (len(ids), "n" * 4000)):  # The first compiles.
        ids[500] = middle
        write(tmp_path / "tables", nodes={"id": ids[:count]}, edges={"src": ids[1:count], "dst": ids[: count - 1]})
        peaks.append(measured(tmp_path, "partition.method=streaming").peak_bytes)
    assert peaks[2] < 1.1 * peaks[1]


@pytest.mark.exhaustive
@on_linux
def test_over_two_gibibytes_of_id_text(tmp_path):
    def ids(numbers):
        return pc.utf8_rpad(pa.array(numbers).cast(pa.string()), 4000, "x")

    write(tmp_path / "tables", edges={"src": ids([0]), "dst": ids([549_999])})
    with pq.ParquetWriter(
        tmp_path / "tables/nodes.parquet", pa.schema({"id": pa.string()}), compression="zstd"
    ) as file:
        for first in range(0, 550_000, 5000):
            file.write_table(pa.table({"id": ids(range(first, first + 5000))}))
    assert measured(tmp_path, "partition.parts=1", "partition.memory=700MB").peak_bytes < 700e6
    store = Store(tmp_path / "store")
    store.map([0])
    stored, src = store.table(0, "nodes")["id"], store.table(0, "edges")["src"]
    assert (
        len(stored) == 550_000
        and stored.nbytes > 2**31
        and stored.take(src).sort().equals(ids([0, 549_999]).cast(stored.type))
    )
    shutil.rmtree(tmp_path)


def test_the_library_is_refused_a_graph_beyond_the_budget_and_auto_streams_it(tmp_path):
    src, dst = np.random.default_rng(0).integers(20_000, size=(2, 900_000))
    data = DataConfig(dir=str(write(tmp_path / "tables", edges={"src": src, "dst": dst})))
    with pytest.raises(
        DataError, match=r"multilevel on this graph takes about .* is 430.0 MB; partition.method=streaming"
    ):
        build_store(data, PartitionConfig(memory="430MB", method="multilevel"), str(tmp_path / "store"))
    assert build_store(data, PartitionConfig(memory="430MB"), str(tmp_path / "store")).manifest.method == "streaming"


def test_too_small_a_disk_is_refused_with_the_figures(tables, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=300_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with pytest.raises(DataError, match=r"0.\d MB for scratch files and 0.\d MB for the store, but .* has 0.3 MB free"):
        build(tmp_path, dir=str(tables))
    assert not snapshot(tmp_path)


@pytest.mark.parametrize(("parts", "features", "margin"), [(1, 16, 1.4), (32, 16, 1.15), (32, 256, 1.15)])
def test_a_disk_is_refused_only_near_what_the_build_really_takes(tmp_path, monkeypatch, parts, features, margin):
    """With one part, the estimate counts on no space being used twice."""
    generate(GraphShape(nodes=20_000, edges=400_000, features=features), str(tmp_path / "tables"))
    data = DataConfig(dir=str(tmp_path / "tables"))
    config = PartitionConfig(parts=parts, method="hash")
    monkeypatch.setattr(budget, "_CHUNK_BYTES", (1 << 20, 1 << 20))
    remove = Spill.remove
    sizes = []

    def measure_and_remove(spill):
        """The disk is at its fullest just before something is removed."""
        total = 0
        for file in (tmp_path / "measured").rglob("*"):
            with suppress(FileNotFoundError):
                total += file.stat().st_size if file.is_file() else 0
        sizes.append(total)
        remove(spill)

    with monkeypatch.context() as patch:
        patch.setattr(Spill, "remove", measure_and_remove)
        build_store(data, config, str(tmp_path / "measured"), threads=1)

    def build_with(free):
        usage = shutil.disk_usage(tmp_path)._replace(free=free)
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
        return build_store(data, config, str(tmp_path / "store"), threads=1)

    with pytest.raises(DataError, match="for scratch files"):
        build_with(max(sizes) - 1)
    assert build_with(margin * max(sizes)).manifest.parts == parts


KILLED = """
import importlib, os, sys
from launch.cli import main
module, name = sys.argv[1].rsplit(".", 1)
setattr(importlib.import_module(module), name, lambda *args: os.kill(os.getpid(), 9))
main(sys.argv[2:])
"""
LIMITED = """
import resource, sys
import launch.cli.commands
from launch.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]), resource.RLIM_INFINITY))
main(sys.argv[2:])
"""


def reused(result):
    return [line.split("'")[1] for line in result.stderr.splitlines() if "finished by an earlier run" in line]


def only_the_store(root):
    return {name for name, content in snapshot(root).items() if content} == {
        *Store(root).manifest.files,
        "_manifest.json",
    }


@pytest.mark.parametrize(
    ("dying", "stages"),
    [
        ("partition.assign.placement.has_kaminpar", ["nodes", "edges", "adjacency"]),
        ("partition.store.write.lists._find_lists", ["nodes", "edges", "placement"]),
    ],
)
def test_the_same_command_continues_after_a_kill(tables, store, tmp_path, dying, stages):
    arguments = ["partition", f"data.dir={tables}", f"store={tmp_path}", "partition.parts=4"]
    finish(start([sys.executable, "-c", KILLED, dying, *arguments]), ok=False)
    with pytest.raises(DataError, match="there is no store"):
        Store(tmp_path)
    assert reused(ugnn(*arguments)) == stages
    assert fingerprint(tmp_path) == fingerprint(store) and only_the_store(tmp_path)


@pytest.mark.exhaustive
def test_stages_of_other_tables_are_not_continued(tmp_path):
    arguments = [
        "partition",
        f"data.dir={awkward_graph(tmp_path / 'tables')}",
        f"store={tmp_path / 'killed'}",
        "partition.parts=2",
    ]
    finish(start([sys.executable, "-c", KILLED, "partition.store.write.lists._find_lists", *arguments]), ok=False)
    awkward_graph(tmp_path / "tables", seed=1)
    assert reused(ugnn(*arguments)) == []
    assert fingerprint(tmp_path / "killed") == fingerprint(build(tmp_path))


def test_a_full_disk_is_one_message_and_leaves_the_old_store(tmp_path):
    src, dst = np.random.default_rng(0).integers(3000, size=(2, 300_000))
    write(tmp_path / "tables", edges={"src": src, "dst": dst})
    root = build(tmp_path, 2, "hash")
    arguments = [
        "partition",
        f"data.dir={tmp_path / 'tables'}",
        f"store={root}",
        "partition.method=hash",
        "overwrite=true",
    ]
    before = Store(root).manifest
    (result,) = finish(start([sys.executable, "-c", LIMITED, 1_500_000, *arguments]), ok=False)
    assert result.stderr.splitlines()[-1].startswith("error: the disk is full") and "Traceback" not in result.stderr
    assert Store(root).manifest == before
    Store(root).verify()
    assert reused(ugnn(*arguments)) == ["nodes", "edges"] and only_the_store(root)


def test_scratch_can_lie_elsewhere_and_other_files_there_stay(tables, store, tmp_path):
    (tmp_path / "mine").write_text("kept")
    config = PartitionConfig(parts=4, scratch=str(tmp_path))
    assert build_store(
        DataConfig(dir=str(tables)), config, str(tmp_path / "store")
    ).manifest.fingerprint == fingerprint(store)
    assert sorted(path.name for path in Path(tmp_path).iterdir()) == ["mine", "store"]


@pytest.mark.exhaustive
@on_linux
def test_tables_with_keys_stay_inside_the_budget_from_a_database(tmp_path, postgres):
    script = """
        CREATE TABLE orders AS SELECT 7 * i AS id, i AS time FROM generate_series(1, 200000) i;
        CREATE TABLE lines AS
        SELECT 7 * (1 + i % 200000) AS order_id, array_fill(i::real, ARRAY[128]) AS feat
        FROM generate_series(1, 1200000) i;
    """
    execute(postgres, script)
    tables = ["data.nodes.orders.table=orders", "data.nodes.lines={table: lines, links: {order_id: orders}}"]
    keys = [f"data.url={postgres}", *tables, f"store={tmp_path / 'store'}", "format=json", "partition.memory=560MB"]
    run = measure([*UGNN, "partition", *keys], tmp_path)
    summary = json.loads(run.output)
    assert run.peak_bytes < 560e6 < summary["sizes"]["total_bytes"] and summary["edges"] == 2_400_000
    shutil.rmtree(tmp_path)
