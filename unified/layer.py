"""The one layer, which every architecture is an instance of."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from unified.assembly import Assembly
from unified.errors import LayerError
from unified.execution.bundled import can_run_on_bundles, can_update_together
from unified.execution.ordering import commutes
from unified.execution.planner import planned
from unified.graph import Graph, Schema
from unified.graph.convert import as_graphs
from unified.slots.channels import Channels
from unified.slots.domain import Domain
from unified.slots.ego import Ego
from unified.slots.filling import Destinations, Filling, Shape
from unified.slots.group import Group, pick
from unified.slots.mix import Mix
from unified.slots.propagation.polynomial import Polynomial
from unified.slots.update import Update
from unified.slots.update.before_mix import BeforeMix
from unified.spec import LayerSpec
from unified.zoo import layer_of


class UnifiedLayer(nn.Module):
    """H' = phi(B(H, H0), MIX over k in K of P_k Psi_k(H, E)), on the rows of X.

    From "Unifying Graph Neural Networks Through a Common Layer Equation" (arXiv 2608.16097).

    Args:
        spec: A filling for each slot, or the name of an architecture.
        in_width: The width of H.
        width: The width that the layer is asked for. `self.width` is the one that its slots then give.
        heads: How many heads it has, if its channels are heads.
        dropout: The rate of the dropout that closes it.
        schema: The node types, relations, edge features and positions of the graphs that it will see.
        initial_width: The width of H0. By default, `in_width`.
        depth: How many layers of the same kind come before it.
        last: It ends a model, and so leaves out the closing activation and dropout.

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
        self.spec = layer_of(spec) if isinstance(spec, str) else spec
        self.in_width = in_width
        shape = Shape(in_width, width, initial_width or in_width, heads, dropout, depth, last, schema)
        for slot, filling in Assembly(self.spec, shape).build_fillings().items():
            setattr(self, slot, filling)
        update = pick(self.update, 0)
        self.width: int = self.domain.next_width(update.width, update.writes_memory)

    @planned
    def forward(self, graph: Any, h: Any, h0: Any = None) -> Any:
        """Computes the equation as it is written. Outside `unplanned()`, the planner does the same a faster way.

        Args:
            graph: A whole graph, or a block for each of the layer's hops, outermost first. `as_graph` has the forms.
            h: The states, [sources, in_width]. On a typed graph, a mapping from node type to such states. A mapping
                may also have edge states, [edges, schema.edge_width], under their relation's key.
            h0: The initial states, if the ego reads them.

        Returns:
            The next states, [destinations, self.width], in the form that `h` has.
        """
        all_destinations = self.destinations(graph, h, h0)
        results = []
        for destinations in all_destinations:  # X, one node type at a time
            contributions = []
            for group in self.groups():  # K
                relations = group.relations_into(destinations)
                messages = [incoming.message(incoming) for incoming in relations]  # Psi_k(H, E)
                contributions.append(list(group.propagate(destinations, relations, messages)))  # P_k Psi_k
            ego, before_mix, update = self.fillings_for(destinations.ntype)
            ego_term = ego(destinations)  # B(H, H0)
            if before_mix is not None:  # A few updates begin on the separate channels.
                contributions = before_mix(ego_term, contributions)
                ego_term = None if before_mix.takes_ego else ego_term
            mixed = self.mix(contributions, destinations)  # MIX
            updated = update.apply_at(destinations, ego_term, mixed)  # phi
            results.append(self.domain.finish(destinations, updated))
        return self.next_states(h, all_destinations, results)

    def destinations(self, graph: Any, h: Any, h0: Any) -> list[Destinations]:
        """Checks the arguments of `forward`, and returns the rows to be computed, type by type."""
        graphs = [self.domain(block) for block in self._blocks_of(as_graphs(graph, h))]
        states = dict(h) if isinstance(h, Mapping) else {graphs[0].ntype: h}
        initial = h0 if h0 is None or isinstance(h0, Mapping) else {graphs[0].ntype: h0}
        for ntype, num_src in graphs[0].num_src.items():
            shape = tuple(states[ntype].shape) if ntype in states else None
            if shape != (num_src, self.in_width):
                raise LayerError(f"the states of {ntype!r} have the shape {shape}, not ({num_src}, {self.in_width})")
        if edge_states := {key: values for key, values in states.items() if isinstance(key, tuple)}:
            graphs = [graphs[0].with_edge_features(edge_states)] * len(graphs)
        by_type = [self.domain.build_destinations(graphs, ntype, states, initial) for ntype in graphs[-1].num_dst]
        for destinations in by_type[1:]:
            destinations.shared = by_type[0].shared
        return by_type

    def groups(self) -> Iterator[Group]:
        """Yields the groups of channels. Most layers have one."""
        for channels, propagation, message in zip(self.channels, self.propagation, self.message, strict=True):
            assert isinstance(channels, Channels)
            yield Group(self.domain.schema, channels, propagation, message, self.mix.by_relation)

    def fillings_for(self, ntype: str) -> tuple[Ego, BeforeMix | None, Update]:
        """Returns the ego, any step before the mix, and the update that serve one node type."""
        index = 0 if self.domain.shared else self.domain.schema.type_positions[ntype]
        before_mix = self._modules.get("before_mix")
        return pick(self.ego, index), None if before_mix is None else pick(before_mix, index), pick(self.update, index)

    def next_states(self, h: Any, all_destinations: Sequence[Destinations], results: Sequence[Tensor]) -> Any:
        """Puts the results in the form of `h`. Edge states that the layer has not updated pass through it."""
        if not isinstance(h, Mapping):
            return results[0]
        states: dict[Any, Tensor] = {}
        edge_states = {key: values for key, values in h.items() if isinstance(key, tuple)}
        for destinations, result in zip(all_destinations, results, strict=True):
            states[destinations.ntype] = result
            edge_states |= destinations.new_edge_states
        return states | edge_states

    def follow(self, earlier: "UnifiedLayer") -> None:
        """Tells each filling its counterpart in the layer before, which has the same slots."""
        for filling, counterpart in list(zip(self._fillings(), earlier._fillings(), strict=False)):
            if type(filling) is type(counterpart):
                filling.follow(counterpart)

    def filters(self) -> list[Group]:
        """Returns the groups whose several hops can be applied one at a time, ahead of the layer: see `Graph.terms`."""
        polynomials = [group for group in self.groups() if isinstance(group.propagation, Polynomial)]
        return [group for group in polynomials if group.propagation.hops > 1]

    def hop_filters(self) -> list[Group]:
        """Returns the groups that read edges, if all are filters that can be applied to the states once and for all."""
        reading = [group for group in self.groups() if group.propagation.hops]
        for group in reading:
            propagation = group.propagation
            if not (isinstance(propagation, Polynomial) and commutes(propagation, group.message)) or propagation.rate:
                return []
        return reading

    def _blocks_of(self, graphs: list[Graph]) -> list[Graph]:
        """Returns a block for each hop. A whole graph serves for all."""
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

    def _fillings(self) -> Iterator[Filling]:
        return (module for module in self.modules() if isinstance(module, Filling))

    @cached_property
    def hops(self) -> int:
        """How many steps along edges it reads."""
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
    def edge_state_width(self) -> int:
        """The width of the edge states that it makes, or 0 if it leaves the edges as they are."""
        return max(filling.edge_state_width for filling in self._fillings())

    @cached_property
    def on_blocks(self) -> bool:
        """Whether it takes sampled blocks. Edge states rule that out, since each layer's block has other edges."""
        return all(filling.on_blocks for filling in self._fillings()) and not self.edge_state_width

    @cached_property
    def symmetry(self) -> str | None:
        """The motions of the positions that it respects, or None if it reads none."""
        motions = {filling.symmetry for filling in self._fillings() if "positions" in filling.needs}
        return max(motions, default=None)  # The weakest sorts last.

    @cached_property
    def runs_on_bundles(self) -> bool:
        """Whether its memory on a `Bundle` follows the nodes and edges, and not destinations times relations."""
        together = can_update_together(self._modules.get("before_mix"), pick(self.update, 0))
        return self.hops == 1 and can_run_on_bundles(self.domain, list(self.groups()), self.mix, together)

    @cached_property
    def reads_in_place(self) -> bool:
        """Whether it only ever sums its sources' rows, so that they need be neither distinct nor copied."""
        reading = [group for group in self.groups() if group.propagation.hops]
        only_sums = all(group.propagation.edgewise and commutes(group.propagation, group.message) for group in reading)
        return only_sums and "out_edges" not in self.needs and not self.domain.has_memory
