"""What each architecture must equal: a library's layer with our weights in it, or its formulas written out plainly."""

import importlib
import pkgutil

from tests.unified.references.registry import REFERENCES

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

__all__ = ["REFERENCES"]
