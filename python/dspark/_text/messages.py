"""Brings messages and tools, as clients and datasets give them, to the one form that chat templates expect.

The rules are those of transformers and vLLM. The caller's objects are never changed.
"""

import abc
import dataclasses
import enum
import json
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from dspark._text.length import check_characters
from dspark.errors import InvalidArgument

Message = Mapping[str, Any]
Conversation = str | Sequence[Message]
Messages = list[dict[str, Any]]
"""Messages as `as_messages` returns them: plain data, with any list of parts made of text and thinking parts alone."""

MAX_MESSAGES = 1 << 16
MAX_VALUES = 1 << 20
"""The strings, numbers, lists and mappings in a conversation, or in its tools or options."""
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
MISPLACED_TEXT_FIELDS = frozenset(("text", "message", "parts"))
"""Other layouts keep a message's text under these names, which no chat template reads."""
_SCHEMA_VALUE_KEYWORDS = ("const", "enum", "default", "examples")
"""Under these keywords a JSON schema holds values, in which a null means null."""

_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "chatgpt": "assistant",
    "observation": "tool",
}
_TEXT_FIELD_OF_PART = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    "refusal": "refusal",
    "thinking": "thinking",
}
_MEDIA = ("image", "audio", "video", "file", "input_image", "input_audio", "input_file")


class MessageLike(abc.ABC):  # noqa: B024
    """With `isinstance`, this tells a message from a conversation: a mapping, a pydantic model or a dataclass."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return issubclass(kind, Mapping) or hasattr(kind, "model_dump") or dataclasses.is_dataclass(kind)


def as_messages(conversation: Any) -> Messages:
    """Checks a conversation, and returns a plain copy. A string stands for one user message."""
    if isinstance(conversation, Sequence) and not isinstance(conversation, str | bytes):
        _check_count(conversation)
    given = plain([{"role": "user", "content": conversation}] if isinstance(conversation, str) else conversation)
    if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
        raise InvalidArgument(
            f"a conversation is a string or a list of {{'role': ..., 'content': ...}} messages, got {given!r:.200}"
        )
    _check_count(given)
    # Arrow gives all structs the same fields, and fills the gaps with None. No client puts this one in a user's turn.
    is_padded = any(each.get("role") == "user" and each.get("tool_calls", ()) is None for each in given)
    messages = []
    for number, message in enumerate(given, 1):
        try:
            messages.append(_message(message, is_padded))
        except InvalidArgument as error:
            raise InvalidArgument(f"message {number}: {error}") from None
    if not any(map(_says_something, messages)):
        raise InvalidArgument("the prompt is empty; give it some text")
    return messages


def as_tools(tools: Any) -> list[Any] | None:
    if isinstance(tools, Sequence) and any(map(callable, tools)):
        raise InvalidArgument("tools must be JSON schemas; transformers.utils.get_json_schema makes one of a function")
    return _records("tools", "JSON schemas", tools, keep_inside=_SCHEMA_VALUE_KEYWORDS)


def as_documents(documents: Any) -> list[Any] | None:
    return _records("documents", "mappings, such as {'title': ..., 'text': ...}", documents, keep_inside=())


def text_of(content: Any) -> Any:
    """Joins a list of text parts into one string. Any other content is returned as it is."""
    return "\n".join(filter(None, map(text_of_part, content))) if has_parts(content) else content


def text_of_part(part: dict[str, str]) -> str:
    """A part keeps its text under the name of its type, which is "text" or "thinking"."""
    return part[part["type"]]


def has_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and _is_text_part(part) for part in content)


def with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """Parses the arguments of tool calls.

    OpenAI's clients give a call's arguments as a JSON string, where templates expect a mapping.
    """
    if "tool_calls" not in message:
        return message

    def parsed(function: dict[str, Any]) -> dict[str, Any]:
        if "arguments" not in function and "parameters" in function:
            return function
        arguments = function.get("arguments", "")
        if isinstance(arguments, str):
            arguments = _arguments(function.get("name"), arguments)
        return {**function, "arguments": {} if arguments is None else arguments}

    calls = [
        {**call, "function": parsed(call["function"])} if isinstance(call.get("function"), dict) else call
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": [parsed(call) if "name" in call else call for call in calls]}


def _arguments(name: Any, text: str) -> Any:
    """Returns a call's arguments as a mapping.

    A model can write broken arguments. As in vLLM they count as none, since a refusal would end the conversation.
    """
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text.strip() or "null"), dict | None):
            return arguments
    warnings.warn(f"the arguments of a call to {name!r} are no JSON object, and are left out", stacklevel=1)
    return None


def plain(value: Any) -> Any:
    """Returns a copy that is made of JSON's types alone, so that a template can call no method of the caller's."""
    values = characters = 0

    def copy(value: Any) -> Any:
        nonlocal values, characters
        if (values := values + 1) > MAX_VALUES:
            raise InvalidArgument(f"the conversation has too many parts: the limit is {MAX_VALUES} values; shorten it")
        if isinstance(value, enum.Enum):
            return copy(value.value)
        if isinstance(value, str):
            check_characters(characters := characters + len(value))
            return str.__str__(value)
        if value is None or type(value) in (bool, int, float):
            return value
        if isinstance(value, Mapping):
            return {copy(key): copy(item) for key, item in value.items()}
        if isinstance(value, type) and hasattr(value, "model_json_schema"):
            return copy(value.model_json_schema())
        if hasattr(value, "model_dump"):  # OpenAI's client uses pydantic.
            return copy(value.model_dump())
        if dataclasses.is_dataclass(value):
            return copy({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
        if hasattr(value, "tolist"):  # NumPy, pandas and Arrow have this.
            return copy(value.tolist())
        if isinstance(value, Iterable) and not isinstance(value, bytes):
            return [copy(item) for item in value]
        return _Opaque(value)

    try:
        return copy(value)
    except (RecursionError, TypeError):
        raise InvalidArgument("a conversation must be data like JSON's, and cannot contain itself") from None


class _Opaque(str):
    """The printed form of an object that JSON has no type for, such as the timestamp of a dataset's message."""


