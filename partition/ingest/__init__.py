"""Users' tables to a checked graph in memory."""

from partition.ingest.graph import read_graph
from partition.ingest.sources import Sources

__all__ = ["Sources", "read_graph"]
