"""The one layer."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from torch import nn

from unified.assembly import Assembly
from unified.errors import LayerError
from unified.execution.planner import is_sum_of_products, sum_of_products
from unified.graph import Graph, Schema
from unified.graph.convert import as_graphs
from unified.slots.channels import Channels
from unified.slots.domain import Domain
from unified.slots.filling import Destinations, Filling, Shape, States
from unified.slots.group import Group, commutes, pick
from unified.slots.mix import Mix
from unified.slots.propagation.polynomial import Polynomial
from unified.spec import LayerSpec
from unified.zoo import architecture


class UnifiedLayer(nn.Module):
    """H' = phi(B(H, H0), MIX over k in K of P_k Psi_k(H, E)), on the rows of X.

    From "Unifying Graph Neural Networks Through a Common Layer Equation" (arXiv 2608.16097). It maps states
    [sources, in_width] to [destinations, self.width]; on a typed graph, mappings from node type to such states.
    `schema` describes the graphs that it will see. A model's `last` layer leaves out the closing activation.

    >>> import torch
    >>> layer = UnifiedLayer(LayerSpec.of(propagation="mean", ego="linear"), 8, 16)
    >>> layer(torch.tensor([[0, 1], [2, 2]]), torch.ones(3, 8)).shape
    torch.Size([3, 16])
    """

    domain: Domain
    channels: nn.ModuleList
    propagation: nn.ModuleList
    message: nn.ModuleList
    mix: Mix
    ego: nn.Module
    update: nn.Module

    def __init__(
        self,
        spec: LayerSpec | str,
        in_width: int,
        width: int,
        *,
        heads: int = 4,
        dropout: float = 0.0,
        schema: Schema = Schema(),  # noqa: B008  (frozen)
        initial_width: int | None = None,
        depth: int = 0,
        last: bool = False,
    ) -> None:
        super().__init__()
        self.spec, self.in_width = architecture(spec).layer if isinstance(spec, str) else spec, in_width
        shape = Shape(in_width, width, initial_width or in_width, heads, dropout, depth, last, schema)
        for slot, filling in Assembly(self.spec, shape).fillings().items():
            setattr(self, slot, filling)
        self.width: int = pick(self.update, 0).width

    def forward(self, graph: Any, h: Any, h0: Any = None) -> Any:
        """`graph` is whole, or is a block for each of the layer's hops, outermost first. `convert` has the forms."""
        graphs = [self.domain(hop) for hop in self._hops(as_graphs(graph, h))]
        states, initial = (
            self._by_type(graphs[0], h),
            h0 if h0 is None or isinstance(h0, Mapping) else {graphs[0].kind: h0},
        )
        groups, result = list(self.groups()), {}
        for ntype in graphs[-1].num_dst:
            destinations, own = Destinations(graphs, ntype, states, initial), self._type_index(ntype)
            ego, update = pick(self.ego, own), pick(self.update, own)
            if is_sum_of_products(groups, self.mix):
                result[ntype] = sum_of_products(destinations, groups, self.mix, ego, update)
            else:
                mixed = self.mix(
                    [group.contributions(destinations, self.mix.by_relation) for group in groups], destinations
                )
                result[ntype] = update(ego(destinations), mixed)
        return result if isinstance(h, Mapping) else result[graphs[0].kind]

    def groups(self) -> Iterator[Group]:
        for channels, propagation, message in zip(self.channels, self.propagation, self.message, strict=True):
            assert isinstance(channels, Channels)
            yield Group(self.domain.schema, channels, propagation, message)

    def filters(self) -> list[Group]:
        """The groups whose several hops can be applied one at a time, ahead of the layer: see `Graph.terms`."""
        return [
            group for group in self.groups() if isinstance(group.propagation, Polynomial) and group.propagation.hops > 1
        ]

    def hop_filters(self) -> list[Group]:
        """If all its edges are read by filters that can be applied to the states once and for all, those groups."""
        reading = [group for group in self.groups() if group.propagation.hops]
        fixed = all(isinstance(g.propagation, Polynomial) and commutes(g.propagation, g.message) for g in reading)
        return reading if fixed else []

    def _hops(self, graphs: list[Graph]) -> list[Graph]:
        whole = graphs[0].is_whole
        if not (whole or self.on_blocks):
            raise LayerError("this layer works on whole small graphs, and takes no sampled blocks")
        if (whole and len(graphs) == 1) or graphs[-1].terms:
            return graphs[:1] * (self.blocks - len(graphs)) + graphs
        if len(graphs) != self.blocks:
            raise LayerError(
                f"this layer takes {self.blocks} blocks, one for each hop that it reads, not {len(graphs)}"
            )
        return graphs

    def _by_type(self, graph: Graph, h: Any) -> States:
        states = h if isinstance(h, Mapping) else {graph.kind: h}
        for ntype, count in graph.num_src.items():
            if (shape := tuple(states[ntype].shape) if ntype in states else None) != (count, self.in_width):
                raise LayerError(f"the states of {ntype!r} have the shape {shape}, not ({count}, {self.in_width})")
        return states

    def _type_index(self, ntype: str) -> int:
        return 0 if self.domain.shared else self.domain.schema.node_types.index(ntype)

    def _fillings(self) -> Iterator[Filling]:
        return (module for module in self.modules() if isinstance(module, Filling))

    @cached_property
    def hops(self) -> int:
        return max(group.propagation.hops for group in self.groups())

    @cached_property
    def blocks(self) -> int:
        """How many blocks it takes. One that reads no edges takes one, for its destinations."""
        return max(self.hops, 1)

    @cached_property
    def linear(self) -> bool:
        return all(filling.linear for filling in self._fillings())

    @cached_property
    def global_support(self) -> bool:
        return any(filling.global_support for filling in self._fillings())

    @cached_property
    def needs(self) -> frozenset[str]:
        return frozenset().union(*(filling.needs for filling in self._fillings()))

    @cached_property
    def reads_initial(self) -> bool:
        return pick(self.ego, 0).reads_initial

    @cached_property
    def on_blocks(self) -> bool:
        return all(filling.on_blocks for filling in self._fillings())

    @cached_property
    def symmetry(self) -> str | None:
        """The motions of the positions that it respects; None if it reads none."""
        found = {filling.symmetry for filling in self._fillings() if "positions" in filling.needs}
        return max(found, default=None)  # "translation", the weaker, sorts last.

    @cached_property
    def reads_in_place(self) -> bool:
        """Whether it only ever sums its sources' rows, so that they need be neither distinct nor copied."""
        pairs = [(group.propagation, group.message) for group in self.groups()]
        return "out_edges" not in self.needs and all(not p.hops or (p.edgewise and commutes(p, m)) for p, m in pairs)
