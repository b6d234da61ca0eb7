"""The sections of a config that `models`, `explain`, `profile`, `diagnose` and `designs` read."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from launch.tasks.config import expand_path
from partition.config import EdgeTableConfig, NodeTableConfig
from partition.section import Section
from unified.zoo.entry import Family, Fidelity

_MOST_LISTED = 100_000


class ModelsConfig(Section):
    family: Family | None = None
    """List only this family."""
    fidelity: Fidelity | None = None
    """List only those that have every idea of their paper, or only the others."""
    large: bool = False
    """List only those that train on sampled blocks, and so on a graph of any size."""


class ExplainConfig(Section):
    against: str | dict[str, Any] | None = None
    """An architecture's name, or the keys of another `model`."""
    nodes: PositiveInt = 50_000
    """The most that are held in memory, to explain a model."""
    ids: Annotated[list[str] | NodeTableConfig | None, BeforeValidator(expand_path)] = None
    """The nodes, or the graphs of a set, whose predictions to explain: a list, or a table as `infer.nodes` takes."""
    pairs: Annotated[list[list[str]] | EdgeTableConfig | None, BeforeValidator(expand_path)] = None
    """The pairs to explain: a list of `[src, dst]` or `[src, dst, relation]`, or a table as `infer.pairs` takes."""
    time: str | None = None
    """The time as of which those of a list are predicted. Unset, as `ugnn infer` does without a `time` column."""
    label: str | None = None
    """The class to explain, or the position of one of several numbers. Unset, the predicted class, or the first."""
    top: int = Field(default=10, ge=1, le=1_000_000)
    """How many edges, nodes, features and columns to list for a prediction."""
    steps: int = Field(default=24, ge=2, le=1000)
    """Of integrated gradients. Where the effects do not add up, four times as many are taken."""
    messages: PositiveInt = 500_000
    """The most that a node's receptive field may have, over all its hops. A larger one is sampled."""
    output: Annotated[str, Field(min_length=1)] | None = None
    """The page that shows the predictions. Unset, `<run>/explanation.html`."""


class ProfileConfig(Section):
    labels: Literal["train", "all"] = "train"
    """Those that homophily is measured on."""


class DiagnoseConfig(Section):
    output: Annotated[str, Field(min_length=1)] | None = None
    """A file. Unset, `<run>/report.html`."""
    nodes: PositiveInt = 50_000
    """The most that are held in memory."""
    probes: int = Field(default=32, ge=1, le=10_000)
    """The nodes whose sensitivity is measured."""


class DesignsConfig(Section):
    data: list[Literal["edge_features", "positions", "types", "expander"]] = []
    """What is at hand, if no store says."""
    hops: NonNegativeInt | None = None
    """The most that a layer reads."""
    symmetry: Literal["euclidean", "rotation", "translation"] | None = None
    """Of the positions that it reads."""
    cost: PositiveFloat | None = None
    """The most multiply-adds for a row with ten in-edges."""
    large: bool | None = None
    """It must train on sampled blocks. Unset, true for a store of one graph."""
    sample: int = Field(default=0, ge=0, le=_MOST_LISTED)
    """How many layers to draw, up to 100,000."""
    show: int = Field(default=0, ge=0, le=_MOST_LISTED)
    """How many to list in order, up to 100,000."""
    skip: NonNegativeInt = 0
    """How many to pass over first."""
