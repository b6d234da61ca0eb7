"""phi: how the ego term and the mixed message become the next state."""

from unified.slots.discovery import import_modules
from unified.slots.update.base import Update

import_modules(__name__)

__all__ = ["Update"]
