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
    store = BUILD / name / "store"
    metric = METRICS[name]
    if not (store / MANIFEST).exists():
        build_store(DataConfig(dir=str(data / name)), PartitionConfig(), str(store))
    common: dict[str, Any] = {"store": str(store), "task": {"metric": metric}}
    result = tools.search(*arguments, **common, run=str(BUILD / name))
    gcn = train(Config.of(common | {"model": {"name": "gcn"}, "run": str(BUILD / name / "gcn")}), get_ranks())
    scores = {split: 100 * result["best"][split][metric] for split in ("val", "test")}
    trials = sum(result["trials"].values())
    winner = result["leaderboard"][0]
    choices = {key: winner[key] for key in ("start", "changed", "layers")}
    return {"data": name, "trials": trials, **choices, **scores, "gcn_test": 100 * gcn["test"][metric]}


if __name__ == "__main__":
    console.start_logging(True)
    names = [word for word in sys.argv[2:] if "=" not in word]
    arguments = [word for word in sys.argv[2:] if "=" in word]
    console.report([compare(Path(sys.argv[1]), name, arguments) for name in names or METRICS], "table")
