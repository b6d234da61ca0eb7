"""Resolves a run's config against its store, once, and builds the parts that it describes.

Afterwards nothing changes the config, and each part is given only its own section.
"""

from dataclasses import dataclass, replace

import torch
from torch import nn

from launch.config import Config, TrainConfig
from launch.config.schema import LearnableConfig
from launch.errors import ConfigError
from launch.models.build import ModelTraits, TypeChoice, build_model, choose_model, input_widths
from launch.models.layouts import build_node_layouts, require_category_embeddings
from launch.models.scaling import fit_node_scalers, fit_table_scalers, with_scaled_features
from launch.tasks import Task, resolve_task
from launch.tasks.data import TaskData
from launch.tasks.label_inputs import choose_label_inputs, describe_label_inputs, show_training_labels
from launch.tasks.label_table import with_label_table
from launch.training.inheritance import names_architecture
from launch.training.loaders import Loaders
from launch.training.temporal import choose_time_keys, with_temporal_defaults
from partition.store.manifest import Manifest
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import JobError
from sampling.samplers import Batching, Sampler, choose_sampler
from unified import Model, ModelConfig
from unified.scaling import Scaler


@dataclass
class Setup:
    config: Config
    """Every key that was left to the store, the task or the model is filled in."""
    data: TaskData
    model: nn.Module
    table_scalers: nn.ModuleDict
    """The scalers of the edges' and the graphs' features."""
    traits: ModelTraits
    loaders: Loaders

    @property
    def total_steps(self) -> int:
        train = self.config.train
        return min(train.epochs * self.loaders.train.steps_per_epoch, train.max_steps or 2**62)


def set_up(config: Config, graph: ShardedGraph, device: torch.device, module: nn.Module | None = None) -> Setup:
    """A `module` of the user's takes the place of the config's model. Collective."""
    graph = with_label_table(graph, config.task, config.infer.memory)
    with graph.ranks.fail_together():
        task = resolve_task(config.task, graph.manifest)
        if module is not None:
            require_category_embeddings(module, graph.manifest)
            if isinstance(module, Model) and module.label_embedding is not None:
                raise ConfigError(
                    "a module of your own is shown no labels; set model.label_inputs in the config instead"
                )
    if module is None:
        config = config.model_copy(update={"learnable": _choose_learnable(config.learnable, task, graph.manifest)})
    data = load_task(task, config, graph, has_own_module=module is not None)
    return set_up_model(config, data, device, module)


def set_up_model(config: Config, data: TaskData, device: torch.device, module: nn.Module | None = None) -> Setup:
    """Does the rest of `set_up`, once the task is loaded. Collective."""
    graph, task = data.graph, data.task
    manifest = graph.manifest
    if data.time_inputs and module is None:
        config = with_temporal_defaults(config, data)
    with graph.ranks.fail_together():
        model_config = config.model if module is not None else _choose_model(config.model, task, manifest)
    if module is None:
        model_config = choose_label_inputs(model_config, data)
    train_config = _with_defaults(config.train, task, model_config if module is None else None)
    config = config.model_copy(update={"model": model_config, "train": train_config})
    with_features = config.learnable.with_features
    torch.manual_seed(config.seed)
    if module is None:
        module, table_scalers = _build_scaled_model(model_config, data, config.learnable_width, with_features)
        model_config = module.config
        if model_config.label_inputs:
            data.messages = show_training_labels(data.messages, task, data.target, data.splits, config.infer.memory)
    else:
        table_scalers = _fit_scalers(module, data) if isinstance(module, Model) else nn.ModuleDict()
    data.messages = with_scaled_features(data.messages, table_scalers)
    for examples in data.examples.values():
        examples.graph = with_scaled_features(examples.graph, table_scalers)
    with graph.ranks.fail_together():
        traits = ModelTraits.of(module, config.sampler, config.model.layers, manifest, device)
    traits = traits.with_time(data.recent, data.time_inputs)
    loaders = _build_loaders(config, data, traits.with_joined_embeddings() if with_features else traits)
    resolved = config.model_copy(update={"task": task.config, "model": model_config, "sampler": loaders.sampler.config})
    setup = Setup(resolved, data, module, table_scalers, traits, loaders)
    if config.train.schedule != "constant" and config.train.decay_steps is None:
        resolved.train = config.train.model_copy(update={"decay_steps": setup.total_steps})
    return setup


def set_up_loaders(config: Config, graph: ShardedGraph) -> Loaders:
    """Returns the loaders alone, for a training loop of the user's own. Collective."""
    graph = with_label_table(graph, config.task, config.infer.memory)
    with graph.ranks.fail_together():
        task = resolve_task(config.task, graph.manifest)
    data = load_task(task, config, graph, has_own_module=True)
    traits = ModelTraits.of_undeclared(config.sampler, config.model.layers, graph.manifest)
    return _build_loaders(config, data, traits.with_time(data.recent, data.time_inputs))


