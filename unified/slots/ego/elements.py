"""An ego whose weights depend on what kind of atom a node is."""

from typing import Literal

import torch
from torch import Tensor

from unified.slots.ego.base import Ego
from unified.slots.filling import Destinations, Shape
from unified.slots.maps import glorot
from unified.slots.registry import Count, filling
from unified.slots.tensor_maps import TENSOR_LAYOUTS, TensorLinear, gated_widths, irreps_of, join_tensors, split_tensors


@filling("ego", "by_element")
class ByElement(Ego):
    """The sum over e of z_e W_e H, for each kind of tensor, where z is a linear map of H0 to `elements` numbers.

    That gives each of so many elements a matrix of its own. For the update, it appends z or further scalars as gates.
    """

    reads_initial = True
    layouts = TENSOR_LAYOUTS
    offers = frozenset({"by_element"})

    def __init__(
        self, shape: Shape, *, elements: Count = 8, append: Literal["nothing", "gates", "elements"] = "nothing"
    ) -> None:
        super().__init__()
        width = self.features = shape.width
        irreps = irreps_of(shape)
        out_widths = gated_widths(width, irreps) if append == "gates" else [width] * len(irreps)
        self.appends_elements = append == "elements"
        self.width = shape.state + (elements if self.appends_elements else out_widths[0] - width)
        self.elements = glorot(width, elements)
        self.map = TensorLinear([elements * width] * len(irreps), out_widths)

    def forward(self, destinations: Destinations) -> Tensor:
        elements = self.elements(destinations.h0[:, : self.features])
        tensors = split_tensors(destinations.h, self.features)
        scalars, *others = self.map([(elements[:, None, :, None] * t[:, :, None]).flatten(2) for t in tensors])
        scalars, gates = scalars.tensor_split([self.features], 2)
        return torch.cat([join_tensors([scalars, *others]), elements if self.appends_elements else gates[:, 0]], 1)
