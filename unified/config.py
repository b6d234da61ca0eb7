"""A model as data: the keys of the config's section `model`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from unified.errors import LayerError
from unified.graph import Schema
from unified.operations.between import Norm
from unified.operations.encodings import Encoding
from unified.operations.pooling import COARSENINGS, Jumping, Pooling
from unified.operations.rewiring import REWIRINGS
from unified.scaling import Scaling
from unified.slots.registry import Rate
from unified.spec import LayerSpec
from unified.zoo import architecture, layer_of

Width = Annotated[int, Field(ge=1, le=65_536)]
Number = Annotated[int, Field(ge=1, le=1024)]
Join = Literal["sum", "mean", "concat"]

_INHERITED = ("hidden", "heads", "dropout", "norm", "skip")


def _with_named_slots(given: Any, key: str) -> Any:
    """Where both `name` and `layer` are given, takes the slots that `layer` leaves out from the architecture."""
    if isinstance(given, dict) and isinstance(given.get("name"), str) and isinstance(given.get("layer"), dict):
        return given | {"layer": layer_of(given["name"], key).model_dump() | given["layer"]}
    return given


class LayerStack(BaseModel, extra="forbid"):
    """Some layers of one kind, one after another. A setting that is None is the model's."""

    name: str | None = None
    """The architecture whose layer this is. Its defaults for the keys of `model` are not taken."""
    layer: LayerSpec | None = None
    """The slots. With a name, those to change."""
    layers: Number | None = 1
    """With None, `model.layers`."""
    tied: bool = False
    """The layers share one set of weights."""
    hidden: Width | None = None
    heads: Number | None = None
    dropout: Rate | None = None
    norm: Norm | None = None
    skip: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _take_named_slots(cls, given: Any) -> Any:
        """A bare name stands for one layer. The slots are always spelled out, so that a run keeps its model."""
        given = {"name": given} if isinstance(given, str) else given
        if isinstance(given, dict) and isinstance(given.get("name"), str) and given.get("layer") is None:
            given = given | {"layer": {}}
        return _with_named_slots(given, "a stage's name")

    @property
    def depth(self) -> int:
        """Its `layers`, which `ModelConfig.all_stages` has filled in."""
        assert self.layers is not None
        return self.layers

    def inheriting(self, outer: "LayerStack | ModelConfig") -> Self:
        """Returns a copy whose unset settings are those of `outer`."""
        return self.model_copy(update={key: getattr(outer, key) for key in _INHERITED if getattr(self, key) is None})


class Tower(LayerStack):
    """One of several stacks of layers that read the same input, and whose results are joined."""

    weight: float = Field(default=1.0, allow_inf_nan=False)
    """Its result is multiplied by this."""

    @model_validator(mode="after")
    def _check_layer(self) -> Self:
        if self.layer is None:
            raise LayerError("a tower needs a `name` or a `layer`")
        return self


class Stage(LayerStack):
    """A stack of layers, towers side by side, or a cycle of stacks, which pooling may follow.

    With towers or a cycle, `layers` repeats them all.
    """

    towers: Annotated[list[Tower], Field(min_length=2)] | None = None
    join: Join = "sum"
    """How the towers' results are joined."""
    cycle: Annotated[list[LayerStack], Field(min_length=2)] | None = None
    """Stacks that take turns."""
    jumping: Literal["last"] | Join = "last"
    """How the results of a stack's layers make the stage's result."""
    pool: Annotated[Any, AfterValidator(COARSENINGS.resolve)] = None
    """The step that makes each graph smaller after this stage: a name, or a mapping of `name` and options."""

    @model_validator(mode="after")
    def _check_layer(self) -> Self:
        if sum(given is not None for given in (self.layer, self.towers, self.cycle)) != 1:
            raise LayerError("a stage needs a `name` or a `layer`, or else `towers` or a `cycle`, and only one of them")
        if self.cycle and (self.tied or any(stack.layer is None or stack.layers is None for stack in self.cycle)):
            raise LayerError("each stack of a `cycle` needs a `name` or a `layer`, and has its own `layers` and `tied`")
        if self.towers and self.tied:
            raise LayerError("`tied` belongs to a tower, and not to a stage that has towers")
        if not self.towers and self.join != "sum":
            raise LayerError("`join` is for a stage that has `towers`")
        if self.layer is None and self.jumping != "last":
            raise LayerError("a stage's `jumping` is for a stack of layers, and not for `towers` or a `cycle`")
        return self

    def stacks(self) -> list[LayerStack]:
        """Returns its towers, or the stacks of its cycle, or itself if it has neither."""
        return [stack.inheriting(self) for stack in self.towers or self.cycle or ()] or [self]

    @property
    def follows_model_layers(self) -> bool:
        return any(stack.layers is None for stack in (self, *(self.towers or ())))

    @property
    def num_layers(self) -> int:
        return self.depth * (sum(stack.depth for stack in self.towers or self.cycle or ()) or 1)

    def with_depth(self, layers: int) -> Self:
        """Returns a copy that has this many `layers` wherever that key is None."""
        towers = self.towers and [tower.model_copy(update={"layers": tower.layers or layers}) for tower in self.towers]
        return self.model_copy(update={"layers": self.layers or layers, "towers": towers})


