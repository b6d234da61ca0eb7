"""The inputs of a prediction, as the model reads them, and the user's column behind each of their features.

Each is 0 where it says nothing: a scaled number at its mean, no category, no word, no known label.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from launch.analysis.attribution.fields import ReceptiveField
from launch.inference.trained import TrainedModel
from partition.ingest.tables import fold_name
from partition.store.manifest import CODE_BASE, FIRST_CODE, Encoding, Features, Manifest
from sampling.data.time_inputs import AGE_WIDTH, TimeInputs
from unified import Model


class InputColumn(NamedTuple):
    """One of the user's columns or one element of a list column, or an input that we derive, in parentheses."""

    name: str
    element: int | None = None
    encoding: Encoding | None = None
    start: int = 0
    """Where the column starts among the stored features."""


KNOWN_LABEL = InputColumn("(label)")
PAIR_HISTORY = InputColumn("(earlier edges between the two)")


@dataclass
class FieldInputs:
    """Each tensor has a row for each node of its type in a receptive field."""

    features: dict[str, Tensor]
    """After scaling, and with embeddings in place of the codes of categories."""
    time_features: dict[str, Tensor]
    known_labels: Tensor | None
    """[nodes, classes]."""

    @classmethod
    def read(cls, trained: TrainedModel, field: ReceptiveField) -> "FieldInputs":
        model = trained.model
        assert isinstance(model, Model)
        stored = {
            ntype: torch.from_numpy(trained.features[ntype].take(nodes)).float() for ntype, nodes in field.nodes.items()
        }
        labels = field.blocks[0].known_labels
        if labels is not None and labels.ndim == 1:
            labels = labels[:, None] == torch.arange(model.schema.num_classes)
        with torch.no_grad():
            features = model.prepare_inputs(stored)
        return cls(features, field.blocks[0].time_features, None if labels is None else labels.float())

    def list_tensors(self) -> list[Tensor]:
        labels = [] if self.known_labels is None else [self.known_labels]
        return [*self.features.values(), *self.time_features.values(), *labels]

    def refill(self, tensors: Iterator[Tensor]) -> "FieldInputs":
        """Undoes `list_tensors`, and takes only as many as it needs."""
        features = {ntype: next(tensors) for ntype in self.features}
        time_features = {ntype: next(tensors) for ntype in self.time_features}
        return FieldInputs(features, time_features, None if self.known_labels is None else next(tensors))

    def name_tensors(self, trained: TrainedModel) -> list[tuple[str, list[InputColumn]]]:
        """Returns, in the order of `list_tensors`, each one's node type and the column of each of its features."""
        manifest = trained.visibility.store.manifest
        named = []
        for ntype, rows in self.features.items():
            columns = name_features(manifest.node_type(ntype).features, trained.features[ntype].shape[0], manifest)
            if len(columns) == 1 and columns[0].encoding is None and not trained.meta.learnable.get("model"):
                columns = [InputColumn("(constant)")]
            assert len(columns) == rows.shape[1]
            named.append((ntype, columns))
        for ntype in self.time_features:
            assert trained.meta.time_inputs is not None
            named.append((ntype, _name_time_inputs(trained.meta.time_inputs, manifest, ntype)))
        if self.known_labels is not None:
            named.append((str(trained.traits.needs.labelled_type), [KNOWN_LABEL] * self.known_labels.shape[1]))
        return named


def name_features(features: Features | None, width: int, manifest: Manifest) -> list[InputColumn]:
    """Returns the column of each feature that `Model.prepare_inputs` makes of a row of this width."""
    spellings = _find_spellings(features, manifest)
    plain = []
    embedded = []
    for encoding, positions in features.list_positions() if features else []:
        column = InputColumn(spellings.get(encoding.column, encoding.column), None, encoding, positions.start)
        num_values = encoding.width - bool(encoding.missing_flag)
        if encoding.embedding_width:
            embedded += [column] * encoding.embedding_width
        elif encoding.encode == "number" and num_values > 1:
            plain += [column._replace(element=element) for element in range(num_values)]
            plain += [column] * bool(encoding.missing_flag)
        else:
            plain += [column] * encoding.width
    learnable = [InputColumn("(embedding)")] * (width - (features.width if features else 0))
    return plain + learnable + embedded


def _find_spellings(features: Features | None, manifest: Manifest) -> dict[str, str]:
    """An encoding has its column's name in lower case. Returns how the user's table spelled each."""
    folded = {encoding.column for encoding in features.encodings} if features else set()
    by_table = [{fold_name(name): name for name in own.columns.get("features", [])} for own in manifest.tables or []]
    return max(by_table, key=lambda names: (set(names) == folded, len(folded & set(names))), default={})


def _name_time_inputs(inputs: TimeInputs, manifest: Manifest, ntype: str) -> list[InputColumn]:
    """Follows `History.describe_nodes`."""
    type_index = [nodes.name for nodes in manifest.node_types].index(ntype)
    names = []
    for index in sorted(inputs.timed_relations):
        relation = manifest.relations[index]
        if relation.dst_type != ntype:
            continue
        direction = "" if manifest.undirected else " out" if relation.reverse_of else " in"
        name = relation.reverse_of or relation.name
        names += [f"(earlier edges{direction}: {name})"] * inputs.summary_width(index)
    last_names = ["(calendar)"] * (2 * len(inputs.frequencies))
    if type_index in inputs.timed_types:
        last_names += ["(age)"] * AGE_WIDTH
    names += ["(earlier labels)"] * (inputs.node_width(manifest, type_index) - len(names) - len(last_names))
    return [InputColumn(name) for name in names + last_names]


def decode_value(column: InputColumn, stored: np.ndarray, effects: np.ndarray) -> Any:
    """Returns what a node's row of stored features has in a column, or None where the store cannot tell.

    Of several categories it is the one with the largest of the `effects`, which are those of the column's features.
    """
    encoding = column.encoding
    if encoding is None:
        return None
    values = stored[column.start : column.start + encoding.width]
    if encoding.encode in ("number", "duration"):
        is_missing = encoding.missing_flag and values[-1]
        return None if is_missing else float(str(values[column.element or 0]))  # It has no digits beyond its type's.
    if encoding.encode == "embedding":
        place = int(values[0]) * CODE_BASE + int(values[1]) - FIRST_CODE
        return None if encoding.hashed or place < 0 else encoding.categories[place]
    if encoding.categories and values.any():
        return encoding.categories[int(np.where(values != 0, np.abs(effects), -1).argmax())]
    return None
