"""K: what k ranges over."""

from unified.slots.channels.base import Channels
from unified.slots.discovery import import_modules

import_modules(__name__)

__all__ = ["Channels"]
