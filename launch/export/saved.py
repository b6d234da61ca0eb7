"""A run's best weights, loaded with nothing of the store but its manifest."""

from dataclasses import dataclass

import pyarrow as pa
import torch
from torch import Tensor, nn

from launch.errors import ConfigError
from launch.inference.trained import SavedRun
from launch.models.build import ModelTraits, build_model, list_learnable_types
from launch.models.scaling import restore_table_scalers
from launch.runs.checkpoint import Meta
from launch.runs.learnable import read_embeddings
from launch.tasks import Head, Target, Task
from launch.tasks.base import restore_task
from launch.tasks.label_inputs import describe_label_inputs
from partition.files.location import Location
from partition.store.manifest import Manifest
from sampling.neighbors.draws import ALL
from sampling.neighbors.needs import Needs
from sampling.samplers import SAMPLERS
from unified import Model, ModelConfig

MAX_FILE_BYTES = 2**31 - 1
"""An ONNX file is one Protocol Buffers message, which can be no larger."""


@dataclass(frozen=True)
class LearnedTable:
    """The learnable embeddings of one node type."""

    ids: pa.Array
    """The user's ids, as int64 or as text."""
    rows: Tensor
    """[1 + ids, width]. Row 0 has the zeros of an unknown id, and row i + 1 is that of `ids[i]`."""


@dataclass(frozen=True)
class SavedModel:
    """All that an export is made from."""

    name: str
    """The architecture, as messages call it."""
    manifest: Manifest
    task: Task
    target: Target
    model: Model
    head: Head
    table_scalers: nn.ModuleDict
    needs: Needs
    learned: dict[str, LearnedTable]
    unread_relations: set[int]
    """Those that carried no messages in training, since they would give labels away."""


def load_saved_model(run: SavedRun, store: str, temporal: bool | None) -> SavedModel:
    """Builds the run's model and head. `temporal` overrides the run's `sampler.temporal`."""
    meta = run.checkpoint.meta
    if module_name := meta.settings["model"].get("module"):
        raise ConfigError(f"the run trained your own module, {module_name}, and only a unified.Model can be exported")
    _refuse_time(meta, temporal)
    manifest = Manifest.read(Location.of(store))
    if manifest.fingerprint != meta.store:
        raise ConfigError(f"the store at {store} is not the one that this run was trained on; pass that one as `store`")

    task = restore_task(meta.settings["task"])
    learnable = meta.settings.get("learnable", {})
    learnable_width = learnable.get("width", 0)
    with_features = learnable.get("with_features", False)
    config = ModelConfig.model_validate({key: value for key, value in meta.settings["model"].items() if key != "name"})
    labels = describe_label_inputs(config, task, meta.target, manifest)
    num_outputs = task.readout_width(meta.target)
    model = build_model(config, manifest, num_outputs, learnable_width, None, with_features, labels)
    head = task.build_head(meta.target, num_outputs or model.width)
    for group, part in (("model", model), ("head", head)):
        part.load_state_dict(run.checkpoint.groups.get(group, {}))

    traits = ModelTraits.of_model(model, manifest, torch.device("cpu"))
    _refuse_unread_hops(run, traits, task, manifest)
    tasks = [task, *(restore_task(other.settings["task"]) for other in meta.other_tasks.values())]
    learned_types = list_learnable_types(manifest, learnable_width, with_features)
    return SavedModel(
        name=meta.settings["model"].get("name") or "this model",
        manifest=manifest,
        task=task,
        target=meta.target,
        model=model,
        head=head,
        table_scalers=restore_table_scalers(run.checkpoint.groups.get("scalers", {})),
        needs=traits.needs,
        learned=_read_learned_tables(run, manifest, learned_types, learnable_width),
        unread_relations={index for each in tasks for index in each.find_unread_relations(manifest, False)},
    )


def _refuse_time(meta: Meta, temporal: bool | None) -> None:
    sampler = meta.settings["sampler"]
    if meta.time_inputs is not None or sampler.get("recent"):
        raise ConfigError(
            "this run cannot be exported: its model reads ages, earlier labels or the most recent edges as of each "
            "example's time, and a file takes one graph without times; train with sampler.temporal=false if time "
            "does not matter"
        )
    if sampler.get("temporal") and temporal is not False:
        raise ConfigError(
            "this run was trained to see only each example's past, and a file reads every edge that it is given; "
            "export it with sampler.temporal=false if you will give it no later edges"
        )


def _refuse_unread_hops(run: SavedRun, traits: ModelTraits, task: Task, manifest: Manifest) -> None:
    name = run.checkpoint.meta.settings["sampler"]["name"]
    sampler = SAMPLERS[name](SAMPLERS.narrow(run.config.sampler, name), traits.demands(task), manifest)
    counts = [fanout if isinstance(fanout, int) else max(fanout) for fanout in sampler.exact_fanouts()]
    if any(count != ALL for count in counts):
        raise ConfigError(
            "this run cannot be exported: a fanout of 0 kept some edges from one of its layers, and a file gives "
            "every layer the same graph; train with no 0 in sampler.fanouts and sampler.relation_fanouts"
        )


def _read_learned_tables(run: SavedRun, manifest: Manifest, ntypes: list[str], width: int) -> dict[str, LearnedTable]:
    size = 4 * width * sum(manifest.node_type(ntype).count for ntype in ntypes)
    if size > MAX_FILE_BYTES:
        raise ConfigError(
            f"this run cannot be exported: its learnable embeddings take {size / 2**30:.1f} GiB, and an ONNX file "
            "holds 2; train with a smaller learnable.width"
        )
    tables = {}
    for ntype in ntypes:
        ids, rows = read_embeddings(run.folder, run.checkpoint.meta.learnable["model"][ntype])
        id_type = pa.int64() if pa.types.is_integer(ids.type) else pa.large_string()
        tables[ntype] = LearnedTable(ids.cast(id_type), nn.functional.pad(rows, (0, 0, 1, 0)))
    return tables
