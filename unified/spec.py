"""A layer as data: one filling for each of the seven slots."""

from typing import Any, Self

from pydantic import BaseModel, ValidationInfo, field_validator, model_validator

from unified.errors import LayerError
from unified.slots.registry import FILLINGS, Choice, resolve
from unified.upgrade import REPLACED

_PER_GROUP = ("channels", "propagation", "message")


class LayerSpec(BaseModel, extra="forbid", frozen=True, validate_default=True):
    """A filling for each slot: its name, or a mapping of `name` and options. Only `propagation` has no default.

    K may be a union of groups of channels. `channels`, `propagation` and `message` are then lists with an entry
    for each group; a single entry serves every group.
    """

    domain: Choice = {"name": "nodes"}
    channels: list[Choice] = [{"name": "one"}]
    propagation: list[Choice]
    message: list[Choice] = [{"name": "linear"}]
    mix: Choice = {"name": "sum"}
    ego: Choice = {"name": "none"}
    update: Choice = {"name": "activation"}

    @classmethod
    def of(cls, **slots: Any) -> Self:
        """Checks the slots and spells out their options, as in `LayerSpec.of(propagation="mean", ego="linear")`."""
        return cls.model_validate(slots)

    @field_validator("*", mode="before")
    @classmethod
    def _resolve(cls, given: Any, info: ValidationInfo) -> Choice | list[Choice]:
        slot = str(info.field_name)
        name = str(given.get("name") if isinstance(given, dict) else given)
        if (slot, name) in REPLACED and name not in FILLINGS[slot]:
            raise LayerError(f"the {slot} `{name}` has been split up; {REPLACED[slot, name]}")
        if slot not in _PER_GROUP:
            return resolve(slot, given)
        return [resolve(slot, entry) for entry in (given if isinstance(given, list) and given else [given])]

    @model_validator(mode="after")
    def _groups_agree(self) -> Self:
        lengths = {slot: len(getattr(self, slot)) for slot in _PER_GROUP}
        if len(set(lengths.values()) - {1}) > 1:
            raise LayerError(f"these slots list different numbers of groups: {lengths}")
        return self

    def by_group(self) -> list[dict[str, Choice]]:
        """Returns all seven fillings for each group of channels."""
        count = max(len(getattr(self, slot)) for slot in _PER_GROUP)
        listed = {slot: given if isinstance(given, list) else [given] for slot, given in self}
        return [{slot: entries[group % len(entries)] for slot, entries in listed.items()} for group in range(count)]
