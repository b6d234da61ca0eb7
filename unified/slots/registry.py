"""Classes by name: the fillings of each slot, and the smaller parts that some fillings are made of.

A registered class's keyword-only arguments are its options, which YAML can set and which are checked against their
types. A filling's one positional argument is the layer's `Shape`.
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
COMMON_OPTIONS: dict[str, dict[str, Any]] = {}
"""For some slots, the options that every filling there has, each with its type and default."""

Choice = dict[str, Any]
"""A registered class's `name`, and its options."""
Rate = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1, le=65_536)]
Length = Annotated[float, Field(gt=0)]

_Class = TypeVar("_Class", bound=type)
_BASES: dict[str, type] = {}


def base_of(slot: str, **common_options: Any) -> Callable[[_Class], _Class]:
    """A class decorator for a slot's base class. The `common_options` go to each filling's `configure`."""

    def register(cls: _Class) -> _Class:
        _BASES[slot] = cls
        COMMON_OPTIONS[slot] = common_options
        return cls

    return register


def base_class(slot: str) -> type:
    return _BASES[slot]


def filling(slot: str, name: str) -> Callable[[_Class], _Class]:
    """A class decorator that makes `name` usable in this slot.

    Args:
        slot: One of `domain`, `channels`, `propagation`, `message`, `mix`, `ego` and `update`.
        name: What a config calls the filling.
    """

    def register(cls: _Class) -> _Class:
        if slot not in SLOTS:
            raise LayerError(f"{slot!r} is not a slot; choose from {', '.join(SLOTS)}")
        _add(FILLINGS[slot], name, cls, _BASES[slot], f"a filling of {slot}")
        return cls

    return register


def resolve(slot: str, given: Any) -> Choice:
    """Checks a filling's name, or a mapping of its name and options, and spells out every option."""
    name, options = _look_up(FILLINGS[slot], "none" if given is None else given, f"a filling of {slot}")
    return {"name": name, **_checked(name, options_of(slot, FILLINGS[slot][name]), options).model_dump()}


def build(slot: str, choice: Choice, shape: Shape) -> Any:
    """Builds the filling that a resolved choice names."""
    options = dict(choice)
    common = {name: options.pop(name) for name in COMMON_OPTIONS[slot]}
    built: Any = FILLINGS[slot][options.pop("name")](shape, **options)
    if common:
        built.configure(shape, **common)
    return built


@cache
def options_of(slot: str | None, cls: Any) -> type[BaseModel]:
    """Returns the pydantic model of a registered class's options, with those that are common to its slot."""
    options: dict[str, Any] = {}
    for name, argument in inspect.signature(cls, eval_str=True).parameters.items():
        if argument.kind is argument.KEYWORD_ONLY or (slot is None and argument.default is not argument.empty):
            annotation = Any if argument.annotation is argument.empty else argument.annotation
            options[name] = (annotation, ... if argument.default is argument.empty else argument.default)
    common = {} if slot is None else COMMON_OPTIONS[slot]
    return create_model(cls.__name__, __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **options, **common)


class Registry:
    """The subclasses of `base` by name, for a part that is no slot, such as a polynomial basis."""

    def __init__(self, what: str, base: type) -> None:
        """`what` names one of them in messages, as in "a polynomial basis"."""
        self.what = what
        self.base = base
        self.classes: dict[str, Any] = {}

    def register(self, name: str) -> Callable[[_Class], _Class]:
        """A class decorator that makes `name` usable in a config."""

        def register(cls: _Class) -> _Class:
            _add(self.classes, name, cls, self.base, self.what)
            return cls

        return register

    def resolve(self, given: Any) -> Choice | None:
        """Checks a name, or a mapping of a name and options, and spells out every option. None stays None."""
        if given is None:
            return None
        name, options = _look_up(self.classes, given, self.what)
        return {"name": name, **_checked(name, options_of(None, self.classes[name]), options).model_dump()}

    def check(self, given: Any) -> str | Choice:
        """As `resolve`, but adds no defaults, so that `build` can take some options from the filling."""
        name, options = _look_up(self.classes, given, self.what)
        checked = _checked(name, options_of(None, self.classes[name]), options)
        return {"name": name, **checked.model_dump(exclude_unset=True)} if options else name

    def build(self, choice: str | Choice, *arguments: Any, **shared: Any) -> Any:
        """Builds the chosen class. It is given those of the `shared` options that it takes and `choice` leaves out."""
        name, options = _look_up(self.classes, choice, self.what)
        taken = options_of(None, self.classes[name]).model_fields
        return self.classes[name](*arguments, **{key: shared[key] for key in shared if key in taken} | options)


def _add(classes: dict[str, Any], name: str, cls: type, base: type, what: str) -> None:
    if not issubclass(cls, base):
        raise LayerError(f"{what} is a subclass of unified.{base.__name__}")
    if issubclass(cls, Filling) and hasattr(cls, "only_with"):
        raise LayerError(f"{name} has `only_with`; name in `requires` what the other slots' fillings must offer")
    taken = classes.get(name, cls)
    if taken.__module__ != cls.__module__:
        raise LayerError(f"{taken.__module__} has already registered {name!r} as {what}")
    classes[name] = cls


def _look_up(classes: dict[str, Any], given: Any, what: str) -> tuple[str, dict[str, Any]]:
    """Returns the name, which is known, and the options."""
    options = dict(given) if isinstance(given, dict) else {"name": given}
    name = options.pop("name", None)
    if not isinstance(name, str) or name not in classes:
        raise LayerError(f"{name!r} is not {what}; choose from {', '.join(classes)}, or name its module in `plugins`")
    return name, options


def _checked(name: str, schema: type[BaseModel], options: dict[str, Any]) -> BaseModel:
    try:
        return schema.model_validate(options)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "extra_forbidden":
            known = ", ".join(schema.model_fields) or "none"
            raise LayerError(f"{name} has no option {first['loc'][0]!r}; its options: {known}") from None
        reason = first["msg"].removeprefix("Value error, ")
        raise LayerError(f"option {first['loc'][0]!r} of {name}: {reason}") from None
