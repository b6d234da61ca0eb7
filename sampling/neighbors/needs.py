"""What a model asks of the blocks that it is given."""

from dataclasses import dataclass, replace

from sampling.data.time_inputs import TimeInputs


@dataclass(frozen=True)
class Needs:
    """What a batch must hold besides the edges themselves. Each costs time, so it is there only on request."""

    in_place: bool = False
    """The outermost sources are only summed, so they may repeat, and their features are not copied."""
    source_degrees: bool = False
    """Blocks have the in-degrees of their sources too, as GCN's normalisation needs."""
    out_degrees: bool = False
    """Blocks have the out-degrees of their sources."""
    positions: bool = False
    """Blocks have the coordinates of their nodes."""
    labelled_type: str | None = None
    """Blocks have the `known_labels` of their sources of this node type."""
    global_support: bool = False
    """Some layer sums over all the nodes of the graph, and not only along edges."""
    edge_data: tuple[str, ...] = ("weight",)
    """The edge columns to carry, of those that the store has."""
    most_recent: bool = False
    """Temporal blocks have each node's most recent edges, and not a random draw."""
    time_inputs: TimeInputs | None = None
    """Temporal blocks have these inputs: the outermost has its sources' `time_features`, and edges have them in
    `feat`."""

    def copied(self) -> "Needs":
        """Returns the same needs for a reader that copies the features, and so wants each source once."""
        return replace(self, in_place=False)
