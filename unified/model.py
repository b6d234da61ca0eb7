"""A model: an encoder, stages of layers, and the readout Z = rho(H0, ..., HL) W_out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, cast

import torch
from torch import Tensor, nn

from unified.config import ModelConfig, Stage
from unified.errors import LayerError, TypedGraphError, WidthError
from unified.features import CategoryEmbeddings, FeatureLayout
from unified.graph import Graph, Schema
from unified.graph.bundle import Bundle
from unified.graph.convert import as_graphs
from unified.layer import UnifiedLayer
from unified.operations.encoders import Encoder, encode_together
from unified.operations.encodings import Encodings
from unified.operations.labels import LabelEmbedding
from unified.operations.pooling import Pool, combine_states
from unified.operations.rewiring import REWIRINGS, drop_edges
from unified.ops.affine import dropout
from unified.ops.rows import Rows, dense
from unified.scaling import Scaler
from unified.slots.domain import Domain
from unified.slots.filling import Filling, Shape, States
from unified.slots.maps import glorot
from unified.slots.registry import build
from unified.stages import StageLayout, Step

Features = Tensor | Rows | Mapping[str, Tensor | Rows]


class PreparedInputs(dict[str, Tensor]):
    """What `Model.prepare_inputs` gave, perhaps masked since. A model takes it in place of the features, as it is."""


@dataclass
class ModelState:
    """H0, or the result of one step."""

    graph: Graph
    """The graph, or the block, whose rows it has."""
    h: States
    unpools: tuple[Callable[[Tensor], Tensor], ...] = ()
    """For each pooling step so far, the way back to the nodes before it."""


class Model(nn.Module):
    """Encodes the features as H0, applies the stages, and reads a result out.

    H0 is the features or, where the slots cannot change a state's width, a one-layer encoding of them.

    Args:
        config: The keys of the config's section `model`, or the name of an architecture.
        in_width: The width of the features. On a typed graph, a mapping from node type to width.
        out_width: The width of the linear readout. With None there is none, and the result is the embedding.
        schema: The node types, relations, edge features and positions of the graphs that it will see.
        layouts: By node type, which features are codes of categories or flags of missing values, if any are.

    >>> model = Model("gcn", 8, 3)
    >>> model(torch.tensor([[0, 1], [2, 2]]), torch.ones(3, 8)).shape
    torch.Size([3, 3])
    """

    def __init__(
        self,
        config: ModelConfig | str,
        in_width: int | Mapping[str, int],
        out_width: int | None,
        schema: Schema = Schema(),  # noqa: B008  (frozen)
        layouts: Mapping[str, FeatureLayout] | None = None,
    ) -> None:
        super().__init__()
        self.config = config = ModelConfig(name=config) if isinstance(config, str) else config
        self.schema = schema
        widths = dict(in_width) if isinstance(in_width, Mapping) else dict.fromkeys(schema.node_types, in_width)
        if set(widths) != set(schema.node_types):
            raise LayerError(
                f"the widths are for the types {', '.join(widths)}, but the schema has {', '.join(schema.node_types)}"
            )
        self.rewiring = REWIRINGS.build(config.rewire, schema) if config.rewire else None
        schema = self.rewiring.schema if self.rewiring else schema
        stages = config.all_stages()
        first = stages[0].stacks()[0]
        hidden = first.hidden or config.hidden
        self.domain = _build_domain(config, hidden, schema, config.name or first.name)

        scaled = [] if config.scaling in (None, "none") else schema.node_types
        layouts = {ntype: (layouts or {}).get(ntype, FeatureLayout()) for ntype in schema.node_types}
        self.scalers = nn.ModuleList(
            Scaler(config.scaling or "none", widths[ntype], layouts[ntype], bounded=bool(self.schema.time_widths))
            for ntype in scaled
        )
        embedded = schema.node_types if any(layout.categories for layout in layouts.values()) else []
        self.categories = nn.ModuleList(CategoryEmbeddings(layouts[ntype], widths[ntype]) for ntype in embedded)
        for ntype, embeddings in zip(embedded, self.categories, strict=True):
            widths[ntype] = cast(CategoryEmbeddings, embeddings).out_width
        self.input_widths = dict(widths)
        """By node type, the width of what `prepare_inputs` gives."""
        self.label_embedding = None
        if config.label_inputs and (labelled := self.schema.labelled_type) is not None:
            self.label_embedding = LabelEmbedding(self.schema.num_classes, widths[labelled])
        self.encodings = Encodings(config.encodings, schema)
        for ntype, time_width in zip(schema.node_types, self.schema.time_widths, strict=False):
            widths[ntype] += time_width
        widths = self.domain.input_widths({ntype: widths[ntype] + self.encodings.width for ntype in schema.node_types})
        encoded = config.encoder != "auto" or len(widths) > 1 or self.domain.has_memory
        encoded = encoded or _needs_encoder(stages, hidden, schema)
        self.encoders = nn.ModuleList(
            Encoder(width, hidden, config.dropout, config.encoder == "linear") for width in widths.values() if encoded
        )

        initial_width = self.domain.state_width(hidden) if encoded else sum(widths.values())
        layout = StageLayout(stages, initial_width, schema, config.virtual_node)
        self.steps = layout.steps
        """One for each time that a layer is applied. Step d makes state d + 1, and state 0 is H0."""
        self.widths = layout.widths
        """The width of each state."""
        self.hops = layout.hops
        """How many hops each layer, or each set of towers, reads. It takes a block for each, or one for none."""
        self.num_blocks = layout.num_blocks
        self.stack = layout.layer_modules()
        self.between = nn.ModuleList(step.between for step in self.steps)
        self.coarsenings = nn.ModuleList(step.pool for step in self.steps if step.pool)

        outside_towers = [number for number, step in enumerate(self.steps, 1) if not step.inside_tower]
        self.kept = outside_towers[-1:] if config.jumping == "last" else [0] * encoded + outside_towers
        """The numbers of the states that the embedding is made of."""
        outputs = [self.domain.output_width(self.widths[number], hidden) for number in self.kept]
        if config.jumping != "concat" and len(set(outputs)) > 1:
            raise LayerError(f"model.jumping={config.jumping} needs states of one width, and these have {outputs}")
        if self.coarsenings and config.pooling not in ("none", "sum", "mean", "max") and len(set(outputs)) > 1:
            raise LayerError(
                f"model.pooling={config.pooling} needs pooled states of one width, and these have {outputs}"
            )
        self.width: int = sum(outputs) if config.jumping == "concat" else outputs[0]
        """The width of an embedding."""
        pooled_width = outputs[0] if self.coarsenings else self.width
        self.pool = None if config.pooling == "none" else Pool(config.pooling, pooled_width)
        self.readout = nn.Identity() if out_width is None else glorot(self.width, out_width, bias=True)

    def forward(self, graph: Any, features: Features) -> Any:
        """Returns the readout of what `embed` gives, in the same form."""
        embeddings = self.embed(graph, features)
        if isinstance(embeddings, dict):
            return {ntype: self.readout(rows) for ntype, rows in embeddings.items()}
        return self.readout(embeddings)

    def embed(self, graph: Any, features: Features) -> Any:
        """Computes the embeddings.

        Args:
            graph: A whole graph, or a block for each hop, outermost first. `as_graph` has the forms.
            features: Those of the first block's sources, [sources, in_width]. On a typed graph, a mapping from node
                type to such features.

        Returns:
            [destinations of the last block, self.width], in the form that `features` has. With `model.pooling`,
            [graphs, self.width].
        """
        graphs = as_graphs(graph, features)
        states = self.compute_states(graphs, features if isinstance(features, Mapping) else {graphs[0].ntype: features})
        if self.pool is not None:
            return self.graph_embeddings(graphs[0], states)
        embeddings = self.node_embeddings(states)
        return embeddings if isinstance(features, Mapping) else embeddings[graphs[0].ntype]

    def compute_states(self, graphs: Sequence[Graph], features: States) -> list[ModelState]:
        """Returns H0, and the result of each step."""
        whole = len(graphs) == 1 and graphs[0].is_whole
        if not (whole or self.on_blocks):
            raise LayerError("this model works on whole graphs, and takes no sampled blocks")
        num_blocks = 1 if graphs[0].hop_features else self.num_blocks
        if not whole and len(graphs) != num_blocks:
            raise LayerError(f"this model takes {num_blocks} blocks, one for each hop that it reads, not {len(graphs)}")
        states = [ModelState(*self.encode(graphs[0], features))]
        for depth, step in enumerate(self.steps):
            source = states[step.source]
            if source.graph.hop_features:  # Its one block holds all the hops' terms.
                blocks = [source.graph]
            elif whole:
                blocks = [source.graph] * step.layer.blocks
            else:
                blocks = _blocks_of(step, graphs)
            h = _leading_rows(source.h, blocks[0].num_src) if step.inside_tower or step.joins else source.h
            h = self.advance(depth, blocks, h, states[step.initial].h, [states[number].h for number in step.joins])
            state = ModelState(blocks[-1], h, source.unpools)
            states.append(state if step.pool is None else _coarsen(step, state))
        return states

    def prepare_inputs(self, features: States) -> dict[str, Any]:
        """Returns each type's features after any scaling, with embeddings in place of the codes of categories."""
        x: dict[str, Any] = dict(features)
        for modules in (self.scalers, self.categories):
            for ntype, module in zip(self.schema.node_types, modules, strict=False):
                if ntype in x:
                    x[ntype] = module(dense(x[ntype]))
        return x

    def encode(self, graph: Graph, features: States) -> tuple[Graph, States]:
        """Returns the graph that the layers run on, and H0."""
        x: dict[str, Any] = features if isinstance(features, PreparedInputs) else self.prepare_inputs(features)
        x = self._add_labels(graph, x)
        if self.rewiring is not None:
            graph = self.rewiring(graph)
        if self.schema.time_widths:
            if not graph.time_features:
                raise LayerError("this model was built for time inputs, and the graph has no `time_features`")
            x = {ntype: torch.cat([dense(x[ntype]), rows], 1) for ntype, rows in graph.time_features.items()}
        if self.training and self.config.input_dropout:
            x = {ntype: dropout(dense(rows), self.config.input_dropout) for ntype, rows in x.items()}
        x = {ntype: self.encodings(graph, rows) for ntype, rows in x.items()}
        if self.training and self.config.edge_dropout:
            graph = drop_edges(graph, self.config.edge_dropout)
        graph, lifted = self.domain.lift(graph, x)
        if not self.encoders:
            return graph, lifted
        positions = self.domain.schema.type_positions
        all_encoders = list(self.encoders)
        encoders = {ntype: all_encoders[positions[ntype] if len(positions) > 1 else 0] for ntype in lifted}
        if isinstance(graph.relations, Bundle):
            scalars = encode_together(encoders, lifted)
        else:
            scalars = {ntype: encoders[ntype](dense(rows)) for ntype, rows in lifted.items()}
        h0 = {ntype: self.domain.start(graph, rows) for ntype, rows in scalars.items()}
        return graph, self.domain.derive_states(graph, h0)

    def _add_labels(self, graph: Graph, x: dict[str, Any]) -> dict[str, Any]:
        ntype = self.schema.labelled_type
        if self.label_embedding is None or ntype not in x:
            return x
        if graph.known_labels is None:
            raise LayerError("this model was built for labels as inputs, and the graph has no `known_labels`")
        return x | {ntype: dense(x[ntype]) + self.label_embedding(graph.known_labels)}

    def advance(
        self, depth: int, graphs: Sequence[Graph], h: States, h0: States | None, towers: Sequence[States] = ()
    ) -> dict[Any, Tensor]:
        """Takes one step: its layer, the operations that follow it, and the join of any towers that it ends.

        Args:
            depth: The step's position in `steps`.
            graphs: A block for each of its layer's hops.
            h: The sources' rows of the state `step.source`.
            h0: The destinations' rows of the state `step.initial`, if its layer reads them.
            towers: The destinations' rows of each of the states `step.joins`.
        """
        step = self.steps[depth]
        domain = step.layer.domain
        views, rows = domain.enter_view(graphs, h)
        initial = domain.enter_view(graphs, h0)[1] if h0 and step.layer.reads_initial else None
        nodes, edges = _nodes_and_edges(step.layer(views, rows, initial))
        nodes = step.between(views[-1], rows, nodes)
        nodes, edges = _nodes_and_edges(domain.leave_view(graphs[-1], h, nodes | edges))
        if not step.joins:
            return nodes | edges
        for ntype, last in nodes.items():
            results = [*(tower[ntype][: len(last)] for tower in towers), last]
            weighted = [x if weight == 1 else weight * x for weight, x in zip(step.tower_weights, results, strict=True)]
            nodes[ntype] = combine_states(step.join, weighted)
        return nodes | _nodes_and_edges(towers[0])[1]

    def gather(self, graph: Graph, states: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """Returns the nodes' embeddings, given the destinations' rows of the `kept` states."""
        lowered = [self.domain.lower(graph, dict(h)) for h in states]
        return {ntype: combine_states(self.config.jumping, [h[ntype] for h in lowered]) for ntype in lowered[0]}

    def node_embeddings(self, states: Sequence[ModelState]) -> dict[str, Tensor]:
        """Returns the embeddings by node type, given what `compute_states` returned."""
        graph = states[0].graph if self.coarsenings else states[-1].graph
        return self.gather(graph, [self.unpooled(states[number], graph) for number in self.kept])

    def unpooled(self, state: ModelState, graph: Graph) -> dict[str, Tensor]:
        """Returns a state's rows for the destinations of `graph`. A node takes those of what it was pooled into."""
        if not state.unpools:
            h = _leading_rows(state.h, graph.num_dst)
            return {ntype: dense(h[ntype]) for ntype in graph.num_dst}
        rows = dense(state.h[graph.ntype])
        for unpool in reversed(state.unpools):
            rows = unpool(rows)
        return {graph.ntype: rows}

    def graph_embeddings(self, graph: Graph, states: Sequence[ModelState]) -> Tensor:
        """Returns an embedding for each graph of a batch, given what `compute_states` returned for it."""
        pool = self.pool
        assert pool is not None
        if not self.coarsenings:
            embeddings = self.node_embeddings(states)
            return reduce(torch.add, (pool(rows, graph.segments(ntype)) for ntype, rows in embeddings.items()))
        # The states have different nodes, so each is pooled by itself.
        kept = [states[number] for number in self.kept]
        pooled = [pool(state.h[graph.ntype], state.graph.segments(graph.ntype)) for state in kept]
        return combine_states(self.config.jumping, pooled)

    def states_read_after(self, depth: int) -> set[int]:
        """Returns the numbers of the states that the steps after this one, or the embedding, are computed from."""
        numbers = set(self.kept)
        for step in self.steps[depth + 1 :]:
            numbers |= {step.source, *step.joins}
            if step.layer.reads_initial:
                numbers.add(step.initial)
        return numbers

    def set_step(self, step: int) -> None:
        """Tells the fillings that redraw random features which training step is next. Call it for every step."""
        for module in self._stepped_modules:
            module.set_step(step)

    @cached_property
    def _stepped_modules(self) -> list[Any]:
        """They are found once, since a model may have thousands of modules."""
        return [module for module in self.stack.modules() if hasattr(module, "set_step")]

    @property
    def layers(self) -> list[UnifiedLayer]:
        """The layer of each step. One whose weights are tied is there several times."""
        return [step.layer for step in self.steps]

    @property
    def needs(self) -> frozenset[str]:
        """What it reads of a graph, as `Filling.needs` names it."""
        parts = [*self.layers, self.rewiring] if self.rewiring else self.layers
        return frozenset().union(*(part.needs for part in parts))

    @property
    def encodes(self) -> bool:
        """Whether H0 is anything but the features as they are stored."""
        has_more_inputs = self.config.encodings or self.schema.time_widths or self.label_embedding
        return bool(self.scalers or self.categories or self.encoders or has_more_inputs)

    @property
    def reads_in_place(self) -> bool:
        """Whether training only ever sums the outermost hop's features."""
        if self.encodes or self.config.input_dropout or self.steps[0].inside_tower:
            return False
        return self.layers[0].reads_in_place and "out_edges" not in self.needs

    @property
    def global_support(self) -> bool:
        """Whether a node's result can depend on every other node of its graph."""
        return any(part.global_support for part in (*self.stack, *self.between)) or bool(self.coarsenings)

    @property
    def symmetry(self) -> str | None:
        """The motions of the positions that all its layers respect, or None if none reads them."""
        return max((layer.symmetry for layer in self.layers if layer.symmetry), default=None)  # The weakest sorts last.

    @property
    def equivariant(self) -> bool:
        """Whether relabelling the nodes only relabels the result."""
        return all(module.equivariant for module in self.modules() if isinstance(module, Filling))

    @property
    def on_blocks(self) -> bool:
        """Whether it takes sampled blocks. If not, it must be given whole graphs."""
        config = self.config
        if config.encodings or config.rewire or config.edge_dropout or self.coarsenings or self.pool is not None:
            return False
        return all(layer.on_blocks for layer in self.layers)

    @property
    def has_hop_features(self) -> bool:
        """Whether it reads edges only to filter the features, in a way that no training changes."""
        plain = self.on_blocks and not (self.encoders or self.categories or self.config.input_dropout)
        plain = plain and self.label_embedding is None
        return plain and len(self.layers) == 1 and bool(self.layers[0].hop_filters())


def _build_domain(config: ModelConfig, hidden: int, schema: Schema, name: str | None) -> Domain:
    try:
        return build("domain", config.spec.domain, Shape(hidden, hidden, hidden, schema=schema))
    except TypedGraphError as error:
        raise error.of_model(f"the model {name}" if name else "model.layer") from None


def _needs_encoder(stages: Sequence[Stage], hidden: int, schema: Schema) -> bool:
    """Tries the stages on features of another width, so that features which happen to fit change nothing."""

    def two_deep(stack: Any) -> Any:
        return stack.model_copy(update={"layers": 2})

    trial = [
        stage.model_copy(update={"layers": 1, "towers": list(map(two_deep, stage.towers))})
        if stage.towers
        else two_deep(stage)
        for stage in stages
    ]
    other_width = 2 * hidden
    try:
        with torch.device("meta"), torch.random.fork_rng([]):
            steps = StageLayout(trial, other_width, schema, virtual_node=False).steps
    except WidthError:
        return True
    first_steps = [step for step in steps if step.source == 0]
    pairs = zip(stages[0].stacks(), first_steps, strict=False)  # Of a cycle, only the first stack reads H0.
    return any(stack.skip and step.layer.width != other_width for stack, step in pairs)


def _blocks_of(step: Step, blocks: Sequence[Graph]) -> list[Graph]:
    """Returns those of the model's blocks that a step takes, or one without edges if it takes none."""
    if step.blocks:
        return [blocks[number] for number in step.blocks]
    if step.blocks.stop == 0:
        return [blocks[0].without_edges(blocks[0].num_src)]
    block = blocks[step.blocks.stop - 1]
    return [block.without_edges(block.num_dst)]


def _leading_rows(h: States, counts: Mapping[str, int]) -> States:
    """A tower may start on fewer nodes than the stage's input has. A block's rows lead those of any further out."""
    longer = [ntype for ntype, count in counts.items() if ntype in h and len(h[ntype]) > count]
    return {**h, **{ntype: h[ntype][: counts[ntype]] for ntype in longer}}


def _nodes_and_edges(states: States) -> tuple[dict[Any, Any], dict[Any, Any]]:
    nodes = {key: rows for key, rows in states.items() if isinstance(key, str)}
    return nodes, {key: rows for key, rows in states.items() if key not in nodes}


def _coarsen(step: Step, state: ModelState) -> ModelState:
    assert step.pool is not None
    nodes, edges = _nodes_and_edges(state.h)
    graph = state.graph.with_edge_features(edges) if edges else state.graph
    coarsened = step.pool.coarsen(graph, nodes[graph.ntype])
    return replace(
        state, graph=coarsened.graph, h={graph.ntype: coarsened.x}, unpools=(*state.unpools, coarsened.unpool)
    )
