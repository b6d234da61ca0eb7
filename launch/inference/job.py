"""Writes every node's embedding and prediction to Parquet, under the user's ids and labels."""

import hashlib
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain, groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from launch import console, machine
from launch.checkpoint import Checkpoint, Meta
from launch.config import Config
from launch.errors import ConfigError
from launch.inference.layerwise import LayerwisePass
from launch.models import build_model, features_of, relations_of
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
        given = config.model.model_dump(include=config.model.model_fields_set)
        if found := differences(checkpoint.meta.settings, {"model": {k: v for k, v in given.items() if v is not None}}):
            raise ConfigError(f"the config contradicts the run at {run.root} ({found})")
        output = str(Location.of(settings.output) if settings.output else run.root / "embeddings")
    output = ranks.main.gather_json(output)[0]
    with machine.prepared(config, ranks) as device:
        graph = ShardedGraph(config.store or saved.path("store"), ranks)
        with ranks.together():
            model = _load_model(checkpoint, graph, saved.path("store")).to(device)
            publication = Publication(Location.of(output), "embeddings", config.overwrite)
        origin = {"store": graph.manifest.fingerprint, "checkpoint": hashlib.sha256(content).hexdigest()[:32]}
        with console.progress() as bars, console.watched(bars, "embedding") as watch:
            exact = LayerwisePass(model, graph, settings.memory, device)
            _publish(publication, ranks, exact.kinds, _tables(exact, checkpoint.meta, watch), origin)
    count = sum(nodes.count for nodes in graph.manifest.node_types)
    return {"output": output, "nodes": count, "width": model.width, **origin}


def _load_model(checkpoint: Checkpoint, graph: ShardedGraph, trained_at: str) -> Model:
    """Another store must be named as such, and mean the same by its features and relations."""
    meta, manifest, root = checkpoint.meta, graph.manifest, graph.store.root
    if manifest.fingerprint != meta.store and str(root) == trained_at:
        raise ConfigError(
            f"the store at {root} has been rebuilt since this run was trained on it; "
            "to embed a new graph, build it at another path and pass that as `store`"
        )
    settings = {key: value for key, value in meta.settings["model"].items() if key != "name"}
    model = build_model(ModelConfig.model_validate(settings), manifest, len(meta.classes))
    empty = Features(encodings=[])
    for trained, found in ((meta.features, features_of(manifest)), (meta.relations, relations_of(manifest, model))):
        if model.domain.typed and list(trained) != list(found):
            raise ConfigError(f"the run was trained on {', '.join(trained)}, but {root} has {', '.join(found)}")
        for ours, theirs in zip(trained.values(), found.values(), strict=False):
            if difference := (ours or empty).difference(theirs or empty):
                raise ConfigError(
                    f"the features of {root} are not those that the run was trained on: {difference}; "
                    f"data.like={trained_at} builds a store with the same encodings"
                )
    try:
        model.load_state_dict(checkpoint.groups["model"])
    except RuntimeError as error:
        raise ConfigError(
            f"the edge weights or positions of {root} are not like those that the run was trained on"
        ) from error
    return model


@torch.no_grad()
def _tables(exact: LayerwisePass, meta: Meta, watch: Callable[[float], None]) -> Iterator[tuple[str, pa.Table]]:
    classes, graph = pa.array(meta.classes), exact.graph
    for chunk, nodes, embeddings in exact.run(watch):
        first = chunk.first - graph.manifest.node_type(chunk.kind).bounds[chunk.part]
        ids = graph.user_ids(chunk.kind, chunk.part).slice(first, len(nodes))
        columns = {
            "id": pa.array(ids.to_pylist(), pa.string()) if pa.types.is_large_string(ids.type) else ids,
            "embedding": to_arrow(embeddings.cpu().contiguous().numpy()),
        }
        if len(exact.kinds) == 1 or chunk.kind == meta.settings["task"]["node_type"]:
            columns["prediction"] = classes.take(exact.model.readout(embeddings).argmax(1).cpu().numpy())
        yield chunk.kind, pa.table(columns)


def _publish(
    publication: Publication,
    ranks: Ranks,
    kinds: list[str],
    tables: Iterator[tuple[str, pa.Table]],
    origin: dict[str, str],
) -> None:
    """Each rank writes one file for each node type, and rank 0 commits them once all are whole."""
    build = ranks.main.gather_json(secrets.token_hex(4))[0]
    names = {kind: [f"{kind}/{rank:05d}-{build}.parquet" for rank in range(ranks.size)] for kind in kinds}
    with ExitStack() as held:
        with ranks.together():
            if ranks.rank == 0:
                held.enter_context(publication.writing(list(chain(*names.values()))))
        with ranks.together():
            if not publication.is_writing(names[kinds[0]]):
                raise ConfigError(
                    f"not every host can see {publication.root}; set infer.output to a shared path or URL"
                )
        files = {}
        for kind, of_kind in groupby(tables, key=lambda entry: entry[0]):
            name, (_, first) = names[kind][ranks.rank], next(of_kind)
            files[name] = {"rows": 0}
            with (
                publication.staged(name).create() as sink,
                pq.ParquetWriter(sink, first.schema, use_dictionary=["prediction"]) as writer,
            ):
                for _, table in chain([(kind, first)], of_kind):
                    writer.write_table(table)
                    files[name]["rows"] += len(table)
        written = {name: file for found in ranks.main.gather_json(files) for name, file in found.items()}
        with ranks.together():
            if ranks.rank == 0:
                publication.commit({**origin, "files": written})
