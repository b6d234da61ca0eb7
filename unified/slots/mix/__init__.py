"""MIX: how channels combine."""

from unified.slots.discovery import import_modules
from unified.slots.mix.base import Mix

import_modules(__name__)

__all__ = ["Mix"]
