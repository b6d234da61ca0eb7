"""The domain whose nodes have a memory: an LSTM's cell, a velocity, or their states of earlier layers."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from unified.errors import LayerError, WidthError
from unified.graph import Graph
from unified.slots.domain.nodes import Domain
from unified.slots.filling import Destinations, Shape, States
from unified.slots.registry import Count, filling
from unified.slots.state import StateParts


@filling("domain", "nodes_with_memory")
class NodesWithMemory(Domain):
    """Nodes whose state has, beside H, a memory of `rows` vectors as wide as H, which `start` as zeros or as H0.

    An update may write the memory. Under any other update it holds the states of the layers before, the latest first,
    and with `rows: all` it grows to hold them all. Fillings that do not ask for the memory see H alone. With
    `read_out`, the embedding has the memory's first row after H.
    """

    linear = False
    has_memory = True
    offers = frozenset({"memory"})

    def __init__(
        self,
        shape: Shape,
        *,
        rows: Count | Literal["all"],
        start: Literal["zeros", "initial"] = "zeros",
        read_out: bool = False,
    ) -> None:
        super().__init__(shape)
        self.width = shape.width
        self.grows = rows == "all"
        self.rows = shape.depth if isinstance(rows, str) else rows
        self.starts_as_initial = start == "initial"
        if read_out and self.grows:
            raise LayerError("the domain slot's `read_out` needs a number of `rows`, not `all`")
        self.embedding_width = (1 + read_out) * self.width

    def state_parts(self, width: int) -> StateParts:
        return StateParts.of({"scalars": (width,), "memory": (self.rows, width)})

    def visible_shape(self, shape: Shape) -> Shape:
        parts = self.state_parts(self.width)
        if shape.state != parts.width:
            raise WidthError(
                f"the domain slot's states, with their memory, have width {parts.width}, not {shape.state}"
            )
        return replace(shape, state=self.width, initial=self.width, parts=parts)

    def next_width(self, width: int, writes_memory: bool) -> int:
        if width != self.width:
            raise WidthError(f"the domain slot's memory needs an update of the width {self.width}, not {width}")
        if writes_memory and self.grows:
            raise LayerError("this update writes the memory, so the domain slot needs a number of `rows`, not `all`")
        return (1 + self.rows + self.grows) * width

    def start(self, graph: Graph, h: Tensor) -> Tensor:
        if self.starts_as_initial:
            return h.repeat(1, 1 + self.rows)
        return torch.nn.functional.pad(h, (0, self.rows * self.width))

    def scalars_of(self, state: Tensor) -> Tensor:
        return state[:, : self.width].contiguous()

    def build_destinations(
        self, graphs: list[Graph], ntype: str, states: States, initial: States | None
    ) -> Destinations:
        state = states[ntype][:]
        if initial is not None:
            initial = {ntype: self.scalars_of(initial[ntype][:])}
        memory = state[:, self.width :].unflatten(1, (self.rows, self.width))
        return Destinations(graphs, ntype, {**states, ntype: self.scalars_of(state)}, initial, source_memory=memory)

    def finish(self, destinations: Destinations, result: Tensor) -> Tensor:
        if result.shape[1] > self.width:  # The update has written the memory.
            return result
        history = torch.cat([destinations.h[:, None], destinations.memory], 1)
        return torch.cat([result, history[:, : self.rows + self.grows].flatten(1)], 1)

    def output_width(self, state: int, width: int) -> int:
        return self.embedding_width

    def lower(self, graph: Graph, h: dict[str, Tensor]) -> dict[str, Tensor]:
        return {ntype: state[:, : self.embedding_width].contiguous() for ntype, state in h.items()}
