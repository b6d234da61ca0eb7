"""The `serve` section of a config."""

from typing import Literal

from pydantic import ByteSize, Field, PositiveFloat, PositiveInt

from partition.section import Section


class ServeConfig(Section):
    host: str = Field(default="127.0.0.1", min_length=1)
    """Any address but loopback needs the variable `UGNN_TOKEN`."""
    port: int = Field(default=8000, ge=0, le=65_535)
    """0 takes a free one, which the log names."""
    metric: Literal["auto", "cosine", "dot", "euclidean"] | None = "auto"
    """Of nearest neighbours. `auto` is `dot` after a `dot` decoder, and else `cosine`. `null` builds no index."""
    max_ids: PositiveInt = 10_000
    """In one request."""
    live: bool = True
    """Load the run's model and its store, for `/recommend` and for requests with new `nodes` and `edges`."""
    max_nodes: PositiveInt = 1000
    """New ones, in one request."""
    max_edges: PositiveInt = 10_000
    """New ones, in one request."""
    max_work: PositiveInt = 5_000_000
    """The nodes and edges that the model may read for one request, over all its layers."""
    max_pairs: PositiveInt = 100_000_000
    """The users times the items of one request to `/recommend`. One user is always allowed."""
    max_body: ByteSize = ByteSize(4 * 10**6)
    """Of one request."""
    timeout: PositiveFloat = 20.0
    """Seconds that a client may take to send a request, or may leave an answer unread."""
    poll: PositiveFloat = 2.0
    """Seconds between looks for a newer output."""