def _check_count(messages: Sequence[Any]) -> None:
    if len(messages) > MAX_MESSAGES:
        raise InvalidArgument(f"the conversation has {len(messages)} messages, and the limit is {MAX_MESSAGES}")


def _message(given: dict[str, Any], is_padded: bool) -> dict[str, Any]:
    # pandas fills its gaps with NaN.
    message = {key: value for key, value in given.items() if value is not None and not is_nan(value)}
    if "role" not in message and isinstance(message.get("from"), str):
        message = _from_sharegpt(message)
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise InvalidArgument(f"it needs a 'role', such as 'user' or 'assistant'; got {given!r:.200}")
    if media := [name for name in ("image", "images", "audios", "videos") if message.get(name)]:
        raise InvalidArgument(f"it has {media[0]}, and dspark takes only text; remove that field")
    if "content" not in message and (misplaced := MISPLACED_TEXT_FIELDS & message.keys()):
        raise InvalidArgument(f"it needs a 'content', and keeps its text under {min(misplaced)!r}; rename that")
    if "content" in message:
        message["content"] = _content(message["content"], message["role"])
    elif message["role"] in ("user", "system") and not given.keys() & {"content", "value", "tools", "tool_responses"}:
        raise InvalidArgument(f"it needs a 'content'; got {given!r:.200}")
    if calls := message.get("tool_calls"):
        message["tool_calls"] = _tool_calls(calls, is_padded)
    else:
        message.pop("tool_calls", None)
    if reasoning := [message[field] for field in REASONING_FIELDS if field in message]:
        # Most templates read `reasoning_content`, and gpt-oss's reads `thinking`.
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    return message


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    speaker = turn.pop("from")
    if speaker == "function_call" and "value" in turn:
        called = _parse("a function_call", turn.pop("value"))
        functions = called if isinstance(called, list) else [called]
        return {"role": "assistant", "tool_calls": [{"type": "function", "function": f} for f in functions], **turn}
    content = {"content": turn.pop("value")} if "value" in turn else {}
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), **content, **turn}


