"""Fillings by slot and name.

A filling is a class. Its one positional argument is the layer's `Shape`. Its keyword-only arguments are its
options, which YAML can set and which are checked against their types.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from unified.errors import LayerError
from unified.slots.filling import Filling, Shape

SLOTS = ("domain", "channels", "propagation", "message", "mix", "ego", "update")
FILLINGS: dict[str, dict[str, Any]] = {slot: {} for slot in SLOTS}

Choice = dict[str, Any]
"""A filling's `name`, and its options."""
Rate = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1, le=65_536)]
Length = Annotated[float, Field(gt=0)]

_Class = TypeVar("_Class", bound=type[Filling])
_BASES: dict[str, type] = {}
_COMMON: dict[str, dict[str, Any]] = {"propagation": {"share": (float | None, None), "learn_share": (bool, False)}}
"""Options that every filling of a slot has. They go to its `configure`."""


def base_of(slot: str) -> Callable[[_Class], _Class]:
    def register(cls: _Class) -> _Class:
        _BASES[slot] = cls
        return cls

    return register


def filling(slot: str, name: str) -> Callable[[_Class], _Class]:
    """A class decorator that makes `name` usable in this slot."""

    def register(cls: _Class) -> _Class:
        if slot not in SLOTS:
            raise LayerError(f"{slot!r} is not a slot; choose from {', '.join(SLOTS)}")
        if not issubclass(cls, _BASES[slot]):
            raise LayerError(f"a filling of {slot} is a subclass of unified.{_BASES[slot].__name__}")
        if (taken := FILLINGS[slot].get(name, cls)).__module__ != cls.__module__:
            raise LayerError(f"{taken.__module__} has already registered {name!r} for {slot}")
        FILLINGS[slot][name] = cls
        return cls

    return register


def resolve(slot: str, given: Any) -> Choice:
    """Checks a name, or a mapping with a name and options, and spells out every option."""
    options = dict(given) if isinstance(given, dict) else {"name": "none" if given is None else given}
    name = options.pop("name", None)
    if not isinstance(name, str) or name not in FILLINGS[slot]:
        known = ", ".join(FILLINGS[slot])
        raise LayerError(f"{name!r} is not a filling of {slot}; choose from {known}, or name its module in `plugins`")
    schema = options_of(slot, FILLINGS[slot][name])
    try:
        return {"name": name, **schema.model_validate(options).model_dump()}
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "extra_forbidden":
            known = ", ".join(schema.model_fields) or "none"
            raise LayerError(f"{name} has no option {first['loc'][0]!r}; its options: {known}") from None
        raise LayerError(f"option {first['loc'][0]!r} of {name}: {first['msg']}") from None


def build(slot: str, choice: Choice, shape: Shape) -> Any:
    options = dict(choice)
    common = {name: options.pop(name) for name in _COMMON.get(slot, {})}
    built: Any = FILLINGS[slot][options.pop("name")](shape, **options)
    if common:
        built.configure(shape, **common)
    return built


@cache
def options_of(slot: str, cls: Any) -> type[BaseModel]:
    options: dict[str, Any] = {
        name: (Any if p.annotation is p.empty else p.annotation, ... if p.default is p.empty else p.default)
        for name, p in inspect.signature(cls, eval_str=True).parameters.items()
        if p.kind is p.KEYWORD_ONLY
    }
    config = ConfigDict(extra="forbid", allow_inf_nan=False)
    return create_model(cls.__name__, __config__=config, **options, **_COMMON.get(slot, {}))
