"""K: what k ranges over. Each takes the model's number of heads."""

from pydantic import PositiveInt

from unified.slots.registry import filling


@filling("channels", "one")
class One:
    """A single channel."""

    def __init__(self, heads: int) -> None:
        self.count = 1


@filling("channels", "heads")
class Heads:
    """`count` channels of the same form; by default, `model.heads`."""

    def __init__(self, heads: int, *, count: PositiveInt | None = None) -> None:
        self.count = count or heads
