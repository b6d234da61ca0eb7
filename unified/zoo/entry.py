"""An entry of the catalogue."""

from dataclasses import dataclass
from typing import Any

from unified.errors import LayerError
from unified.spec import LayerSpec


@dataclass(frozen=True)
class Architecture:
    name: str
    family: str
    paper: str
    layer: LayerSpec
    """Its layer or, if it has stages, the first of them."""
    departure: str
    """How it differs from its paper."""
    defaults: dict[str, Any]
    """Its values for the keys of `model`. These include `stages`, if it has any."""
    typed_slots: dict[str, Any]
    """The slots that change on a graph with several node types or relations, if it is also defined there."""

    @property
    def is_staged(self) -> bool:
        return "stages" in self.defaults


def entry(
    family: str,
    name: str,
    paper: str,
    *,
    departure: str = "",
    defaults: dict[str, Any] | None = None,
    typed_slots: dict[str, Any] | None = None,
    stages: list[dict[str, Any]] | None = None,
    **slots: Any,
) -> Architecture:
    """Makes an entry from its `slots`, or from `stages` as `model.stages` takes them, each with its `layer`."""
    if stages is None:
        return Architecture(name, family, paper, LayerSpec.of(**slots), departure, defaults or {}, typed_slots or {})
    if slots or typed_slots:
        raise LayerError(f"{name} has stages, so its slots belong in each stage's `layer`")
    first = stages[0].get("towers", stages)[0]["layer"]
    return Architecture(
        name, family, paper, LayerSpec.of(**first), departure, (defaults or {}) | {"stages": stages}, {}
    )


def of(name: str, **options: Any) -> dict[str, Any]:
    """Returns a filling with options, as a slot takes it."""
    return {"name": name, **options}
