"""The socket that a server listens on, and its life from there to the signal that ends it."""

import ipaddress
import logging
import os
import signal
import socket
import warnings
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from dspark._server.settings import CLIENT_TIMEOUT_SECONDS
from dspark.errors import InvalidArgument

_KEEP_ALIVE_SECONDS = 75
"""This outlasts the idle time of common clients and proxies, so they never reuse a connection as it is being closed."""
_BACKLOG = 2048

_logger = logging.getLogger("dspark.server")


def bind(host: str, port: int, *, may_be_public: bool) -> socket.socket:
    """Takes the address without listening yet, so that a wrong one is found before the model is loaded."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InvalidArgument(f"--host {host} is no address or known name; use one such as 127.0.0.1") from None
    # Of a name's addresses, more clients try the IPv4 one.
    family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not may_be_public and not ipaddress.ip_address(address[0]).is_loopback:
        raise InvalidArgument(
            f"anyone who can reach {host} could use the model; "
            "set --api-key or DSPARK_API_KEY, or pass --allow-no-api-key"
        )
    listener = socket.socket(family, kind, protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then ends a connection whose client has stopped reading.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * CLIENT_TIMEOUT_SECONDS)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise InvalidArgument(f"cannot use {host}:{port} ({error.strerror}); choose another --host or --port") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Left to uvicorn, a second Ctrl-C would log a traceback for each request that it cuts off.
        if self.should_exit and sig == signal.SIGINT:
            os._exit(130)
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if running := len(self.server_state.tasks):
            _logger.info("finishing the running requests (%d); Ctrl-C stops at once", running)
        await super().shutdown(sockets)


def server_for(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        backlog=_BACKLOG,
    )
    return _Server(config)


def run(app: ASGIApp, listener: socket.socket, description: str) -> None:
    """Serves until SIGTERM or Ctrl-C, and then until the running requests have finished."""
    # Such a warning quotes a message, and Python would remember each one that differs.
    warnings.filterwarnings("ignore", module=r"dspark\._text\.")
    server = server_for(app)
    # uvicorn handles the signal while it runs, and raises it again when it is done. That must not count as a failure.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    listener.listen(_BACKLOG)
    _logger.info("serving %s at %s", description, url_of(listener))
    server.run([listener])
