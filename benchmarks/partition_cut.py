"""The cut of each method beside KaMinPar's: `python -m benchmarks.partition_cut FOLDER ...`.

A folder holds nodes.parquet and edges.parquet, with ids from 0 in row order. KaMinPar gets the simple undirected
graph, 3% of imbalance and every core. All cuts are shares of the edges that a store holds, as in `ugnn inspect`.
"""

import os
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from launch import console
from partition.build import build_store
from partition.config import DataConfig, PartitionConfig
from partition.store.summary import summarize

PARTS = 8
SEEDS = 3


def library_cuts(folder: Path, scratch: Path) -> list[float]:
    import kaminpar  # Not every Python has it.

    count = pq.read_metadata(folder / "nodes.parquet").num_rows
    u, v = (column.to_numpy() for column in pq.read_table(folder / "edges.parquet", columns=["src", "dst"]).columns)
    pairs = np.concatenate([u << 32 | v, v << 32 | u])
    pairs.sort()
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    stored = len(pairs)
    pairs = pairs[pairs >> 32 != pairs & 0xFFFFFFFF]
    with (scratch / "graph").open("wb") as file:
        np.array([1 | 2 | 8, count, len(pairs)]).tofile(file)
        (8 * (4 + count) + 4 * np.searchsorted(pairs, np.arange(count + 1) << 32)).tofile(file)
        pairs.astype(np.int32).tofile(file)
    del u, v, pairs
    graph = kaminpar.load_graph(str(scratch / "graph"), kaminpar.GraphFileFormat.PARHIP)
    cuts = []
    for seed in range(SEEDS):
        kaminpar.reseed(seed)
        parts = kaminpar.KaMinPar(os.cpu_count() or 1, kaminpar.default_context()).compute_partition(graph, PARTS, 0.03)
        cuts.append(2 * kaminpar.edge_cut(graph, parts) / stored)
    return cuts


def unevenness(summary: dict[str, Any], load: str) -> float:
    """How far from an even share the fullest or the emptiest part is."""
    return max(summary["balance"][load] - 1, 1 - summary["lightest"][load])


def compare(folder: Path, scratch: Path) -> dict[str, Any]:
    def build(seed: int, **settings: Any) -> dict[str, Any]:
        config = PartitionConfig(parts=PARTS, method="streaming", **settings)
        return summarize(build_store(DataConfig(dir=str(folder)), config, str(scratch / "store"), seed, overwrite=True))

    library = median(library_cuts(folder, scratch))
    by_nodes = [build(seed, balance=["nodes"]) for seed in range(SEEDS)]
    by_all = [build(seed) for seed in range(SEEDS)]
    return {
        "graph": folder.name,
        "kaminpar": library,
        "streaming": median(summary["edge_cut"] for summary in by_nodes),
        "worst_ratio": max(summary["edge_cut"] for summary in by_nodes) / library,
        "uneven": max(unevenness(summary, "nodes") for summary in by_nodes),
        "default_cut": median(summary["edge_cut"] for summary in by_all),
        "default_uneven": max(unevenness(summary, load) for summary in by_all for load in summary["balance"]),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        console.report([compare(Path(folder), Path(scratch)) for folder in sys.argv[1:]], "table")
