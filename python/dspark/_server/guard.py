"""The checks that every request passes before any of it is parsed.

A web page elsewhere cannot use the server. To post JSON, a browser must first ask for permission, which is never
given. To get around that, the page would have to point its own host name at this address, and that name is refused.
"""

import asyncio
import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dspark._server.errors import ApiError
from dspark._server.settings import CLIENT_TIMEOUT_SECONDS, ServerSettings

_HOST = re.compile(r"(?:\[(?P<address>[^\]]+)\]|(?P<name>[^:]+))(?::[0-9]*)?")


class Guard:
    """`open_paths` need no API key."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, open_paths: Collection[str]) -> None:
        self._app, self._open_paths, self._max_body_bytes = app, open_paths, settings.max_body_bytes
        self._hosts = {"localhost", *(name.lower() for name in settings.allowed_hosts)}
        self._key_digest = None if settings.api_key is None else _digest(settings.api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._check_host(request.headers.get("host", ""))
            if scope["path"] not in self._open_paths:
                self._check_key(request.headers.get("authorization", ""))
            if request.method == "POST":
                _check_content_type(request.headers)
                receive = _replaying(await self._read_in_time(request), receive)
        except ApiError as refusal:
            return await refusal.response()(scope, receive, send)
        except ClientDisconnect:
            return None
        await self._app(scope, receive, send)

    def _check_host(self, header: str) -> None:
        found = _HOST.fullmatch(header.lower())
        name = found["address"] or found["name"] if found else ""
        if not (name in self._hosts or "*" in self._hosts or _is_address(name)):
            raise ApiError(403, f"the Host {header!r:.100} is not allowed; start the server with --allowed-host NAME")

    def _check_key(self, header: str) -> None:
        scheme, _, key = header.partition(" ")
        # Digests have one length, so not even the key's length shows in the time.
        if self._key_digest and not (
            scheme.lower() == "bearer" and hmac.compare_digest(_digest(key.strip()), self._key_digest)
        ):
            message = "the API key is missing or wrong; send the header 'Authorization: Bearer KEY'"
            raise ApiError(401, message, code="invalid_api_key")

    async def _read_in_time(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        try:
            return await asyncio.wait_for(self._read(request), CLIENT_TIMEOUT_SECONDS)
        except asyncio.TimeoutError:
            raise ApiError(408, f"the body did not arrive within {CLIENT_TIMEOUT_SECONDS} seconds") from None

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        async for part in request.stream():
            body += part
            self._check_size(len(body))
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            limit = self._max_body_bytes
            raise ApiError(413, f"the body has more than {limit} bytes; shorten it, or raise --max-body-bytes")


def _check_content_type(headers: Headers) -> None:
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "send the body as JSON, with the header 'Content-Type: application/json'")
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "send the body without a Content-Encoding")


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
