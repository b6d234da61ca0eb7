"""`model.label_inputs`: where training labels can be a model's inputs, and which labels those are in a store."""

import logging
from functools import partial

import numpy as np

from launch.tasks.base import Task
from launch.tasks.data import TaskData
from launch.tasks.nodes import NodeClassification
from launch.tasks.splits import Splits
from launch.tasks.target import Target
from partition.store.manifest import SPLITS, Manifest
from sampling.data.known_labels import with_known_labels
from sampling.data.shards import ShardedGraph
from unified import ModelConfig

log = logging.getLogger(__name__)


def choose_label_inputs(config: ModelConfig, data: TaskData) -> ModelConfig:
    """Turns the key off unless the task classifies nodes and has no times, under which a label could be a later one."""
    if not config.label_inputs:
        return config
    if not isinstance(data.task, NodeClassification):
        return without_label_inputs(config)
    if data.timed or data.target.timed_labels:
        log.info("The examples have times, so model.label_inputs is off")
        return without_label_inputs(config)
    return config


def without_label_inputs(config: ModelConfig) -> ModelConfig:
    return config.model_copy(update={"label_inputs": 0.0}) if config.label_inputs else config


def describe_label_inputs(
    config: ModelConfig, task: Task, target: Target, manifest: Manifest
) -> tuple[str, int] | None:
    """Returns the node type whose labels the model reads and the number of classes, or None if it reads none."""
    if not config.label_inputs:
        return None
    is_lone_type = len(manifest.node_types) == 1  # It may have any name.
    return manifest.node_types[0].name if is_lone_type else task.config.node_type, target.width


def show_training_labels(
    graph: ShardedGraph, task: Task, target: Target, splits: Splits | None, memory: int
) -> ShardedGraph:
    """Returns a view in which the labels of the training split are known. With no `splits`, none is. Collective."""
    ntype = task.config.node_type

    def is_training(rows: np.ndarray) -> np.ndarray:
        assert splits is not None
        return splits.codes(graph.nodes(ntype), rows) == SPLITS["train"]

    is_known = None if splits is None else is_training
    return with_known_labels(graph, ntype, target.classes, target.kind == "multi", is_known, memory)


def restore_splits(
    graph: ShardedGraph, task: Task, target: Target, split_origin: int | str | None, memory: int
) -> Splits | None:
    """Returns a run's split in the store that it is to embed, or None if that lacks the labels or the split.

    `split_origin` is the checkpoint's. If the run's store drew its split, a store that drew another does not count.
    """
    config = task.config
    nodes = graph.manifest.node_type(config.node_type)
    has_split = config.split_by != "time" or "time" in nodes.columns
    if config.split_by == "column":
        has_split = config.split in nodes.splits or config.fold in nodes.folds
        is_another_draw = graph.manifest.split_origin(nodes) != split_origin
        if isinstance(split_origin, int) and is_another_draw:
            config = config.model_copy(update={"split_by": "ids", "split_seed": split_origin})
            has_split = True
        elif is_another_draw and nodes.random_split:
            has_split = False
    if nodes.label != target.kind or not has_split:
        log.warning(
            f"The model takes training labels as inputs, and {graph.store.root} lacks those labels or their split; "
            "it is shown none, and may predict worse than it scored"
        )
        return None
    tables = [graph.nodes(nodes.name)]
    return Splits(graph, config, tables, task.split_shares, memory, partial(task.is_example, graph))
