"""Resolves `${a.b}` and `${oc.env:NAME}` with OmegaConf.

OmegaConf has no limit on how far a value expands, and reads `???` and an unquoted default in ways of its own. So a
config is checked and prepared here first. Only those two forms are taken, which lets the check see every reference.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException

from launch.config.yaml_text import MAX_EXPANDED_SIZE, VALUE_SIZE
from launch.errors import ConfigError

KeyPath = tuple[str, ...]

_OPENING = re.compile(r"(\\*)\$\{")
_REFERENCE = re.compile(r"\$\{\s*(?P<key>[\w-]+(?:\.[\w-]+|\[[\w-]+\])*)\s*\}")
_ENVIRONMENT = re.compile(
    r"\$\{\s*oc\.env:\s*(?P<name>\w+)\s*(?:,\s*(?P<default>(?:[^${}]|\$\{[\w.-]+\})*?)\s*)?\}",
)
_MISSING_MARK = re.compile(r"\\*\?\?\?\Z")
_LITERAL_HINT = r"write \${ for a literal ${"


def map_text(value: Any, change: Callable[[KeyPath, str], Any], path: KeyPath = ()) -> Any:
    """Returns a copy of nested mappings and lists, with `change(path, text)` in place of each text."""
    if isinstance(value, dict):
        return {key: map_text(child, change, (*path, str(key))) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(child, change, (*path, str(index))) for index, child in enumerate(value)]
    return change(path, value) if isinstance(value, str) else value


def escape_interpolations(value: Any) -> Any:
    """Returns settings that resolve to exactly these, whatever `${` their text holds."""
    return map_text(value, lambda _, text: _OPENING.sub(r"\1\1\\${", text))


def replace_variables(text: str, change: Callable[[str], str | None]) -> str:
    """Puts `change(NAME)` in place of each `${oc.env:NAME}` for which that is not None."""
    for start in reversed(list(_interpolation_starts(text))):
        variable = _ENVIRONMENT.match(text, start)
        if variable and (replacement := change(variable["name"])) is not None:
            text = text[:start] + replacement + text[variable.end() :]
    return text


def _interpolation_starts(text: str) -> Iterator[int]:
    """Yields the position of each `${` that no backslash escapes."""
    return (opening.end(1) for opening in _OPENING.finditer(text) if len(opening[1]) % 2 == 0)


def _protect_text(_: KeyPath, text: str) -> str:
    """Keeps OmegaConf from reading `???` as a missing value, and a variable's default `1.10` as the number 1.1."""
    if _MISSING_MARK.match(text):
        return "\\" + text
    for start in reversed(list(_interpolation_starts(text))):
        variable = _ENVIRONMENT.match(text, start)
        if variable and re.fullmatch(r"(?!null\Z)[^'\"\\$]*", default := variable["default"] or "null"):
            text = f"{text[: variable.start('default')]}'{default}'{text[variable.end('default') :]}"
    return text


def to_omegaconf(settings: dict[str, Any]) -> DictConfig:
    """Objects from Python, such as a `LayerSpec`, pass through as they are."""
    try:
        return OmegaConf.create(map_text(settings, _protect_text), flags={"allow_objects": True})
    except OmegaConfBaseException as error:
        raise _explain(error) from None


def from_omegaconf(config: Any) -> dict[str, Any]:
    """The inverse of `to_omegaconf`. Nothing is resolved."""
    return map_text(OmegaConf.to_container(config, resolve=False), lambda _, text: str(text))


def resolve_interpolations(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings with every interpolation replaced by its value."""
    check_interpolations(settings)
    config = to_omegaconf(settings)
    try:
        resolved = OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:
        raise _explain(error) from None
    return map_text(resolved, lambda _, text: str(text))


def _explain(error: OmegaConfBaseException) -> ConfigError:
    cause = str(error).splitlines()[0]
    if unset := re.search(r"Environment variable '(\w+)' not found", cause):
        cause = f"the environment variable {unset[1]} is not set; set it, or write ${{oc.env:{unset[1]},DEFAULT}}"
    elif isinstance(error, InterpolationKeyError) and (unset := re.search(r"key '(.*?)' not found", cause)):
        name = unset[1]
        way_on = f"write ${{oc.env:{name}}} for an environment variable" if name.isupper() else "set it"
        cause = f"no file or argument sets {name!r}; {way_on}, or {_LITERAL_HINT}"
    return ConfigError(f"{error.full_key}: {cause}")


def check_interpolations(settings: dict[str, Any]) -> None:
    """Refuses interpolations that are malformed, go round in a circle or expand too far, without expanding any."""
    sizes: dict[KeyPath, int] = {}
    visiting: list[KeyPath] = []

    def measure(path: KeyPath, value: Any) -> int:
        if path in sizes:
            return sizes[path]
        if path in visiting:
            circle = " -> ".join(".".join(step) for step in [*visiting[visiting.index(path) :], path])
            raise ConfigError(f"these keys refer to each other in a circle: {circle}")
        visiting.append(path)
        size = VALUE_SIZE + sum(measure((*path, name), child) for name, child in _children(value).items())
        if isinstance(value, str):
            size += len(value) + sum(measure(*_look_up(settings, key)) for key in _referenced_keys(path, value))
        if size > MAX_EXPANDED_SIZE:
            raise ConfigError(f"{'.'.join(path) or 'the config'} is too large once its interpolations are expanded")
        sizes[visiting.pop()] = size
        return size

    measure((), settings)


def _children(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {str(key): child for key, child in value.items()}
    return {str(index): child for index, child in enumerate(value)} if isinstance(value, list | tuple) else {}


def _referenced_keys(path: KeyPath, text: str) -> Iterator[str]:
    for start in _interpolation_starts(text):
        if reference := _REFERENCE.match(text, start):
            yield reference["key"]
        elif not _ENVIRONMENT.match(text, start):
            raise ConfigError(f"{'.'.join(path)}: an interpolation is ${{a.b}} or ${{oc.env:NAME}}; {_LITERAL_HINT}")


def _look_up(settings: dict[str, Any], key: str) -> tuple[KeyPath, Any]:
    """Follows a dotted key as far as it leads. Where it stops at an interpolation, that holds the rest."""
    path: KeyPath = ()
    value: Any = settings
    for name in re.findall(r"[\w-]+", key):
        if not isinstance(value, dict | list | tuple):
            break
        if not isinstance(value, dict) and re.fullmatch(r"-?\d+", name) and value:
            name = str(int(name) % len(value))
        path = (*path, name)
        value = _children(value).get(name)
    return path, value
