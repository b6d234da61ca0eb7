"""Exact all-pairs attention over large graphs, inside a budget: `python -m benchmarks.infer_scale [NODES ...]`.

Each generated graph has ten edge rows for a node. Its files go under build/, and are removed afterwards.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks.measure import UGNN, measure
from launch import console

MEMORY = "2GB"
MODEL = [  # Each layer has SGFormer's attention beside a GCN.
    "model.layer.channels=[heads, one]",
    "model.layer.propagation=[{name: kernelized, features: sgformer, share: 0.2}, {name: symmetric, share: 0.8}]",
    "model.layer.ego=identity",
    "model.layer.update={name: activation, norm: layer}",
    "model.hidden=64",
    "model.layers=2",
]


def build(nodes: int, folder: Path) -> str:
    tables = folder / "tables"
    store = folder / f"store-{nodes}"
    measure([*UGNN, "generate", f"out={tables}", f"nodes={nodes}", f"edges={10 * nodes}", "features=32"], folder)
    measure([*UGNN, "partition", f"data.dir={tables}", f"store={store}", "partition.method=streaming"], folder)
    shutil.rmtree(tables)
    return f"store={store}"


def run(sizes: list[int], folder: Path) -> dict[str, Any]:
    """One model, trained on a small graph, embeds them all. Its first use compiles any kernels that are not cached."""
    trained = f"run={folder / 'run'}"
    results = {}
    measure([*UGNN, "train", build(20_000, folder), trained, *MODEL, "train.epochs=5"], folder)
    for nodes in sizes:
        output = folder / f"output-{nodes}"
        keys = [trained, build(nodes, folder), f"infer.output={output}", f"infer.memory={MEMORY}", "format=json"]
        embedded = measure([*UGNN, "infer", *keys], folder)
        rows = sum(pq.read_metadata(file).num_rows for file in output.glob("node/*.parquet"))
        if not rows == nodes == json.loads(embedded.output)["nodes"]:
            sys.exit(f"the output has {rows:,} rows for {nodes:,} nodes")
        results[f"{nodes:,}"] = {
            "seconds": embedded.seconds,
            "peak_gb": embedded.peak_bytes / 1e9,
            "peak_disk_gb": embedded.disk_bytes / 1e9,
        }
    return results


if __name__ == "__main__":
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as name:
        console.report(run([int(float(word)) for word in sys.argv[1:]] or [10**6, 10**7], Path(name)), "table")
