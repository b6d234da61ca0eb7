"""What every filling of the ego slot has."""

from torch import Tensor

from unified.slots.filling import Filling
from unified.slots.registry import base_of


@base_of("ego")
class Ego(Filling):
    """B: what a row keeps of itself.

    A subclass sets `width` and gives `forward(destinations)`, which returns [destinations, width].
    """

    width: int
    reads_initial = False
    """It reads `destinations.h0`."""

    @property
    def matrix(self) -> Tensor | None:
        """W, if the ego term is just H W^T. The planner then fuses that product with the others."""
        return None
