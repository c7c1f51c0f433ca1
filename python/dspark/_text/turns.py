"""The conversations and tools that datasets hold, translated to OpenAI's form."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from dspark._text.messages import MISPLACED_TEXT_FIELDS, Message
from dspark._text.rows import Broken, key

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "chatgpt", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response", "function", "ipython"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")
_UNASKED_ROLES = ("assistant", "system", "developer")
"""The roles of messages that may be cut from the end of a conversation, since they ask for no answer."""
_STRUCTURE = re.compile(r"""\s*(\[\s*[\[\]({"']|\{\s*["'}])""")
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\]}])(\s+(?=['"\[{]))?""")
"""A whole string or a closing bracket, and any space that alone parts it from the next item."""


def parsed(value: Any) -> Any:
    """Returns the list or object that a string spells, as in a table's cell, and any other value as it is.

    The spelling is JSON's, or Python's, which pandas writes.
    """
    if looks_structured(value):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.literal_eval(_ITEM_END.sub(_with_comma, value.strip()))
    return value


def _with_comma(item_end: re.Match[str]) -> str:
    """Restores a comma after an item.

    NumPy prints no commas between an array's items, and Python would join two such strings into one.
    """
    return f"{item_end[1]}," if item_end[2] else item_end[0]


def looks_structured(value: Any) -> bool:
    return isinstance(value, str) and _STRUCTURE.match(value) is not None


def text_of(message: Message) -> str:
    """Returns a message's text, whether its content is a string or a list of parts."""
    content = message.get("content")
    if isinstance(content, list):
        return "\n".join(str(part.get("text") or "" if isinstance(part, Mapping) else part) for part in content)
    return "" if content is None else str(content)


def messages(turns: Sequence[Any]) -> list[Message]:
    """Translates a list of OpenAI's or ShareGPT's messages."""
    return [_message(parsed(turn)) for turn in turns]


def _message(turn: Any) -> Message:
    fields = {key(name): value for name, value in turn.items()} if isinstance(turn, Mapping) else {}
    role = key(fields.pop("role", None) or fields.pop("from", None) or "")
    if not role:
        raise Broken(f'each message needs a "role" (or ShareGPT\'s "from"), got {turn!r:.60}')
    message = {"content": (value := fields.pop("value", None)), **fields, "role": _ROLES.get(role, role)}
    if message["content"] is None:
        message["content"] = value
    if message["content"] is None and (unread := MISPLACED_TEXT_FIELDS & fields.keys()):
        raise Broken(f'a message keeps its text under "{min(unread)}"; rename that to "content"')
    if role in _CALLING_ROLES:
        return {"role": "assistant", "content": "", "tool_calls": _tool_calls(message["content"])}
    if message.get("function_call") and not message.get("tool_calls"):
        message["tool_calls"] = _tool_calls(message.pop("function_call"))
    if isinstance(message.get("tool_calls"), str):
        message["tool_calls"] = parsed(message["tool_calls"])
    return message


def _tool_calls(content: Any) -> list[dict[str, Any]]:
    """Translates a `function_call`, ShareGPT's or in OpenAI's older form, which is one call or a list of them."""
    calls = parsed(content)
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, Mapping) and "name" in call for call in calls):
        raise Broken(f'a function_call must be JSON with a "name" and "arguments", got {content!r:.60}')
    return [{"type": "function", "function": {**call, "arguments": call.get("arguments", {})}} for call in calls]


def history(name: str, value: Any) -> list[Message]:
    """Translates earlier turns, which are messages or pairs of a question and its answer."""
    turns = parsed(value)
    if isinstance(turns, list | tuple):
        if all(isinstance(turn, Mapping) for turn in turns):
            return messages(turns)
        if all(isinstance(turn, list | tuple) and list(map(type, turn)) == [str, str] for turn in turns):
            roles = ("user", "assistant")
            return [{"content": text, "role": role} for pair in turns for role, text in zip(roles, pair, strict=True)]
    raise Broken(f"{name} must be a list of messages, or of [question, answer] pairs; got {value!r:.60}")


def tools(name: str, value: Any) -> list[Mapping[str, Any]]:
    """Translates tools, which may be bare functions as in ShareGPT, or in Anthropic's form."""
    listed = parsed(value)
    listed = list(map(parsed, listed)) if isinstance(listed, list | tuple) else [listed]
    if not all(isinstance(tool, Mapping) and ("function" in tool or "name" in tool) for tool in listed):
        raise Broken(f'{name} must be a list of JSON schemas, each with a "function" or a "name"; got {value!r:.60}')
    return [tool if "function" in tool else {"type": "function", "function": _function(tool)} for tool in listed]


def _function(tool: Mapping[str, Any]) -> dict[str, Any]:
    return {"parameters" if name == "input_schema" else name: value for name, value in tool.items() if name != "type"}


def split_answer(conversation: Sequence[Message]) -> tuple[list[Message], Message | None]:
    """Returns the messages up to the last that a user or a tool wrote, and the model's answer to those, if any."""
    if not any(message["role"] == "user" and message["content"] for message in conversation):
        roles = [message["role"] for message in conversation]
        raise Broken(f"the conversation has no user message with content; its roles are {roles!s:.100}")
    last = max(index for index, message in enumerate(conversation) if message["role"] in ("user", "tool"))
    if conversation[last]["role"] == "user" and not conversation[last]["content"]:
        raise Broken("the conversation's last user message has no content")
    end = last + 1
    while end < len(conversation) and conversation[end]["role"] in ("system", "developer"):
        end += 1
    if unknown := [each["role"] for each in conversation[end + 1 :] if each["role"] not in _UNASKED_ROLES]:
        raise Broken(f"it is not clear who has the role {unknown[0]!r:.40}; rename it to user, assistant or tool")
    return list(conversation[:end]), conversation[end] if end < len(conversation) else None
