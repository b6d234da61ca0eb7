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
    max_body: ByteSize = ByteSize(4 * 10**6)
    """Of one request."""
    timeout: PositiveFloat = 20.0
    """Seconds that a client may take to send a request, or may leave an answer unread."""
    poll: PositiveFloat = 2.0
    """Seconds between looks for a newer output."""
