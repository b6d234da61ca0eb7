"""Which inputs a run derives from time. A checkpoint records this, so that inference derives the same."""

import numpy as np
from pydantic import BaseModel

from partition.store.manifest import Manifest, Vocabulary

AGE_WIDTH = 8
"""An age is given at this many scales."""
AGE_SCALE_RATIO = 4.0
"""Each is this many times finer than the one before, and the first than the span."""
EVENT_LAGS = (1, 2, 4, 16)
"""A summary of some events has the ages of the last, of the last but one, and so on, and that of the first."""
LABEL_WINDOWS = (1, 4, 16)
"""It has the mean label of this many of the last events, and that of all."""
EVENTS_WIDTH = 2 + len(EVENT_LAGS)


class LabelInputs(BaseModel, frozen=True):
    """How earlier labels become inputs."""

    delay: float
    """How long after its time a label is known, in the store's unit."""
    classes: Vocabulary = []
    """Each of these has a column that says whether a label is, or includes, that class. With none, labels are
    numbers."""
    mean: list[float]
    deviation: list[float]
    """The columns are standardised by these, which are those of the training labels."""
    node_type: int | None = None
    """The index of the node type whose label table they come from."""
    relations: list[int] = []
    """Or else, the relations whose edges have them."""

    @property
    def width(self) -> int:
        """The width of an encoded label."""
        return 1 + len(self.mean)

    @property
    def summary_width(self) -> int:
        return 1 + len(self.mean) * (1 + len(LABEL_WINDOWS))

    def encode(self, labels: np.ndarray, stored_classes: Vocabulary) -> np.ndarray:
        """Returns [labels, width]: 1 and then the standardised columns, or zeros where there is no label."""
        values = tabulate_labels(labels, stored_classes, self.classes)
        is_known = ~np.isnan(values).all(1, keepdims=True)
        standardised = np.nan_to_num((values - self.mean) / self.deviation)
        return np.hstack([is_known, standardised]).astype(np.float32)


def tabulate_labels(labels: np.ndarray, stored_classes: Vocabulary, classes: Vocabulary) -> np.ndarray:
    """Returns stored labels as a matrix with NaN for the unknown: a 0 or 1 for each of `classes`, or else numbers.

    Classes are matched by name, since another store may number them otherwise.
    """
    matches = np.array([[str(stored) == str(name) for name in classes] for stored in stored_classes], np.float64)
    if labels.dtype == np.int32:  # A place among the stored classes, where -1 stands for none.
        rows = matches if classes else np.array(stored_classes, np.float64)[:, None]
        return np.vstack([rows, np.full(rows.shape[1], np.nan)])[labels]
    values = (labels[:, None] if labels.ndim == 1 else labels).astype(np.float64)
    if labels.dtype == np.int8:  # Flags, where -1 stands for unknown.
        values[values < 0] = np.nan
        return values[:, matches.argmax(0)] * matches.any(0) if classes else values
    return values


class TimeInputs(BaseModel, frozen=True):
    """What the model is told, as of an example's time, about each node, each edge and each pair that it scores.

    A node's row has the calendar, its own age, and a summary of its earlier edges in each relation and of its earlier
    labels. An edge has its age and any earlier label. A pair has a summary of its earlier edges, each way.
    """

    strict: bool
    """An example does not see its own time."""
    span: float
    """From the store's first time to the last training example's. Ages are measured against it."""
    units_per_second: int | None = None
    """None if the times are plain numbers."""
    frequencies: list[float] = []
    """Of the day, the week and the year, in the store's unit, if it has dates. One that training spans too few times
    would only tell the date, and is 0."""
    timed_types: list[int]
    """The node types that have times."""
    timed_relations: list[int]
    """The relations whose edges, or their sources, have times."""
    paired_relations: list[int] = []
    """The relations in which the pairs of an edge task are looked up."""
    stored_edge_width: int
    """The widest of the relations' own features. Narrower ones are padded, and ages and labels follow."""
    labels: LabelInputs | None = None
    sees_held_out: bool
    """No held-out example precedes a training one, so each belongs to the past of those that follow it."""

    @property
    def labelled_relations(self) -> list[int]:
        return self.labels.relations if self.labels else []

    def summary_width(self, relation: int) -> int:
        """Returns the width of a summary of this relation's edges."""
        return EVENTS_WIDTH + (self.labels.summary_width if self.labels and relation in self.labels.relations else 0)

    def node_width(self, manifest: Manifest, type_index: int) -> int:
        """Returns how many inputs the rows of a node type get."""
        ntype = manifest.node_types[type_index].name
        incoming = [index for index in self.timed_relations if manifest.relations[index].dst_type == ntype]
        width = 2 * len(self.frequencies) + sum(map(self.summary_width, incoming))
        if type_index in self.timed_types:
            width += AGE_WIDTH
        if self.labels and self.labels.node_type == type_index:
            width += EVENTS_WIDTH + self.labels.summary_width
        return width

    @property
    def edge_width(self) -> int:
        return self.stored_edge_width + AGE_WIDTH + (self.labels.width if self.labels and self.labels.relations else 0)

    @property
    def edge_recency(self) -> tuple[int, float]:
        """`Schema.edge_recency`, for ages in spans. The last scale is the finest, and so the most precise."""
        return self.stored_edge_width + AGE_WIDTH - 1, float(AGE_SCALE_RATIO**-AGE_WIDTH)

    @property
    def pair_width(self) -> int:
        return 2 * sum(map(self.summary_width, self.paired_relations))


def list_timed_types(manifest: Manifest) -> list[int]:
    return [index for index, nodes in enumerate(manifest.node_types) if "time" in nodes.columns]


def list_timed_relations(manifest: Manifest) -> list[int]:
    """Returns the relations whose edges arrive at some time: their own, or their sources'."""
    return [
        index
        for index, relation in enumerate(manifest.relations)
        if "time" in relation.columns or "time" in manifest.node_type(relation.src_type).columns
    ]


def count_units_per_second(manifest: Manifest) -> int | None:
    """Returns None if the store's times are plain numbers."""
    times = manifest.times
    if times is None or not times.since_1970:
        return None
    return 10**9 if times.nanoseconds else 10**6
