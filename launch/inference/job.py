"""Writes every node's embedding and prediction to Parquet, under the user's ids and labels."""

import hashlib
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from launch import console, machine
from launch.checkpoint import Checkpoint, Meta
from launch.config import Config
from launch.errors import ConfigError
from launch.inference.layerwise import LayerwisePass
from launch.run import BEST, RunFolder, differences
from partition.arrays import to_arrow
from partition.location import Location
from partition.manifest import Features
from partition.publish import Publication
from sampling.ranks import JobError, Ranks
from sampling.shards import ShardedGraph
from unified import Model, ModelConfig


def infer(config: Config, ranks: Ranks) -> dict[str, Any]:
    with ranks.together():
        url = config.path("run")
    run = RunFolder(url, ranks)
    saved, best = run.read_config(), run.read_checkpoint(BEST)
    if saved is None or best is None:
        raise JobError(f"there is no trained model at {run.root} ({BEST if saved else 'config.yaml'} is missing)")
    checkpoint, content = best
    settings = saved.infer.model_copy(update=config.infer.model_dump(exclude_unset=True))
    with ranks.together():
        given = (
            config.model.model_dump(include=config.model.model_fields_set) if "model" in config.model_fields_set else {}
        )
        if found := differences(checkpoint.meta.settings, {"model": {k: v for k, v in given.items() if v is not None}}):
            raise ConfigError(f"the config contradicts the run at {run.root} ({found})")
        output = str(Location.of(settings.output) if settings.output else run.root / "embeddings")
    output = ranks.main.gather_json(output)[0]
    with machine.prepared(config, ranks) as device:
        graph = ShardedGraph(config.store or saved.path("store"), ranks)
        with ranks.together():
            node_type = _check_store(graph, checkpoint.meta, saved.path("store"))
            model = _load_model(checkpoint, graph).to(device)
            publication = Publication(Location.of(output), "embeddings", config.overwrite)
        origin = {"store": graph.manifest.fingerprint, "checkpoint": hashlib.sha256(content).hexdigest()[:32]}
        with console.progress() as bars, console.watched(bars, "embedding") as watch:
            exact = LayerwisePass(model, graph, node_type, settings.memory, device)
            _publish(publication, ranks, node_type, _tables(exact, checkpoint.meta, watch), origin)
    count = graph.manifest.node_type(node_type).count
    return {"output": output, "nodes": count, "width": model.config.hidden, **origin}


def _check_store(graph: ShardedGraph, meta: Meta, trained_at: str) -> str:
    """Returns the node type to embed. Another store must be named as such, and have the same features."""
    manifest, root = graph.manifest, graph.store.root
    if manifest.fingerprint != meta.store and str(root) == trained_at:
        raise ConfigError(
            f"the store at {root} has been rebuilt since this run was trained on it; "
            "to embed a new graph, build it at another path and pass that as `store`"
        )
    nodes = {nodes.name: nodes for nodes in manifest.node_types}.get(meta.settings["task"]["node_type"])
    nodes = nodes or manifest.node_types[0]
    if found := meta.features.difference(nodes.features or Features(encodings=[])):
        raise ConfigError(
            f"the features of {root} are not those that the run was trained on: {found}; "
            f"data.like={trained_at} builds a store with the same encodings"
        )
    return nodes.name


def _load_model(checkpoint: Checkpoint, graph: ShardedGraph) -> Model:
    meta, manifest = checkpoint.meta, graph.manifest
    config = ModelConfig.model_validate(meta.settings["model"] | {"name": None})
    model = Model(config, meta.features.width, len(meta.classes))
    model.check([nodes.name for nodes in manifest.node_types], [relation.key for relation in manifest.relations])
    model.load_state_dict(checkpoint.groups["model"])
    return model


@torch.no_grad()
def _tables(exact: LayerwisePass, meta: Meta, watch: Callable[[float], None]) -> Iterator[pa.Table]:
    classes, graph = pa.array(meta.classes), exact.graph
    bounds = graph.manifest.node_type(exact.node_type).bounds
    for chunk, nodes, embeddings in exact.run(watch):
        ids = graph.user_ids(exact.node_type, chunk.part).slice(chunk.first - bounds[chunk.part], len(nodes))
        yield pa.table(
            {
                "id": pa.array(ids.to_pylist(), pa.string()) if pa.types.is_large_string(ids.type) else ids,
                "embedding": to_arrow(embeddings.cpu().contiguous().numpy()),
                "prediction": classes.take(exact.model.readout(embeddings).argmax(1).cpu().numpy()),
            }
        )


def _publish(
    publication: Publication, ranks: Ranks, node_type: str, tables: Iterator[pa.Table], origin: dict[str, str]
) -> None:
    """Each rank writes one file, and rank 0 commits them once all are whole."""
    build = ranks.main.gather_json(secrets.token_hex(4))[0]
    names = [f"{node_type}/{rank:05d}-{build}.parquet" for rank in range(ranks.size)]
    with ExitStack() as held:
        with ranks.together():
            if ranks.rank == 0:
                held.enter_context(publication.writing(names))
        with ranks.together():
            if not publication.is_writing(names):
                raise ConfigError(
                    f"not every host can see {publication.root}; set infer.output to a shared path or URL"
                )
        rows = 0
        if (first := next(tables, None)) is not None:
            with (
                publication.staged(names[ranks.rank]).create() as sink,
                pq.ParquetWriter(sink, first.schema, use_dictionary=["prediction"]) as writer,
            ):
                for table in chain([first], tables):
                    writer.write_table(table)
                    rows += len(table)
        counts = ranks.main.gather_json(rows)
        with ranks.together():
            if ranks.rank == 0:
                publication.commit(
                    {**origin, "files": {n: {"rows": c} for n, c in zip(names, counts, strict=True) if c}}
                )
