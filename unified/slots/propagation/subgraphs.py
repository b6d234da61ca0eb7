"""Operators between the copies that rooted subgraphs make of the nodes."""

from typing import Literal

import torch
from torch import Tensor

from unified.errors import LayerError
from unified.graph.indexing import gather_rows, sum_by_index
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.propagation.base import Propagation, Weights, inverse
from unified.slots.registry import filling


@filling("propagation", "across_subgraphs")
class AcrossSubgraphs(Propagation):
    """Each copy of a node gets the mean of that node's copies or, with `neighbours`, the sum of its neighbours'.

    In place of those `copies`, it may `take` the node's copy in the subgraph of which it is the root (`rooted`), the
    `root` or the mean of the copy's own `subgraph`, or the copy `itself`, whose neighbours are those in its subgraph.
    With `roots_apart` there are two channels, of which the first reaches only the roots, and the second all the others.
    """

    fixed = linear = True
    requires = {"domain": "subgraph_copies"}

    def __init__(
        self,
        shape: Shape,
        *,
        neighbours: bool = False,
        take: Literal["copies", "rooted", "root", "subgraph", "itself"] = "copies",
        roots_apart: bool = False,
    ) -> None:
        super().__init__(shape)
        if roots_apart and shape.channels != 2:
            raise LayerError(f"the propagation slot's `roots_apart` needs a channels slot of 2, not {shape.channels}")
        self.neighbours = neighbours
        self.take = take
        self.roots_apart = roots_apart
        self.fixed = not roots_apart  # Each channel then has a P of its own.

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        lifted = incoming.graph.lifted
        result = values if self.take == "itself" else self._summarize(incoming, values)
        if self.neighbours:
            edges = incoming.edges if self.take == "itself" else lifted["edges"]
            result = Weights(edges.data.get("weight")).apply(edges, result)
        if self.take != "itself":
            result = gather_rows(result, lifted["roots" if self.take in ("root", "subgraph") else "nodes"])
        if not self.roots_apart:
            return result
        is_root = lifted["roots"] == lifted["nodes"]
        return result * torch.stack([is_root, ~is_root], 1)[..., None]

    def _summarize(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        """Returns a row for each node, which is also one for each subgraph."""
        lifted = incoming.graph.lifted
        copies = lifted["copies"]
        if self.take == "copies":
            return Weights(None, inverse(copies.in_degree, values)).apply(copies, values)
        if self.take == "subgraph":
            sizes = torch.bincount(lifted["roots"], minlength=copies.num_dst)
            return sum_by_index(values, lifted["roots"], copies.num_dst) / sizes[:, None, None]
        return gather_rows(values, lifted["root_rows"])
