"""B: what a row keeps of itself."""

from unified.slots.discovery import import_modules
from unified.slots.ego.base import Ego

import_modules(__name__)

__all__ = ["Ego"]
