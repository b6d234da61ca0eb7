"""The named architectures, one module for each family. They are data: none has code of its own."""

import difflib

from unified.errors import LayerError
from unified.spec import LayerSpec
from unified.zoo import attention, geometric, heterogeneous, higher_order, spatial, spectral, transformer
from unified.zoo.entry import Architecture

_FAMILIES = (spatial, attention, spectral, transformer, heterogeneous, higher_order, geometric)
ZOO = {entry.name: entry for family in _FAMILIES for entry in family.ARCHITECTURES}


def architecture(name: str, key: str = "model.name") -> Architecture:
    """Looks up an entry, in any case. `key` says in an error where the name was given."""
    if name.lower() not in ZOO:
        close = "".join(f"did you mean {other!r}? " for other in difflib.get_close_matches(name.lower(), ZOO, 1))
        raise LayerError(f"{key} is {name!r}; {close}`ugnn models` lists all {len(ZOO)}")
    return ZOO[name.lower()]


def layer_of(name: str, key: str = "model.name") -> LayerSpec:
    """Returns the layer that an architecture stacks or, if it has stages, that of its main stack."""
    return architecture(name, key).layer
