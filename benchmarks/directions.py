"""What ten times the relations, node types, classes, parts or files cost, on a graph of the same size.

    python -m benchmarks.directions [DIRECTION ...] [size=1] [clock=wall] [until=inference] [steps=60] [KEY=VALUE ...]

`size=0.1` takes a tenth of the nodes and edges, `clock=cpu` counts processor time, and `until=partition` only builds.
Other keys go to the jobs. The direction `large` builds 1,500 relations with 5M edges and trains on them for `steps`.

`ratio` is the cost at ten times over the cost at one. `beyond` is the same, once the growth of what the weights and
the outputs themselves need has been taken off. Its files go under build/, and are removed afterwards.
"""

import json
import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.measure import UGNN, measure
from benchmarks.planted import PlantedGraph
from launch import console

# It is the default at full size. A small graph would rank all its nodes, and so be no quicker.
_CANDIDATES = "task.candidates=1000"
_LARGE = PlantedGraph(nodes=500_000, edges=5_000_000, relations=1500, classes=0, is_local=False)


@dataclass(frozen=True)
class Direction:
    varied: str
    """A field of the graph, or `parts`."""
    count: int
    graph: PlantedGraph = PlantedGraph()  # noqa: RUF009  (immutable)


DIRECTIONS = {
    "relations": Direction("relations", 150),
    "relations-links": Direction("relations", 150, PlantedGraph(classes=0)),
    "types": Direction("node_types", 10),
    "types-links": Direction("node_types", 10, PlantedGraph(classes=0)),
    "classes": Direction("classes", 1000, PlantedGraph(nodes=50_000, edges=500_000)),
    "parts": Direction("parts", 8),
    "files": Direction("files", 100),
}


@dataclass(frozen=True)
class Options:
    keys: list[str]
    size: str = "1"
    clock: str = "wall"
    until: str = "inference"
    steps: str = "60"

    def shrink(self, graph: PlantedGraph) -> PlantedGraph:
        size = float(self.size)
        return replace(graph, nodes=round(graph.nodes * size), edges=round(graph.edges * size))


def measure_stages(direction: Direction, count: int, options: Options, folder: Path) -> dict[str, dict[str, float]]:
    """Returns the cost of each stage, from a process of its own."""
    graph = options.shrink(direction.graph)
    keys = ["task.name=node_classification" if graph.classes else _CANDIDATES, *options.keys]
    if direction.varied == "parts":
        keys = [f"partition.parts={count}", *keys]
        tiny = graph
    else:
        tiny = graph.with_count(direction.varied, 20)
        graph = graph.with_count(direction.varied, count)
    graph.write(folder / "measured" / "tables")
    replace(tiny, nodes=3000, edges=6000).write(folder / "tiny" / "tables")
    last_stage = "partition" if direction.varied == "files" else options.until  # The stores are the same.
    arguments = [str(folder / "tiny"), str(folder / "measured"), last_stage, options.clock, *keys]
    costs = json.loads(measure([sys.executable, "-m", "benchmarks.stages", *arguments], folder).output)
    shutil.rmtree(folder)
    return costs


def compare(name: str, options: Options, folder: Path) -> dict[str, list[dict[str, str]]]:
    """Returns a table of the times and one of the memory, with a row for each stage."""
    direction = DIRECTIONS[name]
    count = direction.count
    if direction.varied == "classes":  # Each needs several nodes.
        count = round(count * float(options.size))
    few = measure_stages(direction, count, options, folder)
    many = measure_stages(direction, 10 * count, options, folder)
    tables = {}
    for title, key, unit in (("seconds", "seconds", 1), ("MB", "bytes", 1e6)):
        rows = []
        for stage in few:
            costs = [each[stage][key] / unit for each in (few, many)]
            needs = [each[stage][f"needed_{key}"] / unit for each in (few, many)]
            base = max(costs[0], 1e-3)
            figures = {"1x": costs[0], "10x": costs[1], "needed 1x": needs[0], "needed 10x": needs[1]}
            figures |= {"ratio": costs[1] / base, "beyond": (costs[1] - (needs[1] - needs[0])) / base}
            rows.append({"stage": stage} | {column: f"{value:,.2f}" for column, value in figures.items()})
        tables[f"{name}, {count:,} to {10 * count:,}: {title}"] = rows
    return tables


def train_large(options: Options, folder: Path) -> dict[str, Any]:
    """Runs the commands as a user would, so their times include their start."""
    options.shrink(_LARGE).write(folder / "tables")
    keys = [f"store={folder / 'store'}", "format=json", *options.keys]
    built = measure([*UGNN, "partition", f"data.dir={folder / 'tables'}", *keys], folder)
    results: dict[str, Any] = {"partition": {"seconds": built.seconds, "peak_gb": built.peak_bytes / 1e9}}
    if options.until != "partition":
        training = [f"run={folder / 'run'}", f"train.max_steps={options.steps}", _CANDIDATES]
        trained = measure([*UGNN, "train", *training, *keys], folder)
        metrics = json.loads(trained.output)
        results["train"] = {"steps": metrics["steps"], "seconds": trained.seconds, "peak_gb": trained.peak_bytes / 1e9}
        results["test_mrr"] = {"model": metrics["test"]["mrr"], "baseline": metrics["baseline"]["test"]["mrr"]}
    shutil.rmtree(folder)
    return {"large": results}


def main(arguments: list[str]) -> None:
    known = [*DIRECTIONS, "large"]
    names = [word for word in arguments if "=" not in word] or known
    if unknown := set(names) - set(known):
        sys.exit(f"{unknown.pop()!r} is none of the directions: {', '.join(known)}")
    settings = dict(word.split("=", 1) for word in arguments if "=" in word)
    own = {key: settings.pop(key) for key in ("size", "clock", "until", "steps") if key in settings}
    options = Options([f"{key}={value}" for key, value in settings.items()], **own)
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as scratch:
        for name in names:
            folder = Path(scratch, name)
            console.report(train_large(options, folder) if name == "large" else compare(name, options, folder), "table")


if __name__ == "__main__":
    main(sys.argv[1:])
