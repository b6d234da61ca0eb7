"""Lays a model's stages out as a list of steps, one for each time that a layer is applied.

States are numbered: 0 is H0, and step d makes state d + 1. A step usually reads the state just before its own, but
the first step of each tower reads the stage's input, and the last step of the last tower joins the towers' results.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, product

from torch import nn

from unified.config import Join, LayerStack, Stage
from unified.errors import LayerError, TypedGraphError, WidthError
from unified.graph import Schema
from unified.layer import UnifiedLayer
from unified.operations.between import Between
from unified.operations.pooling import COARSENINGS, Coarsening


@dataclass
class Step:
    """One application of a layer, with the operations that follow it."""

    layer: UnifiedLayer
    between: Between
    source: int
    """The number of the state that it reads."""
    initial: int
    """The number of the state that is its H0. After pooling, that is the pooled state."""
    blocks: range = range(0)
    """Which of the model's blocks it takes, outermost first. In a tower, a layer that reads no edges takes none."""
    hops_after: int = 0
    """How many hops lie between its result and the model's."""
    inside_tower: bool = False
    """Its result is one tower's, and so no state of the model as a whole."""
    joins: list[int] = field(default_factory=list)
    """The numbers of the states that are joined with its own: other towers' results, or earlier ones of its stage."""
    tower_weights: list[float] = field(default_factory=list)
    """The factor of each of those, and last of its own."""
    join: Join = "sum"
    pool: Coarsening | None = None


