"""Keeps passwords and tokens out of what a run saves."""

import re
from typing import Any

from launch.config.interpolation import KeyPath, map_text, replace_variables, resolve_interpolations
from launch.errors import ConfigError
from partition.files.credentials import HIDDEN, hide_in_url

_CREDENTIAL_NAME = re.compile(
    r"SECRET|CREDENTIAL|PASS(WORD|WD|PHRASE|$)|_PWD$|TOKEN(_|$)|(API|ACCESS|ACCOUNT|PRIVATE)_?KEY", re.IGNORECASE
)

_hidden_forms: dict[tuple[str, str], str] = {}
"""For each text that this process has built from a credential: its section and itself, to the text without it."""


def remember_credentials(settings: dict[str, Any], resolved: dict[str, Any]) -> None:
    """Notes which of the `resolved` values took a variable that is named like a credential, such as `PGPASSWORD`."""

    def hide_variables(_: KeyPath, text: str) -> str:
        return replace_variables(text, lambda name: HIDDEN if _CREDENTIAL_NAME.search(name) else None)

    without = map_text(settings, hide_variables)
    if without == settings:
        return
    forms: dict[KeyPath, str] = {}
    map_text(resolve_interpolations(without), forms.setdefault)

    def remember(path: KeyPath, text: str) -> None:
        if forms.get(path, text) == text:
            return
        if path[0] == "model":
            key = ".".join(path)
            raise ConfigError(f"{key} takes a credential, but checkpoints record the model; read it in your plugin")
        _hidden_forms[path[0], text] = forms[path]

    map_text(resolved, remember)


def hide_credentials(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns sections of a config, fit to be saved: with `***` in place of every credential."""
    return map_text(settings, lambda path, text: hide_in_url(_hidden_forms.get((path[0], text), text)))
