"""Users' tables to a checked graph in scratch files."""

from partition.ingest.graph import GraphReader
from partition.ingest.layout import open_sources
from partition.ingest.sources import Sources

__all__ = ["GraphReader", "Sources", "open_sources"]
