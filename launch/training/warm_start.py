"""`train.init`: starts a run from another's best weights, scalings and learnable embeddings."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from launch.errors import ConfigError
from launch.models.build import get_node_features, input_widths
from launch.models.layouts import build_node_layouts
from launch.runs.checkpoint import Checkpoint, Meta
from launch.training.trainer import Learner
from launch.training.transfer import Axis, transfer_weights
from unified import Model

log = logging.getLogger(__name__)

_PROBE = "\0"  # No table has this name.
_ENDING = ("readout.", "pool.")
_LABEL_EMBEDDING = "label_embedding.weight"
_CALIBRATION = "objective.calibration."


def match_weights(trainer: Learner, checkpoint: Checkpoint, source: str) -> dict[str, dict[str, Tensor]]:
    """Returns the checkpoint's weights as the trainer's model, head and scalers take them."""
    meta, groups = checkpoint.meta, checkpoint.groups
    _check_features(trainer, meta, source)
    weights = groups.get("model", {})
    head = _match_head(trainer, checkpoint)
    if head is None:
        log.info(f"{source} had other targets, so the readout and the decoder start afresh")
        head = trainer.network.head.state_dict()
        weights = {name: values for name, values in weights.items() if not name.startswith(_ENDING)}
        weights |= {name: values for name, values in trainer.model.state_dict().items() if name.startswith(_ENDING)}
    weights = _match_label_embedding(trainer, weights, meta)
    if isinstance(trainer.model, Model) and trainer.model.domain.typed:
        weights = _match_schema(trainer, trainer.model, weights, meta)
    fitted = trainer.table_scalers.state_dict()
    scalers = {name: groups.get("scalers", {}).get(name, values) for name, values in fitted.items()}
    return {"model": weights, "head": head, "scalers": scalers}


def _match_label_embedding(trainer: Learner, weights: dict[str, Tensor], meta: Meta) -> dict[str, Tensor]:
    """The embedding of labels is kept only if both runs have one, of the same classes."""
    fresh = {name: values for name, values in trainer.model.state_dict().items() if name == _LABEL_EMBEDDING}
    if fresh and meta.target.classes == trainer.data.target.classes:
        return fresh | weights
    return {name: values for name, values in weights.items() if name != _LABEL_EMBEDDING} | fresh


def _check_features(trainer: Learner, meta: Meta, source: str) -> None:
    ours = get_node_features(trainer.graph.manifest)
    is_plain = len(ours) == len(meta.features) == 1  # A lone type matches whatever its name.
    theirs = dict(zip(ours, meta.features.values(), strict=True)) if is_plain else meta.features
    if not ours.keys() & theirs.keys():
        raise ConfigError(
            f"train.init: the features of {next(iter(ours))!r} are not those that {source} had: "
            f"its node types were {', '.join(theirs):.200}"
        )
    for ntype in ours.keys() & theirs.keys():
        now, before = ours[ntype], theirs[ntype]
        difference = now.difference(before) if now and before else "one has none" * (now != before)
        if difference:
            raise ConfigError(f"train.init: the features of {ntype!r} are not those that {source} had: {difference}")


def _match_schema(trainer: Learner, model: Model, weights: dict[str, Tensor], meta: Meta) -> dict[str, Tensor]:
    """Old relations and types keep their weights, wherever they now are in the order, and new ones start afresh."""
    schema = model.schema
    relations = ["__".join(key) for key in schema.relations]
    if relations == list(meta.relations) and list(schema.node_types) == list(meta.features):
        return weights
    if new := [name for name in relations if name not in meta.relations]:
        log.info(f"These relations are new, and start afresh: {', '.join(new):.500}")
    widths = input_widths(
        trainer.graph.manifest, trainer.config.learnable_width, trainer.config.learnable.with_features
    )
    layouts = build_node_layouts(trainer.graph.manifest)
    first_type = schema.node_types[0]
    more_relations = replace(schema, relations=(*schema.relations, (first_type, _PROBE, first_type)))
    more_types = replace(schema, node_types=(*schema.node_types, _PROBE))
    with torch.device("meta"), torch.random.fork_rng([]):
        axes = [
            Axis(list(meta.relations), relations, Model(model.config, widths, None, more_relations, layouts)),
            Axis(
                list(meta.features),
                schema.node_types,
                Model(model.config, widths | {_PROBE: 1}, None, more_types, layouts),
            ),
        ]
    return transfer_weights(weights, model, axes)


def _match_head(trainer: Learner, checkpoint: Checkpoint) -> dict[str, Tensor] | None:
    """Returns None if the targets differ by more than which relations they are of."""
    meta, task, target = checkpoint.meta, trainer.task, trainer.data.target
    recorded, settings = meta.settings["task"], task.config.model_dump()
    if any(recorded.get(key) != settings.get(key) for key in ("name", "decoder", "method")):
        return None
    if meta.target.model_copy(update={"relations": target.relations, "loops": target.loops}) != target:
        return None
    # A calibration is fitted to one run's final weights, so this run starts with its own.
    weights = {name: values for name, values in checkpoint.groups.get("head", {}).items() if _CALIBRATION not in name}
    weights |= {name: values for name, values in trainer.network.head.state_dict().items() if _CALIBRATION in name}
    if task.level != "edge" or len(meta.relations) == len(trainer.graph.manifest.relations) == 1:
        return weights
    manifest = trainer.graph.manifest
    now = ["__".join(manifest.relations[index].key) for _, index in task.tables(manifest)]
    before = _list_old_targets(meta)
    if len(before) != meta.target.relations:
        return None
    with torch.device("meta"), torch.random.fork_rng([]):
        grown = task.build_head(target.model_copy(update={"relations": target.relations + 1}), trainer.width)
    return transfer_weights(weights, trainer.network.head, [Axis(before, now, grown)])


def _list_old_targets(meta: Meta) -> list[str]:
    """Returns the checkpoint's target relations in the order of its head's weights, as `EdgeTask.tables` gives it."""
    named = meta.settings["task"]["relations"]
    targets = []
    for index, joined in enumerate(meta.relations):
        src_type = max((ntype for ntype in meta.features if joined.startswith(f"{ntype}__")), key=len)
        dst_type = max((ntype for ntype in meta.features if joined.endswith(f"__{ntype}")), key=len)
        if joined in named or joined[len(src_type) + 2 : -len(dst_type) - 2] in named:
            targets.append((src_type, dst_type, index, joined))
    return [joined for *_, joined in sorted(targets)]
