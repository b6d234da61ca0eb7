"""Reads `config=FILE` and `key=value` arguments into nested mappings, leaving text as it was typed.

YAML's own guesses are switched off, since they would make `010` 8 and `no` false. Only null and plain
integers, which turn back into the same text, are recognised here; each key's type converts the rest.
"""

import re
from typing import Any, ClassVar

import yaml
from pydantic import ByteSize

from launch.errors import ConfigError
from partition.location import Location

MAX_BYTES = 1 << 20
_NULL = re.compile(r"(null|Null|NULL|~|)\Z")
_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,30})\Z")


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict] = {  # type: ignore[misc]
        None: [
            ("tag:yaml.org,2002:null", _NULL),
            ("tag:yaml.org,2002:int", _INTEGER),
            ("tag:yaml.org,2002:merge", re.compile(r"<<\Z")),
        ]
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
                if key.value != "<<":
                    key.tag = "tag:yaml.org,2002:str"  # A table may be named 1, here as in an override.
        return node


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{source}{line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{source} is not YAML in UTF-8: {str(error).splitlines()[0]}") from None


def read_file(file: Location) -> dict[str, Any]:
    if not file.fs.isfile(file.path):
        raise ConfigError(f"there is no config file at {file}")
    if file.size() > MAX_BYTES:
        raise ConfigError(f"{file} is over {MAX_BYTES:,} bytes, too large for a config")
    settings = _parse(file.read(), str(file)) or {}
    if not isinstance(settings, dict):
        raise ConfigError(f"{file} is not a config: it should hold `key: value` lines")
    if settings.get("verify") == "false":  # Every run of the first release saved this, when it meant nothing to a job.
        del settings["verify"]
    # A section whose lines are all commented out reads as null.
    return {key: value for key, value in settings.items() if value is not None}


def _value(key: str, text: str) -> Any:
    if text.startswith(("[", "{", '"', "'")):
        return _parse(text, key)
    return int(text) if _INTEGER.match(text) else None if text and _NULL.match(text) else text


def merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


def read_arguments(arguments: list[str]) -> dict[str, Any]:
    """The files in order, then the overrides in order."""
    settings: dict[str, Any] = {}
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not all(key.split(".")):
            raise ConfigError(f"arguments are key=value, as in config=run.yaml train.lr=0.01; {argument!r} is not")
        if key == "config":
            settings = merged(settings, read_file(Location.of(text)))
            continue
        value = _value(key, text)
        for name in reversed(key.split(".")):
            value = {name: value}
        overrides = merged(overrides, value)
    return merged(settings, overrides)


def typed(value: Any) -> str:
    """As YAML on one line."""
    if isinstance(value, ByteSize):
        units = {"GB": 10**9, "MB": 10**6, "": 1}
        return next(f"{value // size}{unit}" for unit, size in units.items() if value % size == 0)
    return yaml.safe_dump([value], default_flow_style=True, width=2**31, sort_keys=False, allow_unicode=True)[1:-2]
