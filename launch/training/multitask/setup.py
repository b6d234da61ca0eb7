"""Resolves the config of a run with several tasks, and gives each task a model with the same layers."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from launch.config import Config
from launch.errors import ConfigError
from launch.models.scaling import fit_table_scalers
from launch.tasks import TASKS, resolve_task
from launch.tasks.data import TaskData
from launch.tasks.label_inputs import without_label_inputs
from launch.tasks.label_table import with_label_table
from launch.tasks.sharing import hide_from_all
from launch.training.setup import Setup, load_task, set_up_model
from partition.store.manifest import Manifest
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import JobError
from unified import Model, ModelConfig

Inherit = Callable[[str, Config, Manifest], Config]
"""Takes a task's name, its config and its store, and returns the config with what it takes from an earlier run."""


def set_up_tasks(
    config: Config, graph: ShardedGraph, device: torch.device, inherit: Inherit
) -> tuple[Config, dict[str, Setup]]:
    """Returns the run's resolved config, and each task's setup, whose config has that one task. Collective.

    The defaults of the model and of training are those of the first task.
    """
    configs, all_data = _load_tasks(config, graph, inherit)
    hide_from_all(all_data, config.infer.memory)
    scalers: dict[str, torch.nn.Module] = {}
    for data in all_data.values():  # Those of an edge's or a graph's features are fitted by the first task on it.
        scalers = dict(fit_table_scalers(data, reads_edge_features=False).items()) | scalers
    needs_scaling = any(scaler.changes_features for scaler in scalers.values())
    setups: dict[str, Setup] = {}
    for name, data in all_data.items():
        if not len(data.examples["train"]):
            raise JobError(f"tasks.{name} has nothing to train on, since the other tasks hold all its examples out")
        own = configs[name]
        own.model = without_label_inputs(own.model)  # The encoder has one set of inputs for all the tasks.
        first = next(iter(setups.values()), None)
        if first:
            own = _with_shared_sections(own, first)
        elif needs_scaling and own.model.scaling is None:
            own.model = own.model.model_copy(update={"scaling": "auto"})
        pooling = config.model.pooling if data.task.level == "graph" else "none"
        setups[name] = set_up_model(own.model_copy(update={"model": _with_pooling(own.model, pooling)}), data, device)
        if first:
            setups[name] = replace(setups[name], model=share_layers(first.model, setups[name].model))
        for key, scaler in setups[name].table_scalers.items():
            scaler.load_state_dict(scalers.setdefault(key, scaler).state_dict())

    first = next(iter(setups.values()))
    train = first.config.train
    if train.schedule != "constant" and config.train.decay_steps is None:
        train = train.model_copy(update={"decay_steps": max(setup.total_steps for setup in setups.values())})
    for setup in setups.values():
        setup.config.train = train
    resolved = _with_shared_sections(config, first)
    resolved.model = _with_pooling(resolved.model, config.model.pooling)
    resolved.tasks = {name: setup.config.task for name, setup in setups.items()}
    return resolved, setups


def _load_tasks(config: Config, graph: ShardedGraph, inherit: Inherit) -> tuple[dict[str, Config], dict[str, TaskData]]:
    configs, graphs, tasks = {}, {}, {}
    for name, section in config.tasks.items():
        graphs[name] = with_label_table(graph, section, config.infer.memory)
        with graph.ranks.fail_together():
            try:
                configs[name] = inherit(name, config.with_one_task(name), graphs[name].manifest)
                tasks[name] = resolve_task(configs[name].task, graphs[name].manifest)
                _withhold_earlier_labels(tasks[name])
            except ConfigError as error:
                raise ConfigError(f"tasks.{name}: {error}") from None
    if any(task.corrupts_inputs for task in tasks.values()):  # Such a task has these off by default.
        for own in configs.values():
            unset = [key for key in ("recent", "time_inputs") if getattr(own.sampler, key) is None]
            own.sampler = own.sampler.model_copy(update=dict.fromkeys(unset, False))
    return configs, {name: load_task(tasks[name], configs[name], graphs[name], False) for name in tasks}


def _withhold_earlier_labels(task: Any) -> None:
    """Each task's earlier labels would be other inputs, and the encoder has one set of them."""
    if "label_delay" in TASKS[task.name].Config.model_fields:
        if task.config.label_delay not in (None, "never"):
            raise ConfigError("earlier labels cannot be inputs of an encoder that tasks share; leave label_delay out")
        task.set_keys(label_delay="never")


def _with_shared_sections(config: Config, first: Setup) -> Config:
    """Returns the config with what the first task has settled for all."""
    sections = {name: getattr(first.config, name) for name in ("learnable", "train")}
    sections["model"] = ModelConfig.model_validate(first.config.model.model_dump())
    if first.data.timed:
        time_keys = first.config.sampler.model_dump(include={"temporal", "recent", "time_inputs", "fanouts"})
        sections["sampler"] = config.sampler.model_copy(update=time_keys)
    return config.model_copy(update=sections)


def _with_pooling(config: ModelConfig, pooling: str) -> ModelConfig:
    return config if config.pooling == pooling else config.model_copy(update={"pooling": pooling})


def share_layers(source: torch.nn.Module, own: torch.nn.Module | None) -> Model:
    """Returns a model whose weights are the very ones of `source`, but for the pooling and the readout of `own`.

    With no `own` it has neither, and is the encoder alone.
    """
    assert isinstance(source, Model)
    model = copy.copy(source)
    model._modules = dict(source._modules)  # A shallow copy would share this mapping too.
    for name in ("pool", "readout"):
        delattr(model, name)
    model.pool = own.pool if isinstance(own, Model) else None
    model.readout = own.readout if isinstance(own, Model) else torch.nn.Identity()
    model.config = own.config if isinstance(own, Model) else _with_pooling(source.config, "none")
    return model
