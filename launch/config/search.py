"""The `search` section of a config."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from partition.section import Section

Slot = Literal["domain", "channels", "propagation", "message", "mix", "ego", "update"]


class SearchConfig(Section):
    mode: Literal["search", "ablation"] = "search"
    """`ablation` changes one slot at a time."""
    output: Annotated[str, Field(min_length=1)] | None = None
    """A local folder. Unset, `<run>/search`."""
    minutes: PositiveFloat | None = None
    """The budget in time. 10, if `search.trials` is unset too."""
    trials: PositiveInt | None = None
    """The budget in trials."""
    workers: int | None = Field(default=None, ge=1, le=1024)
    """Unset, one for each GPU; without any, up to 8 for a small graph or a set, and otherwise 1."""
    architectures: list[str] | None = None
    """Names or families, each of whose architectures gets a trial. Unset, trials draw on all that suit the store."""
    seeds: int = Field(default=5, ge=2, le=1000)
    """For each model of an ablation."""
    changes: dict[Slot, list[Any]] | None = None
    """The fillings that an ablation tries, by slot. Unset, common ones."""
