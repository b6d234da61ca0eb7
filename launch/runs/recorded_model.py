"""A run keeps the model that it was trained with, even once the catalogue gives its name other slots or defaults."""

from typing import Any

from unified import ZOO, ModelConfig


def names_recorded_model(config: ModelConfig, recorded: dict[str, Any]) -> bool:
    """Tells whether a config names the run's architecture, and changes no slot to one that the run does not have."""
    if config.name not in ZOO or recorded.get("name") != config.name:
        return False
    changed_slots = _find_changed_slots(config)
    run_layers = [stack.layer.model_dump() for stack in ModelConfig.from_record(recorded).all_stacks() if stack.layer]
    return changed_slots is not None and any(layer | changed_slots == layer for layer in run_layers)


def keep_recorded_model(config: ModelConfig, recorded: dict[str, Any]) -> ModelConfig:
    """Returns the run's model with the keys that the user has set, or `config` if that is another model."""
    if not names_recorded_model(config, recorded):
        return config
    given = config.model_dump(exclude_unset=True, exclude={"layer", "stages"})
    # A graph task has chosen the pooling and the data the scaling, wherever the user left them to be chosen.
    left_open = {key for key, unset in (("pooling", "none"), ("scaling", None)) if given.get(key) == unset}
    return ModelConfig.from_record(recorded | {key: given[key] for key in given.keys() - left_open})


def _find_changed_slots(config: ModelConfig) -> dict[str, Any] | None:
    """Returns the slots in which a config differs from its entry, or None if it differs in more than one stack."""
    entry = ZOO[str(config.name)]
    named_stacks = ModelConfig(name=entry.name).all_stacks()
    stacks = config.all_stacks()
    if len(stacks) != len(named_stacks):
        return None
    changed = [
        (own.layer, named.layer) for own, named in zip(stacks, named_stacks, strict=True) if own.layer != named.layer
    ]
    if not changed:
        return {}
    own, named = changed[0]
    if len(changed) > 1 or own is None:
        return None
    return {slot: filling for slot, filling in own if filling != getattr(named, slot)}
