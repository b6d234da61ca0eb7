"""Reads what a run predicts."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from launch.inference.job import infer
from tests.jobs import config


def predictions(run, split="test"):
    return pq.read_table(run / "predictions").filter(pc.field("split") == split).to_pydict()


def inferred(run, ranks, arguments="", **table):
    """What `ugnn infer` writes for a table of nodes or of pairs."""
    pq.write_table(pa.table(table), run.parent / "request.parquet")
    key = "pairs" if "src" in table else "nodes"
    given = [f"run={run}", "overwrite=true", f"infer.{key}={run.parent / 'request.parquet'}", *arguments.split()]
    return pq.read_table(sorted(Path(infer(config(*given), ranks)["output"]).glob("*/*.parquet"))).to_pydict()
