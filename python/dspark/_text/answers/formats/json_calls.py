"""The formats whose arguments are a JSON object, which llguidance holds to its schema."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dspark._text.answers.formats.base import CallFormat, ParsedCall
from dspark._text.answers.formats.cursor import Cursor
from dspark._text.answers.lark import Lark, literal
from dspark._text.answers.tools import Function, ToolUse

CALL_ID, _ARGUMENTS = "[CALL_ID]", "[ARGS]"


@dataclass(frozen=True, kw_only=True)
class JsonCalls(CallFormat):
    """A call is `{"name": "tide", "arguments": {"port": "Oslo"}}`."""

    arguments_key: str = "arguments"

    def _write_call(self, call: ParsedCall) -> str:
        return json.dumps({"name": call.name, self.arguments_key: call.arguments}, ensure_ascii=False)

    def _parse(self, cursor: Cursor, tools: ToolUse) -> list[ParsedCall]:
        value = cursor.json()
        return [_as_call(each) for each in (value if isinstance(value, list) else [value])]

    def _call_rule(self, lark: Lark, function: Function) -> str:
        start = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "{self.arguments_key}": '
        return f'{literal(start)} {lark.json(function.schema, lenient=not function.is_strict)} "}}"'


@dataclass(frozen=True, kw_only=True)
class MistralCalls(CallFormat):
    """A call is `tide[ARGS]{"port": "Oslo"}`. Some models put an id after the name, which is not kept."""

    opener: str = "[TOOL_CALLS]"
    inner_tags: tuple[str, ...] = (CALL_ID, _ARGUMENTS)

    def _write_call(self, call: ParsedCall) -> str:
        return f"{call.name}{_ARGUMENTS}{json.dumps(call.arguments, ensure_ascii=False)}"

    def _parse(self, cursor: Cursor, tools: ToolUse) -> list[ParsedCall]:
        name = cursor.expect(r"([^\[\s][^\[\n]*)(?:\[CALL_ID\][^\[]*)?\[ARGS\]\s*(?=\{)")[1]
        return [ParsedCall(name.rstrip(), cursor.json())]

    def _call_rule(self, lark: Lark, function: Function) -> str:
        call_id = f"({lark.tag(CALL_ID)} /[a-zA-Z0-9]{{9}}/)?" if lark.has_token(CALL_ID) else ""
        arguments = lark.json(function.schema, lenient=not function.is_strict)
        return f"{literal(function.name)} {call_id} {lark.tag(_ARGUMENTS)} {arguments}"


def _as_call(value: Any) -> ParsedCall:
    fields = value if isinstance(value, dict) else {}
    arguments = fields.get("arguments", fields.get("parameters", {}))
    if isinstance(arguments, str):  # Some models write the arguments as a string of JSON.
        with suppress(ValueError):
            arguments = json.loads(arguments)
    return ParsedCall(fields.get("name"), arguments)
