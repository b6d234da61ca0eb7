"""`ugnn partition` beside DGL's `partition_graph` on the reference graph: `python -m benchmarks.partition_speed`.

Ours is timed as a whole command, from the tables. Of DGL's process only that one call is timed: reading the
tables and building its graph are free. It takes `key=value` overrides.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.measure import UGNN, folder_bytes, measure
from benchmarks.workload import prepare
from launch import console
from partition.arrays import to_numpy

MEMORY = "2GB"


def run_dgl(tables: str, out: str, parts: str) -> None:
    os.environ.setdefault("DGLBACKEND", "pytorch")
    import dgl

    def column(table: str, name: str) -> np.ndarray:
        batches = pq.ParquetFile(f"{tables}/{table}.parquet").iter_batches(columns=[name])
        return np.concatenate([to_numpy(b[0]) if name != "split" else b[0].to_numpy(False) == "train" for b in batches])

    ends = [column("edges", end) for end in ("src", "dst")]
    labels = torch.from_numpy(column("nodes", "label"))
    graph = dgl.graph(tuple(torch.from_numpy(np.concatenate(e)) for e in (ends, ends[::-1])), num_nodes=len(labels))
    del ends
    graph.ndata.update(label=labels, feat=torch.from_numpy(column("nodes", "feat")))
    graph.ndata["train_mask"] = torch.from_numpy(column("nodes", "split"))
    pa.default_memory_pool().release_unused()
    start = time.perf_counter()
    dgl.distributed.partition_graph(graph, "graph", int(parts), out)
    print(time.perf_counter() - start)


def compare(arguments: list[str]) -> None:
    console.start_logging(True)
    config = prepare(arguments)
    tables = config.path("out")
    parts = config.partition.parts
    with tempfile.TemporaryDirectory(dir=Path(tables).parent) as name:
        folder = Path(name)
        keys = [f"data.dir={tables}", f"store={folder / 'ours'}", f"partition={{parts: {parts}, memory: {MEMORY}}}"]
        ours = measure([*UGNN, "partition", *keys, "format=json"], folder)
        dgl = measure([sys.executable, "-m", __spec__.name, "dgl", tables, f"{folder}/dgl", str(parts)], folder)
        sizes = [folder_bytes(folder / side) for side in ("ours", "dgl")]
        seconds = float(dgl.output.split()[-1])
    report = {
        "seconds": {"ours": ours.seconds, "dgl": seconds, "ratio": seconds / ours.seconds},
        "peak_gb": {"ours": ours.peak_bytes / 1e9, "dgl": dgl.peak_bytes / 1e9},
        "written_gb": {"ours": sizes[0] / 1e9, "dgl": sizes[1] / 1e9, "share": sizes[0] / sizes[1]},
        "ours": {key: json.loads(ours.output)[key] for key in ("method", "edge_cut", "balance")},
    }
    console.report(report, config.format)


if __name__ == "__main__":
    if sys.argv[1:2] == ["dgl"]:
        run_dgl(*sys.argv[2:])
    else:
        compare(sys.argv[1:])
