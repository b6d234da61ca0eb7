"""What every request passes first: the token, the Host header, the size of its body, and the metrics."""

import ipaddress
import secrets
import time
from urllib.parse import urlsplit

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HEALTH_PATH = "/health"
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _names_loopback(header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{header}").hostname)
    except ValueError:
        return False


class Guard:
    """Wraps an application, refuses the requests that must not reach it, and counts and times them all."""

    def __init__(self, app: ASGIApp, token: str | None, max_body: int, paths: set[str], registry: CollectorRegistry):
        self._app = app
        self._token = token
        self._max_body = max_body
        self._paths = paths
        self._too_large = f"a request may have at most {max_body:,} bytes (serve.max_body)"
        self._requests = Counter("ugnn_requests", "Requests answered", ["path", "status"], registry=registry)
        self._seconds = Histogram(
            "ugnn_request_seconds", "Time to answer", ["path"], buckets=_BUCKETS, registry=registry
        )

    def _find_refusal(self, path: str, headers: Headers) -> JSONResponse | None:
        """Returns the answer that refuses this request, or None to let it through."""
        scheme, _, sent_token = headers.get("authorization", "").partition(" ")
        if self._token is None:
            # A web page can point a name of its own at 127.0.0.1, and would then be able to read the answers.
            if not _names_loopback(headers.get("host", "")):
                return JSONResponse(
                    {"detail": "without a token, the Host must be localhost or a loopback address"}, 403
                )
        elif path != HEALTH_PATH and not (
            scheme.lower() == "bearer" and secrets.compare_digest(sent_token.encode("latin-1"), self._token.encode())
        ):
            return JSONResponse({"detail": "send `Authorization: Bearer <token>`"}, 401, {"WWW-Authenticate": "Bearer"})
        if int(headers.get("content-length", 0)) > self._max_body:
            return JSONResponse({"detail": self._too_large}, 413)
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if scope["path"] in self._paths else "other"
        start = time.perf_counter()
        body_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal body_bytes
            message = await receive()
            body_bytes += len(message.get("body", b""))
            if body_bytes > self._max_body:  # A chunked body states no length.
                raise HTTPException(413, self._too_large)
            return message

        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._requests.labels(path, message["status"]).inc()
                self._seconds.labels(path).observe(time.perf_counter() - start)
            await send(message)

        responder = self._find_refusal(path, Headers(scope=scope)) or self._app
        await responder(scope, receive_within_limit, send_and_count)
