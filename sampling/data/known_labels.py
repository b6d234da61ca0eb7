"""The labels that a model may be shown: a column of a view, and the share of it that a training step hides."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from partition.mixing import fractions
from partition.store.manifest import Vocabulary
from sampling.data.chunks import Chunker
from sampling.data.scratch import ScratchColumn
from sampling.data.shards import ShardedGraph

KNOWN_LABEL = "known_label"
"""The node column whose rows are as `Graph.known_labels` has them."""

_UNKNOWN_CLASS = -1
_UNKNOWN_FLAG = 0


def with_known_labels(
    graph: ShardedGraph,
    ntype: str,
    classes: Vocabulary,
    is_multi: bool,
    is_known: Callable[[np.ndarray], np.ndarray] | None,
    memory: int,
) -> ShardedGraph:
    """Returns a view that has the column `KNOWN_LABEL`. Collective.

    Args:
        classes: Those of the model. The store's are matched to them by name, and any others are unknown.
        is_multi: A label is a set of classes.
        is_known: Marks which of some rising local nodes show their labels. With None, none does.
    """
    nodes = graph.manifest.node_type(ntype)
    shape, element = ((len(classes),), np.int8) if is_multi else ((), np.int32)
    column = ScratchColumn(graph, nodes.bounds, shape, element)
    for chunk in Chunker(graph, memory).cut(ntype, node_bytes=256 + 8 * len(classes) * is_multi, edge_bytes=0):
        rows = chunk.nodes()
        labels = np.zeros((len(rows), *shape), element)
        is_shown = np.zeros(len(rows), bool)
        if is_known is not None and len(rows):
            labels = _translate(graph.node_column(ntype, "label").take(rows), nodes.classes, classes)
            is_shown = is_known(rows)
        column.write(chunk.first, hide_labels(labels, is_shown))
    return graph.with_columns({(graph.nodes(ntype), KNOWN_LABEL): column.finish()})


def _translate(labels: np.ndarray, stored_classes: Vocabulary, classes: Vocabulary) -> np.ndarray:
    """Turns stored labels, in which -1 stands for unknown, into the rows of `KNOWN_LABEL`."""
    positions = {str(name): position for position, name in enumerate(classes)}
    if labels.ndim == 1:
        translated = [positions.get(str(name), _UNKNOWN_CLASS) for name in stored_classes]
        return np.array([*translated, _UNKNOWN_CLASS], np.int32)[labels]
    flags = np.full((len(labels), len(classes)), _UNKNOWN_FLAG, np.int8)
    for stored, name in zip(labels.T, stored_classes, strict=True):
        if str(name) in positions:
            flags[:, positions[str(name)]] = np.where(stored < 0, _UNKNOWN_FLAG, 2 * stored - 1)
    return flags


def hide_labels(labels: np.ndarray, is_shown: np.ndarray) -> np.ndarray:
    """Returns rows of `KNOWN_LABEL` in which all but the shown are unknown."""
    if labels.ndim == 1:
        return np.where(is_shown, labels, _UNKNOWN_CLASS).astype(labels.dtype)
    return np.where(is_shown[:, None], labels, _UNKNOWN_FLAG).astype(labels.dtype)


@dataclass(frozen=True)
class LabelMask:
    """Divides the training nodes of one step: some show their labels, and only the others may be its examples.

    It follows from the step's key and the nodes' numbers. So every rank hides the same labels, wherever in its sample
    it meets the nodes, and no path leads from an example's label to any loss of the step.
    """

    shown_share: float
    key: int

    def is_shown(self, nodes: np.ndarray) -> np.ndarray:
        return fractions(self.key, nodes) < self.shown_share
