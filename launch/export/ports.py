"""The inputs and outputs of an exported model: their names, their shapes, and what they mean."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from launch.export.saved import SavedModel
from launch.tasks.heads import LabelHead
from partition.store.manifest import EXPANDER, Features, NodeType, Relation

_LOGITS = {
    "class": "Their softmax gives the probabilities of the `classes`. The prediction is argmax(logits - thresholds).",
    "multi": "Their sigmoids give the probabilities of the `classes`. Those with logits > thresholds are predicted.",
    "number": "The predicted numbers, in the units of the labels.",
    "link": "The score of each pair as a link.",
}


@dataclass(frozen=True)
class Port:
    """One input or output."""

    role: str
    """What it holds, such as `x` or `edge_index`."""
    table: tuple[str, ...]
    """What it holds that for: one node type, the key of a relation, or nothing."""
    suffix: str
    """What its name has after the role, to tell it from those of other tables."""
    dtype: str
    shape: tuple[int | str, ...]
    """An axis of any size has a name, which the ports that must agree on it share."""
    meaning: str
    features: Features | None = None
    """How the user's columns became its columns."""
    optional: bool = False
    """If it is left out, its named axis is empty."""

    @property
    def name(self) -> str:
        return self.role + self.suffix

    def describe(self) -> dict[str, Any]:
        """Returns its entry in the file's metadata."""
        entry: dict[str, Any] = {"dtype": self.dtype, "shape": self.shape, "meaning": self.meaning}
        if self.features:
            entry["features"] = self.features.model_dump(mode="json", exclude={"dtype"})
        return entry


def list_inputs(saved: SavedModel) -> list[Port]:
    """Returns the inputs, in the file's order."""
    ports = [port for nodes in saved.manifest.node_types for port in _list_node_inputs(saved, nodes)]
    for relation in _list_given_relations(saved):
        ports += _list_edge_inputs(saved, relation)
    ports += _list_pair_inputs(saved)
    if saved.task.level == "graph" and (features := saved.target.features):
        meaning = "The graph's own features, as the store holds them."
        ports.append(Port("graph_attr", (), "", "float32", (1, features.width), meaning, features))
    return ports


def list_outputs(saved: SavedModel) -> list[Port]:
    """Returns the outputs, in the file's order."""
    width = saved.model.width
    if saved.task.level == "graph":
        ports = [Port("embedding", (), "", "float32", (1, width), "The embedding of the graph.")]
        return ports + _list_logits(saved, (), "", 1)
    ports = []
    for ntype in saved.model.schema.node_types:
        suffix = _suffix_of_type(saved, ntype)
        shape = ("nodes" + suffix, width)
        ports.append(Port("embedding", (ntype,), suffix, "float32", shape, "The embedding of each node."))
    if saved.task.level == "node":
        ntype = saved.task.config.node_type
        return ports + _list_logits(saved, (ntype,), "", "nodes" + _suffix_of_type(saved, ntype))
    for pairs in _list_pair_inputs(saved):
        if pairs.role == "pairs":
            ports += _list_logits(saved, pairs.table, pairs.suffix, pairs.shape[1])
    return ports


def list_target_relations(saved: SavedModel) -> list[Relation]:
    """Returns the relations whose pairs the head scores, in the order in which its decoder numbers them."""
    if saved.task.level != "edge" or getattr(saved.head, "decoder", None) is None:
        return []
    return [saved.manifest.relations[index] for _, index in saved.task.tables(saved.manifest)]


def _suffix_of_type(saved: SavedModel, ntype: str) -> str:
    return f"__{ntype}" if len(saved.manifest.node_types) > 1 else ""


def _list_given_relations(saved: SavedModel) -> list[Relation]:
    """Leaves out the store's own reverses, which the file derives, and the relations that the model never reads."""
    reads_expander = "expander" in saved.model.needs or saved.model.domain.typed
    return [
        relation
        for index, relation in enumerate(saved.manifest.relations)
        if not (relation.reverse_of or index in saved.unread_relations)
        and (relation.name != EXPANDER or reads_expander)
    ]


