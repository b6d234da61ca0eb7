"""Turns the effects of a model's input features into the output's lists of features, nodes and columns."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from launch.analysis.attribution.examples import read_user_id
from launch.analysis.attribution.inputs import InputColumn, decode_value
from launch.inference.trained import TrainedModel

Rows = list[dict[str, Any]]


class InputEffects(NamedTuple):
    """The effects of one tensor of inputs."""

    ntype: str | None
    """None for a pair's or a graph's own features."""
    nodes: np.ndarray
    columns: list[InputColumn]
    """One for each feature."""
    effects: Tensor
    """[nodes, features]"""


def find_largest(effects: np.ndarray, count: int) -> list[int]:
    """Returns the positions of the effects that are largest in size, the largest first, and of none that is 0."""
    candidates = np.flatnonzero(effects)
    sizes = np.abs(effects[candidates])
    if len(candidates) > count:
        is_large = sizes >= np.partition(sizes, -count)[-count]
        candidates, sizes = candidates[is_large], sizes[is_large]
    return candidates[np.argsort(-sizes, kind="stable")[:count]].tolist()


def describe_effect(effect: Any) -> dict[str, float]:
    return {"importance": abs(float(effect)), "effect": float(effect)}


def rank_inputs(trained: TrainedModel, all_effects: list[InputEffects], top: int) -> dict[str, Rows]:
    """Returns the `top` of each: `features`, which are one node's column; `nodes`; and `columns`, over all nodes."""
    by_type = defaultdict[str | None, list[InputEffects]](list)
    for own in all_effects:
        by_type[own.ntype].append(own)

    rankings: dict[str, Rows] = {"features": [], "nodes": [], "columns": []}
    for ntype, parts in by_type.items():
        for name, rows in _TypeEffects(trained, ntype, parts).rank(top).items():
            rankings[name] += rows
    return {name: sorted(rows, key=lambda row: -row["importance"])[:top] for name, rows in rankings.items()}


class _TypeEffects:
    """The effect of each column of each node of one type. A node may lie in the fields of both ends of a pair."""

    def __init__(self, trained: TrainedModel, ntype: str | None, parts: list[InputEffects]) -> None:
        self._trained = trained
        self._ntype = ntype
        self._parts = parts
        self._nodes = np.unique(np.concatenate([part.nodes for part in parts]))
        distinct = {column[:2]: column for part in parts for column in part.columns}
        self._columns = list(distinct.values())

        places = {key: place for place, key in enumerate(distinct)}
        effects = torch.zeros(len(self._nodes), len(distinct))
        for part in parts:
            part_places = torch.tensor([places[column[:2]] for column in part.columns], dtype=torch.long)
            by_column = torch.zeros(len(part.nodes), len(distinct)).index_add_(1, part_places, part.effects)
            effects.index_add_(0, torch.from_numpy(np.searchsorted(self._nodes, part.nodes)), by_column)
        self._effects = effects.numpy()

    def rank(self, top: int) -> dict[str, Rows]:
        effects = self._effects
        features = []
        for position in find_largest(effects.ravel(), top):
            row, place = divmod(position, len(self._columns))
            value = {"value": self._read_value(row, self._columns[place])}
            features.append(
                self._name_node(row) | self._name_column(place) | value | describe_effect(effects[row, place])
            )

        by_node = effects.sum(1)
        by_column = effects.sum(0)
        top_nodes = find_largest(by_node, top) if self._ntype else []
        return {
            "features": features,
            "nodes": [self._name_node(row) | describe_effect(by_node[row]) for row in top_nodes],
            "columns": [
                {"type": self._ntype} | self._name_column(place) | describe_effect(by_column[place])
                for place in find_largest(by_column, top)
            ],
        }

    def _name_node(self, row: int) -> dict[str, Any]:
        store = self._trained.visibility.store
        user_id = read_user_id(store, store.nodes(self._ntype), self._nodes[row]) if self._ntype else None
        return {"id": user_id, "type": self._ntype}

    def _name_column(self, place: int) -> dict[str, Any]:
        return {"column": self._columns[place].name, "element": self._columns[place].element}

    def _read_value(self, row: int, column: InputColumn) -> Any:
        if self._ntype is None or column.encoding is None:
            return None
        store = self._trained.visibility.store
        features = store.manifest.node_type(self._ntype).features
        if features and features.normalize != "none" and not column.encoding.categories:
            return None

        node = self._nodes[row : row + 1]
        effects = np.zeros(1)
        for part in self._parts if column.encoding.categories else []:
            positions = [position for position, own in enumerate(part.columns) if own[:2] == column[:2]]
            if positions:
                effects = effects + part.effects.numpy()[part.nodes == node][:, positions].sum(0)
        return decode_value(column, store.node_column(self._ntype, "feat").take(node)[0], effects)
