"""Runs a model on a receptive field, with a factor, or *gate*, on the message of every edge.

In the layer equation, an edge from j to i adds P[i, j] Psi[j] to a sum, or enters Psi[j] in a maximum. Its gate scales
that term, and leaves P as it is. No filling knows of gates, since the primitives apply them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launch.analysis.attribution.fields import ReceptiveField
from launch.analysis.attribution.inputs import FieldInputs
from launch.errors import ConfigError
from unified import Adjacency, GlobalReduction, Model, UnifiedLayer
from unified.graph.adjacency import GATE
from unified.model import PreparedInputs
from unified.ops.switches import unplanned

Totals = Mapping[int, Mapping[Any, Tensor]]
"""By depth, a model's sums over the whole graph."""


class GatedModel:
    """With `totals`, sums over the whole graph are those constants. Without, a field must be a whole graph."""

    def __init__(self, model: Model, name: str, totals: Totals | None) -> None:
        self._model = model.requires_grad_(False)
        self._name = name
        self._totals = totals

    def embed(self, field: ReceptiveField, inputs: FieldInputs, gates: Mapping[Adjacency, Tensor]) -> Tensor:
        """Returns the embedding [width] of the field's seed or graph. `gates` is for the relations of its blocks."""
        model = self._model
        layer_totals: dict[Any, Tensor] = {}
        population = GlobalReduction(totals=None if self._totals is None else layer_totals)
        blocks = []
        for block in field.blocks:
            relations = {
                key: replace(edges, data=edges.data | {GATE: gates[edges]}) if edges in gates else edges
                for key, edges in block.relations.items()
            }
            blocks.append(replace(block, relations=relations, population=population))
        blocks[0] = replace(blocks[0], time_features=inputs.time_features, known_labels=inputs.known_labels)

        def switch_totals(depth: int, layer: UnifiedLayer, arguments: Any) -> None:
            layer_totals.update(self._totals[depth] if self._totals else {})  # Tied layers have the same keys.

        with unplanned(), self._before_each_layer(switch_totals):
            states = model.compute_states(blocks, PreparedInputs(inputs.features))
        if field.seed is None:
            return model.graph_embeddings(blocks[0], states)[0]
        ntype, node = field.seed
        return model.node_embeddings(states)[ntype][int(np.argmax(field.nodes[ntype] == node))]

    def check_gates(self, field: ReceptiveField, inputs: FieldInputs) -> None:
        """Refuses a model in which some channels read edges, but not through their gates."""
        model = self._model
        if model.domain.lifts:
            self._refuse(
                f"its layers run on the rows of the domain `{model.layers[0].spec.domain['name']}`, not on edges"
            )
        if model.rewiring is not None:
            self._refuse("its layers run on a rewired graph, not on the store's edges")

        def check_layer(depth: int, layer: UnifiedLayer, arguments: Any) -> None:
            if model.steps[depth].initial:  # It follows a pooling, and so joins clusters.
                return
            graphs, *states = arguments
            h, h0 = (own and {key: rows[:].detach() for key, rows in own.items()} for own in states)
            for number, group in enumerate(layer.groups()):
                contributions: list[Tensor] = []
                for destinations in layer.destinations(graphs, h, h0) if group.propagation.hops else []:
                    if relations := group.relations_into(destinations):
                        messages = [incoming.message(incoming) for incoming in relations]
                        contributions += group.propagate(destinations, relations, messages)
                if contributions and not any(run.requires_grad for run in contributions):
                    name = layer.spec.by_group()[number]["propagation"]["name"]
                    self._refuse(f"its propagation `{name}` is no sum or maximum of a message for each edge")

        relations = [edges for block in field.blocks for edges in block.relations.values()]
        gates = {edges: torch.ones(len(edges.sources), requires_grad=True) for edges in relations}
        with self._before_each_layer(check_layer):
            self.embed(field, inputs, gates)

    def _refuse(self, reason: str) -> None:
        raise ConfigError(f"the predictions of {self._name} cannot be explained: {reason}")

    @contextmanager
    def _before_each_layer(self, call: Callable[[int, UnifiedLayer, Any], None]) -> Iterator[None]:
        """During one pass of the model, calls a function with each step's depth, its layer and their arguments.

        Of two nested blocks, the inner one's function is called first.
        """
        depths = count()
        with ExitStack() as hooks:
            for layer in self._model.stack:
                hook = layer.register_forward_pre_hook(
                    lambda layer, arguments: call(next(depths), layer, arguments), prepend=True
                )
                hooks.enter_context(hook)
            yield
