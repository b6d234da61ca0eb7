"""`ugnn diagnose`: where a trained model loses information, and on which nodes it errs."""

import json
from typing import Any

import numpy as np
import torch

from launch import console
from launch.analysis import findings
from launch.analysis.edges import in_degrees
from launch.analysis.excerpt import excerpt
from launch.analysis.homophily import Agreement
from launch.analysis.profile import labels_and_splits
from launch.analysis.report import page
from launch.config import Config
from launch.errors import ConfigError
from launch.inference.trained import Trained, read_best
from launch.runs.folder import HISTORY, VALIDATION, RunFolder
from partition.files.location import Location
from partition.store.manifest import SPLITS, UNLABELLED
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import Ranks
from unified import Model
from unified.analysis.anatomy import slots_of
from unified.analysis.signals import sensitivity, smoothness

_REPORT = "report.html"


def diagnose(config: Config, ranks: Ranks) -> dict[str, Any]:
    run, asked = RunFolder(config.path("run"), ranks), config.diagnose
    output = Location.of(asked.output) if asked.output else run.root / _REPORT
    if asked.output and output.exists() and not config.overwrite:
        raise ConfigError(f"{output} exists; overwrite=true replaces it")
    saved, checkpoint, _ = read_best(run)
    store = ShardedGraph(config.store or saved.path("store"), ranks, config.verify)
    trained = Trained(run, checkpoint, saved, store, torch.device("cpu"))
    model, piece = trained.model, excerpt(trained.graph, trained.traits.needs, asked.nodes)
    assert isinstance(model, Model)
    features = {kind: torch.from_numpy(trained.features[kind].take(own)).float() for kind, own in piece.nodes.items()}
    layers, distances = (
        smoothness(model, piece.graph, features),
        sensitivity(model, piece.graph, features, asked.probes),
    )
    degrees, homophily = _accuracies(trained, store) if trained.task.level == "node" else ([], [])
    verdicts = [findings.oversmoothing(layers), findings.oversquashing(distances)]
    found = {
        "report": str(output),
        "run": str(run.root),
        "store": str(store.store.root),
        "model": saved.model.name,
        "slots": slots_of(model.config.spec),
        "graph": piece.summary(),
        "oversmoothing": verdicts[0]["found"],
        "oversquashing": verdicts[1]["found"],
        "findings": [*verdicts, *findings.by_degree(degrees), *findings.by_homophily(homophily)],
        "layers": layers,
        "distances": distances,
        "accuracy_by_degree": degrees,
        "accuracy_by_local_homophily": homophily,
    }
    output.write(page(found, _lines(run, HISTORY), _lines(run, VALIDATION), str(trained.task.config.metric)).encode())
    return found


def _lines(run: RunFolder, name: str) -> list[dict[str, Any]]:
    """A run that is still going may have half a last line."""
    content = (run.root / name).read() if (run.root / name).exists() else b""
    return [json.loads(line) for line in content.split(b"\n")[:-1]]


@torch.no_grad()
def _accuracies(trained: Trained, store: ShardedGraph) -> tuple[list[dict[str, Any]], ...]:
    """Of the validation nodes, from exact inference. No test label is read."""
    kind = str(trained.task.config.node_type)
    about = store.manifest.node_type(kind)
    if trained.meta.target.kind != "class" or about.classes != trained.meta.target.classes:
        return [], []
    labels, codes = labels_and_splits(store, trained.task.config, trained.config)
    labels[codes == SPLITS["test"]] = UNLABELLED
    nodes, right = np.flatnonzero((codes == SPLITS["val"]) & (labels >= 0)), np.zeros(len(labels), bool)
    with console.progress() as bars, console.watched(bars, "predicting") as watch:
        for table, own, rows in trained.embeddings(watch, {kind: nodes}):
            if table == store.nodes(kind):
                right[own] = trained.readout(rows).argmax(1).numpy() == labels[own]
    degrees, local = in_degrees(store, kind)[nodes], Agreement.of(store, kind, labels).local[nodes]
    return _grouped(right[nodes], degrees, np.r_[0, 2 ** np.arange(33)]), _grouped(
        right[nodes], local, np.arange(6) / 5
    )


def _grouped(right: np.ndarray, values: np.ndarray, bounds: np.ndarray) -> list[dict[str, Any]]:
    counts, hits = (np.histogram(own[~np.isnan(own)], bounds)[0] for own in (values, values[right]))
    rows = zip(bounds.tolist(), bounds[1:].tolist(), counts.tolist(), hits.tolist(), strict=False)
    return [
        {"from": low, "to": high, "nodes": count, "accuracy": own / count} for low, high, count, own in rows if count
    ]
