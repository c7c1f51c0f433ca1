"""The format of Gemma 4. It is like JSON with bare keys, whose strings stand between two tags and have no escapes."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from dspark._text.answers.formats.base import CallFormat, ParsedCall
from dspark._text.answers.formats.cursor import Cursor
from dspark._text.answers.formats.values import FREE_KEY, ValueGrammar
from dspark._text.answers.lark import Lark, literal
from dspark._text.answers.schemas import Schema
from dspark._text.answers.tools import Function, ToolUse

_QUOTE = '<|"|>'
_STRING = f"{re.escape(_QUOTE)}(.*?){re.escape(_QUOTE)}"
_BARE_KEY = r"[^\s:,{}<](?:[^:,{}<]*[^\s:,{}<])?"


@dataclass(frozen=True, kw_only=True)
class GemmaCalls(CallFormat):
    """A call is `call:tide{days:2,port:<|"|>Oslo<|"|>}`."""

    opener: str = "<|tool_call>"
    closer: str = "<tool_call|>"
    inner_tags: tuple[str, ...] = (_QUOTE,)

    def _write_call(self, call: ParsedCall) -> str:
        return f"call:{call.name}{_written(call.arguments)}"

    def _parse(self, cursor: Cursor, tools: ToolUse) -> list[ParsedCall]:
        name = cursor.expect(r"call:([^{<\n]+)(?=\{)")[1]
        return [ParsedCall(name.strip(), _read_value(cursor))]

    def _call_rule(self, lark: Lark, function: Function) -> str:
        return f"{literal('call:' + function.name)} {_GemmaValues(lark, function).value(function.schema)}"


class _GemmaValues(ValueGrammar):
    comma, colon = ",", ":"

    def ordered(self, keys: Iterable[str]) -> list[str]:
        return _in_order(keys)

    def string(self, schema: Schema) -> str:
        text, quote = self.bare_string(schema, [_QUOTE]), self.lark.tag(_QUOTE)
        if self.lark.has_token(_QUOTE):
            return f"{quote} {text} {quote}"
        return self.lark.terminal(f"{quote} {text} {quote}")

    def key(self, name: str | None) -> str:
        if name is None:
            return FREE_KEY
        return literal(name) if re.fullmatch(_BARE_KEY, name) else super().key(name)


def _in_order(keys: Iterable[str]) -> list[str]:
    """Gemma's template sorts keys, so that is the order in which the model has learned to write them."""
    return sorted(keys, key=str.lower)


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(value[key])}" for key in _in_order(value)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else json.dumps(value)


def _read_value(cursor: Cursor) -> Any:
    def member() -> tuple[str, Any]:
        key = (cursor.accept(_STRING) or cursor.expect(f"({_BARE_KEY})"))[1]
        cursor.expect(":")
        return key, _read_value(cursor)

    if cursor.accept(r"\{"):
        return dict(cursor.items(member, "}"))
    if cursor.accept(r"\["):
        return cursor.items(lambda: _read_value(cursor), "]")
    string = cursor.accept(_STRING)
    return string[1] if string else cursor.value()
