"""Renumbers a placed graph and writes it as a store. Each rank sorts and writes some of the parts."""

from partition.store.write.draft import Draft
from partition.store.write.parts import write_store

__all__ = ["Draft", "write_store"]
