"""One line of log, and one count, for each request. Neither holds any text that the client chose."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dspark._server.metrics import Metrics

_CLIENT_LEFT = 499
"""This is nginx's status for a client that left before its reply was complete."""
_POLLED = ("/health", "/metrics")

_logger = logging.getLogger("dspark.server")


class AccessLog:
    def __init__(self, app: ASGIApp, metrics: Metrics, paths: set[str]) -> None:
        self._app, self._metrics, self._paths = app, metrics, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status, is_complete = time.monotonic(), _CLIENT_LEFT, False
        state = scope.setdefault("state", {})

        async def send_and_note(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            route = scope["path"] if scope["path"] in self._paths else "other"
            status = status if is_complete else _CLIENT_LEFT
            self._metrics.http_requests.labels(route, status).inc()
            level = logging.DEBUG if route in _POLLED and status == 200 else logging.INFO
            summary = f" ({state['summary']})" if "summary" in state else ""
            _logger.log(level, "%s %d in %.3f s%s", route, status, time.monotonic() - started, summary)
