"""A run's best weights, fitted to a store: the one that they were trained on, or another that means the same.

The model sees here what it saw in training: the same relations at each hop, and the same rule of time.
"""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from launch.config import Config, InferConfig
from launch.console import ReportProgress
from launch.errors import ConfigError
from launch.inference.blockwise import BlockwisePass
from launch.inference.compatibility import check_features, check_relations, check_store, check_times
from launch.inference.graphwise import GraphwisePass
from launch.inference.layerwise import LayerwisePass
from launch.inference.visibility import Visibility
from launch.models.build import ModelTraits, add_embedding_columns, build_model, list_learnable_types, stored_features
from launch.models.scaling import restore_table_scalers, with_scaled_features
from launch.runs.checkpoint import Checkpoint
from launch.runs.folder import BEST, RunFolder
from launch.runs.learnable import load_embeddings
from launch.runs.task_weights import select_task
from launch.tasks.base import restore_task
from launch.tasks.budget import count_examples_at_once, estimate_prediction_bytes, share_memory
from launch.tasks.label_inputs import describe_label_inputs, restore_splits, show_training_labels
from launch.tasks.label_table import with_label_table
from partition.config import NodeTableConfig
from sampling.batch import Batch
from sampling.data.coverage import Nodes
from sampling.data.label_table import get_label_rows
from sampling.data.learnable import EmbeddingTable
from sampling.data.shards import GRAPHS, ShardedGraph, Table
from sampling.data.times import find_time_range, latest_visible, timed_tables
from sampling.distributed.ranks import JobError
from sampling.neighbors.history import History
from sampling.samplers import SAMPLERS
from unified import Model, ModelConfig

log = logging.getLogger(__name__)

Chunks = Iterator[tuple[Table, np.ndarray, Tensor]]
"""Rising rows of a table, with an embedding for each."""


@dataclass(frozen=True)
class SavedRun:
    """What a run has left of its best model."""

    folder: RunFolder
    config: Config
    checkpoint: Checkpoint
    digest: str
    """A hash of the checkpoint's file."""

    def with_one_task(self, name: str | None = None) -> "SavedRun":
        """Returns the run as if it had trained only one of its `tasks`: the named one, or else the first."""
        checkpoint = select_task(self.checkpoint, name)
        tasks = self.checkpoint.meta.tasks
        config = self.config.with_one_task(name or next(iter(tasks))) if tasks else self.config
        return SavedRun(self.folder, config, checkpoint, self.digest)


def read_saved_run(folder: RunFolder) -> SavedRun:
    """Reads a run's config and its best checkpoint. Every rank must call it."""
    config = folder.read_config()
    best = folder.read_checkpoint(BEST)
    if config is None or best is None:
        raise JobError(f"there is no trained model at {folder.root} ({BEST if config else 'config.yaml'} is missing)")
    checkpoint, content = best
    return SavedRun(folder, config, checkpoint, hashlib.sha256(content).hexdigest()[:32])


