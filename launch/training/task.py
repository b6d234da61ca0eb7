"""What is learned: a task gives its examples, its output width, its loss, its metrics and its predictions."""

from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, NonNegativeInt
from torch import Tensor

from launch.errors import ConfigError
from partition.manifest import SPLITS, UNLABELLED, Manifest, NodeType, split_column
from sampling.batch import Batch
from sampling.seeds import NodeSet
from sampling.shards import ShardedGraph


class TaskConfig(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    name: Literal["node_classification"] = "node_classification"
    node_type: str | None = None
    split: str | None = None
    fold: NonNegativeInt | None = None
    metric: Literal["accuracy", "roc_auc"] = "accuracy"

    def resolved(self, manifest: Manifest) -> "TaskConfig":
        """Checked against a store, with the node type and the split filled in."""
        nodes = self._node_type(manifest)
        if nodes.label != "class":
            held = "fractional numbers" if nodes.label == "number" else "sets"
            raise ConfigError(f"the labels of {nodes.name!r} are {held}, not classes of which a node has one")
        if len(nodes.classes) < 2 or (self.metric == "roc_auc" and len(nodes.classes) != 2):
            needs = "task.metric=roc_auc needs exactly" if self.metric == "roc_auc" else "classification needs at least"
            raise ConfigError(f"{needs} two classes, and {nodes.name!r} has {len(nodes.classes)}")
        return self.model_copy(update={"node_type": nodes.name, "split": self._split(nodes)})

    def _node_type(self, manifest: Manifest) -> NodeType:
        labelled = {nodes.name: nodes for nodes in manifest.node_types if nodes.label}
        if not labelled:
            raise ConfigError("the store has no labels; set data.nodes.<type>.label and partition again")
        if self.node_type is None and len(labelled) == 1:
            return next(iter(labelled.values()))
        if self.node_type not in labelled:
            raise ConfigError(f"set task.node_type to a node type with labels: {', '.join(labelled)}")
        return labelled[self.node_type]

    def _split(self, nodes: NodeType) -> str | None:
        if self.fold is not None or not nodes.splits:
            if self.fold not in nodes.folds:
                folds = ", ".join(map(str, nodes.folds)) or "it has no fold column"
                raise ConfigError(f"task.fold must be one of the store's folds ({folds})")
            return None
        wanted = (self.split or "split").strip().casefold()
        if wanted in nodes.splits:
            return wanted
        if self.split is None or (wanted == "split" and len(nodes.splits) == 1):
            return nodes.splits[0]
        raise ConfigError(f"task.split is {self.split!r}, but the store's splits are {', '.join(nodes.splits)}")


class NodeClassification:
    """Nodes without a label are examples in no split."""

    def __init__(self, config: TaskConfig, graph: ShardedGraph) -> None:
        self.config, self.graph, self.node_type = config, graph, str(config.node_type)
        self.nodes = graph.manifest.node_type(self.node_type)
        self.labels = graph.node_column(self.node_type, "label")
        self.examples = {split: self._examples(split) for split in SPLITS}
        self.source = f"fold {config.fold}" if config.split is None else f"the column {config.split!r}"
        if self.nodes.random_split:
            self.source = "a random split, drawn when the store was built"

    def _examples(self, split: str) -> NodeSet:
        def member(part: int) -> np.ndarray:
            return self._in_split(split, part) & (self.labels.pieces[part] != UNLABELLED)

        return NodeSet(self.graph, self.node_type, member)

    def _in_split(self, split: str, part: int) -> np.ndarray:
        if self.config.split is not None:
            return self.graph.node_column(self.node_type, split_column(self.config.split)).pieces[part] == SPLITS[split]
        folds, known = self.graph.node_column(self.node_type, "fold").pieces[part], self.nodes.folds
        test, val = self.config.fold, known[(known.index(self.config.fold or 0) + 1) % len(known)]
        return {
            "test": folds == test,
            "val": folds == val,
            "train": (folds >= 0) & (folds != test) & (folds != val),
        }[split]

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """This rank's share of the global batch's mean loss."""
        logits, labels = outputs[batch.targets[self.node_type]], batch.labels[self.node_type].long()
        return torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / batch.size

    def scores(self) -> "Scores":
        return Scores(self)


class Scores:
    """Collects one rank's outputs for a split. Each example must be added once, on one rank."""

    def __init__(self, task: NodeClassification) -> None:
        self.task, self.sums = task, torch.zeros(3, dtype=torch.float64)
        self.ranked = [np.empty((0, 2), np.float32)]

    def add(self, nodes: np.ndarray, logits: Tensor) -> None:
        logits, labels = logits.cpu(), torch.from_numpy(self.task.labels.take(nodes)).long()
        loss = torch.nn.functional.cross_entropy(logits.double(), labels, reduction="sum")
        self.sums += torch.stack([loss, (logits.argmax(1) == labels).sum(), torch.tensor(len(labels))])
        if self.task.config.metric == "roc_auc":
            self.ranked.append(torch.stack([labels.float(), logits[:, 1] - logits[:, 0]], dim=1).numpy())

    def result(self) -> dict[str, float]:
        """The metrics over all ranks. Collective."""
        ranks = self.task.graph.ranks
        loss, right, count = ranks.main.sum(self.sums).tolist()
        with ranks.together():
            if not np.isfinite(loss):
                raise ConfigError("the model's outputs are not finite; a lower train.lr may help")
        metrics = {"accuracy": right / count, "loss": loss / count}
        if self.task.config.metric == "roc_auc":
            from sklearn.metrics import roc_auc_score  # A second to import.

            labels, scores = np.concatenate(ranks.main.gather(np.concatenate(self.ranked))).T
            with ranks.together():
                if labels.min() == labels.max():
                    raise ConfigError("task.metric=roc_auc needs both classes in the validation and test splits")
            metrics["roc_auc"] = float(roc_auc_score(labels, scores))
        return metrics
