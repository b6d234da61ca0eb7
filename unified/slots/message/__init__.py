"""Psi: what is sent."""

from unified.slots.discovery import import_modules
from unified.slots.message.base import EdgeMessage, Message

import_modules(__name__)

__all__ = ["EdgeMessage", "Message"]
