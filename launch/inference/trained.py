"""A run's best weights, fitted to a store: the one that they were trained on, or another that means the same."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from launch.checkpoint import Checkpoint
from launch.config import Config
from launch.errors import ConfigError
from launch.inference.blockwise import BlockwisePass
from launch.inference.graphwise import GraphwisePass
from launch.inference.layerwise import LayerwisePass
from launch.learned import load_rows
from launch.models import Traits, build_model, features_of, learnable_kinds, relations_of, stored_features
from launch.run import BEST, RunFolder
from launch.tasks.config import TaskConfig
from launch.tasks.heads import LabelHead, head_for
from launch.tasks.splits import Splits
from partition.manifest import Features
from sampling.batch import Batch
from sampling.coverage import Nodes
from sampling.learnable import LearnedRows
from sampling.ranks import JobError
from sampling.shards import GRAPHS, ShardedGraph, Table
from sampling.views import rearranged
from unified import Model, ModelConfig

log = logging.getLogger(__name__)


def best_of(run: RunFolder) -> tuple[Config, Checkpoint, bytes]:
    """Its config, and its best checkpoint, also as stored. Collective."""
    saved, best = run.read_config(), run.read_checkpoint(BEST)
    if saved is None or best is None:
        raise JobError(f"there is no trained model at {run.root} ({BEST if saved else 'config.yaml'} is missing)")
    return saved, *best


class Trained:
    """Building it is collective."""

    def __init__(
        self,
        run: RunFolder,
        checkpoint: Checkpoint,
        config: Config,
        graph: ShardedGraph,
        device: torch.device,
        module: nn.Module | None = None,
    ) -> None:
        """`config` is the run's. A `module` of the user's is given its weights."""
        self.meta, self.config, self.graph, self.device = checkpoint.meta, config, graph, device
        self._trained_at, self._own_module = config.path("store"), module is not None
        settings, manifest = self.meta.settings, graph.manifest
        self.task, width = TaskConfig.model_validate(settings["task"]), settings.get("learnable", {}).get("width", 0)
        with graph.ranks.together():
            self._load(checkpoint, width, module)
        self.features = stored_features(graph)
        files = self.meta.learnable.get("model", {})
        for kind in learnable_kinds(manifest):
            rows, count = LearnedRows(graph, kind, width, None), manifest.node_type(kind).count
            names = files[kind] if len(graph.kinds) > 1 else next(iter(files.values()))
            if new := count - load_rows(run, names, rows, {"embedding": rows.weight}):
                log.warning(f"{new:,} of the {count:,} {kind!r} ids are new to this run, and start from zeros")
            self.features[kind] = rows.column()
        split = self.task.split if self.task.level == "link" and not config.infer.held_out else None
        if any(split in relation.splits for relation in manifest.relations):
            log.info(f"Edges that the column {split!r} holds out carry no messages; infer.held_out=true lets them")
            marked = Splits(graph, self.task.model_copy(update={"relations": []}), 0, repeats=True)
            self.graph = rearranged(graph, marked.held_out, False, config.infer.memory)

    def embeddings(
        self, watch: Callable[[float], None], only: Nodes | None, runs: Mapping[Table, list[range]] | None = None
    ) -> Iterator[tuple[Table, np.ndarray, Tensor]]:
        """This rank's nodes, and graphs, with their embeddings. One rank has all of each of the `runs`. Collective."""
        model, graph, config = self.model, self.graph, self.config
        of_kinds = {kind: runs.get(graph.nodes(kind), []) for kind in graph.kinds} if runs else None
        if self._own_module or not isinstance(model, Model):
            given = (self.features, config.infer.memory, self.device, only)
            return BlockwisePass(model, self.traits, graph, *given).run(watch, of_kinds)
        if self.traits.whole:
            whole = GraphwisePass(
                model, self.traits.needs, graph, self.features, config.train.batch_size, self.device, only
            )
            return whole.run(watch, runs.get(GRAPHS) if runs else None)
        return LayerwisePass(model, graph, self.features, config.infer.memory, self.device, only).run(watch, of_kinds)

    def with_predictions(self, columns: dict[str, Any], outputs: Tensor, batch: Batch) -> pa.Table:
        """The table's metadata names the classes, in the order of the probabilities."""
        assert isinstance(self.head, LabelHead)
        found = self.head.predictions(outputs, batch.to(self.device))
        if not self.config.infer.probabilities:
            found.pop("probabilities", None)
        classes = {"classes": json.dumps(self.meta.target.classes)} if "probabilities" in found else None
        return pa.table(columns | found, metadata=classes)

    def _load(self, checkpoint: Checkpoint, learnable: int, module: nn.Module | None) -> None:
        """Another store must be named as such, and mean the same by its features and relations."""
        meta, manifest, root = self.meta, self.graph.manifest, self.graph.store.root
        if manifest.fingerprint != meta.store and str(root) == self._trained_at:
            raise ConfigError(
                f"the store at {root} has been rebuilt since this run was trained on it; "
                "to embed a new graph, build it at another path and pass that as `store`"
            )
        if (name := meta.settings["model"].get("module")) and module is None:
            raise ConfigError(f"the run trained your own module, {name}; give that to `Job.infer`")
        if module is not None and (
            not name or meta.settings["sampler"]["name"] == "graphs" or self.task.level == "graph"
        ):
            raise ConfigError("`Job.infer` takes a module only for a run that trained it on blocks")
        if (self.task.level == "graph" or meta.settings["sampler"]["name"] == "graphs") and manifest.graphs is None:
            raise ConfigError(f"the run was trained on a set of graphs, and {root} is none")
        self._compare(meta.features, features_of(manifest), len(meta.features) > 1)
        self.readout: nn.Module = nn.Identity()
        if module is None:
            config = ModelConfig.model_validate({k: v for k, v in meta.settings["model"].items() if k != "name"})
            module = build_model(config, manifest, None if self.task.on_edges else meta.target.width, learnable)
            self.traits, self.readout, self.width = (
                Traits.of(module, manifest, self.device),
                module.readout,
                module.width,
            )
            self.typed = module.domain.typed
        else:
            self.traits, self.width = (
                Traits.of_module(self.config.sampler, self.config.model.layers, manifest),
                meta.settings["model"]["width"],
            )
            self.typed = True
        self.model: nn.Module = module
        self._compare(meta.relations, relations_of(manifest, self.traits.needs), self.typed)
        if self.task.level == "graph" and manifest.graphs:
            self._compare({"graph": meta.target.features}, {"graph": manifest.graphs.features}, False)
        self.head = head_for(meta.target, self.task, self.width)
        try:
            for name, part in (("model", self.model), ("head", self.head)):
                part.load_state_dict(checkpoint.groups.get(name, {}))
                part.to(self.device).eval()
        except RuntimeError as error:
            raise ConfigError(
                f"the edge weights or positions of {root} are not like those that the run was trained on"
            ) from error

    def _compare(
        self, trained: Mapping[str, Features | None], found: Mapping[str, Features | None], named: bool
    ) -> None:
        root, empty = self.graph.store.root, Features(encodings=[])
        if named and list(trained) != list(found):
            raise ConfigError(f"the run was trained on {', '.join(trained)}, but {root} has {', '.join(found)}")
        for ours, theirs in zip(trained.values(), found.values(), strict=False):
            if difference := (ours or empty).difference(theirs or empty):
                raise ConfigError(
                    f"the features of {root} are not those that the run was trained on: {difference}; "
                    f"data.like={self._trained_at} builds a store with the same encodings"
                )
