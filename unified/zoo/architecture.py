"""An entry of the catalogue."""

from dataclasses import dataclass

from unified.spec import LayerSpec


@dataclass(frozen=True)
class Architecture:
    name: str
    family: str
    paper: str
    layer: LayerSpec
    departure: str = ""
    """How it differs from its paper."""
