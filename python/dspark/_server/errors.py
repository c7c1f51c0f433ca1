"""Errors, with OpenAI's bodies and status codes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from starlette.responses import Response

from dspark._text.answers.tools import WrongToolChoice
from dspark._text.chat import DroppedTools
from dspark._text.length import PromptTooLong
from dspark.errors import InvalidArgument

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_EQUIVALENTS = {
    **dict.fromkeys(
        ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "grammar"), "structured_outputs"
    ),
    **dict.fromkeys(("max_new_tokens", "max_output_tokens", "n_predict"), "max_tokens"),
    "functions": "tools",
    "function_call": "tool_choice",
    "repeat_penalty": "repetition_penalty",
    "schema": "response_format.json_schema.schema",
}
"""For fields of other servers, and of older versions of the protocol, this has the one that does the same here."""
_LONGEST_MESSAGE = 2000


class ApiError(Exception):
    """Its message goes to the client. It may quote the request, so it is never logged."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return json_response(self.body(), self.status, headers or _HEADERS.get(self.status))


def to_json(value: Any) -> str:
    """Writes ASCII, so that any string can be sent, even half a surrogate pair from a request."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, media_type="application/json")


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(400, f"{param} is not supported: {reason}", param=param, code="unsupported_parameter")


@contextmanager
def blaming(param: str | None) -> Iterator[None]:
    """Turns a wrong argument into a 400 that names `param`, unless the error's kind tells the field better."""
    try:
        yield
    except InvalidArgument as error:
        field = {WrongToolChoice: "tool_choice", DroppedTools: "tools"}.get(type(error), param)
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        raise ApiError(400, str(error), param=field, code=code) from None


def of_validation(problems: Sequence[Mapping[str, Any]]) -> ApiError:
    """Reports the first field that pydantic refused, in whichever of that field's forms got furthest."""
    first = problems[0]["loc"][:2]
    same_field = (each for each in problems if each["loc"][:2] == first)
    problem = max(same_field, key=lambda each: (not each["type"].endswith("_type"), len(each["loc"])))
    if problem["type"] == "json_invalid":
        return ApiError(400, f"the body is not valid JSON, at character {problem['loc'][-1]}")
    if len(first) < 2:
        return ApiError(400, "the body must be a JSON object")
    # Beside names and indices, a location holds the labels of a union's members.
    steps = [step for step in problem["loc"][2:] if str(step).isidentifier() or isinstance(step, int)]
    steps = [step for step in steps if step not in ("str", "int") and not str(step)[0].isupper()]
    path = f"{first[1]:.100}" + "".join(f"[{step}]" if isinstance(step, int) else f".{step:.100}" for step in steps)
    if problem["type"] == "extra_forbidden":
        equivalent = _EQUIVALENTS.get(str(problem["loc"][-1]))
        return unsupported(path, f"use {equivalent} instead" if equivalent else "correct its name, or leave it out")
    return ApiError(400, f"{path}: {problem['msg']}", param=path)
