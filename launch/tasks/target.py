"""What a task predicts. A checkpoint records it, so that the head can be rebuilt for a store without labels."""

from pydantic import BaseModel

from partition.store.manifest import Features, Vocabulary


class Target(BaseModel):
    kind: str
    """`class` for one class, `multi` for a set of classes, `number`, or `link`. A task of your own may add others."""
    classes: Vocabulary = []
    width: int = 1
    """How many outputs an example has."""
    features: Features | None = None
    """The features of the examples themselves, if they are edges or graphs."""
    summed: int = 0
    """How many sums of node features the least-squares fit of a graph's label takes; 0 for no fit."""
    relations: int = 0
    """How many relations the examples come from, if they are edges."""
    symmetric: bool = False
    """Whether those edges are undirected."""
    symmetric_relations: list[int] = []
    """The positions, among those relations, of the directed ones that the user says hold both ways."""
    loops: bool = False
    """Whether a node can be linked to itself."""
    timed_labels: bool = False
    """Whether the examples are the rows of a label table with times."""
    pair_width: int = 0
    """The width of the summary of a pair's earlier edges, which the decoder reads beside any features."""

    @property
    def own_width(self) -> int:
        """The width of all that an example has of its own."""
        return (self.features.width if self.features else 0) + self.pair_width
