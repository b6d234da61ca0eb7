"""The tools of the design space as functions.

Each takes arguments as the command line does, and then sections and keys. It returns what its command prints
with `format=json`.
"""

import importlib
import os
from functools import partial
from typing import Any

from launch.config import Config
from launch.config.settings import read_arguments
from launch.errors import ConfigError
from sampling.distributed.ranks import get_ranks

__all__ = ["designs", "diagnose", "explain", "profile", "search"]

TOOLS = {
    "explain": "analysis.explain",
    "profile": "analysis.profile",
    "diagnose": "analysis.diagnose",
    "designs": "analysis.designs",
    "search": "search.job",
    "export": "export.job",
}
_EXTRAS = dict.fromkeys(("captum", "matplotlib", "optuna"), "analysis")
_EXTRAS |= dict.fromkeys(("onnx", "onnxruntime", "onnxscript"), "export")


def tool(name: str, config: Config) -> dict[str, Any]:
    """Runs the tool of this name. It is imported only now, since it may need packages that are not installed."""
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ConfigError(f"{name} runs in one process, and not under torchrun")
    try:
        run = getattr(importlib.import_module(f"launch.{TOOLS[name]}"), name)
        return run(config) if name == "designs" else run(config, get_ranks())
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        if package not in _EXTRAS:
            raise
        raise ConfigError(f"{name} needs {package}: pip install 'unified-gnn[{_EXTRAS[package]}]'") from error


def _call(name: str, *arguments: str, **settings: Any) -> dict[str, Any]:
    return tool(name, Config.of(read_arguments(list(arguments), settings) | {"format": "json"}))


designs, diagnose, explain, profile, search = (partial(_call, name) for name in __all__)