def _choose_model(config: ModelConfig, task: Task, manifest: Manifest) -> ModelConfig:
    given = config.model_dump(exclude_unset=True)
    if not names_architecture(config) and (defaults := task.choose_default_model(manifest)):
        given.pop("name", None)
        config = ModelConfig.model_validate(defaults | given)
    return task.adapt_model(choose_model(config, manifest), manifest)


def _choose_learnable(config: LearnableConfig, task: Task, manifest: Manifest) -> LearnableConfig:
    if "with_features" in config.model_fields_set or config.width == 0 or manifest.graphs:
        return config
    return config.model_copy(update={"with_features": task.list_types_to_memorize(manifest) or False})


def _with_defaults(config: TrainConfig, task: Task, model: ModelConfig | None) -> TrainConfig:
    """Fills the keys that the user has not set with the task's values, or else with the architecture's."""
    defaults = (model.training_defaults if model else {}) | task.training_defaults()
    return config.model_copy(update={key: defaults[key] for key in defaults.keys() - config.model_fields_set})


def load_task(task: Task, config: Config, graph: ShardedGraph, has_own_module: bool) -> TaskData:
    """Returns the task's examples and the graph that they see. Collective."""
    if task.level == "graph" and not has_own_module:
        with graph.ranks.fail_together():  # What it predicts can depend on how the model pools, so it is told first.
            _choose_model(config.model, task, graph.manifest)
    recent, time_inputs = choose_time_keys(config.sampler, by_default=not (has_own_module or task.corrupts_inputs))
    data = TaskData(task, graph, config.sampler.temporal, config.seed, config.infer.memory, recent, time_inputs)
    if not len(data.examples["train"]):
        noun = task.level if task.removes_examples else f"labelled {task.level}"
        raise JobError(f"no {noun} is in the training split ({data.splits.describe()})")
    return data


def _build_loaders(config: Config, data: TaskData, traits: ModelTraits) -> Loaders:
    # Where time cannot matter the key stays unset, so that inference decides anew for another store.
    time_keys: dict[str, bool | None] = {"recent": None, "time_inputs": None}
    if data.timed:
        time_keys = {"temporal": True, "recent": data.recent, "time_inputs": data.time_inputs is not None}
    sampler_config = config.sampler.model_copy(update=time_keys)
    demands = replace(traits.demands(data.task), repeats_nodes=data.target.timed_labels)
    with data.graph.ranks.fail_together():
        sampler: Sampler = choose_sampler(sampler_config, demands, data.graph.manifest)
    batching = Batching(config.train.batch_size, config.seed, config.infer.memory)
    shown_label_share = None if traits.needs.labelled_type is None else config.model.label_inputs
    return Loaders(data, sampler, batching, config.learnable_width, shown_label_share)


def _build_scaled_model(
    config: ModelConfig, data: TaskData, learnable_width: int, with_features: TypeChoice
) -> tuple[Model, nn.ModuleDict]:
    """With `model.scaling` unset, the model gets scalers only if some feature needs one.

    A model without them can read its features straight from the store, which is much faster.
    """
    manifest = data.graph.manifest
    with data.graph.ranks.fail_together():
        first_choice = config.model_copy(update={"scaling": config.scaling or "none"})
        num_outputs = data.task.readout_width(data.target)
        labels = describe_label_inputs(config, data.task, data.target, manifest)
        model = build_model(
            first_choice, manifest, num_outputs, learnable_width, data.time_inputs, with_features, labels
        )
    if config.pooling == "sum":  # Otherwise the first outputs would grow with a graph's size.
        nn.init.zeros_(model.get_parameter("readout.weight"))
    if config.scaling is not None:
        return model, _fit_scalers(model, data)
    widths = input_widths(manifest, learnable_width, with_features)
    layouts = build_node_layouts(manifest)
    node_scalers = {
        ntype: Scaler("auto", width, layouts[ntype], bounded=data.time_inputs is not None)
        for ntype, width in widths.items()
    }
    fit_node_scalers(node_scalers, data)
    table_scalers = fit_table_scalers(data, _reads_edge_features(model, data))
    if not any(scaler.changes_features for scaler in [*node_scalers.values(), *table_scalers.values()]):
        return model, nn.ModuleDict()
    model.scalers.extend(node_scalers.values())
    model.config = config.model_copy(update={"scaling": "auto"})
    return model, table_scalers


def _reads_edge_features(model: Model, data: TaskData) -> bool:
    return "feat" in ModelTraits.of_model(model, data.graph.manifest, torch.device("cpu")).needs.edge_data


def _fit_scalers(model: Model, data: TaskData) -> nn.ModuleDict:
    """Fits the model's own scalers, and returns those of the edges and the graphs."""
    fit_node_scalers(dict(zip(model.schema.node_types, model.scalers, strict=False)), data)  # type: ignore[arg-type]
    if model.config.scaling != "auto":
        return nn.ModuleDict()
    return fit_table_scalers(data, _reads_edge_features(model, data))
