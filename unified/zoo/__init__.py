"""The named architectures, one module for each family. They are data: none has code of its own."""

import difflib

from unified.errors import LayerError
from unified.zoo import attention, geometric, heterogeneous, higher_order, spatial, spectral, transformer
from unified.zoo.entry import Architecture

_FAMILIES = (spatial, attention, spectral, transformer, heterogeneous, higher_order, geometric)
ZOO = {entry.name: entry for family in _FAMILIES for entry in family.ARCHITECTURES}


def architecture(name: str) -> Architecture:
    if name.lower() not in ZOO:
        close = "".join(f"did you mean {other!r}? " for other in difflib.get_close_matches(name.lower(), ZOO, 1))
        raise LayerError(f"model.name is {name!r}; {close}`ugnn models` lists all {len(ZOO)}")
    return ZOO[name.lower()]