class StageLayout:
    """Builds the steps of some stages.

    Args:
        stages: The stages, with all their settings filled in.
        in_width: The width of H0.
        schema: That of the graph that the first stage runs on.
        virtual_node: Whether one follows each layer.
    """

    def __init__(self, stages: Sequence[Stage], in_width: int, schema: Schema, virtual_node: bool) -> None:
        self.steps: list[Step] = []
        self.widths = [in_width]
        """The width of each state."""
        self.hops: list[int] = []
        """For each layer, or each set of towers, how many hops it reads."""
        self._schemas = [schema]
        self._virtual_node = virtual_node
        self._initial = 0
        self._hops_before: list[int] = []
        for number, stage in enumerate(stages, 1):
            try:
                self._add_stage(stage, ends_model=number == len(stages))
            except LayerError as error:
                if len(stages) == 1 or isinstance(error, TypedGraphError):
                    raise
                raise type(error)(f"stage {number} of model.stages: {error}") from None
        for step, hops_before in zip(self.steps, self._hops_before, strict=True):
            step.hops_after = sum(self.hops) - hops_before

    def _add_stage(self, stage: Stage, ends_model: bool) -> None:
        if stage.towers:
            for repeat in range(stage.depth):
                self._add_towers(stage, repeat, ends_model and repeat == stage.depth - 1)
        elif stage.cycle:
            turns = list(product(range(stage.depth), stage.stacks()))
            for number, (repeat, stack) in enumerate(turns, 1):
                is_last = ends_model and number == len(turns)
                for step in self._add_stack(stack, len(self.steps), repeat * stack.depth, is_last):
                    self._place(step)
        else:
            steps = self._add_stack(stage, len(self.steps), 0, ends_model)
            for step in steps:
                self._place(step)
            if stage.jumping != "last" and len(steps) > 1:
                if steps[0].layer.edge_state_width:
                    raise LayerError("a stage's `jumping` cannot join layers that update edge states")
                results = [*(step.source for step in steps[1:]), len(self.steps)]
                self._join(results, [1.0] * len(results), stage.jumping, "jumping", "layers")
        if stage.pool:
            self._add_pool(stage)

    def _add_stack(self, stack: LayerStack, source: int, first_depth: int, ends_model: bool) -> list[Step]:
        """Adds the steps of a stack whose first layer reads the state `source`, and returns them."""
        assert stack.norm is not None and stack.skip is not None
        steps: list[Step] = []
        for index in range(stack.depth):
            if stack.tied and steps:
                layer = steps[0].layer
                _check_tied(layer, self._schemas[steps[0].source])
            else:
                last = ends_model and index == stack.depth - 1
                layer = self._build_layer(stack, source, first_depth + index, last)
                if steps:
                    layer.follow(steps[-1].layer)
            between = Between(layer, stack.norm, stack.skip, self._virtual_node)
            steps.append(Step(layer, between, source, self._initial))
            self.steps.append(steps[-1])
            self.widths.append(layer.width)
            schema = self._schemas[source]
            if layer.edge_state_width:
                schema = replace(schema, edge_width=layer.edge_state_width, has_edge_states=True)
            self._schemas.append(schema)
            source = len(self.steps)
        return steps

    def _build_layer(self, stack: LayerStack, source: int, depth: int, last: bool) -> UnifiedLayer:
        assert stack.layer and stack.hidden and stack.heads and stack.dropout is not None
        try:
            layer = UnifiedLayer(
                stack.layer,
                self.widths[source],
                stack.hidden,
                heads=stack.heads,
                dropout=stack.dropout,
                schema=self._schemas[source],
                initial_width=self.widths[self._initial],
                depth=depth,
                last=last,
            )
        except TypedGraphError as error:
            raise error.of_model(f"the stage {stack.name}" if stack.name else "this layer") from None
        if self.steps:
            _check_same_rows(self.steps[0].layer, layer)
        return layer

    def _add_towers(self, stage: Stage, repeat: int, ends_model: bool) -> None:
        assert stage.towers
        source = len(self.steps)
        towers = []
        results = []
        for stack in stage.stacks():
            towers.append(self._add_stack(stack, source, repeat * stack.depth, ends_model))
            results.append(len(self.steps))
        hops = max(sum(step.layer.hops for step in steps) for steps in towers)
        self._place_towers(towers, hops)
        self._join(results, [tower.weight for tower in stage.towers], stage.join, "join", "towers")
        for step in self.steps[source:-1]:
            step.inside_tower = True
        self._schemas[-1] = self._schemas[results[0]]  # The first tower's edge states go on.

    def _join(self, results: list[int], weights: list[float], how: Join, key: str, parts: str) -> None:
        """Makes the latest step join these states, which end with its own. Errors name the `key` and the `parts`."""
        widths = [self.widths[result] for result in results]
        if how != "concat" and len(set(widths)) > 1:
            raise WidthError(f"`{key}: {how}` needs {parts} of one width, and these have {widths}")
        joining = self.steps[-1]
        if joining.layer.domain.layout != "scalars" and how == "concat":
            raise LayerError(f"`{key}: concat` cannot join states that hold {joining.layer.domain.layout}; use `sum`")
        if joining.layer.domain.has_memory and how == "concat":
            raise LayerError(f"`{key}: concat` cannot join states that have a memory; use `sum`")
        joining.joins = results[:-1]
        joining.tower_weights = weights
        joining.join = how
        self.widths[-1] = sum(widths) if how == "concat" else widths[0]

    @property
    def num_blocks(self) -> int:
        """How many blocks the model takes: one for each hop, and one for each entry of `hops` that is 0."""
        return sum(max(hops, 1) for hops in self.hops)

    def _place(self, step: Step) -> None:
        """Gives a layer outside any tower the next blocks."""
        step.blocks = range(self.num_blocks, self.num_blocks + step.layer.blocks)
        self.hops.append(step.layer.hops)
        self._hops_before.append(sum(self.hops))

    def _place_towers(self, towers: list[list[Step]], hops: int) -> None:
        """Gives towers the next blocks. All end on the same block, so a shorter one leaves out the outermost."""
        self.hops.append(hops)
        for steps in towers:
            done = list(accumulate(step.layer.hops for step in steps))
            for step, hops_done in zip(steps, done, strict=True):
                hops_left = done[-1] - hops_done
                stop = self.num_blocks - hops_left
                step.blocks = range(stop - step.layer.hops, stop)
                self._hops_before.append(sum(self.hops) - hops_left)

    def _add_pool(self, stage: Stage) -> None:
        step = self.steps[-1]
        domain = step.layer.domain
        if domain.lifts or domain.layout != "scalars" or len(domain.schema.node_types) > 1:
            raise LayerError("a stage's `pool` is for the nodes of graphs with one node type, whose states are scalars")
        if domain.has_memory:
            raise LayerError("a stage's `pool` cannot pool states that have a memory")
        pool = step.pool = COARSENINGS.build(stage.pool, self.widths[-1])
        self._schemas[-1] = pool.schema_after(self._schemas[-1])
        self._initial = len(self.steps)

    def layer_modules(self) -> nn.ModuleList:
        """Returns each layer once, however many steps share it."""
        return nn.ModuleList(dict.fromkeys(step.layer for step in self.steps))


def _check_tied(layer: UnifiedLayer, schema: Schema) -> None:
    if layer.width != layer.in_width:
        raise WidthError(f"`tied` layers must keep their width, and these go from {layer.in_width} to {layer.width}")
    if layer.edge_state_width not in (0, schema.edge_width):
        raise LayerError(
            f"`tied` layers must keep the edge states' width, and these go from {schema.edge_width} to "
            f"{layer.edge_state_width}; put one such layer in a stage before them"
        )


def _check_same_rows(first: UnifiedLayer, layer: UnifiedLayer) -> None:
    """Domains may differ only if the rows of both are plainly the nodes."""
    special = any(
        domain.lifts or domain.has_memory or domain.layout != "scalars" for domain in (first.domain, layer.domain)
    )
    view = dict.fromkeys(first.domain.view_options)
    if special and first.spec.domain | view != layer.spec.domain | view:
        raise LayerError(
            f"the stages must have the same rows, but their domains are {first.spec.domain} and {layer.spec.domain}"
        )
