"""The errors that this package raises for a user's mistake."""

from collections.abc import Sequence


class LayerError(ValueError):
    """A layer cannot be built or run as asked. The message names the cause."""


class WidthError(LayerError):
    """Two slots disagree on a width."""


class TypedGraphError(LayerError):
    """A layer for plain graphs has met one with several node types or relations."""

    def __init__(self, node_types: Sequence[str], num_relations: int, model: str = "this layer") -> None:
        super().__init__(node_types, num_relations, model)

    def of_model(self, model: str) -> "TypedGraphError":
        return TypedGraphError(self.args[0], self.args[1], model)

    def __str__(self) -> str:
        node_types, num_relations, model = self.args
        return (
            f"{model} takes one node type and one relation, but the graph has the node types {', '.join(node_types)} "
            f"and {num_relations} relation{'s' * (num_relations != 1)}; set model.name to an architecture for typed "
            "graphs, such as hetero_sage, rgcn or hgt"
        )
