"""Psi: what is sent."""

from unified.slots.message import edges, geometric, nodes, typed
from unified.slots.message.base import EdgeMessage, Message

__all__ = ["EdgeMessage", "Message", "edges", "geometric", "nodes", "typed"]
