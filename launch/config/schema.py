"""The whole config: one section for each component. `make docs` writes each key's docstring into the manual."""

import difflib
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo

from launch.config.analysis import DesignsConfig, DiagnoseConfig, ExplainConfig, ModelsConfig, ProfileConfig
from launch.config.plugins import load_plugins
from launch.config.search import SearchConfig
from launch.config.serving import ServeConfig
from launch.errors import ConfigError
from launch.tasks import TASKS, TaskConfig
from launch.tasks.config import expand_path
from partition.config import DataConfig, EdgeTableConfig, NodeTableConfig, PartitionConfig
from partition.generate import GraphShape
from partition.section import Section
from sampling.distributed.channel import TIMEOUT
from sampling.samplers import SAMPLERS, SamplerConfig
from unified import ModelConfig
from unified.ops import Backend

Path = Annotated[str, Field(min_length=1)]
TaskName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")]


class TrainConfig(Section):
    epochs: PositiveInt = 100
    """The most passes over the training examples."""
    max_steps: PositiveInt | None = None
    """The most steps."""
    batch_size: int = Field(default=1024, ge=1, lt=2**31)
    """Examples in a step, over all ranks."""
    lr: float = Field(default=0.01, ge=0)
    """The learning rate."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Of the dense weights."""
    layer_weight_decay: float | None = Field(default=None, ge=0)
    """Of the model's layers, apart from its encoder, its readout and the task's head. Unset, `train.weight_decay`."""
    optimizer: Literal["adam", "adamw"] = "adam"
    """`adamw` keeps weight decay apart from the gradient."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate stays, or falls to 0 by `train.decay_steps`."""
    warmup_steps: NonNegativeInt = 0
    """The rate rises linearly over these."""
    decay_steps: PositiveInt | None = None
    """Unset, all the steps of the run."""
    clip: PositiveFloat | None = None
    """The greatest norm of all the gradients together."""
    precision: Literal["float32", "tf32", "bfloat16"] = "float32"
    """Of the model's products. Weights, sums and scores stay in float32. On a CPU, `tf32` is `float32`."""
    init: Path | None = None
    """A run whose best weights to start from."""
    tensorboard: bool = True
    """Write TensorBoard's events in the run."""
    checkpoint_every: PositiveInt = 500
    """In steps."""
    patience: PositiveInt | None = 50
    """Stop after this many epochs with no better validation. `null` never stops early."""
    validate_every: PositiveInt | None = None
    """In epochs. Unset, 1. The last weights are always validated."""
    validation: Literal["auto", "exact", "sampled"] = "auto"
    """`auto` is exact, unless sampling is temporal or that would read more edges than an epoch."""


class LearnableConfig(Section):
    width: int | None = Field(default=None, ge=0, le=65_536)
    """Of the embeddings of nodes without features. With 0 they get none, and have the one feature 1. Unset,
    `model.hidden`; but 0 with time inputs, if the labelled nodes, or the ends of the labelled edges, are such nodes."""
    lr: float | None = Field(default=None, ge=0)
    """Their learning rate. Unset, `train.lr`."""
    with_features: bool | list[str] = False
    """Give nodes that have features an embedding as well: `true`, or a list of node types."""


class InferConfig(Section):
    output: Path | None = None
    """A folder. Unset, `<run>/embeddings`, `<run>/selected`, `<run>/scores` or `<run>/top_k`."""
    memory: ByteSize = Field(default=ByteSize(4 * 10**9), ge=1000)
    """For each host. It sets the size of a chunk, also when training scores."""
    precision: Literal["float32", "tf32"] = "float32"
    """Of the model's products on a GPU."""
    task: str | None = None
    """One of the run's `tasks`. Unset, each that suits the request, in a subfolder of its name."""
    held_out: bool = False
    """After link prediction, let the validation and test edges carry messages."""
    probabilities: bool = True
    """Write the classes' probabilities."""
    nodes: Annotated[NodeTableConfig | None, BeforeValidator(expand_path)] = None
    """A table of the only nodes to embed: a path, or the keys of one of `data.nodes`."""
    node_type: str | None = None
    """That of `infer.nodes`. Unset, the only one or the task's."""
    pairs: Annotated[EdgeTableConfig | None, BeforeValidator(expand_path)] = None
    """A table of pairs to score: a path, or the keys of one of `data.edges`, as in `infer.pairs.src=user`."""
    top_k: int | None = Field(default=None, ge=1, lt=2**31)
    """After link prediction, write this many best new destinations for each source, or for those of `infer.nodes`."""