def _content(content: Any, role: str) -> Any:
    if type(content) is str:
        return content
    parts = [_part(part) for part in (content if isinstance(content, list) else [content])]
    is_tool = role not in ("system", "developer", "user", "assistant")
    # A tool may answer with any data. An empty list is such an answer, and so is a mapping that looks like a part.
    if is_tool and not isinstance(content, _Opaque) and not (isinstance(content, list) and parts and all(parts)):
        return content
    if not all(parts):
        raise InvalidArgument(
            f"its content must be a string, or a list of {{'type': 'text', 'text': ...}} parts; got {content!r:.200}"
        )
    return parts


def _part(part: Any) -> dict[str, str] | None:
    """Returns a text part in its standard form, or None for what is no part at all."""
    if type(part) is str:
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        return None
    kind = part.get("type")
    if not isinstance(kind, str):
        kind = "text" if [key for key, value in part.items() if value is not None] == ["text"] else ""
    if type(text := part.get(_TEXT_FIELD_OF_PART.get(kind))) is str:
        return {"type": kind, kind: text} if kind == "thinking" else {"type": "text", "text": text}
    is_media = kind in _MEDIA or kind.rpartition("_")[0] in _MEDIA
    # A tool's listing of files may have the same "type", but it holds no such field.
    if is_media and (kind != "file" or "file" in part):
        raise InvalidArgument(f"it has a part of type {kind!r}, and dspark takes only text; remove that part")
    return None


def _is_text_part(part: dict[str, Any]) -> bool:
    kind = part.get("type")
    return kind in ("text", "thinking") and part.keys() == {"type", kind} and isinstance(part[kind], str)


def _tool_calls(calls: Any, is_padded: bool) -> list[Any]:
    listed = _parse("tool_calls", calls) if isinstance(calls, str) else calls
    if not isinstance(listed, list) or not all(isinstance(call, dict) for call in listed):
        raise InvalidArgument(f"its tool_calls must be a list of {{'function': {{...}}}} mappings, got {calls!r:.200}")
    # Elsewhere than in a table, an argument that is None is one that the model really passed.
    return [_without_none(call, keep_inside=() if is_padded else ("arguments",)) for call in listed]


def _records(name: str, kind: str, given: Any, keep_inside: Sequence[str]) -> list[Any] | None:
    records = plain(given)
    if records is None or is_nan(records):
        return None
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise InvalidArgument(f"{name} must be a list of {kind}; got {records!r:.200}")
    return [_without_none(record, keep_inside) for record in records]


def _without_none(value: Any, keep_inside: Sequence[str]) -> Any:
    """Drops the fields that are None, at every depth but inside the fields named."""
    if isinstance(value, list):
        return [_without_none(item, keep_inside) for item in value]
    if not isinstance(value, dict):
        return value
    gaps = {key for key, item in value.items() if item is None}
    if gaps <= {"default", "const"}:  # A schema can mean these to be null.
        gaps = set()
    kept = {}
    for key, item in value.items():
        if key in gaps:
            continue
        if key == "properties" and isinstance(item, dict):
            # These keys are the user's own names, so one that is called "default" is no keyword.
            kept[key] = {name: _without_none(each, keep_inside) for name, each in item.items() if each is not None}
        else:
            kept[key] = item if key in keep_inside else _without_none(item, keep_inside)
    return kept


def _says_something(message: dict[str, Any]) -> bool:
    texts = (text_of(message.get("content", "")), message.get("reasoning_content", ""))
    return "tool_calls" in message or any(str(text).strip() for text in texts)


def is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _parse(what: str, text: Any) -> Any:
    try:
        return json.loads(text)
    except (ValueError, TypeError, RecursionError):
        raise InvalidArgument(f"{what} must be valid JSON, got {text!r:.200}") from None
