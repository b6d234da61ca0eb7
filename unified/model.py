"""A stack of layers, and the readout Z = H^L W_out."""

from collections.abc import Collection, Sequence
from typing import Self

import torch
from pydantic import BaseModel, Field, model_validator
from torch import Tensor, nn

from unified.errors import LayerError, WidthError
from unified.graph import Graph, RelationKey
from unified.layer import UnifiedLayer
from unified.ops.rows import Rows, dense
from unified.scaling import Scaler, Scaling
from unified.slots.registry import Rate, glorot
from unified.slots.update import Activation
from unified.spec import LayerSpec
from unified.zoo import ZOO


class ModelConfig(BaseModel, extra="forbid"):
    name: str | None = None
    layer: LayerSpec | None = None
    hidden: int = Field(default=64, ge=1, le=65_536)
    layers: int = Field(default=2, ge=1, le=1024)
    heads: int = Field(default=4, ge=1, le=1024)
    dropout: Rate = 0.5
    input_dropout: Rate = 0.0
    scaling: Scaling = "none"

    @model_validator(mode="after")
    def _one_architecture(self) -> Self:
        if self.name is not None and self.layer is not None:
            raise LayerError("give model.name or model.layer, not both (model.name=null unsets the name)")
        if self.layer is None:
            self.name = (self.name or "sage").lower()
            if self.name not in ZOO:
                raise LayerError(f"model.name is {self.name!r}; choose from {', '.join(ZOO)}")
        return self

    @property
    def spec(self) -> LayerSpec:
        return self.layer or ZOO[str(self.name)].layer


class Model(nn.Module):
    """Takes one graph for each layer, outermost first, and the features of the first graph's sources.

    H0 is the features. Where the slots cannot change a state's width, it is a one-layer encoding of them.
    The last layer has no closing activation, and its output is the embedding.
    """

    def __init__(self, config: ModelConfig, in_width: int, out_width: int) -> None:
        super().__init__()
        self.config, hidden = config, config.hidden
        self.scaler = None if config.scaling == "none" else Scaler(config.scaling, in_width)
        self.encoder = _Encoder(in_width, hidden, config.dropout) if _needs_encoder(config) else None
        self.initial_width = in_width if self.encoder is None else hidden
        self.stack = nn.ModuleList(
            UnifiedLayer(
                config.spec,
                hidden if depth else self.initial_width,
                hidden,
                heads=config.heads,
                dropout=config.dropout,
                initial_width=self.initial_width,
                last=depth == config.layers - 1,
            )
            for depth in range(config.layers)
        )
        self.readout = glorot(hidden, out_width, bias=True)

    @property
    def layers(self) -> list[UnifiedLayer]:
        return list(self.stack)  # type: ignore[arg-type]

    @property
    def encodes(self) -> bool:
        """Whether H0 is anything but the features as they are stored."""
        return self.scaler is not None or self.encoder is not None

    @property
    def reads_in_place(self) -> bool:
        """Whether training only ever sums the outermost hop's features."""
        return not self.encodes and not self.config.input_dropout and self.layers[0].reads_in_place

    def check(self, node_types: Collection[str], relations: Collection[RelationKey]) -> None:
        """Refuses a kind of graph that the layers' domain does not cover."""
        for layer in self.layers:
            layer.domain.check(node_types, relations)

    def encode(self, features: Tensor | Rows) -> Tensor | Rows:
        if self.scaler is not None:
            features = self.scaler(dense(features))
        if self.training and self.config.input_dropout:
            features = nn.functional.dropout(dense(features), self.config.input_dropout)
        return features if self.encoder is None else self.encoder(dense(features))

    def embed(self, graphs: Graph | Sequence[Graph], features: Tensor | Rows) -> Tensor:
        h = h0 = self.encode(features)
        graphs = [graphs] * len(self.stack) if isinstance(graphs, Graph) else graphs
        for layer, graph in zip(self.stack, graphs, strict=True):
            h = layer(graph, h, h0)
        return dense(h)

    def forward(self, graphs: Graph | Sequence[Graph], features: Tensor | Rows) -> Tensor:
        return self.readout(self.embed(graphs, features))


class _Encoder(nn.Module):
    def __init__(self, in_width: int, width: int, dropout: float) -> None:
        super().__init__()
        self.map, self.activation = glorot(in_width, width), Activation(width, width, dropout, False)

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(None, self.map(features))


def _needs_encoder(config: ModelConfig) -> bool:
    """Decided from the slots alone: features that happen to have the right width change nothing."""
    wider = config.hidden + 1
    try:
        with torch.device("meta"):
            for in_width in (wider, config.hidden):
                UnifiedLayer(config.spec, in_width, config.hidden, heads=config.heads, initial_width=wider)
    except WidthError:
        return True
    return False