class Config(GraphShape):
    """Every command takes all of it, so one file can hold every stage. `ugnn generate`'s keys are top-level."""

    out: Path | None = None
    """The folder that `ugnn generate` writes, or the file that `ugnn init` does (unset, `ugnn.yaml`), or `ugnn export`
    (unset, `<run>/model.onnx`)."""
    example: str | None = None
    """The name of an example config for `ugnn init` to copy, such as `demo` or `cora_gcn`."""
    data: DataConfig = DataConfig()
    store: Path | None = None
    """The folder of the store."""
    partition: PartitionConfig = PartitionConfig()
    plugins: list[Annotated[str, Field(pattern=r"^\w+(\.\w+)*$")]] = Field(default_factory=list)
    """Python modules that register your own fillings, samplers and tasks."""
    model: ModelConfig = ModelConfig()
    backend: Backend = "auto"
    """What runs the graph primitives. `auto` checks and times a GPU's kernels. `torch` has second derivatives."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is `cuda` if any host has a GPU, and stops with the cause if a rank cannot use one."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """For each rank. Unset, a host's ranks share its cores."""
    timeout: int = Field(default=TIMEOUT, ge=1, le=10**7)
    """Seconds that a rank waits for another before the job fails. For `ugnn doctor` the default is 30."""
    sampler: Annotated[SerializeAsAny[SamplerConfig], BeforeValidator(SAMPLERS.validate)] = Field(
        default_factory=SAMPLERS.build_default
    )
    task: Annotated[SerializeAsAny[TaskConfig], BeforeValidator(TASKS.validate)] = Field(
        default_factory=TASKS.build_default
    )
    tasks: dict[TaskName, Annotated[SerializeAsAny[TaskConfig], BeforeValidator(TASKS.validate)]] = {}
    """In place of `task`, several that share the model, each with its keys: `{churn: {name: ..., weight: 2}}`."""
    train: TrainConfig = TrainConfig()
    learnable: LearnableConfig = LearnableConfig()
    infer: InferConfig = InferConfig()
    serve: ServeConfig = ServeConfig()
    models: ModelsConfig = ModelsConfig()
    explain: ExplainConfig = ExplainConfig()
    profile: ProfileConfig = ProfileConfig()
    diagnose: DiagnoseConfig = DiagnoseConfig()
    designs: DesignsConfig = DesignsConfig()
    search: SearchConfig = SearchConfig()
    seed: int = Field(default=0, ge=0, lt=2**63)
    """For generating, partitioning, random splits, weights, batches and samples."""
    run: Path | None = None
    """The folder of the run."""
    overwrite: bool = False
    """Replace what the command would write, if it is there."""
    verify: bool | None = None
    """Check the checksums of a store or an output. Unset, all that compute from one do, and `partition` and `inspect`
    do not. A `false` in a run's saved config does not count."""
    format: Literal["table", "json"] = "table"
    """`json` prints one JSON value, and nothing else, on standard output."""

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        given = [key for key, value in self.task if value is not None]
        if self.tasks and given:
            raise ValueError(f"give `task` or `tasks`, not both; task.{given[0]} belongs in tasks.<name>.{given[0]}")
        if self.task.weight is not None:
            raise ValueError("task.weight is for one of several `tasks`")
        return self

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Config":
        """Loads the plugins and validates the settings. A mistake raises a `ConfigError` that names the key."""
        try:
            load_plugins(cls.model_validate({"plugins": settings.get("plugins", [])}).plugins)
            return cls.model_validate(settings)
        except ValidationError as error:
            # A misspelt key also makes the right one look missing, so it is reported first.
            first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            raise ConfigError(_explain_error(first)) from None

    def with_one_task(self, name: str) -> "Config":
        """Returns the config with one of its `tasks` as the `task`."""
        return self.model_copy(update={"task": self.tasks[name], "tasks": {}})

    @property
    def shape(self) -> GraphShape:
        return GraphShape(**self.model_dump(include=set(GraphShape.model_fields)))

    @property
    def learnable_width(self) -> int:
        return self.model.hidden if self.learnable.width is None else self.learnable.width

    def path(self, key: Literal["out", "store", "run"]) -> str:
        """Returns the value of a key that this command cannot do without."""
        if (path := getattr(self, key)) is None:
            raise ConfigError(f"`{key}` is not set; pass {key}=DIR or put it in the config")
        return path


