"""The `search` section of a config."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

Slot = Literal["domain", "channels", "propagation", "message", "mix", "ego", "update"]


class SearchConfig(BaseModel, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True):
    mode: Literal["search", "ablation"] = "search"
    output: Annotated[str, Field(min_length=1)] | None = None
    minutes: PositiveFloat | None = None
    trials: PositiveInt | None = None
    workers: int | None = Field(default=None, ge=1, le=1024)
    seeds: int = Field(default=5, ge=2, le=1000)
    changes: dict[Slot, list[Any]] | None = None
