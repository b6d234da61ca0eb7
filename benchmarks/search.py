"""`ugnn search` on four graphs, beside a default GCN: `python -m benchmarks.search FOLDER [NAME ...] [key=value ...]`.

All have the same settings, but for the metric that their data set is scored by, and use its first split. Searches are
kept under build/search.
"""

import sys
from pathlib import Path
from typing import Any

from launch import console, tools
from launch.config import Config
from launch.training.job import train
from partition.build import build_store
from partition.config import DataConfig, PartitionConfig
from partition.store.publish import MANIFEST
from sampling.distributed.ranks import get_ranks

METRICS = {"cora": "accuracy", "actor": "accuracy", "minesweeper": "roc_auc", "chameleon_filtered": "accuracy"}
BUILD = Path("build/search")


def compare(data: Path, name: str, arguments: list[str]) -> dict[str, Any]:
    store, metric = BUILD / name / "store", METRICS[name]
    if not (store / MANIFEST).exists():
        build_store(DataConfig(dir=str(data / name)), PartitionConfig(), str(store))
    common: dict[str, Any] = {"store": str(store), "task": {"metric": metric}}
    found = tools.search(*arguments, **common, run=str(BUILD / name))
    gcn = train(Config.of(common | {"model": {"name": "gcn"}, "run": str(BUILD / name / "gcn")}), get_ranks())
    scores = {split: 100 * found["best"][split][metric] for split in ("val", "test")}
    trials, winner = sum(found["trials"].values()), found["leaderboard"][0]
    about = {key: winner[key] for key in ("start", "changed", "layers")}
    return {"data": name, "trials": trials, **about, **scores, "gcn_test": 100 * gcn["test"][metric]}


if __name__ == "__main__":
    console.start_logging(True)
    names, arguments = ([word for word in sys.argv[2:] if ("=" in word) == own] for own in (False, True))
    console.report([compare(Path(sys.argv[1]), name, arguments) for name in names or METRICS], "table")
