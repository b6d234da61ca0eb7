"""The `data` and `partition` sections of a config."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ByteSize, Field, NonNegativeInt, model_validator

Column = NonNegativeInt | str
"""A position from 0, or a name. None stands for the usual name, if the table has it; "" for no column."""

Columns = Annotated[list[Column], BeforeValidator(lambda given: given if isinstance(given, list) else [given])]
Balance = Literal["nodes", "edges", "train"]


class TableConfig(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    path: str
    header: bool | None = None
    skip: NonNegativeInt = 0
    features: Columns | None = None
    split: Column | None = None


class NodeTableConfig(TableConfig):
    id: Column | None = None
    label: Column | None = None


class EdgeTableConfig(TableConfig):
    src: Column | None = None
    dst: Column | None = None
    src_type: str | None = None
    dst_type: str | None = None
    weight: Column | None = None
    time: Column | None = None


class DataConfig(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    dir: str | None = None
    nodes: dict[str, NodeTableConfig] = {}
    edges: dict[str, EdgeTableConfig] = {}
    directed: bool = False
    dangling: Literal["error", "drop"] = "error"
    normalize: Literal["none", "row"] = "none"

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.dir is not None and (self.nodes or self.edges):
            raise ValueError("give either data.dir, or data.nodes and data.edges, not both")
        return self


class PartitionConfig(BaseModel, extra="forbid"):
    parts: int = Field(default=8, ge=1, le=4096)
    memory: ByteSize | None = None
    method: Literal["auto", "multilevel", "hash"] = "auto"
    balance: list[Balance] = ["nodes", "edges", "train"]
