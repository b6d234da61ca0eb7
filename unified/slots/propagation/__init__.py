"""P: where information goes."""

from unified.slots.discovery import import_modules
from unified.slots.propagation.base import Local, Propagation, Weights

import_modules(__name__)

__all__ = ["Local", "Propagation", "Weights"]
