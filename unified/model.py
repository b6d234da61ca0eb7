"""A stack of layers, and the readout Z = rho(H0, ..., HL) W_out."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, Field, model_validator
from torch import Tensor, nn

from unified.errors import LayerError, WidthError
from unified.graph import Graph, Schema
from unified.graph.convert import as_graphs
from unified.layer import UnifiedLayer
from unified.operations.between import Between, Norm
from unified.operations.encodings import Encoding, Encodings
from unified.operations.pooling import Jumping, Pool, Pooling, jump
from unified.ops.affine import dropout
from unified.ops.rows import Rows, dense
from unified.scaling import Scaler, Scaling
from unified.slots.filling import Shape, States
from unified.slots.maps import glorot
from unified.slots.registry import Rate, build
from unified.slots.update.base import Closing
from unified.spec import LayerSpec
from unified.zoo import architecture


class ModelConfig(BaseModel, extra="forbid", use_attribute_docstrings=True):
    """An architecture may have defaults of its own for these keys. With a `name`, `layer` changes some of its slots."""

    name: str | None = None
    """An architecture that `ugnn models` lists. Some have their own defaults for the keys below."""
    layer: LayerSpec | None = None
    """The slots `domain`, `channels`, `propagation`, `message`, `mix`, `ego` and `update`; with a name, those to
    change."""
    hidden: int = Field(default=64, ge=1, le=65_536)
    """A layer's whole width, across its heads."""
    layers: int = Field(default=2, ge=1, le=1024)
    """How many are stacked."""
    heads: int = Field(default=4, ge=1, le=1024)
    """Of a layer that has any."""
    dropout: Rate = 0.5
    """Between layers."""
    input_dropout: Rate = 0.0
    """On the features."""
    scaling: Scaling | None = None
    """Of features, fitted on the training rows. `auto` scales only those far from unit scale or with long tails, of
    edges and graphs too. Unset, a run takes `auto` if any feature needs it."""
    encodings: list[Encoding] = []
    """Appended to the features of whole graphs."""
    encoder: Literal["auto", "linear", "dense"] = "auto"
    """H0 is a linear map of the features, or one with relu and dropout. `auto` is `dense` where the slots need it."""
    norm: Norm = "none"
    """After each layer."""
    skip: bool = False
    """Add each layer's input to its result."""
    virtual_node: bool = False
    """One that hears and tells all nodes, after each layer."""
    jumping: Jumping = "last"
    """How the states of all layers, and an encoded H0, make the embedding."""
    pooling: Pooling = "none"
    """One row for each whole graph. For a graph task, `none` is `sum`."""

    @model_validator(mode="before")
    @classmethod
    def _named_slots(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("name"), str) and isinstance(given.get("layer"), dict):
            return given | {"layer": architecture(given["name"]).layer.model_dump() | given["layer"]}
        return given

    @model_validator(mode="after")
    def _named_defaults(self) -> Self:
        if self.name is not None or self.layer is None:
            named = architecture(self.name or "sage")
            # Past pydantic, so that they do not count as given.
            vars(self).update(
                {k: v for k, v in named.defaults.items() if k not in self.model_fields_set}, name=named.name
            )
        return self

    def for_schema(self, schema: Schema) -> "ModelConfig":
        """Returns the config as it applies to a graph. On a typed one the default architecture is R-GCN."""
        if schema.is_plain or self.layer is not None:
            return self
        given = self.model_dump(exclude_unset=True)
        if given.get("name") is None:
            return ModelConfig.model_validate(given | {"name": "rgcn"})
        if typed_slots := architecture(given["name"]).typed_slots:
            return ModelConfig.model_validate(given | {"layer": typed_slots})
        return self

    @property
    def spec(self) -> LayerSpec:
        return self.layer or architecture(str(self.name)).layer


