"""The whole config: one section for each component. docs/config.md lists the keys."""

import difflib
from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from launch.analysis.config import DesignsConfig, DiagnoseConfig, ExplainConfig, ProfileConfig
from launch.errors import ConfigError
from launch.models import load_plugins
from launch.search.config import SearchConfig
from launch.tasks.config import TaskConfig
from partition.config import DataConfig, EdgeTableConfig, NodeTableConfig, PartitionConfig
from partition.generate import GraphShape
from sampling.config import SamplerConfig
from unified import ModelConfig
from unified.ops import Backend

Path = Annotated[str, Field(min_length=1)]


class TrainConfig(BaseModel, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True):
    epochs: PositiveInt = 100
    max_steps: PositiveInt | None = None
    batch_size: int = Field(default=1024, ge=1, lt=2**31)
    lr: float = Field(default=0.01, ge=0)
    weight_decay: float = Field(default=0.0, ge=0)
    optimizer: Literal["adam", "adamw"] = "adam"
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    decay_steps: PositiveInt | None = None
    clip: PositiveFloat | None = None
    precision: Literal["float32", "bfloat16"] = "float32"
    init: Path | None = None
    tensorboard: bool = True
    checkpoint_every: PositiveInt = 500
    patience: PositiveInt | None = 50
    validation: Literal["auto", "exact", "sampled"] = "auto"


class LearnableConfig(BaseModel, extra="forbid", allow_inf_nan=False):
    width: int | None = Field(default=None, ge=1, le=65_536)
    lr: float | None = Field(default=None, ge=0)


def _as_table(given: Any) -> Any:
    return {"path": given} if isinstance(given, str | int) else given


class InferConfig(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    output: Path | None = None
    memory: ByteSize = Field(default=ByteSize(4 * 10**9), ge=1000)
    held_out: bool = False
    probabilities: bool = True
    nodes: Annotated[NodeTableConfig | None, BeforeValidator(_as_table)] = None
    node_type: str | None = None
    pairs: Annotated[EdgeTableConfig | None, BeforeValidator(_as_table)] = None


class ServeConfig(BaseModel, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False):
    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=8000, ge=0, le=65_535)
    metric: Literal["cosine", "dot", "euclidean"] | None = "cosine"
    max_ids: PositiveInt = 10_000
    max_body: ByteSize = ByteSize(4 * 10**6)
    poll: PositiveFloat = 2.0


class Config(GraphShape, coerce_numbers_to_str=True):
    """Every command takes all of it, so one file can hold every stage. `ugnn generate`'s keys are top-level."""

    out: Path | None = None
    data: DataConfig = DataConfig()
    store: Path | None = None
    partition: PartitionConfig = PartitionConfig()
    plugins: list[Annotated[str, Field(pattern=r"^\w+(\.\w+)*$")]] = Field(default_factory=list)
    model: ModelConfig = ModelConfig()
    backend: Backend = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: int | None = Field(default=None, ge=1, le=1024)
    sampler: SamplerConfig = SamplerConfig()
    task: TaskConfig = TaskConfig()
    train: TrainConfig = TrainConfig()
    learnable: LearnableConfig = LearnableConfig()
    infer: InferConfig = InferConfig()
    serve: ServeConfig = ServeConfig()
    explain: ExplainConfig = ExplainConfig()
    profile: ProfileConfig = ProfileConfig()
    diagnose: DiagnoseConfig = DiagnoseConfig()
    designs: DesignsConfig = DesignsConfig()
    search: SearchConfig = SearchConfig()
    seed: int = Field(default=0, ge=0, lt=2**63)
    run: Path | None = None
    overwrite: bool = False
    verify: bool = False
    format: Literal["table", "json"] = "table"

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Config":
        try:
            load_plugins(cls.model_validate({"plugins": settings.get("plugins", [])}).plugins)
            return cls.model_validate(settings)
        except ValidationError as error:
            # A misspelt key also makes the right one look missing, so it is reported first.
            raise ConfigError(_explain(min(error.errors(), key=lambda e: e["type"] != "extra_forbidden"))) from None

    @property
    def shape(self) -> GraphShape:
        return GraphShape(**self.model_dump(include=set(GraphShape.model_fields)))

    @property
    def learnable_width(self) -> int:
        return self.learnable.width or self.model.hidden

    def path(self, key: Literal["out", "store", "run"]) -> str:
        if (path := getattr(self, key)) is None:
            raise ConfigError(f"`{key}` is not set; pass {key}=DIR or put it in the config")
        return path


def _explain(error: Any) -> str:
    # Besides keys, pydantic's locations hold list positions and the names of a union's members.
    path = [str(part) for part in error["loc"]]
    if error["type"] == "extra_forbidden":
        below = error["input"]
        while isinstance(below, dict) and len(below) == 1:  # A misspelt section: suggest the whole key.
            ((name, below),) = below.items()
            path.append(name)
        key, known = ".".join(path), list(keys(Config, path))
        close = [name for name in known if name.split(".")[-1] == path[-1]]
        close = difflib.get_close_matches(key, known, 1, 0.8) or close or difflib.get_close_matches(key, known, 1)
        return f"unknown key {key!r}" + (f"; did you mean {close[0]!r}?" if close else "")
    key = ".".join(
        p for p in path if not (p.isdigit() or p.startswith(("literal[", "dict[", "constrained-")) or p == "str")
    )
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}".removeprefix(": ")
    if error["type"] == "missing":
        return f"{key} is not set"
    if error["type"] in ("model_type", "dict_type"):
        return f"{key} is a section and takes keys, not {_brief(error['input'])}"
    return f"{key} is {_brief(error['input'])}: {error['msg'][0].lower()}{error['msg'][1:]}"


def _brief(value: Any) -> str:
    return {list: "a list", dict: "a mapping", type(None): "null"}.get(type(value)) or repr(value)[:80]


def keys(section: type[BaseModel], near: list[str]) -> Iterator[str]:
    """Every dotted key. Where the user names a table, the name is taken from the key `near`."""
    for name, field in section.model_fields.items():
        yield name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                named = get_args(field.annotation)[:1] == (str,)
                prefix = f"{name}.{near[1] if len(near) > 1 else '<name>'}" if named else name
                yield from (f"{prefix}.{key}" for key in keys(kind, near[1 + named :]))
