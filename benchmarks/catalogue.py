"""Trains every architecture with its defaults on real data: `make train-catalogue DATA=FOLDER`.

`python -m benchmarks.catalogue FOLDER [WORD ...]` takes only the architectures, or the families, that the words name.
The table is printed as Markdown. The scores are kept under build/catalogue, so that a second call goes on with them.
Steps are timed afterwards, with nothing else running.
"""

import json
import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pyarrow.compute as pc
import pyarrow.parquet as pq

from launch.config import Config
from launch.config.settings import read_arguments
from launch.runs.folder import HISTORY
from launch.training.job import train
from partition.build import build_store
from partition.external.budget import usable_cores
from partition.store.publish import MANIFEST
from sampling.distributed.ranks import get_ranks
from unified import ZOO
from unified.catalogue import describe

BUILD = Path("build/catalogue")
MARGIN = 5
"""How many points of accuracy a node-level architecture may lose to its peer."""
_TIMED_STEPS = 5

Result = dict[str, float]
Run = tuple[str, str]
"""An architecture and a data set."""


@dataclass(frozen=True)
class DataSet:
    metric: str
    peer: str
    """The architecture whose step is the unit of time and, on nodes, whose score is to be matched."""
    arguments: str = ""
    every_nth_graph: int = 1


# The sets of graphs are trained for less than the default, and without the linear fit that would pass on its own.
_ON_GRAPHS = "task.name=graph_regression task.baseline=false train.batch_size=32 train.epochs=5"
DATA_SETS = {
    "cora": DataSet("accuracy", "gcn"),
    "actor": DataSet("accuracy", "gcn", "task.split=split_0"),
    "acm": DataSet("accuracy", "rgcn"),
    "esol": DataSet("rmse", "gin", f"{_ON_GRAPHS} task.metric=rmse"),
    "qm7": DataSet("mae", "gin", f"{_ON_GRAPHS} task.metric=mae", every_nth_graph=8),
}


def choose_data_set(name: str) -> str:
    if "positions" in describe(name)["needs"]:
        return "qm7"
    if ZOO[name].suits == "graphs":
        return "esol"
    return "acm" if ZOO[name].family == "heterogeneous" else "cora"


def prepare_store(data: Path, data_set: str, name: str) -> Path:
    """Builds the data set's store, unless it is there, with an expander if the architecture reads one."""
    has_expander = "expander" in describe(name)["needs"]
    store = BUILD / "stores" / (data_set + "-expander" * has_expander)
    if (store / MANIFEST).exists():
        return store
    tables = data / data_set
    if (step := DATA_SETS[data_set].every_nth_graph) > 1:
        tables = write_every_nth_graph(tables, step, BUILD / "tables" / data_set)
    config = Config.of({"data": {"dir": str(tables), "expander": 4 * has_expander}, "partition": {"parts": 1}})
    build_store(config.data, config.partition, str(store), config.seed)
    return store


def write_every_nth_graph(tables: Path, step: int, folder: Path) -> Path:
    graphs, nodes, edges = (pq.read_table(tables / f"{table}.parquet") for table in ("graphs", "nodes", "edges"))
    graphs = graphs[::step]
    nodes = nodes.filter(pc.is_in(nodes["graph_id"], graphs["graph_id"]))
    edges = edges.filter(pc.is_in(edges["src"], nodes["id"]))
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in {"graphs": graphs, "nodes": nodes, "edges": edges}.items():
        pq.write_table(table, folder / f"{name}.parquet")
    return folder


def train_once(name: str, data_set: str, store: Path, arguments: Sequence[str] = ()) -> Result:
    """Returns the scores of one run on one thread, and the median time of a step's computation."""
    metric = DATA_SETS[data_set].metric
    scale = 100 if metric == "accuracy" else 1
    with TemporaryDirectory() as run:
        given = [f"store={store}", f"run={run}", f"model.name={name}", "threads=1", "train.tensorboard=false"]
        given += [*DATA_SETS[data_set].arguments.split(), *arguments]
        metrics = train(Config.of(read_arguments(given)), get_ranks())
        steps = [json.loads(line) for line in Path(run, HISTORY).read_text().splitlines()]
    return {
        "val": scale * metrics["val"][metric],
        "test": scale * metrics["test"][metric],
        "trivial": scale * metrics["baseline"]["test"][metric],
        "step_seconds": median(step["compute"] for step in steps),
    }


def train_or_recall(name: str, data_set: str, store: Path) -> Result:
    file = BUILD / "results" / f"{name}-{data_set}.json"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(train_once(name, data_set, store)))
        print(f"{name} on {data_set}: {file.read_text()}", file=sys.stderr)
    return json.loads(file.read_text())


def train_all(data: Path, runs: list[Run]) -> dict[Run, Result]:
    """Trains each architecture on its data set, and those sets' peers, with a run on each core."""
    runs = list(dict.fromkeys([*((DATA_SETS[data_set].peer, data_set) for _, data_set in runs), *runs]))
    stores = {(name, data_set): prepare_store(data, data_set, name) for name, data_set in runs}
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        started = {run: pool.submit(train_or_recall, *run, stores[run]) for run in runs}
        return {run: future.result() for run, future in started.items()}


def learns(name: str, data_set: str, results: dict[Run, Result]) -> bool:
    result = results[name, data_set]
    if DATA_SETS[data_set].metric != "accuracy":
        return result["test"] < result["trivial"]
    return result["test"] >= results[DATA_SETS[data_set].peer, data_set]["test"] - MARGIN


def time_step(data: Path, name: str, data_set: str) -> float:
    store = prepare_store(data, data_set, name)
    return train_once(name, data_set, store, [f"train.max_steps={_TIMED_STEPS}"])["step_seconds"]


def describe_run(name: str, data_set: str, results: dict[Run, Result], seconds: dict[Run, float]) -> list[str]:
    peer_run = DATA_SETS[data_set].peer, data_set
    result, peer = results[name, data_set], results[peer_run]
    is_accuracy = DATA_SETS[data_set].metric == "accuracy"
    digits = 2 if data_set == "esol" else 1
    scores = [result["test"], peer["test"] if is_accuracy else result["trivial"]]
    step = seconds[name, data_set]
    times = [f"{1000 * step:.0f}", f"{step / seconds[peer_run]:.1f}"]
    verdict = "" if learns(name, data_set, results) else "miss"
    return [f"`{name}`", data_set, *(f"{score:.{digits}f}" for score in scores), *times, verdict]


def main(data: Path, words: list[str]) -> None:
    names = [name for name, entry in ZOO.items() if not words or name in words or entry.family in words]
    runs = [(name, choose_data_set(name)) for name in names]
    results = train_all(data, runs)
    # An architecture for graphs whose neighbours differ may lose on Cora, and so gets a second trial.
    second_trials = [(name, "actor") for name, first in runs if first == "cora" and not learns(name, first, results)]
    results |= train_all(data, second_trials)
    seconds = {run: time_step(data, *run) for run in results}
    header = ["", "Data", "Test", "Baseline", "Step, ms", "Over the peer's", ""]
    in_order = sorted([*runs, *second_trials], key=lambda run: names.index(run[0]))
    rows = [describe_run(*run, results, seconds) for run in in_order]
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_dir():
        sys.exit("error: name the folder of data sets, as in `make train-catalogue DATA=data`")
    main(Path(sys.argv[1]), sys.argv[2:])
