"""The format of LFM2, whose calls look like Python's. They are only ever read, and never run."""

import json
from dataclasses import dataclass
from typing import Any

from dspark._text.answers.formats.base import CallFormat, ParsedCall
from dspark._text.answers.formats.cursor import Cursor
from dspark._text.answers.formats.values import ValueGrammar
from dspark._text.answers.lark import Lark, literal
from dspark._text.answers.tools import Function, ToolUse

_NAME = r"""([^\s=,()\[\]<"'][^\n=,()<"']*)"""
"""A tool's names need not be Python's identifiers: `get-tide` and `from` are common."""


@dataclass(frozen=True, kw_only=True)
class PythonCalls(CallFormat):
    """A call is `tide(port="Oslo", days=2)`."""

    opener: str = "<|tool_call_start|>"
    closer: str = "<|tool_call_end|>"
    is_list: bool = True

    def _write_call(self, call: ParsedCall) -> str:
        arguments = (f"{key}={_written(value)}" for key, value in call.arguments.items())
        return f"{call.name}({', '.join(arguments)})"

    def _parse(self, cursor: Cursor, tools: ToolUse) -> list[ParsedCall]:
        def argument() -> tuple[str, Any]:
            return cursor.expect(f"{_NAME}=")[1].rstrip(), cursor.value()

        def call() -> ParsedCall:
            return ParsedCall(cursor.expect(rf"{_NAME}\(")[1].rstrip(), dict(cursor.items(argument, ")")))

        return cursor.items(call, "]") if cursor.accept(r"\[") else [call()]

    def _call_rule(self, lark: Lark, function: Function) -> str:
        values = ValueGrammar(lark, function)
        arguments = values.arguments(lambda key, schema: f'{key} "=" {values.value(schema)}', separator=", ")
        return f'{literal(function.name + "(")} {arguments} ")"'


def _written(value: Any) -> str:
    return str(value) if isinstance(value, bool | None) else json.dumps(value, ensure_ascii=False)
