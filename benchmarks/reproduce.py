"""Our test scores beside the published ones: `make reproduce DATA=FOLDER`.

Each config is partitioned and trained as `ugnn partition` and `ugnn train` do it, once for each
seed or split, with a run on each core. Runs are kept under build/reproduce, so that a second call goes on with them.
`python -m benchmarks.reproduce FOLDER [WORD ...]` takes only the rows whose names hold one of the words.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from launch import console
from launch.config import Config
from launch.config.settings import read_arguments
from launch.training.job import train
from partition.build import build_store
from partition.external.budget import usable_cores
from partition.store.publish import MANIFEST
from sampling.distributed.ranks import get_ranks

CONFIGS = Path(__file__).parent.parent / "configs"
BUILD = Path("build/reproduce")
_SAMPLED = 2  # points that a sampler may lose to the full graph
_FRACTIONS = ("mrr", "rmse", "mae")  # The other metrics are shown in percent.


@dataclass(frozen=True)
class Row:
    config: str
    floor: float | None
    """The worst mean that counts as reproduced."""
    published: str = ""
    runs: int = 3
    vary: str = ""
    """A key that follows the run's number, as the seed does."""
    variant: str = ""
    arguments: str = ""

    @property
    def name(self) -> str:
        return f"{self.config} {self.variant}".strip()

    def settings(self, data: Path, run: int) -> Config:
        arguments = [f"config={CONFIGS / self.config}.yaml", *self.arguments.split(), *self.vary.format(run).split()]
        config = Config.of(read_arguments(arguments))
        store = f"store={BUILD / Path(config.path('store'))}"
        paths = [
            f"data.dir={data / Path(str(config.data.dir)).name}",
            store,
            f"run={BUILD / 'runs' / self.name / str(run)}",
        ]
        return Config.of(read_arguments([*arguments, *paths, f"seed={run}", "threads=1"]))


_SPLIT = "task.split=split_{}"
_FOLD = "task.fold={}"
_SUBGRAPHS = "sampler.subgraph_nodes=1400 train.epochs=100"
ROWS = [
    Row("cora_gcn", None, "81.5", variant="full", arguments="sampler.name=full"),
    Row("cora_gcn", None, variant="neighbor"),
    Row("cora_gcn", None, variant="labor", arguments="sampler.name=labor"),
    Row("cora_gcn", None, variant="shadow", arguments="sampler.name=shadow"),
    Row("cora_gcn", None, variant="cluster", arguments=f"sampler.name=cluster {_SUBGRAPHS}"),
    *(
        Row(
            "cora_gcn",
            None,
            variant=f"saint {method}",
            arguments=f"sampler.name=saint sampler.method={method} {_SUBGRAPHS}",
        )
        for method in ("node", "edge", "walk")
    ),
    Row("cora_gat", 81, "82.1"),
    Row("cora_appnp", 82.5, "83.7"),
    Row("cora_gcnii", 83.5, "85.5"),
    Row("cora_sgformer", 81.5, "84.5"),
    Row("cora_links", 90),
    Row("minesweeper_sage", 92.5, "93.5", vary=_SPLIT),
    Row("minesweeper_polynormer", 93, vary=_SPLIT),
    Row("actor_gprgnn", 34, "34.6", vary=_SPLIT),
    Row("chameleon_gcn", 40, "41.3", 10, _SPLIT),
    Row("imdb_rgcn", 48, "48.5"),
    Row("imdb_han", 55, "57.8"),
    Row("acm_hgt", 86),
    Row("wn18rr_distmult", 0.33, "0.416"),
    Row("proteins_gin", 72, "74.1", 10, _FOLD),
    Row("exp_cin", 95),
    Row("exp_cin", None, "50", variant="as gin", arguments="model.name=gin"),
    Row("esol_gine", 1.0),
    Row("qm7_schnet", 10),
]


def score(settings: dict[str, Any]) -> float:
    """Trains one run in a worker, which is sent plain settings since a config's classes are made at run time."""
    config = Config.of(settings)
    metric = str(config.task.metric)
    return train(config, get_ranks())["test"][metric] * (1 if metric in _FRACTIONS else 100)


def reproduce(data: Path, rows: list[Row]) -> list[dict[str, Any]]:
    configs = {row: [row.settings(data, run) for run in range(row.runs)] for row in rows}
    for first, *_ in configs.values():
        if not Path(first.path("store"), MANIFEST).exists():
            build_store(first.data, first.partition, first.path("store"), first.seed)
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool, console.progress() as bars:
        started = {
            row: [pool.submit(score, config.model_dump(exclude_unset=True)) for config in runs]
            for row, runs in configs.items()
        }
        scores = {row: [run.result() for run in started[row]] for row in bars.track(rows, description="training")}
    full = mean(scores.get(ROWS[0]) or [float("nan")])
    report = []
    for row, runs in scores.items():
        metric = str(configs[row][0].task.metric)
        floor = row.floor
        if row.config == ROWS[0].config and row != ROWS[0] and ROWS[0] in scores:
            floor = round(full - _SAMPLED, 1)
        met = floor is None or (mean(runs) <= floor if metric in ("rmse", "mae") else mean(runs) >= floor)
        digits = 3 if metric in _FRACTIONS else 1
        figures = {
            "ours": f"{mean(runs):.{digits}f} ± {stdev(runs):.{digits}f}",
            "runs": len(runs),
            "published": row.published or "-",
        }
        report.append(
            {"config": row.name, "metric": metric, **figures, "floor": str(floor or "-"), "": "" if met else "MISS"}
        )
    return report


if __name__ == "__main__":
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_dir():
        sys.exit("error: name the folder of data sets, as in `make reproduce DATA=data`")
    console.start_logging(True)
    words = sys.argv[2:] or [""]
    console.report(reproduce(Path(sys.argv[1]), [row for row in ROWS if any(w in row.name for w in words)]), "table")
