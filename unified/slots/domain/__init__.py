"""X: what the rows are."""

from unified.slots.discovery import import_modules
from unified.slots.domain.nodes import Domain

import_modules(__name__)

__all__ = ["Domain"]
