"""What a model asks of the blocks that it is given."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Needs:
    in_place: bool = False
    """The outermost sources are only summed, so they may repeat, and their features are not copied."""
    source_degrees: bool = False
    out_degrees: bool = False
    """Those of the sources. They are the in-degrees of the relation that holds the same edges the other way."""
    positions: bool = False
    global_support: bool = False
    edge_data: tuple[str, ...] = ("weight",)
    """The edge columns to carry, of those that the store has."""

    def copied(self) -> "Needs":
        """Returns the same needs for a reader that copies the features, and so wants each source once."""
        return replace(self, in_place=False)
