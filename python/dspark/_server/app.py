"""The routes."""

import time
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp

from dspark._core import __version__
from dspark._generation.pipeline import Pipeline
from dspark._server import errors
from dspark._server.access_log import AccessLog
from dspark._server.errors import ApiError, json_response
from dspark._server.exchange import Exchange, Queue
from dspark._server.guard import Guard
from dspark._server.metrics import Metrics
from dspark._server.protocol import ChatRequest, CompletionRequest, ErrorBody, GenerationRequest
from dspark._server.replies import ChatReply, CompletionReply, Reply
from dspark._server.settings import ServerSettings
from dspark.errors import Error

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_ERRORS: dict[int | str, dict[str, Any]] = {status: {"model": ErrorBody} for status in ("4XX", "5XX")}
_GENERATED: dict[int | str, dict[str, Any]] = {
    200: {"description": "As in OpenAI's specification.", "content": {"text/event-stream": {}}}
}


def build_app(pipeline: Pipeline, settings: ServerSettings) -> ASGIApp:
    # The interactive documentation is left out, since its pages load scripts from another host.
    app = FastAPI(
        title="dspark", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False, responses=_ERRORS
    )
    metrics = Metrics(pipeline.engine)
    _add_api(app, pipeline, settings, metrics)
    _add_monitoring(app, pipeline, metrics)
    for path, (name, media_type) in _PAGE_FILES.items():
        app.get(path, include_in_schema=False)(_page_file(name, media_type))
    for kind in (ApiError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    paths = {getattr(route, "path", "") for route in app.routes}
    return AccessLog(Guard(app, settings, open_paths={"/health", *_PAGE_FILES}), metrics, paths)


def _add_api(app: FastAPI, pipeline: Pipeline, settings: ServerSettings, metrics: Metrics) -> None:
    queue, name = Queue(pipeline.settings.max_batch + settings.max_queue), settings.served_model_name
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "dspark"}
    card["max_model_len"] = pipeline.max_context

    def check_model(wanted: str | None) -> None:
        if wanted not in (None, name):
            message = f"the model {wanted!r:.200} is not served here; ask for {name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def exchange(kind: type[Reply], body: GenerationRequest) -> Response:
        check_model(body.model)
        return Exchange(kind(pipeline, settings, body), pipeline, queue, metrics)

    @app.post("/v1/chat/completions", responses=_GENERATED)
    async def create_chat_completion(body: ChatRequest) -> Response:
        return exchange(ChatReply, body)

    @app.post("/v1/completions", responses=_GENERATED)
    async def create_completion(body: CompletionRequest) -> Response:
        return exchange(CompletionReply, body)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> Response:
        check_model(model)
        return json_response(card)


def _add_monitoring(app: FastAPI, pipeline: Pipeline, metrics: Metrics) -> None:
    @app.get("/health")
    async def health() -> Response:
        try:
            pipeline.engine.caller().leave()
        except Error:
            raise ApiError(500, "the engine has stopped; restart the server") from None
        return json_response({"status": "ok"})

    # FastAPI gives a plain function a thread, where it can wait for the engine.
    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    def read_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _page_file(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = (resources.files(__package__) / "page" / name).read_bytes()

    async def page_file() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return page_file


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return errors.of_validation(error.errors()).response()
    if isinstance(error, HTTPException):
        routes = (
            "; the API has /v1/chat/completions, /v1/completions and /v1/models" if error.status_code == 404 else ""
        )
        return ApiError(error.status_code, f"{error.detail}{routes}").response(error.headers)
    assert isinstance(error, ApiError)
    return error.response()
