"""Applies a run's best weights to a store, and writes Parquet: for all or some nodes, for pairs, or top-k lists."""

from typing import Any

import numpy as np
from torch import nn

from launch import console, machine
from launch.config import Config, InferConfig
from launch.config.credentials import hide_credentials
from launch.errors import ConfigError
from launch.inference.embeddings import EmbeddingWriter
from launch.inference.output import KIND, Output, choose_similarity
from launch.inference.pairs import PairWriter
from launch.inference.requests import read_request
from launch.inference.timed_nodes import TimedNodeWriter
from launch.inference.top_k import TopKWriter, list_user_types
from launch.inference.trained import SavedRun, TrainedModel, read_saved_run
from launch.runs.checkpoint import Meta
from launch.runs.folder import RunFolder, describe_differences
from launch.runs.recorded_model import keep_recorded_model
from launch.tasks import TASKS
from partition.files.location import Location
from partition.store.publish import Publication
from sampling.data.ids import find_nodes
from sampling.data.label_table import LabelledManifest
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import JobError, Ranks
from unified import ModelConfig


def infer(config: Config, ranks: Ranks, module: nn.Module | None = None) -> dict[str, Any]:
    """Writes the output, or goes on with an unfinished one, and returns where it is. Every rank must call it."""
    with ranks.fail_together():
        url = config.path("run")
    run = read_saved_run(RunFolder(url, ranks))
    overrides = {key: value for key, value in config.infer if key in config.infer.model_fields_set}
    infer_config = run.config.infer.model_copy(update=overrides)
    with ranks.fail_together():
        _check_model(config.model, run.checkpoint.meta, run.folder)
        root = _choose_output(infer_config, run.folder)
        runs = {name: run.with_one_task(name) for name in _choose_tasks(run.checkpoint.meta, infer_config)}
    if not runs:
        return _write_output(config, run, infer_config, root, module)
    results = {}
    for name, own_run in runs.items():
        own_root = root if infer_config.task and infer_config.output else root / name
        own_config = config.with_one_task(name) if name in config.tasks else config
        results[name] = _write_output(own_config, own_run, infer_config, own_root, module)
    return results[infer_config.task] if infer_config.task else {"output": str(root), "tasks": results}


def _choose_tasks(meta: Meta, config: InferConfig) -> list[str]:
    """Returns those of the run's `tasks` to write outputs for, if it has several."""
    if config.task:
        return [config.task]
    classes = {name: TASKS[own.settings["task"]["name"]] for name, own in meta.tasks.items()}
    suitable = list(classes)
    if config.pairs:
        suitable = [name for name, task in classes.items() if task.level == "edge"]
    elif config.top_k:
        suitable = [name for name, task in classes.items() if task.removes_examples]
    elif config.nodes:
        suitable = [name for name, task in classes.items() if task.level == "node"]
    return suitable or list(classes)[:1]


def _write_output(
    config: Config, run: SavedRun, infer_config: InferConfig, folder: Location, module: nn.Module | None
) -> dict[str, Any]:
    ranks = run.folder.ranks
    root = ranks.main.gather_json(str(folder))[0]
    with ranks.fail_together():
        publication = Publication(Location.of(root), KIND, config.overwrite)
    with machine.set_up_rank(config, ranks, precision=infer_config.precision) as device:
        graph = ShardedGraph(config.store or run.config.path("store"), ranks, config.verify)
        received_before = ranks.main.received
        labels = getattr(config.task, "labels", None)
        trained = TrainedModel(run, graph, device, module, infer_config, config.sampler.temporal, labels)
        writer, counts, request_digest = _build_writer(trained, infer_config)
        origin = {"store": graph.manifest.fingerprint, "checkpoint": run.digest}
        options = infer_config.model_dump(include={"held_out", "probabilities"}) | {
            "request": request_digest,
            "temporal": config.sampler.temporal,
            "holds": next(iter(counts)),
            "similarity": choose_similarity(getattr(trained.task.config, "decoder", None)),
        }
        if isinstance(manifest := trained.visibility.store.manifest, LabelledManifest):
            options["labels"] = manifest.labels_digest
        if run.checkpoint.meta.other_tasks:  # It tells this task's output from theirs.
            options["other_tasks"] = list(run.checkpoint.meta.other_tasks)
        paths = hide_credentials({"run": str(run.folder.root), "store": str(graph.store.root)})
        output = Output(publication, ranks, origin | options, writer.shards, paths)
        with output.writing(), console.progress() as bars, console.watched(bars, "embedding") as report_progress:
            writer.write(output, report_progress)
    exchanged = sum(ranks.main.gather_json(ranks.main.received - received_before))
    return {"output": root, **counts, "width": trained.width, "exchanged_bytes": exchanged, **origin}


