"""Decides each node's part, and its place in that part."""

from partition.assign.library import require_library_memory
from partition.assign.placement import Placement, place_nodes

__all__ = ["Placement", "place_nodes", "require_library_memory"]
