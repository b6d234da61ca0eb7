"""Applies a run's best weights to a store, and writes Parquet: for every node, for some nodes, or for some pairs."""

import hashlib
from typing import Any

import numpy as np
from torch import nn

from launch import console, machine
from launch.config import Config
from launch.errors import ConfigError
from launch.inference.embeddings import Embeddings
from launch.inference.output import KIND, Output, similarity_of
from launch.inference.pairs import PairScores
from launch.inference.requests import numbers_of, read_request
from launch.inference.timed_nodes import TimedNodes
from launch.inference.trained import Trained, read_best
from launch.runs.checkpoint import Meta
from launch.runs.folder import RunFolder, describe_differences
from partition.files.location import Location
from partition.store.publish import Publication
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import JobError, Ranks


def infer(config: Config, ranks: Ranks, module: nn.Module | None = None) -> dict[str, Any]:
    with ranks.fail_together():
        url = config.path("run")
    run = RunFolder(url, ranks)
    saved, checkpoint, content = read_best(run)
    settings = saved.infer = saved.infer.model_copy(
        update={k: v for k, v in config.infer if k in config.infer.model_fields_set}
    )
    with ranks.fail_together():
        _check_model(config, checkpoint.meta, run)
        if settings.nodes and settings.pairs:
            raise ConfigError("give either infer.nodes or infer.pairs, not both")
        default = run.root / ("scores" if settings.pairs else "selected" if settings.nodes else KIND)
        root = str(Location.of(settings.output) if settings.output else default)
    root = ranks.main.gather_json(root)[0]
    with ranks.fail_together():
        publication = Publication(Location.of(root), KIND, config.overwrite)
    with machine.set_up_rank(config, ranks) as device:
        graph = ShardedGraph(config.store or saved.path("store"), ranks, config.verify)
        before = ranks.main.received
        trained = Trained(run, checkpoint, saved, graph, device, module, config.sampler.temporal)
        origin = {"store": graph.manifest.fingerprint, "checkpoint": hashlib.sha256(content).hexdigest()[:32]}
        work, counts, request = _work(trained)
        options = settings.model_dump(include={"held_out", "probabilities"}) | {
            "request": request,
            "temporal": config.sampler.temporal,
            "holds": next(iter(counts)),
            "similarity": similarity_of(getattr(trained.task.config, "decoder", None)),
        }
        output = Output(publication, ranks, origin | options, work.shards)
        with output.writing(), console.progress() as bars, console.watched(bars, "embedding") as watch:
            work.write(output, watch)
    exchanged = sum(ranks.main.gather_json(ranks.main.received - before))
    return {"output": root, **counts, "width": trained.width, "exchanged_bytes": exchanged, **origin}


def _check_model(config: Config, meta: Meta, run: RunFolder) -> None:
    keys = set() if "module" in meta.settings["model"] else config.model.model_fields_set
    given = {key: value for key, value in config.model.model_dump(include=keys).items() if value is not None}
    if given.get("pooling") == "none":  # A graph task has filled that in.
        del given["pooling"]
    if found := describe_differences(meta.settings, {"model": given}, exactly=False):
        raise ConfigError(f"the config contradicts the run at {run.root} ({found})")


def _work(trained: Trained) -> tuple[Embeddings | PairScores | TimedNodes, dict[str, int], str | None]:
    """What to write, how much that is, and the digest of the user's table."""
    settings, graph = trained.config.infer, trained.visibility.store
    if settings.pairs:
        features = trained.meta.target.features if trained.task.level == "edge" else None
        table, digest = read_request("infer.pairs", settings.pairs, features, graph.manifest, graph.ranks)
        pairs = PairScores(trained, table, settings.pairs)
        return pairs, {"pairs": len(table)}, f"{digest} {settings.pairs.src_type} {settings.pairs.dst_type}"
    if not settings.nodes:
        return Embeddings(trained, None), {"nodes": graph.num_nodes}, None
    kind = settings.node_type or (
        graph.ntypes[0] if len(graph.ntypes) == 1 else getattr(trained.task.config, "node_type", None)
    )
    if kind is None or kind not in graph.ntypes:
        raise JobError(f"set infer.node_type to the type of infer.nodes: one of {', '.join(graph.ntypes)}")
    table, digest = read_request("infer.nodes", settings.nodes, None, graph.manifest, graph.ranks)
    nodes = numbers_of(graph, kind, table["id"], settings.nodes.path)
    if "time" in table.column_names and trained.visibility.reads_given_times:
        return TimedNodes(trained, kind, nodes, table), {"nodes": len(nodes)}, digest
    nodes = np.unique(nodes)
    return Embeddings(trained, {kind: graph.local_rows(graph.nodes(kind), nodes)}), {"nodes": len(nodes)}, digest
