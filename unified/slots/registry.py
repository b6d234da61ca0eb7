"""Fillings by slot and name.

A filling is a class. Its positional arguments come from the layer, and are the same for every filling of a
slot. Its keyword-only arguments are its options, which YAML can set and which are checked against their types.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from torch import nn

from unified.errors import LayerError

SLOTS = ("domain", "channels", "propagation", "message", "mix", "ego", "update")
FILLINGS: dict[str, dict[str, type]] = {slot: {} for slot in SLOTS}

Choice = dict[str, Any]
"""A filling's `name`, and its options."""
Rate = Annotated[float, Field(ge=0, lt=1)]
_Class = TypeVar("_Class", bound=type)


def filling(slot: str, name: str) -> Callable[[_Class], _Class]:
    def register(cls: _Class) -> _Class:
        FILLINGS[slot][name] = cls
        return cls

    return register


def resolve(slot: str, given: Any) -> Choice:
    """Checks a name, or a mapping with a name and options, and spells out every option."""
    options = dict(given) if isinstance(given, dict) else {"name": "none" if given is None else given}
    name = options.pop("name", None)
    if not isinstance(name, str) or name not in FILLINGS[slot]:
        raise LayerError(f"{name!r} is not a filling of {slot}; choose from {', '.join(FILLINGS[slot])}")
    schema = _options(FILLINGS[slot][name])
    try:
        return {"name": name, **schema.model_validate(options).model_dump()}
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "extra_forbidden":
            known = ", ".join(schema.model_fields) or "none"
            raise LayerError(f"{name} has no option {first['loc'][0]!r}; its options: {known}") from None
        raise LayerError(f"option {first['loc'][0]!r} of {name}: {first['msg']}") from None


def build(slot: str, choice: Choice, *context: Any) -> Any:
    options = dict(choice)
    return FILLINGS[slot][options.pop("name")](*context, **options)


@cache
def _options(cls: type) -> type[BaseModel]:
    options: dict[str, Any] = {
        name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
        for name, parameter in inspect.signature(cls, eval_str=True).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    return create_model(cls.__name__, __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **options)


def glorot(in_width: int, out_width: int, bias: bool = False) -> nn.Linear:
    linear = nn.Linear(in_width, out_width, bias)
    nn.init.xavier_uniform_(linear.weight)
    if bias:
        nn.init.zeros_(linear.bias)
    return linear
