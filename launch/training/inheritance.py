"""What a run takes over from an earlier one, where its config leaves a key unset.

A run that resumes keeps every choice that was made for it when it began, whatever today's defaults are. A run that
starts from another's weights keeps that one's architecture and scaling, and its split, so that it never tests on what
those weights were trained on.
"""

from typing import Any, TypeVar

from pydantic import BaseModel

from launch.config import Config
from launch.errors import ConfigError
from launch.runs.checkpoint import Meta
from launch.runs.recorded_model import keep_recorded_model, names_recorded_model
from launch.tasks import resolve_task
from partition.store.manifest import Manifest
from sampling.samplers import SamplerConfig
from unified import ModelConfig
from unified.zoo.entry import TRAINING_KEYS

_Section = TypeVar("_Section", bound=BaseModel)
_ARCHITECTURE_KEYS = {
    *("name", "layer", "stages", "hidden", "layers", "heads"),
    *("encoder", "encodings", "label_inputs", "rewire", "norm", "skip", "virtual_node", "jumping"),
}


def names_architecture(config: ModelConfig) -> bool:
    """Tells whether the user has chosen the layers, and not left them to the store and the task."""
    return any(config.model_dump(include={"name", "layer", "stages"}, exclude_unset=True).values())


def inherit_from_checkpoint(config: Config, meta: Meta) -> Config:
    """Returns the config with which to resume from this checkpoint."""
    recorded = meta.settings
    model = _choose_same_architecture(config.model, meta) if config.train.init else config.model
    if not names_architecture(model) and recorded["model"].get("name") == "rgcn":  # It may or may not have bases.
        model = ModelConfig.model_validate(model.model_dump(exclude_unset=True) | {"name": "rgcn"})
    model = keep_recorded_model(model, recorded["model"])
    unset_train_keys = set(TRAINING_KEYS) - config.train.model_fields_set
    is_same_model = "name" not in config.model.model_fields_set or recorded["model"].get("name") == config.model.name
    is_same_task = config.task.name in (None, recorded["task"]["name"])
    sampler_keys = ["temporal", "name"] if is_same_model else ["temporal"]
    task_keys = ["metric", "split_by", "split_seed", "mirrors", "calibrate", "negative_count"] if is_same_task else []
    sections = {
        "model": _fill_unset(model, recorded["model"], ["scaling"]),
        "sampler": _fill_unset(_keep_time_keys(config.sampler, meta), recorded["sampler"], sampler_keys),
        "task": _fill_unset(config.task, recorded["task"], task_keys),
        "train": config.train.model_copy(update={key: recorded["train"].get(key) for key in unset_train_keys}),
    }
    return config.model_copy(update=sections)


def inherit_from_init(config: Config, meta: Meta, manifest: Manifest) -> Config:
    """Returns the config of a new run that starts from this checkpoint's weights."""
    if meta.time_inputs and False in (config.sampler.temporal, config.sampler.time_inputs):
        raise ConfigError(
            f"train.init: the weights of {config.train.init} take inputs from time, which this run turns off; "
            "start from a run with sampler.time_inputs=false"
        )
    split = _choose_same_split(config, meta, manifest)
    sections = {
        "model": _fill_unset(_choose_same_architecture(config.model, meta), meta.settings["model"], ["scaling"]),
        "sampler": _keep_time_keys(config.sampler, meta),
        "task": _fill_unset(config.task, split, list(split)),
    }
    return config.model_copy(update=sections)


def _choose_same_architecture(config: ModelConfig, meta: Meta) -> ModelConfig:
    """Returns the model with the layers and widths that the checkpoint's weights need, where the user gave none."""
    recorded = meta.settings["model"]
    given = config.model_dump(exclude_unset=True)
    names_another = given.get("name") not in (None, recorded.get("name")) or given.get("layer") or given.get("stages")
    if "module" in recorded or (names_another and not names_recorded_model(config, recorded)):
        return config
    given = {key: value for key, value in given.items() if key not in ("name", "layer", "stages")}
    architecture = ModelConfig.from_record(recorded).model_dump(include=_ARCHITECTURE_KEYS)
    return ModelConfig.model_validate(architecture | given)


def _keep_time_keys(sampler: SamplerConfig, meta: Meta) -> SamplerConfig:
    """Weights are of use only with the inputs that they were trained on. A run records these keys if they are on."""
    recorded = {key: meta.settings["sampler"].get(key, False) for key in ("recent", "time_inputs")}
    return _fill_unset(sampler, recorded, list(recorded))


def _choose_same_split(config: Config, meta: Meta, manifest: Manifest) -> dict[str, Any]:
    """Returns the keys that repeat the checkpoint's split, unless the user has chosen one."""
    recorded = meta.settings["task"]
    rule = recorded["split_by"]
    seed_alone = {"split_seed": recorded.get("split_seed")}
    task = resolve_task(config.task, manifest)
    tables = [manifest.table(*table) for table in task.tables(manifest)]
    has_column = task.config.split is not None or task.config.fold is not None
    if config.task.split_by is not None or (has_column and not tables[0].random_split):
        return seed_alone
    if rule == "numbers" and task.level == "edge" and meta.store != manifest.fingerprint:
        raise ConfigError(
            f"train.init: {config.train.init} split its edges in a way that holds only for its own store, so this "
            "run would be tested on edges that it has trained on; give the edges a split column, or accept "
            "inflated scores with task.split_by=ids"
        )
    lacks_times = rule in ("time", "user_time") and any("time" not in table.columns for table in tables)
    if recorded["name"] != task.name or lacks_times:
        return seed_alone
    if rule != "column":
        return seed_alone | {"split_by": rule}
    if not has_column or meta.split_origin is None:  # The checkpoint's split was the user's own.
        return {}
    if meta.split_origin == manifest.split_origin(tables[0]):
        return {"split_by": "column"}
    if isinstance(meta.split_origin, int):
        return {"split_by": "ids", "split_seed": meta.split_origin}
    raise ConfigError(
        f"train.init: this store drew another split than {config.train.init} had, so this run could be tested on "
        "examples that it has trained on; build the store with data.like=<that run's store>, or set "
        "task.split_by=column if the two graphs have no examples in common"
    )


def _fill_unset(section: _Section, recorded: dict[str, Any], keys: list[str]) -> _Section:
    unset = [key for key in keys if getattr(section, key, None) is None and recorded.get(key) is not None]
    return section.model_copy(update={key: recorded[key] for key in unset})
