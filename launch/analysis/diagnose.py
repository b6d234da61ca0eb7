"""`ugnn diagnose`: where a trained model loses information, and on which nodes it errs."""

import json
from typing import Any

import numpy as np
import torch

from launch import console
from launch.analysis import findings
from launch.analysis.edges import count_in_degrees
from launch.analysis.excerpt import load_excerpt
from launch.analysis.homophily import LabelHomophily
from launch.analysis.mistakes import DEGREE_BOUNDS, average_in_bins, measure_mistakes
from launch.analysis.pages import choose_page
from launch.analysis.profile import read_labels_and_splits
from launch.analysis.report import render_report
from launch.config import Config
from launch.inference.trained import TrainedModel, read_saved_run
from launch.runs.folder import HISTORY, PREDICTIONS, VALIDATION, RunFolder
from launch.tasks.label_table import with_label_table
from partition.files.location import Location
from partition.store.manifest import SPLITS, UNLABELLED
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import Ranks
from unified import Model
from unified.analysis.anatomy import slots_of
from unified.analysis.signals import sensitivity, smoothness

_REPORT = "report.html"


def diagnose(config: Config, ranks: Ranks) -> dict[str, Any]:
    """Measures a run's best model, writes the report, and returns its figures."""
    options = config.diagnose
    folder = RunFolder(config.path("run"), ranks)
    output = choose_page(options.output, folder.root / _REPORT, config.overwrite)
    run = read_saved_run(folder)
    predictions = folder.root / PREDICTIONS
    if tasks := run.checkpoint.meta.tasks:
        predictions /= config.infer.task or next(iter(tasks))
    run = run.with_one_task(config.infer.task)
    store = ShardedGraph(config.store or run.config.path("store"), ranks, config.verify)
    trained = TrainedModel(run, store, torch.device("cpu"))
    model = trained.model
    assert isinstance(model, Model)

    view, as_of = trained.find_final_view()
    excerpt = load_excerpt(view, trained.traits.needs, options.nodes, as_of)
    features = {
        ntype: torch.from_numpy(trained.features[ntype].take(nodes)).float() for ntype, nodes in excerpt.nodes.items()
    }
    layers = smoothness(model, excerpt.graph, features)
    distances = sensitivity(model, excerpt.graph, features, options.probes)
    if not trained.meta.target.timed_labels:
        store = with_label_table(store, run.config.task, trained.infer_config.memory)
    by_degree, by_homophily = _break_down_accuracy(trained, store, run.config.sampler.temporal, run.config.seed)
    mistakes = measure_mistakes(trained, predictions / "val.parquet")

    oversmoothing = findings.judge_oversmoothing(layers)
    oversquashing = findings.judge_oversquashing(distances)
    weak_groups = findings.judge_low_degree(by_degree) + findings.judge_heterophily(by_homophily)
    diagnosis = {
        "report": str(output),
        "run": str(folder.root),
        "store": str(store.store.root),
        "model": run.config.model.name,
        "slots": slots_of(model.config.spec),
        "graph": excerpt.summarize(),
        "oversmoothing": oversmoothing["found"],
        "oversquashing": oversquashing["found"],
        "findings": [oversmoothing, oversquashing, *weak_groups, *findings.judge_mistakes(mistakes)],
        "layers": layers,
        "distances": distances,
        "accuracy_by_degree": by_degree,
        "accuracy_by_local_homophily": by_homophily,
        **mistakes,
    }
    history = _read_log(folder.root / HISTORY)
    validation = _read_log(folder.root / VALIDATION)
    has_pairs = trained.task.level == "edge"
    output.write(render_report(diagnosis, history, validation, str(trained.task.config.metric), has_pairs).encode())
    return diagnosis


def _read_log(file: Location) -> findings.Rows:
    """Returns a log's whole lines. A run that is still going may have half a last one."""
    content = file.read() if file.exists() else b""
    return [json.loads(line) for line in content.split(b"\n")[:-1]]


@torch.no_grad()
def _break_down_accuracy(
    trained: TrainedModel, store: ShardedGraph, temporal: bool | None, seed: int
) -> tuple[findings.Rows, findings.Rows]:
    """Returns the exact validation accuracy by degree and by local homophily, if the task classifies nodes.

    No test label is used.
    """
    target = trained.meta.target
    if trained.task.level != "node" or target.kind != "class" or target.timed_labels:
        return [], []
    ntype = str(trained.task.config.node_type)
    if store.manifest.node_type(ntype).classes != target.classes:
        return [], []
    labels, splits = read_labels_and_splits(store, trained.task.config, temporal, seed, trained.infer_config.memory)
    labels[splits == SPLITS["test"]] = UNLABELLED
    val_nodes = np.flatnonzero((splits == SPLITS["val"]) & (labels >= 0))
    is_correct = np.zeros(len(labels), bool)
    with console.progress() as bars, console.watched(bars, "predicting") as report_progress:
        for table, nodes, embeddings in trained.embed(report_progress, {ntype: val_nodes}):
            if table == store.nodes(ntype):
                is_correct[nodes] = trained.readout(embeddings).argmax(1).numpy() == labels[nodes]
    degrees = count_in_degrees(store, ntype)[val_nodes]
    homophily = LabelHomophily.measure(store, ntype, labels).local[val_nodes]
    by_degree = average_in_bins("accuracy", is_correct[val_nodes], degrees, DEGREE_BOUNDS, "nodes")
    by_homophily = average_in_bins("accuracy", is_correct[val_nodes], homophily, np.arange(6) / 5, "nodes")
    return by_degree, by_homophily
