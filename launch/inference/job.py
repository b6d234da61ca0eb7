"""Writes every node's embedding and prediction to Parquet, under the user's ids and labels."""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

from launch import console, machine
from launch.config import Config
from launch.errors import ConfigError
from launch.inference.trained import Trained
from launch.run import BEST, RunFolder, differences
from launch.tasks.heads import LabelHead
from partition.arrays import to_arrow
from partition.location import Location
from partition.publish import Publication
from sampling.batch import Batch
from sampling.examples import feature_sums
from sampling.ranks import JobError, Ranks
from sampling.shards import GRAPHS, ShardedGraph, Table


def infer(config: Config, ranks: Ranks, module: nn.Module | None = None) -> dict[str, Any]:
    with ranks.together():
        url = config.path("run")
    run = RunFolder(url, ranks)
    saved, best = run.read_config(), run.read_checkpoint(BEST)
    if saved is None or best is None:
        raise JobError(f"there is no trained model at {run.root} ({BEST if saved else 'config.yaml'} is missing)")
    checkpoint, content = best
    saved.infer = saved.infer.model_copy(update=config.infer.model_dump(exclude_unset=True))
    with ranks.together():
        built = "module" not in checkpoint.meta.settings["model"]
        given = config.model.model_dump(include=config.model.model_fields_set if built else set())
        given = {"model": {key: value for key, value in given.items() if value is not None}}
        if found := differences(checkpoint.meta.settings, given, exactly=False):
            raise ConfigError(f"the config contradicts the run at {run.root} ({found})")
        output = str(Location.of(saved.infer.output) if saved.infer.output else run.root / "embeddings")
    output = ranks.main.gather_json(output)[0]
    with machine.prepared(config, ranks) as device:
        graph = ShardedGraph(config.store or saved.path("store"), ranks)
        trained = Trained(run, checkpoint, saved, graph, device, module)
        with ranks.together():
            publication = Publication(Location.of(output), "embeddings", config.overwrite)
        origin = {"store": graph.manifest.fingerprint, "checkpoint": hashlib.sha256(content).hexdigest()[:32]}
        folders = {graph.nodes(kind): kind for kind in graph.kinds}
        if trained.task.level == "graph":
            folders[GRAPHS] = max(graph.kinds, key=len) + "s" if "graph" in graph.kinds else "graph"
        with console.progress() as bars, console.watched(bars, "embedding") as watch:
            tables = (
                (table, _table(trained, table, rows, found))
                for table, rows, found in trained.embeddings(watch)
                if len(rows)
            )
            _publish(publication, ranks, folders, tables, origin)
    return {"output": output, "nodes": graph.count, "width": trained.width, **origin}


@torch.no_grad()
def _table(trained: Trained, table: Table, rows: np.ndarray, embeddings: Tensor) -> pa.Table:
    graph, task, head = trained.graph, trained.task, trained.head
    ids = graph.user_ids(table, rows)
    columns = {
        "id": ids.cast(pa.string()) if pa.types.is_large_string(ids.type) else ids,
        "embedding": to_arrow(embeddings.cpu().contiguous().numpy()),
    }
    labelled = task.level == "node" and (len(graph.kinds) == 1 or graph.about(table).name == task.node_type)
    if isinstance(head, LabelHead) and (labelled or table == GRAPHS):
        own = torch.from_numpy(graph.column(table, "feat").take(rows)) if head.own else None
        batch = Batch(rows, {}, own_features=own, sums=feature_sums(graph, rows) if head.baseline else None)
        columns |= head.predictions(trained.readout(embeddings), batch.to(trained.device))
    return pa.table(columns)


def _publish(
    publication: Publication,
    ranks: Ranks,
    folders: dict[Table, str],
    tables: Iterator[tuple[Table, pa.Table]],
    origin: dict[str, str],
) -> None:
    """Each rank writes one file in each folder, and rank 0 commits them once all are whole."""
    build = ranks.main.gather_json(secrets.token_hex(4))[0]
    names = [[f"{folder}/{rank:05d}-{build}.parquet" for folder in folders.values()] for rank in range(ranks.size)]
    own = dict(zip(folders, names[ranks.rank], strict=True))
    with ExitStack() as held:
        with ranks.together():
            if ranks.rank == 0:
                held.enter_context(publication.writing([name for of_rank in names for name in of_rank]))
        with ranks.together():
            if not publication.is_writing(names[ranks.rank]):
                raise ConfigError(
                    f"not every host can see {publication.root}; set infer.output to a shared path or URL"
                )
        files: dict[str, dict[str, int]] = {}
        writers: dict[str, pq.ParquetWriter] = {}
        with ExitStack() as opened:
            for table, rows in tables:
                if (name := own[table]) not in writers:
                    sink, files[name] = opened.enter_context(publication.staged(name).create()), {"rows": 0}
                    writers[name] = opened.enter_context(
                        pq.ParquetWriter(sink, rows.schema, use_dictionary=["prediction"])
                    )
                writers[name].write_table(rows)
                files[name]["rows"] += len(rows)
        written = {name: file for found in ranks.main.gather_json(files) for name, file in found.items()}
        with ranks.together():
            if ranks.rank == 0:
                publication.commit({**origin, "files": written})
