"""The named architectures, one module for each family. They are data: none has code of its own."""

from unified.zoo import attention, spatial, transformer

ZOO = {entry.name: entry for family in (spatial, attention, transformer) for entry in family.ARCHITECTURES}
