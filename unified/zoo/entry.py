"""An entry of the catalogue."""

from dataclasses import dataclass
from typing import Any

from unified.spec import LayerSpec


@dataclass(frozen=True)
class Architecture:
    name: str
    family: str
    paper: str
    layer: LayerSpec
    departure: str
    """How it differs from its paper."""
    defaults: dict[str, Any]
    """For the keys of `model`."""


def entry(
    family: str, name: str, paper: str, *, departure: str = "", defaults: dict[str, Any] | None = None, **slots: Any
) -> Architecture:
    return Architecture(name, family, paper, LayerSpec.of(**slots), departure, defaults or {})


def of(name: str, **options: Any) -> dict[str, Any]:
    """A filling with options."""
    return {"name": name, **options}
