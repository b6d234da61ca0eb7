"""Finds the modules of a slot's package, so that a new file of fillings need not be listed anywhere."""

import importlib
import pkgutil


def import_modules(package: str) -> None:
    """Imports every module of a package, in alphabetical order, which registers their fillings."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)
