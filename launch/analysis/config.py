"""The sections of a config that `explain`, `profile`, `diagnose` and `designs` read."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

_MOST_LISTED = 100_000


class ExplainConfig(BaseModel, extra="forbid"):
    against: str | dict[str, Any] | None = None
    nodes: PositiveInt = 50_000


class ProfileConfig(BaseModel, extra="forbid"):
    labels: Literal["train", "all"] = "train"


class DiagnoseConfig(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    output: Annotated[str, Field(min_length=1)] | None = None
    nodes: PositiveInt = 50_000
    probes: int = Field(default=32, ge=1, le=10_000)


class DesignsConfig(BaseModel, extra="forbid", allow_inf_nan=False):
    data: list[Literal["edge_features", "positions", "types", "expander"]] = []
    hops: NonNegativeInt | None = None
    symmetry: Literal["euclidean", "translation"] | None = None
    cost: PositiveFloat | None = None
    large: bool | None = None
    sample: int = Field(default=0, ge=0, le=_MOST_LISTED)
    show: int = Field(default=0, ge=0, le=_MOST_LISTED)
    skip: NonNegativeInt = 0
