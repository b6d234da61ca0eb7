"""Generates, partitions, checks and trains on large graphs: `python -m benchmarks.partition_scale [EDGES ...]`.

Each has a node for every 20 edges. Its files go under build/, and are removed afterwards. They take 42 bytes of disk
for each edge, so `1.6e9` needs 67 GB.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import psutil
import pyarrow.parquet as pq

from benchmarks.measure import UGNN, measure
from launch import console
from partition.arrays import to_numpy
from partition.store.reader import Store

PARTS = 64
MEMORY = "8GB"
FEATURES = 16
STEPS = 100
SAMPLE = 10_000
_DISK_BYTES_PER_EDGE = 42  # 10 for the tables, and the rest for the build


def check(tables: Path, store: Store) -> None:
    """The counts, and the neighbours and features of some nodes and of each part's largest hub, against the tables."""
    store.map(list(range(PARTS)))
    (nodes,) = store.manifest.node_types
    (relation,) = store.manifest.relations
    ids = np.concatenate([store.table(part, "nodes")["id"].to_numpy() for part in range(PARTS)])
    rng = np.random.default_rng(0)
    stored = []
    features = {}
    for part, (first, base) in enumerate(zip(nodes.bounds, relation.bounds[:-1], strict=False)):
        offsets = store.lists(0).offsets[part] - base  # Nearly every node has edges, so every node has a list.
        src = store.table(part, "edges")["src"]
        for row in {*rng.integers(len(offsets) - 1, size=SAMPLE // PARTS), np.diff(offsets).argmax()}:
            stored.append(ids[first + row] << 32 | ids[src.to_numpy()[offsets[row] : offsets[row + 1]]])
            features[ids[first + row]] = to_numpy(store.table(part, "nodes")["feat"])[row]
    chosen = np.zeros(nodes.count, bool)
    table_edges = []
    rows = 0
    chosen[list(features)] = True
    for batch in pq.ParquetFile(tables / "edges.parquet", pre_buffer=False).iter_batches(1 << 22):
        u = batch["src"].to_numpy()
        v = batch["dst"].to_numpy()
        for dst, src in ((u, v), (v, u)):
            table_edges.append(dst[chosen[dst]] << 32 | src[chosen[dst]])
        rows += len(u)
    for batch in pq.ParquetFile(tables / "nodes.parquet", pre_buffer=False).iter_batches(1 << 20, None, ["id", "feat"]):
        wanted = chosen[batch["id"].to_numpy()]
        np.testing.assert_array_equal(
            to_numpy(batch["feat"])[wanted].ravel(), np.ravel([features[i] for i in batch["id"].to_numpy()[wanted]])
        )
    np.testing.assert_equal(relation.count, 2 * rows)
    np.testing.assert_array_equal(np.sort(ids), np.arange(pq.read_metadata(tables / "nodes.parquet").num_rows))
    np.testing.assert_array_equal(np.sort(np.concatenate(stored)), np.sort(np.concatenate(table_edges)))


def choose_width(num_nodes: int) -> int:
    """Returns the default width, or a quarter of it where scoring could not keep a layer's states in the page cache."""
    return 64 if 4 * 64 * num_nodes < 0.6 * psutil.virtual_memory().total else 16


def run(edges: int, folder: Path) -> dict[str, Any]:
    if (free := shutil.disk_usage(folder).free) < (need := _DISK_BYTES_PER_EDGE * edges):
        sys.exit(f"{edges:,} edges take {need / 1e9:.0f} GB of disk, and {free / 1e9:.0f} GB is free")
    tables = folder / "tables"
    store = folder / "store"
    measure(
        [*UGNN, "generate", f"out={tables}", f"nodes={edges // 20}", f"edges={edges}", f"features={FEATURES}"], folder
    )
    keys = [f"store={store}", f"partition.parts={PARTS}", f"partition.memory={MEMORY}", "format=json"]
    built = measure([*UGNN, "partition", f"data.dir={tables}", *keys], folder)
    summary = json.loads(built.output)
    check(tables, Store(store))
    shutil.rmtree(tables)
    width = choose_width(summary["nodes"])
    keys += [f"run={folder / 'run'}", f"train.max_steps={STEPS}", f"model.hidden={width}"]
    trained = measure([*UGNN, "train", *keys], folder)
    losses = [json.loads(line)["loss"] for line in (folder / "run" / "history.jsonl").read_text().splitlines()]
    return {
        **{key: summary[key] for key in ("nodes", "method", "edge_cut", "balance", "lightest")},
        "seconds": built.seconds,
        "ns_per_edge": 1e9 * built.seconds / edges,
        "peak_gb": built.peak_bytes / 1e9,
        "peak_disk_gb": built.disk_bytes / 1e9,
        "store_gb": summary["sizes"]["total_bytes"] / 1e9,
        "training": {
            "width": width,
            "steps": len(losses),
            "first_and_last_losses": [mean(losses[:5]), mean(losses[-5:])],
            "test_accuracy": json.loads(trained.output)["test"]["accuracy"],
            "seconds_with_scoring": trained.seconds,
            "peak_gb": trained.peak_bytes / 1e9,
        },
    }


if __name__ == "__main__":
    Path("build").mkdir(exist_ok=True)
    for edges in [int(float(word)) for word in sys.argv[1:]] or [10**8, 10**9]:
        with tempfile.TemporaryDirectory(dir="build") as name:
            console.report({f"{edges:,}": run(edges, Path(name))}, "table")
