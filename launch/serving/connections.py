"""Drops stalled clients. uvicorn itself times out only a connection that is idle between two requests."""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

_SECONDS_AT_SHUTDOWN = 1.0


class TimedConnection(H11Protocol):
    """A client has `timeout` seconds to send each whole request, and may leave an answer unread for as long."""

    def __init__(self, *arguments: Any, timeout: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._timeout = timeout
        self._timer: asyncio.TimerHandle | None = None
        self._unsent_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_timer()

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def shutdown(self) -> None:
        self._timeout = min(self._timeout, _SECONDS_AT_SHUTDOWN)
        self._restart_timer()
        super().shutdown()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._unsent_bytes = self.transport.get_write_buffer_size()
        self._timer = self.loop.call_later(self._timeout, self._drop_if_stalled)

    def _drop_if_stalled(self) -> None:
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes:
            stalled = unsent_bytes == self._unsent_bytes
        else:  # If the request is whole, it is the client that waits for us.
            stalled = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        if stalled:
            self.transport.abort()
        else:
            self._restart_timer()
