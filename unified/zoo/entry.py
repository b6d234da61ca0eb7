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
    typed_slots: dict[str, Any]
    """The slots that change on a graph with several node types or relations, if it is also defined there."""


def entry(
    family: str,
    name: str,
    paper: str,
    *,
    departure: str = "",
    defaults: dict[str, Any] | None = None,
    typed_slots: dict[str, Any] | None = None,
    **slots: Any,
) -> Architecture:
    return Architecture(name, family, paper, LayerSpec.of(**slots), departure, defaults or {}, typed_slots or {})


def of(name: str, **options: Any) -> dict[str, Any]:
    """A filling with options."""
    return {"name": name, **options}
