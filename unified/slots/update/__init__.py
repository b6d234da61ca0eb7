"""phi: how the ego term and the mixed message become the next state."""

from unified.slots.update import geometric, plain, transformer
from unified.slots.update.base import Update

__all__ = ["Update", "geometric", "plain", "transformer"]
