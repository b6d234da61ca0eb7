"""What every filling of the channels slot has."""

from unified.graph import RelationKey, Schema
from unified.graph.paths import Path
from unified.slots.filling import ANY_LAYOUT, Filling
from unified.slots.registry import base_of


@base_of("channels")
class Channels(Filling):
    """K: says how many channels a group has, and whether they range over relations. It computes nothing."""

    count = 1
    linear = True
    layouts = ANY_LAYOUT
    even = True
    """If the mix divides the layer's width among them, it must divide evenly."""
    by_relation = False
    """There are `count` channels for each relation."""
    relation: str | None = None
    """The name of the only relation that it reads, if it does not read all."""
    paths: tuple[Path, ...] = ()
    """The chains of relations that it ranges over, if it does."""

    def relations(self, schema: Schema) -> list[RelationKey]:
        """Returns the relations that it reads."""
        keys = [key for key in schema.relations if self.relation in (None, key[1])]
        return keys if self.by_relation else keys[:1]

    def count_views(self, schema: Schema, ntype: str) -> int:
        """Returns how many contributions it gives a node of this type, where the mix takes the relations apart."""
        return sum(key[2] == ntype for key in self.relations(schema)) if self.by_relation else 1