def _explain_error(error: Any) -> str:
    """Turns one of pydantic's errors into a message that names the key."""
    path = [str(part) for part in error["loc"]]
    if error["type"] == "extra_forbidden":
        return _explain_unknown_key(path, error["input"])
    key = ".".join(filter(_is_key, path))
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}".removeprefix(": ")
    if error["type"] == "missing":
        return f"{key} is not set"
    if error["type"] in ("model_type", "dict_type"):
        return f"{key} is a section and takes keys, not {_describe_value(error['input'])}"
    return f"{key} is {_describe_value(error['input'])}: {error['msg'][0].lower()}{error['msg'][1:]}"


def _is_key(part: str) -> bool:
    """Besides keys, pydantic's locations hold list positions and the names of a union's members."""
    return not (part.isdigit() or part == "str" or part.startswith(("literal[", "dict[", "constrained-")))


def _explain_unknown_key(path: list[str], value: Any) -> str:
    while isinstance(value, dict) and len(value) == 1:  # A misspelt section: suggest the whole key.
        ((name, value),) = value.items()
        path = [*path, name]
    key = ".".join(path)
    known = list(keys(Config, path))
    if path[0] == "tasks" and len(path) > 2:
        known = [f"tasks.{path[1]}{name.removeprefix('task')}" for name in known if name.startswith("task.")]
    suggestions = (
        difflib.get_close_matches(key, known, 1, 0.8)
        or [name for name in known if name.split(".")[-1] == path[-1]]
        or difflib.get_close_matches(key, known, 1)
    )
    return f"unknown key {key!r}" + (f"; did you mean {suggestions[0]!r}?" if suggestions else "")


def _describe_value(value: Any) -> str:
    return {list: "a list", dict: "a mapping", type(None): "null"}.get(type(value)) or repr(value)[:80]


def keys(section: type[BaseModel], near: list[str]) -> Iterator[str]:
    """Yields every dotted key and section. Where the user names a table, the name is taken from the key `near`."""
    for name, field in section.model_fields.items():
        yield name
        subsection = find_subsection(field)
        if subsection is None:
            continue
        if get_args(field.annotation)[:1] == (str,):  # A mapping from the user's names, as `data.nodes` is.
            table = near[1] if len(near) > 1 else "<name>"
            yield from (f"{name}.{table}.{key}" for key in keys(subsection, near[2:]))
        else:
            yield from (f"{name}.{key}" for key in keys(subsection, near[1:]))


def find_subsection(field: FieldInfo) -> type[BaseModel] | None:
    """Returns the class of the section that a field holds, or None for a plain value."""
    # The defaults of these two have the keys of every registered class.
    if field.default_factory in (SAMPLERS.build_default, TASKS.build_default):
        return type(field.get_default(call_default_factory=True))
    members = (field.annotation, *get_args(field.annotation))
    return next((member for member in members if isinstance(member, type) and issubclass(member, BaseModel)), None)
