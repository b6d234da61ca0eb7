"""The sections of a config that `models`, `explain`, `profile`, `diagnose` and `designs` read."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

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
    """The most that are held in memory."""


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