class TrainedModel:
    """A run's best model and head, ready to embed a store. Every rank must build it, and call the methods that embed.

    Args:
        module: The user's own module, if the run trained one. It is given the run's weights.
        infer_config: The `infer` section. By default, the one that the run saved.
        temporal: Overrides the run's `sampler.temporal`.
        labels: Overrides the run's `task.labels`, if its rows are inputs.
    """

    def __init__(
        self,
        run: SavedRun,
        graph: ShardedGraph,
        device: torch.device,
        module: nn.Module | None = None,
        infer_config: InferConfig | None = None,
        temporal: bool | None = None,
        labels: NodeTableConfig | None = None,
    ) -> None:
        self.meta = run.checkpoint.meta
        self.infer_config = infer_config or run.config.infer
        self.device = device
        self._graphs_per_batch = run.config.train.batch_size
        self._is_users_module = module is not None
        settings = self.meta.settings
        learnable_width = settings.get("learnable", {}).get("width", 0)
        self._with_features = settings.get("learnable", {}).get("with_features", False)
        if len(graph.ntypes) == 1:  # A lone node type may have any name.
            self._with_features = bool(self._with_features)
        with graph.ranks.fail_together():
            self.task = restore_task(settings["task"])
            check_store(self.meta, self.task, graph, run.config.path("store"), has_module=module is not None)
            self._load_weights(run, graph, learnable_width, module)
            self.task.fit_to_store(graph.manifest)
            sampler_name = settings["sampler"]["name"]
            sampler_config = SAMPLERS.narrow(run.config.sampler, sampler_name)
            sampler = SAMPLERS[sampler_name](sampler_config, self.traits.demands(self.task), graph.manifest)
            self.fanouts = sampler.exact_fanouts()
        graph = self._attach_labels(graph, run, labels)
        if self.traits.needs.labelled_type is not None:
            graph = self._show_training_labels(graph, run, labels)
        self.features = stored_features(graph, learnable_width)
        self._load_learnable(run.folder, graph, learnable_width)
        if temporal is None:
            temporal = settings["sampler"].get("temporal")
        self.visibility = Visibility(graph, self.task, temporal, self.infer_config, self.meta)

    def _attach_labels(self, graph: ShardedGraph, run: SavedRun, labels: NodeTableConfig | None) -> ShardedGraph:
        """Reads the label table again, if the model is told of earlier labels."""
        inputs = self.meta.time_inputs
        if inputs is None or inputs.labels is None or inputs.labels.node_type is None:
            return graph
        recorded = run.config.task.labels  # type: ignore[attr-defined]
        table = recorded.override(labels) if labels else recorded
        graph = with_label_table(graph, self.task.config.model_copy(update={"labels": table}), self.infer_config.memory)
        if get_label_rows(graph.manifest) is None:
            raise JobError("the run was trained on labels with times, and task.labels has none")
        return graph

    def _show_training_labels(self, graph: ShardedGraph, run: SavedRun, labels: NodeTableConfig | None) -> ShardedGraph:
        """Finds the labels that `model.label_inputs` shows: those of the run's training split, in this store."""
        memory = self.infer_config.memory
        if recorded := run.config.task.labels:  # type: ignore[attr-defined]
            table = recorded.override(labels) if labels else recorded
            graph = with_label_table(graph, self.task.config.model_copy(update={"labels": table}), memory)
        splits = restore_splits(graph, self.task, self.meta.target, self.meta.split_origin, memory)
        return show_training_labels(graph, self.task, self.meta.target, splits, memory)

    @property
    def needs_times(self) -> bool:
        """Whether the model has only ever seen a graph as of some time. Without one, it is shown the last."""
        return self.traits.needs.most_recent or self.meta.time_inputs is not None

    @cached_property
    def _end(self) -> int:
        """The store's last ordered time."""
        store = self.visibility.store  # The view's times are ordered already, and would be ordered twice.
        first, last = find_time_range(store, timed_tables(store))
        return last if first <= last else 0

    def find_final_view(self) -> tuple[ShardedGraph, int | None]:
        """Returns the graph that carries messages and, if the model needs times, the last. Collective."""
        return (self._timed_graph, self._end) if self.needs_times else (self.graph, None)

    def find_node_view(self, ntype: str, node: int, time: np.ndarray | None) -> tuple[ShardedGraph, int | None]:
        """Returns the graph that a local node is embedded on, and the latest ordered time that it sees there, if any.

        That is by the rule of `embed` or, given an array of one `time`, by that of `embed_as_of`.
        """
        is_strict = self._is_strict
        if time is None and ntype in self.visibility.types_with_own_times:
            time = self._timed_graph.node_column(ntype, "time").take(np.array([node]))
            is_strict = False
        if time is None:
            return self.find_final_view()
        return self._timed_graph, int(latest_visible(self._timed_graph, time, is_strict)[0])

    @cached_property
    def graph(self) -> ShardedGraph:
        """The view that carries messages, as the graph finally stands. The first use is collective."""
        return with_scaled_features(self.visibility.build_view(timed=False), self.table_scalers)

    @cached_property
    def _timed_graph(self) -> ShardedGraph:
        if self.traits.needs_whole_graphs or self.traits.needs.global_support:
            raise JobError(
                f"{self.traits.name} reads the whole graph, so it cannot keep to each row's time; "
                "set sampler.temporal=false if time does not matter"
            )
        return with_scaled_features(self.visibility.build_view(timed=True), self.table_scalers)

    @property
    def readout(self) -> nn.Module:
        """The map from embeddings to the task's outputs. The outputs of the user's module are its embeddings."""
        return nn.Identity() if self._is_users_module else self.model.get_submodule("readout")

    def embed(
        self, report_progress: ReportProgress, only: Nodes | None, runs: Mapping[Table, list[range]] | None = None
    ) -> Chunks:
        """Yields this rank's nodes, and graphs, with their embeddings. One rank has all of each of the `runs`."""
        graph = self.graph
        timed_types = [ntype for ntype in self.visibility.types_with_own_times if only is None or ntype in only]
        if timed_types:
            wanted = {ntype: graph.local_nodes(ntype) for ntype in graph.ntypes} if only is None else only
            only = {ntype: nodes for ntype, nodes in wanted.items() if ntype not in timed_types}
            timed_pass = self._build_blockwise_pass(self._timed_graph, {ntype: wanted[ntype] for ntype in timed_types})
            yield from self._convert_chunks(timed_pass.run(report_progress, self._runs_by_type(runs), own_times=True))
        if (only is None or only) and self.needs_times:
            final_pass = self._build_blockwise_pass(self._timed_graph, only)
            yield from self._convert_chunks(final_pass.run(report_progress, self._runs_by_type(runs), as_of=self._end))
        elif only is None or only:
            yield from self._convert_chunks(self._run_timeless_pass(report_progress, only, runs))

    def embed_as_of(self, ntype: str, nodes: np.ndarray, times: np.ndarray) -> Tensor:
        """Returns [nodes, width] for any nodes. Each sees what an example of its time saw in training."""
        latest = latest_visible(self._timed_graph, times, strictly=self._is_strict)
        width = self.model.width if isinstance(self.model, Model) and self.traits.is_declared else self.width
        return self._to_embeddings(
            self._build_blockwise_pass(self._timed_graph, None).compute_as_of(ntype, nodes, latest, width)
        )

    def describe_pairs(
        self, ntypes: tuple[str, str], src: np.ndarray, dst: np.ndarray, times: np.ndarray | None
    ) -> np.ndarray:
        """Returns [..., `Target.pair_width`]: what the decoder is told of pairs as of their times, or of the end."""
        assert self.meta.time_inputs is not None
        graph = self._timed_graph
        latest = np.array(self._end) if times is None else latest_visible(graph, times, self._is_strict)
        return History(graph, self.meta.time_inputs, graph.ranks.main).describe_pairs(ntypes, src, dst, latest)

    @property
    def _is_strict(self) -> bool:
        """Whether an example does not see its own time."""
        return self.task.level == "edge" or self.meta.target.timed_labels

    @property
    def predictions_at_once(self) -> int:
        """How many rows this rank may turn into predictions at a time, beside a chunk of its pass."""
        share = share_memory(self.infer_config.memory, 4 * self.visibility.store.ranks.local_size)
        target = self.meta.target
        return count_examples_at_once(share, estimate_prediction_bytes(self.head, target), target)

    def with_predictions(self, columns: dict[str, Any], outputs: Tensor, batch: Batch) -> pa.Table:
        """Adds the head's columns. The table's metadata names the classes, in the order of the probabilities."""
        predictions = self.head.predictions(outputs, batch.to(self.device))
        if not self.infer_config.probabilities:
            predictions.pop("probabilities", None)
        classes = {"classes": self._classes_as_json} if "probabilities" in predictions else None
        return pa.table(columns | predictions, metadata=classes)

    @cached_property
    def _classes_as_json(self) -> str:
        return json.dumps(self.meta.target.classes)

    def _run_timeless_pass(
        self, report_progress: ReportProgress, only: Nodes | None, runs: Mapping[Table, list[range]] | None
    ) -> Chunks:
        model = self.model
        graph = self.graph
        if not self.traits.is_declared:
            return self._build_blockwise_pass(graph, only).run(report_progress, self._runs_by_type(runs))
        assert isinstance(model, Model)
        if self.traits.needs_whole_graphs:
            size = self._graphs_per_batch
            graphwise = GraphwisePass(model, self.traits.needs, graph, self.features, size, self.device, only)
            return graphwise.run(report_progress, runs.get(GRAPHS) if runs else None)
        layerwise = LayerwisePass(
            model, graph, self.features, self.infer_config.memory, self.device, only, self.fanouts
        )
        return layerwise.run(report_progress, self._runs_by_type(runs))

    def _build_blockwise_pass(self, graph: ShardedGraph, only: Nodes | None) -> BlockwisePass:
        memory = self.infer_config.memory
        width = 0 if self.traits.is_declared else self.width
        return BlockwisePass(
            self.model, self.traits, graph, self.features, memory, self.device, only, self.fanouts, width
        )

    def _runs_by_type(self, runs: Mapping[Table, list[range]] | None) -> dict[str, list[range]] | None:
        return {ntype: runs.get(self.graph.nodes(ntype), []) for ntype in self.graph.ntypes} if runs else None

    def _convert_chunks(self, chunks: Chunks) -> Chunks:
        """Cuts a pass's chunks into pieces whose outputs fit the budget, however many classes there are."""
        size = self.predictions_at_once
        for table, rows, values in chunks:
            for start in range(0, max(1, len(rows)), size):
                yield table, rows[start : start + size], self._to_embeddings(values[start : start + size])

    @torch.no_grad()
    def _to_embeddings(self, values: Tensor) -> Tensor:
        """A pass stops before a `Model`'s readout. If that model is the user's module, its outputs are wanted."""
        if self._is_users_module and self.traits.is_declared:
            return self.model.get_submodule("readout")(values)
        return values

    def _load_weights(self, run: SavedRun, graph: ShardedGraph, learnable_width: int, module: nn.Module | None) -> None:
        """Builds the model and the head for this store, and gives them the checkpoint's weights."""
        checkpoint = run.checkpoint
        meta = checkpoint.meta
        manifest = graph.manifest
        trained_at = run.config.path("store")
        check_features(meta, self.task, graph, trained_at)
        check_times(meta, graph, trained_at)
        if module is None:
            config = ModelConfig.model_validate({k: v for k, v in meta.settings["model"].items() if k != "name"})
            num_outputs = self.task.readout_width(meta.target)
            labels = describe_label_inputs(config, self.task, meta.target, manifest)
            module = build_model(
                config, manifest, num_outputs, learnable_width, meta.time_inputs, self._with_features, labels
            )
            self.width: int = module.width
        else:
            self.width = meta.settings["model"]["width"]
        self.model: nn.Module = module
        self.typed = module.domain.typed if isinstance(module, Model) else True
        """Whether the model tells relations apart."""
        traits = ModelTraits.of(module, run.config.sampler, run.config.model.layers, manifest, self.device)
        self.traits = traits.with_time(bool(meta.settings["sampler"].get("recent")), meta.time_inputs)
        check_relations(meta, graph, self.traits.needs, self.typed, trained_at)
        self.head = self.task.build_head(meta.target, self.task.readout_width(meta.target) or self.width)
        self.table_scalers = restore_table_scalers(checkpoint.groups.get("scalers", {}))
        try:
            for name, part in (("model", self.model), ("head", self.head)):
                part.load_state_dict(checkpoint.groups.get(name, {}))
                part.to(self.device).eval()
        except RuntimeError as error:
            raise ConfigError(
                f"the edge weights or positions of {graph.store.root} are not like those that the run was trained on"
            ) from error

    def _load_learnable(self, folder: RunFolder, graph: ShardedGraph, width: int) -> None:
        files = self.meta.learnable.get("model", {})
        for ntype in list_learnable_types(graph.manifest, width, self._with_features):
            table = EmbeddingTable(graph, ntype, width, None)
            count = graph.manifest.node_type(ntype).count
            names = files[ntype] if len(graph.ntypes) > 1 else next(iter(files.values()))
            num_new = count - load_embeddings(folder, names, table, {"embedding": table.weight})
            if num_new:
                log.warning(f"{num_new:,} of the {count:,} {ntype!r} ids are new to this run, and start from zeros")
            self.features = add_embedding_columns(graph, self.features, {ntype: table.column()})
