"""The `data` and `partition` sections of a config."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ByteSize, Field, FiniteFloat, NonNegativeInt, model_validator

Column = NonNegativeInt | str
"""A position from 0, a name, or a .npy file. None stands for the usual name, if the table has it; "" for no column."""

Encode = Literal["number", "categorical", "multi_hot"]
Fill = FiniteFloat | Literal["mean"]
Separator = Annotated[str, Field(min_length=1)]
Balance = Literal["nodes", "edges", "train"]


def _listed(given: Any) -> Any:
    return given if isinstance(given, list) else [given]


class FeatureConfig(BaseModel, extra="forbid"):
    column: Column
    encode: Encode | None = None
    fill: Fill | None = None
    separator: Separator | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_column(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else {"column": given}

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if self.separator is not None and self.encode != "multi_hot":
            raise ValueError("`separator` goes with `encode: multi_hot`")
        if self.fill is not None and self.encode not in (None, "number"):
            raise ValueError("`fill` is for numbers; a missing category is all zeros")
        return self


class TableConfig(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    path: str
    header: bool | None = None
    skip: NonNegativeInt = 0
    features: Annotated[list[FeatureConfig], BeforeValidator(_listed)] | None = None
    fill: Fill | None = None
    label: Annotated[list[Column], BeforeValidator(_listed)] | None = None
    label_separator: Separator | None = None
    split: Column | None = None
    time: Column | None = None


class GraphTableConfig(TableConfig):
    id: Column | None = None


class NodeTableConfig(GraphTableConfig):
    graph: Column | None = None
    pos: Column | None = None


class EdgeTableConfig(TableConfig):
    src: Column | None = None
    dst: Column | None = None
    src_type: str | None = None
    dst_type: str | None = None
    relation: Column | None = None
    weight: Column | None = None


class DataConfig(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    dir: str | None = None
    nodes: dict[str, NodeTableConfig] = {}
    edges: dict[str, EdgeTableConfig] = {}
    graphs: GraphTableConfig | None = None
    directed: bool = False
    reverse: bool = False
    expander: int = Field(default=0, ge=0, le=64)
    dangling: Literal["error", "drop"] = "error"
    verbatim: bool = False
    fill: Fill | None = None
    normalize: Literal["none", "row"] | None = None
    dtype: Literal["float32", "float16"] | None = None
    like: str | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.dir is not None and (self.nodes or self.edges or self.graphs):
            raise ValueError("give either data.dir, or data.nodes and data.edges, not both")
        if self.reverse and not self.directed:
            raise ValueError("data.reverse keeps the out-edges of a directed graph; set data.directed=true as well")
        return self

    @property
    def both_ways(self) -> bool:
        return self.reverse or not self.directed


class PartitionConfig(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    parts: int = Field(default=8, ge=1, le=4096)
    memory: ByteSize = ByteSize(4 * 10**9)
    method: Literal["auto", "multilevel", "streaming", "hash"] = "auto"
    balance: Annotated[list[Balance], BeforeValidator(_listed)] = ["nodes", "edges", "train"]
    scratch: str | None = None