class Model(nn.Module):
    """Takes a whole graph, or a block for each hop, outermost first; and the features of the first one's sources.

    H0 is the features or, where the slots cannot change a state's width, a one-layer encoding of them. On a typed
    graph, widths, features and results are mappings from node type. With `pooling`, results have a row for each graph.
    With no `out_width` there is no readout.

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
    ) -> None:
        super().__init__()
        self.config = config = ModelConfig(name=config) if isinstance(config, str) else config
        self.schema, hidden = schema, config.hidden
        widths = dict(in_width) if isinstance(in_width, Mapping) else dict.fromkeys(schema.node_types, in_width)
        if set(widths) != set(schema.node_types):
            raise LayerError(
                f"the widths are for the types {', '.join(widths)}, but the schema has {', '.join(schema.node_types)}"
            )
        self.domain = domain = build("domain", config.spec.domain, Shape(hidden, hidden, hidden, schema=schema))
        self.scalers = nn.ModuleList(
            Scaler(config.scaling, widths[kind]) for kind in schema.node_types if config.scaling not in (None, "none")
        )
        self.encodings = Encodings(config.encodings, schema)
        lifted = domain.input_widths({kind: widths[kind] + self.encodings.width for kind in schema.node_types})
        encoded = config.encoder != "auto" or len(lifted) > 1 or self._needs_encoder()
        self.encoders = nn.ModuleList(_Encoder(width, config) for width in lifted.values() if encoded)
        self.widths = [domain.state_width(hidden) if encoded else sum(lifted.values())]
        """Of H0, and of each layer's result."""
        self.stack, self.between = nn.ModuleList(), nn.ModuleList()
        for depth in range(config.layers):
            self.stack.append(layer := self._layer(depth, self.widths[-1], self.widths[0]))
            self.between.append(Between(layer, config.norm, config.skip, config.virtual_node))
            self.widths.append(layer.width)
        self.kept = [config.layers] if config.jumping == "last" else list(range(not encoded, config.layers + 1))
        """Which states the readout takes."""
        outputs = [domain.output_width(self.widths[depth], hidden) for depth in self.kept]
        if config.jumping != "concat" and len(set(outputs)) > 1:
            raise LayerError(f"model.jumping={config.jumping} needs states of one width, and these have {outputs}")
        self.width: int = sum(outputs) if config.jumping == "concat" else outputs[0]
        """Of an embedding."""
        self.pool = None if config.pooling == "none" else Pool(config.pooling, self.width)
        self.readout = nn.Identity() if out_width is None else glorot(self.width, out_width, bias=True)

    def _layer(self, depth: int, in_width: int, initial_width: int) -> UnifiedLayer:
        config, last = self.config, depth == self.config.layers - 1
        settings = {
            "heads": config.heads,
            "dropout": config.dropout,
            "schema": self.schema,
            "initial_width": initial_width,
        }
        return UnifiedLayer(config.spec, in_width, config.hidden, **settings, depth=depth, last=last)  # type: ignore[arg-type]

    def _needs_encoder(self) -> bool:
        """Decided from the slots alone: features that happen to have the right width change nothing."""
        other = 2 * self.config.hidden
        try:
            with torch.device("meta"), torch.random.fork_rng([]):
                first = self._layer(0, other, other)
                self._layer(1, first.width, other)
        except WidthError:
            return True
        return self.config.skip and first.width != other

    @property
    def layers(self) -> list[UnifiedLayer]:
        return list(self.stack)  # type: ignore[arg-type]

    @property
    def encodes(self) -> bool:
        """Whether H0 is anything but the features as they are stored."""
        return bool(self.scalers or self.encoders or self.config.encodings)

    @property
    def reads_in_place(self) -> bool:
        """Whether training only ever sums the outermost hop's features."""
        return not self.encodes and not self.config.input_dropout and self.layers[0].reads_in_place

    @property
    def global_support(self) -> bool:
        return any(part.global_support for part in (*self.stack, *self.between))

    @property
    def on_blocks(self) -> bool:
        return self.layers[0].on_blocks and not self.config.encodings and self.pool is None

    @property
    def has_hop_features(self) -> bool:
        """Whether it reads edges only to filter the features, in a way that no training changes."""
        plain = self.on_blocks and not self.encoders and not self.config.input_dropout
        return plain and len(self.layers) == 1 and bool(self.layers[0].hop_filters())

    def set_step(self, step: int) -> None:
        """Tells the fillings that redraw random features which training step is next. Call it for every step."""
        for module in self.stack.modules():
            if hasattr(module, "set_step"):
                module.set_step(step)  # type: ignore[operator]

    def encode(self, graph: Graph, features: States) -> tuple[Graph, States]:
        """The graph that the layers run on, and H0."""
        x: dict[str, Any] = dict(features)
        for kind, scaler in zip(self.schema.node_types, self.scalers, strict=False):
            x |= {kind: scaler(dense(x[kind]))} if kind in x else {}
        if self.training and self.config.input_dropout:
            x = {kind: dropout(dense(rows), self.config.input_dropout) for kind, rows in x.items()}
        graph, rows = self.domain.lift(graph, {kind: self.encodings(graph, rows) for kind, rows in x.items()})
        if not self.encoders:
            return graph, rows
        kinds = self.domain.schema.node_types
        encoders = {kind: self.encoders[kinds.index(kind) if len(kinds) > 1 else 0] for kind in rows}
        return graph, {kind: self.domain.start(graph, encoders[kind](dense(own))) for kind, own in rows.items()}

    def advance(self, depth: int, graphs: Sequence[Graph], h: States, h0: States | None) -> dict[str, Tensor]:
        """One layer, and the operations that follow it."""
        return self.between[depth](graphs[-1], h, self.stack[depth](graphs, h, h0))

    def gather(self, graph: Graph, states: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """The nodes' embeddings, from the destinations' rows of the `kept` states."""
        lowered = [self.domain.lower(graph, dict(h)) for h in states]
        return {kind: jump(self.config.jumping, [h[kind] for h in lowered]) for kind in lowered[0]}

    def embed_nodes(self, given: list[Graph], features: States) -> dict[str, Tensor]:
        counts = [1 if given[0].hop_features else layer.blocks for layer in self.layers]
        whole = len(given) == 1 and given[0].is_whole
        if not (whole or self.on_blocks):
            raise LayerError("this model works on whole graphs, and takes no sampled blocks")
        if not whole and len(given) != sum(counts):
            raise LayerError(f"this model takes {sum(counts)} blocks, one for each hop that it reads, not {len(given)}")
        first, h0 = self.encode(given[0], features)
        graphs, states = [first] * sum(counts) if whole else given, [h0]
        for depth, count in enumerate(counts):
            start = sum(counts[:depth])
            states.append(self.advance(depth, graphs[start : start + count], states[-1], h0))
        own = [{kind: states[depth][kind][:count] for kind, count in graphs[-1].num_dst.items()} for depth in self.kept]
        return self.gather(graphs[-1], own)

    def pooled(self, graph: Graph, embeddings: Mapping[str, Tensor]) -> Tensor:
        """The graphs' embeddings, from their nodes'."""
        assert self.pool is not None
        return reduce(torch.add, (self.pool(rows, graph.segments(kind)) for kind, rows in embeddings.items()))

    def embed(self, graph: Any, features: Tensor | Rows | Mapping[str, Tensor | Rows]) -> Any:
        given = as_graphs(graph, features)
        embeddings = self.embed_nodes(given, features if isinstance(features, Mapping) else {given[0].kind: features})
        if self.pool is not None:
            return self.pooled(given[0], embeddings)
        return embeddings if isinstance(features, Mapping) else embeddings[given[0].kind]

    def forward(self, graph: Any, features: Tensor | Rows | Mapping[str, Tensor | Rows]) -> Any:
        found = self.embed(graph, features)
        return (
            {kind: self.readout(rows) for kind, rows in found.items()}
            if isinstance(found, dict)
            else self.readout(found)
        )


class _Encoder(nn.Module):
    """A type without features starts from the bias alone."""

    def __init__(self, in_width: int, config: ModelConfig) -> None:
        super().__init__()
        self.map = glorot(in_width, config.hidden) if in_width else None
        self.activation = Closing(config.hidden, "relu", "none", config.dropout, last=config.encoder == "linear")
        if not in_width:
            nn.init.uniform_(self.activation.bias)

    def forward(self, features: Tensor) -> Tensor:
        mapped = (
            features.new_zeros(len(features), len(self.activation.bias)) if self.map is None else self.map(features)
        )
        return self.activation(None, mapped)
