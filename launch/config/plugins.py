"""Imports the user's modules that `plugins` names. They may lie in the working directory."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from launch.errors import ConfigError

_OUR_PACKAGES = ("unified", "partition", "sampling", "launch")


class _WorkingDirectoryFinder:
    """Looks in the working directory for a module that nothing else has found.

    An entry in `sys.path` would come before an editable install, here and in the processes that this one spawns, so a
    user's own `launch.py` would take the place of our package.
    """

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [os.getcwd()]) if path is None else None


def load_plugins(modules: list[str]) -> None:
    """Imports each module once, so that it registers its classes."""
    if modules and _WorkingDirectoryFinder not in sys.meta_path:
        sys.meta_path.append(_WorkingDirectoryFinder)
    for module in modules:
        try:
            importlib.import_module(_name_apart_from_ours(module))
        except ModuleNotFoundError as error:
            raise ConfigError(f"plugins: cannot import {module!r} ({error})") from error


def _name_apart_from_ours(module: str) -> str:
    """Returns the name to import. A user's `sampling.py`, say, is imported as `ugnn_plugins.sampling`."""
    if module.partition(".")[0] not in _OUR_PACKAGES:
        return module
    if "ugnn_plugins" not in sys.modules:
        sys.modules["ugnn_plugins"] = importlib.util.module_from_spec(ModuleSpec("ugnn_plugins", None, is_package=True))
    sys.modules["ugnn_plugins"].__path__ = [os.getcwd()]
    return f"ugnn_plugins.{module}"