class ModelConfig(BaseModel, extra="forbid", use_attribute_docstrings=True):
    """An architecture may have defaults of its own for these keys. With a `name`, `layer` changes some of its slots."""

    name: str | None = None
    """An architecture that `ugnn models` lists. Some have their own defaults for the keys below."""
    layer: LayerSpec | None = None
    """The slots `domain`, `channels`, `propagation`, `message`, `mix`, `ego` and `update`; with a name, those to
    change."""
    stages: Annotated[list[Stage], Field(min_length=1)] | None = None
    """In place of `model.layer` and `model.layers`, for layers of several kinds, tied weights, towers or pooling. A
    stage has a `name` or a `layer`, and any of `layers`, `tied`, `jumping` and `pool`; or it has `towers` and `join`,
    or a `cycle`. One with `layers: null` has `model.layers` of them."""
    hidden: Width = 64
    """A layer's whole width, across its heads."""
    layers: Number = 2
    """How many are stacked. An architecture with stages says in the catalogue which of them this is the depth of."""
    heads: Number = 4
    """Of a layer that has any."""
    dropout: Rate = 0.5
    """Between layers."""
    input_dropout: Rate = 0.0
    """On the features."""
    label_inputs: Rate = 0.0
    """In node classification, the share of the training labels that each step shows the model as inputs. The step
    learns to predict the others, and scoring shows them all. It is off with times, several tasks, or any other task."""
    edge_dropout: Rate | None = None
    """The share of a whole graph's edges that each training step leaves out."""
    rewire: Annotated[Any, AfterValidator(REWIRINGS.resolve)] = None
    """Gives whole graphs other edges: `nearby`, `pagerank`, `heat`, `diffusion` or `meta_paths`, or a mapping of
    `name` and options."""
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
    """After each layer, add a function of the whole graph's mean state to every node."""
    jumping: Jumping = "last"
    """How the states of all layers, and an encoded H0, make the embedding."""
    pooling: Pooling = "none"
    """One row for each whole graph. For a graph task, `none` is the architecture's own readout, usually `sum`."""

    @model_validator(mode="before")
    @classmethod
    def _take_named_slots(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("name"), str) and isinstance(given.get("layer"), dict):
            named = architecture(given["name"])
            if named.stages and "stages" not in given:  # A record has that key, and may be of one plain stack.
                return given | {"layer": None, "stages": named.build_stages(given["layer"])}
        return _with_named_slots(given, "model.name")

    @model_validator(mode="after")
    def _take_named_defaults(self) -> Self:
        if self.stages and self.layer:
            raise LayerError("give model.layer or model.stages, not both")
        # These go past pydantic, so that they do not count as given.
        values = vars(self)
        if self.name is not None or not (self.layer or self.stages):
            named = architecture(self.name or "sage")
            if self.stages and not named.stages:
                raise LayerError(f"give model.name or model.stages, not both; a stage can be {{name: {named.name}}}")
            values.update({key: value for key, value in named.defaults.items() if key not in self.model_fields_set})
            values["name"] = named.name
            if named.stages and not (self.stages or self.layer):
                values["stages"] = [Stage.model_validate(stage) for stage in named.build_stages({})]
        if self.stages and not any(stage.follows_model_layers for stage in self.stages):
            count = sum(stage.num_layers for stage in self.stages)
            if "layers" in self.model_fields_set and self.layers != count:
                raise LayerError(f"model.layers is {self.layers}, but the stages have {count}; set each stage's own")
            values["layers"] = count
        return self

    @classmethod
    def from_record(cls, recorded: dict[str, Any]) -> Self:
        """Reads what `spelled_out` gave. A key that did not exist then has its plain default, and not the entry's."""
        return cls.model_validate({key: field.default for key, field in cls.model_fields.items()} | recorded)

    def for_schema(self, schema: Schema) -> "ModelConfig":
        """Returns the config as it applies to a graph. On a typed one the default architecture is R-GCN."""
        given = self.model_dump(exclude_unset=True)
        if schema.is_plain or given.get("layer") or given.get("stages"):
            return self
        if given.get("name") is None:
            return ModelConfig.model_validate(given | {"name": "rgcn"})
        if typed_slots := architecture(given["name"]).typed_slots:
            given.pop("stages", None)
            return ModelConfig.model_validate(given | {"layer": typed_slots})
        return self

    def all_stages(self) -> list[Stage]:
        """Returns the stages, with every setting filled in. A model without `stages` has one."""
        stages = self.stages or [Stage(layer=self.layer or layer_of(str(self.name)), layers=self.layers)]
        return [stage.inheriting(self).with_depth(self.layers) for stage in stages]

    def all_stacks(self) -> list[LayerStack]:
        """Returns each stage's stack, or its towers, in order."""
        return [stack for stage in self.all_stages() for stack in stage.stacks()]

    @property
    def training_defaults(self) -> dict[str, Any]:
        """Its architecture's values for keys of the section `train`."""
        return architecture(self.name).training if self.name else {}

    @property
    def default_pooling(self) -> str:
        """What a graph task takes for `pooling`, where that is `none`."""
        return architecture(self.name).pooling if self.name else "sum"

    @property
    def spec(self) -> LayerSpec:
        """The model's layer or, if it has stages, the first of them."""
        layer = self.all_stacks()[0].layer
        assert layer is not None
        return layer

    @property
    def main_spec(self) -> LayerSpec:
        """The layer whose slots `model.layer` changes: the only one, or that of an architecture's main stack."""
        stacks = self.all_stacks()
        position = architecture(self.name).main_position if self.name else 0
        layer = stacks[min(position, len(stacks) - 1)].layer  # A run may have been trained with fewer stages.
        assert layer is not None
        return layer

    def spelled_out(self) -> dict[str, Any]:
        """Returns every key, with the slots in full, so that a later change to the catalogue cannot change them."""
        return self.model_dump() | {"layer": None if self.stages else self.spec.model_dump()}
