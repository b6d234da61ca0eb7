"""Joins an output to the run and the store that it came from, and answers the requests that need the model."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from launch.config import Config
from launch.errors import ConfigError
from launch.inference.live.additions import NewEdge, NewNode
from launch.inference.live.model import LiveModel, LiveRequest
from launch.inference.live.recommender import Recommender
from launch.inference.live.work import TooMuchWork
from launch.inference.trained import SavedRun, TrainedModel, read_saved_run
from launch.models.build import list_learnable_types
from launch.runs.folder import CONFIG, RunFolder
from launch.serving.bodies import LiveBody, Lookup, Recommend
from launch.serving.node_table import Id, NodeTable
from partition.arrays import to_arrow
from partition.errors import DataError
from partition.files.location import Location
from partition.store.manifest import Manifest
from partition.store.publish import MANIFEST
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import USER_ERRORS, JobError, get_ranks
from sampling.spans import offsets_of

log = logging.getLogger(__name__)

Answer = tuple[np.ndarray, dict[str, pa.Array]]
"""Which of the ids are known, and the columns of those."""


class LiveService:
    """One version's model. Its methods take one request at a time, and raise a `DataError` for a bad one."""

    def __init__(self, model: LiveModel, tables: Mapping[str, NodeTable], max_pairs: int) -> None:
        self._model = model
        self._max_pairs = max_pairs
        self._tables = {ntype: table for ntype, table in tables.items() if "time" not in table.columns}
        """Those whose rows are as the graph finally stands."""
        trained = model.trained
        manifest = trained.graph.manifest
        task_tables = trained.task.tables(manifest)
        self.predicted_types = [ntype for ntype in model.ntypes if trained.graph.nodes(ntype) in task_tables]
        self.classes = trained.meta.target.classes
        self._targets = [index for _, index in task_tables] if trained.meta.target.kind == "link" else []
        self._recommenders = {}
        item_nodes: dict[str, np.ndarray] = {}
        for index in self._targets:
            item_type = manifest.relations[index].dst_type
            table = self._tables.get(item_type)
            if table is None or len(table) != manifest.node_type(item_type).count:
                continue
            if item_type not in item_nodes:
                item_nodes[item_type] = model.reader.indexes[item_type].find_nodes(
                    table.take("id", np.arange(len(table)))
                )
            self._recommenders[index] = Recommender(model, index, table.matrices["embedding"], item_nodes[item_type])

    def rehearse(self) -> None:
        """Takes a made-up request through every step."""
        request = self._model.rehearse()
        for recommender in self._recommenders.values() if request else []:
            with suppress(TooMuchWork):
                rows = np.ones((1, self._model.trained.width), np.float32)
                recommender.rank(request, np.zeros(1, np.int64), rows, 1)  # type: ignore[arg-type]

    def embed(self, body: Lookup) -> Answer:
        ntype = _choose_type(body.type, self._model.ntypes, "embeddings")
        known, _, places, embeddings = self._embed_ids(self._read_request(body, ntype), ntype, body.ids)
        return known, {"embedding": to_arrow(embeddings[places])}

    def predict(self, body: Lookup) -> Answer:
        ntype = _choose_type(body.type, self.predicted_types, "predictions")
        known, _, places, embeddings = self._embed_ids(self._read_request(body, ntype), ntype, body.ids)
        if not len(embeddings):  # A head gives its columns their types from at least one row.
            embeddings = np.zeros((1, embeddings.shape[1]), np.float32)
        table = self._model.predict(embeddings)
        if "prediction" not in table.column_names:
            raise DataError("the run gives nodes no predictions")
        return known, {name: table[name].combine_chunks().take(places) for name in table.column_names}

    def recommend(self, body: Recommend) -> Answer:
        recommender = self._choose_recommender(body)
        request = self._read_request(body, recommender.user_type)
        recommender.count_pairs(request, len(set(map(str, body.ids))), self._max_pairs)
        known, users, places, embeddings = self._embed_ids(request, recommender.user_type, body.ids)
        distinct_lists = recommender.rank(request, users, embeddings, body.k)
        lists = [distinct_lists[place] for place in places]
        rows = np.concatenate([np.empty(0, np.int64), *(rows for rows, _ in lists)])
        scores = np.concatenate([np.empty(0, np.float32), *(scores for _, scores in lists)])
        offsets = offsets_of(np.array([len(rows) for rows, _ in lists], np.int64)).astype(np.int32)
        items = _name_items(self._tables[recommender.item_type], request.additions.ids[recommender.item_type], rows)
        return known, {
            "neighbors": pa.ListArray.from_arrays(offsets, items),
            "scores": pa.ListArray.from_arrays(offsets, pa.array(scores)),
        }

    def _choose_recommender(self, body: Recommend) -> Recommender:
        trained = self._model.trained
        if not self._targets:
            raise DataError(
                f"/recommend needs a run that predicts links, and this one's task is {trained.task.name}; "
                "train with task.metric=ndcg@10, or ask /neighbors"
            )
        relations = trained.graph.manifest.relations
        user_types = list(dict.fromkeys(relations[index].src_type for index in self._targets))
        candidates = self._targets
        if body.type is not None:
            user_type = _choose_type(body.type, user_types, "recommendations")
            candidates = [index for index in self._targets if relations[index].src_type == user_type]
        index = self._model.reader.find_relation(body.relation, candidates, "body")
        if index not in self._recommenders:
            raise DataError(
                f"the output lacks the final embeddings of some {relations[index].dst_type!r} nodes; "
                "serve what `ugnn infer` writes with no infer.nodes"
            )
        return self._recommenders[index]

    def _read_request(self, body: LiveBody, default_type: str) -> LiveRequest:
        nodes = [NewNode(str(node.id), node.type or default_type, node.list_columns()) for node in body.nodes]
        edges = [NewEdge(str(edge.src), str(edge.dst), edge.relation, edge.list_columns()) for edge in body.edges]
        return LiveRequest(self._model, nodes, edges)

    def _embed_ids(
        self, request: LiveRequest, ntype: str, ids: Sequence[Id]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Returns which ids are known, their distinct nodes, each known id's place among those, and their rows."""
        texts = list(map(str, ids))
        numbers = request.find_nodes(ntype, texts)
        known = numbers >= 0
        nodes, firsts, places = np.unique(numbers[known], return_index=True, return_inverse=True)
        embeddings = np.empty((len(nodes), self._model.trained.width), np.float32)
        is_at_hand = np.zeros(len(nodes), bool)
        if (table := self._tables.get(ntype)) is not None:
            rows = table.find_rows([texts[position] for position in np.flatnonzero(known)[firsts]])
            is_at_hand = rows >= 0
            embeddings[is_at_hand] = table.matrices["embedding"][rows[is_at_hand]]
        if len(nodes):
            is_computed, computed = request.embed(ntype, nodes, is_at_hand)
            embeddings[is_computed] = computed
        return known, nodes, places, embeddings


def _choose_type(ntype: str | None, ntypes: Sequence[str], what: str) -> str:
    if not ntypes:
        raise DataError(f"the run gives nodes no {what}")
    if ntype is None and len(ntypes) == 1:
        return ntypes[0]
    if ntype is None or ntype not in ntypes:
        raise DataError(f"set `type` to one that has {what}: {', '.join(ntypes)}")
    return ntype


def _name_items(table: NodeTable, new_ids: list[str], rows: np.ndarray) -> pa.Array:
    """Returns the ids of some rows of a table, which the new nodes follow. If the two differ in type, all are text."""
    is_new = rows >= len(table)
    stored = table.take("id", rows[~is_new])
    new = pa.array(new_ids, pa.large_string())
    with suppress(pa.ArrowInvalid):
        if (typed := new.cast(stored.type)).cast(new.type).equals(new):
            new = typed
    places = np.where(is_new, len(stored) + rows - len(table), (~is_new).cumsum() - 1)
    return pa.concat_arrays([stored.cast(new.type), new]).take(places)


def open_live_service(
    config: Config, output: Location, manifest: Mapping[str, Any], tables: Mapping[str, NodeTable]
) -> LiveService | str:
    """Returns the model behind an output, ready for requests, or else why there is none and what to do."""
    if not config.serve.live:
        return "the server was started with serve.live=false"
    try:
        run = _find_run(config, output, manifest)
        trained = _load_model(config, run, manifest)
        settings = trained.meta.settings.get("learnable", {})
        with_features = settings.get("with_features", False)
        if len(trained.graph.ntypes) == 1:  # A lone node type may have any name.
            with_features = bool(with_features)
        learnable_types = list_learnable_types(trained.graph.manifest, settings.get("width", 0), with_features)
        log.info("Preparing the model for new nodes and edges; serve.live=false leaves that out")
        service = LiveService(
            LiveModel(trained, config.serve.max_work, learnable_types), tables, config.serve.max_pairs
        )
        service.rehearse()
    except Exception as error:  # Whatever keeps the model from loading, the output can still be served.
        reason = str(error) if isinstance(error, (*USER_ERRORS, JobError)) else repr(error)
        log.warning(f"Only what the output holds will be served, with no new nodes or edges: {reason}")
        return reason
    return service


def _find_run(config: Config, output: Location, manifest: Mapping[str, Any]) -> SavedRun:
    """Returns the run whose weights wrote the output: the one that is named, or that it records, or that holds it."""
    if "similarity" not in manifest:  # That release had other rules for what inference sees.
        raise ConfigError("the output is of an earlier release; write it again with `ugnn infer overwrite=true`")
    problem = "the output's run is not at hand; pass it to `ugnn serve` as `run`"
    for url in filter(None, [config.run, manifest.get("paths", {}).get("run"), str(output.parent)]):
        if not (Location.of(url) / CONFIG).exists():
            continue
        run = read_saved_run(RunFolder(url, get_ranks()))
        if run.digest == manifest["checkpoint"]:
            own_tasks = [name for name in run.checkpoint.meta.tasks if name not in manifest.get("other_tasks", [])]
            return run.with_one_task(own_tasks[0]) if own_tasks else run
        problem = f"the output is not of the weights at {url}; write it again with `ugnn infer overwrite=true`"
    raise ConfigError(problem)


def _load_model(config: Config, run: SavedRun, manifest: Mapping[str, Any]) -> TrainedModel:
    """Fits the run's weights to the output's store, under the options that the output was written with."""
    if module := run.checkpoint.meta.settings["model"].get("module"):
        raise ConfigError(
            f"the run trained your own module, {module}; embed new nodes with `Job.infer` and a new store"
        )
    graph = None
    for url in filter(None, [config.store, manifest.get("paths", {}).get("store"), run.config.store]):
        root = Location.of(url)
        root.fs.invalidate_cache()
        if (root / MANIFEST).exists() and Manifest.read(root).fingerprint == manifest["store"]:
            graph = ShardedGraph(url, run.folder.ranks, config.verify)
            break
    if graph is None:
        raise ConfigError(
            "the store that the output was written from is not at hand; pass it to `ugnn serve` as `store`"
        )
    options = {key: manifest[key] for key in ("held_out", "probabilities") if key in manifest}
    if "memory" in config.infer.model_fields_set:
        options["memory"] = config.infer.memory
    infer_config = run.config.infer.model_copy(update=options)
    labels = getattr(config.task, "labels", None)
    trained = TrainedModel(run, graph, torch.device("cpu"), None, infer_config, manifest.get("temporal"), labels)
    if getattr(trained.visibility.store.manifest, "labels_digest", None) != manifest.get("labels"):
        raise ConfigError("the output was written with another label table; pass that to `ugnn serve` as `task.labels`")
    return trained