def _list_node_inputs(saved: SavedModel, nodes: NodeType) -> Iterator[Port]:
    suffix = _suffix_of_type(saved, nodes.name)

    def build(role: str, dtype: str, widths: list[int], meaning: str, features: Features | None = None) -> Port:
        return Port(role, (nodes.name,), suffix, dtype, ("nodes" + suffix, *widths), meaning, features)

    if nodes.features:
        meaning = "The features of each node, as the store holds them."
        yield build("x", "float32", [nodes.features.width], meaning, nodes.features)
    elif nodes.name not in saved.learned:
        yield build("x", "float32", [1], "These nodes have no features, so it is 1 for each.")
    if table := saved.learned.get(nodes.name):
        meaning = "Your id of each node, which selects its learnable embedding. An id that is new gets zeros."
        yield build("id", "int64" if pa.types.is_integer(table.ids.type) else "string", [], meaning)
    if saved.needs.positions:
        yield build("pos", "float32", [nodes.dimensions], "The position of each node.")
    if saved.needs.labelled_type == nodes.name and saved.target.kind == "multi":
        meaning = "For each node and class: 1 if it is known to have it, -1 if known not to, and otherwise 0."
        yield build("known_labels", "int64", [saved.target.width], meaning)
    elif saved.needs.labelled_type == nodes.name:
        meaning = "Each node's known label as a position in `classes`, or -1. Give -1 for the nodes to be predicted."
        yield build("known_labels", "int64", [], meaning)


def _list_edge_inputs(saved: SavedModel, relation: Relation) -> Iterator[Port]:
    suffix = "" if saved.model.schema.is_plain else "__" + "__".join(relation.key)
    direction = "Give each edge once, in its own direction."
    if relation.name == EXPANDER:
        suffix = f"__{EXPANDER}"
        direction = "These are the expander's random cycles through all the nodes. Give each edge both ways."
    elif saved.manifest.undirected:
        direction = "The graph is undirected: give each edge both ways, and a self-loop once."
    elif saved.manifest.has_reverses:
        direction = "Give each edge once, in its own direction. The file adds the reversed edges."
    axis = "edges" + suffix
    meaning = f"{_describe_ends(relation)} {direction}"
    yield Port("edge_index", relation.key, suffix, "int64", (2, axis), meaning)
    if "weight" in relation.columns:
        yield Port("edge_weight", relation.key, suffix, "float32", (axis,), "The weight of each edge.")
    if relation.features and "feat" in saved.needs.edge_data:
        meaning = "The features of each edge, as the store holds them."
        shape = (axis, relation.features.width)
        yield Port("edge_attr", relation.key, suffix, "float32", shape, meaning, relation.features)


def _list_pair_inputs(saved: SavedModel) -> Iterator[Port]:
    relations = list_target_relations(saved)
    for relation in relations:
        suffix = "__" + "__".join(relation.key) if len(relations) > 1 else ""
        axis = "scored_pairs" + suffix
        meaning = f"The pairs to score, if any. {_describe_ends(relation)}"
        yield Port("pairs", relation.key, suffix, "int64", (2, axis), meaning, optional=True)
        if features := saved.target.features:
            meaning = "The features of each pair, as the store holds an edge's."
            shape = (axis, features.width)
            yield Port("pair_attr", relation.key, suffix, "float32", shape, meaning, features, optional=True)


def _describe_ends(relation: Relation) -> str:
    if relation.src_type == relation.dst_type:
        return "Row 0 has the sources and row 1 the destinations, as positions among the nodes."
    return (
        f"Row 0 has the sources, as positions among the {relation.src_type!r} nodes, and row 1 the destinations, "
        f"among the {relation.dst_type!r} nodes."
    )


def _list_logits(saved: SavedModel, table: tuple[str, ...], suffix: str, rows: int | str) -> list[Port]:
    """A head of the user's own may do anything with the readout, so the file stops there."""
    target = saved.target
    if isinstance(saved.head, LabelHead) or saved.task.level == "edge":
        dtype = "float64" if target.kind == "number" else "float32"
        meaning = _LOGITS.get(target.kind, "The outputs of the task's head.")
        return [Port("logits", table, suffix, dtype, (rows, target.width), meaning)]
    if width := saved.task.readout_width(target):
        return [Port("logits", table, suffix, "float32", (rows, width), "The model's readout, before the task's head.")]
    return []
