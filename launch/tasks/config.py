"""The keys of the `task` section that every task has."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from partition.section import Section

SplitRule = Literal["column", "time", "ids", "numbers"]


class TaskConfig(Section):
    name: str | None = None
    """Unset, it follows from the labels. With no labels, links are predicted."""
    split: str | None = None
    """A split column. Unset, `split` or the first."""
    fold: NonNegativeInt | None = None
    """Test on this fold, and validate on the next."""
    split_by: SplitRule | None = None
    """Unset, by your column; or else by time, if the examples have times; or else by a hash of their ids. `numbers`
    is for runs of checkpoint formats 1 and 2, whose edges were split by the store's own numbering."""
    split_seed: int | None = Field(default=None, ge=0, lt=2**63)
    """For a drawn split of edges. Unset, that of `train.init`, or `seed`."""
    metric: str | None = None
    """It chooses the best weights. Unset, one that suits the labels."""
