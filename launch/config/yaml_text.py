"""Reads and writes the YAML of a config, leaving text as it was typed.

YAML's own guesses are switched off, since they would make `010` 8 and `no` false. Only null and plain integers, which
turn back into the same text, are recognised here. Each key's type converts the rest.
"""

import re
from typing import Any, ClassVar

import yaml

from launch.errors import ConfigError

MAX_EXPANDED_SIZE = 1 << 21
"""The most that aliases or interpolations may expand a config to, in characters plus `VALUE_SIZE` for each value."""
VALUE_SIZE = 16

_NULL = re.compile(r"(null|Null|NULL|~|)\Z")
_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,30})\Z")
_RESOLVERS = {
    None: [
        ("tag:yaml.org,2002:null", _NULL),
        ("tag:yaml.org,2002:int", _INTEGER),
        ("tag:yaml.org,2002:merge", re.compile(r"<<\Z")),
    ]
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict] = _RESOLVERS  # type: ignore[misc]

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
                if key.value != "<<":
                    key.tag = "tag:yaml.org,2002:str"  # A table may be named 1, here as in an override.
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        _measure_with_aliases(node, {})
        return super().construct_document(node)


class _Dumper(yaml.SafeDumper):
    yaml_implicit_resolvers: ClassVar[dict] = _RESOLVERS  # type: ignore[misc]


def _measure_with_aliases(node: yaml.Node, sizes: dict[yaml.Node, int | None]) -> int:
    """Returns a node's size with its aliases expanded, without expanding them. None in `sizes` marks its ancestors."""
    if node in sizes:
        if (known := sizes[node]) is None:
            raise yaml.MarkedYAMLError(problem="this anchor contains an alias of itself", problem_mark=node.start_mark)
        return known
    sizes[node] = None
    size = VALUE_SIZE
    if isinstance(node, yaml.ScalarNode):
        size += len(node.value)
    elif isinstance(node, yaml.MappingNode):
        size += sum(_measure_with_aliases(child, sizes) for pair in node.value for child in pair)
    else:
        size += sum(_measure_with_aliases(child, sizes) for child in node.value)
    if size > MAX_EXPANDED_SIZE:
        problem = "with its aliases expanded, this value is too large for a config"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    sizes[node] = size
    return size


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Parses one YAML document. `source` names the file or the key in messages."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark else ""
        raise ConfigError(f"{source}{line}: {error.problem}{_suggest_fix(mark)}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{source} is not YAML in UTF-8: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise ConfigError(f"{source} is nested too deeply for a config") from None


def _suggest_fix(mark: yaml.Mark | None) -> str:
    """Names the causes that are hard to see in a line."""
    if mark is None or not mark.buffer:
        return ""
    if mark.buffer[mark.pointer - 1 : mark.pointer + 1] == "${":
        return "; inside [...] or {...}, put an interpolation in quotes, as in '${a.b}'"
    if mark.buffer[mark.pointer : mark.pointer + 1] == "\t":
        return "; indent with spaces, not tabs"
    if "\N{NO-BREAK SPACE}" in mark.buffer:
        return "; it holds a no-break space, which YAML does not take for a space"
    return ""


def parse_argument(key: str, text: str) -> Any:
    """Parses the value of `key=value`. Only lists, mappings and quoted text are YAML, so `a: b #c` is plain text."""
    if text.startswith(("[", "{", '"', "'")):
        return parse_yaml(text, key)
    if _INTEGER.match(text):
        return int(text)
    return None if text and _NULL.match(text) else text


def dump_yaml(settings: dict[str, Any]) -> str:
    """Writes what `parse_yaml` gave, with no quotes that it does not need."""
    return yaml.dump(settings, Dumper=_Dumper, default_flow_style=None, width=120, sort_keys=False, allow_unicode=True)