def _check_model(config: ModelConfig, meta: Meta, folder: RunFolder) -> None:
    """Refuses keys of `model` that contradict the run. The same file may serve for training and inference."""
    if "module" in meta.settings["model"]:
        return
    keys = config.model_fields_set
    config = keep_recorded_model(config, meta.settings["model"])
    recorded = {"model": ModelConfig.from_record(meta.settings["model"]).spelled_out()}
    model = {key: value for key, value in config.model_dump(include=keys).items() if value is not None}
    if model.get("pooling") == "none" or meta.tasks:  # A graph task has filled that in.
        model.pop("pooling", None)
    if not recorded["model"]["label_inputs"]:  # A task that cannot take them has turned them off.
        model.pop("label_inputs", None)
    if contradictions := describe_differences(recorded, {"model": model}, exactly=False):
        raise ConfigError(f"the config contradicts the run at {folder.root} ({contradictions})")


def _choose_output(config: InferConfig, folder: RunFolder) -> Location:
    if config.nodes and config.pairs:
        raise ConfigError("give either infer.nodes or infer.pairs, not both")
    if config.top_k and config.pairs:
        raise ConfigError("give either infer.top_k or infer.pairs, not both")
    if config.output:
        return Location.of(config.output)
    if config.pairs or config.top_k:
        return folder.root / ("scores" if config.pairs else "top_k")
    return folder.root / ("selected" if config.nodes else KIND)


def _build_writer(
    trained: TrainedModel, config: InferConfig
) -> tuple[EmbeddingWriter | PairWriter | TimedNodeWriter | TopKWriter, dict[str, int], str | None]:
    """Returns the writer, how many nodes or pairs it writes, and the digest of any table that the user gave."""
    graph = trained.visibility.store
    if config.pairs:
        features = trained.meta.target.features if trained.task.level == "edge" else None
        request, digest = read_request("infer.pairs", config.pairs, features, graph.manifest, graph.ranks)
        digest = f"{digest} {config.pairs.src_type} {config.pairs.dst_type}"
        return PairWriter(trained, request, config.pairs), {"pairs": len(request)}, digest
    if config.top_k:
        return _build_top_k_writer(trained, config.top_k, config)
    if not config.nodes:
        return EmbeddingWriter(trained, None), {"nodes": graph.num_nodes}, None
    default_type = graph.ntypes[0] if len(graph.ntypes) == 1 else getattr(trained.task.config, "node_type", None)
    ntype = config.node_type or default_type
    if ntype is None or ntype not in graph.ntypes:
        raise JobError(f"set infer.node_type to the type of infer.nodes: one of {', '.join(graph.ntypes)}")
    request, digest = read_request("infer.nodes", config.nodes, None, graph.manifest, graph.ranks)
    nodes = find_nodes(graph, ntype, request["id"], config.nodes.origin)
    if "time" in request.column_names and trained.visibility.reads_given_times:
        return TimedNodeWriter(trained, ntype, nodes, request), {"nodes": len(nodes)}, digest
    nodes = np.unique(nodes)
    local_nodes = graph.local_rows(graph.nodes(ntype), nodes)
    return EmbeddingWriter(trained, {ntype: local_nodes}), {"nodes": len(nodes)}, digest


def _build_top_k_writer(trained: TrainedModel, k: int, config: InferConfig) -> tuple[TopKWriter, dict[str, int], str]:
    graph = trained.visibility.store
    user_types = list_user_types(trained)
    if not config.nodes:
        writer = TopKWriter(trained, k, None)
        return writer, {"users": writer.num_users}, f"top {k}"
    ntype = config.node_type or (user_types[0] if len(user_types) == 1 else None)
    if ntype is None or ntype not in user_types:
        raise JobError(f"set infer.node_type to the type of infer.nodes: one of {', '.join(user_types)}")
    request, digest = read_request("infer.nodes", config.nodes, None, graph.manifest, graph.ranks)
    if "time" in request.column_names and trained.visibility.reads_given_times:
        raise JobError(
            "infer.top_k ranks on the graph as it finally stands, and infer.nodes has times; "
            "set sampler.temporal=false to leave them unread"
        )
    users = np.unique(find_nodes(graph, ntype, request["id"], config.nodes.path))
    return TopKWriter(trained, k, (ntype, users)), {"users": len(users)}, f"top {k} for {ntype} {digest}"
