"""The format of Qwen3.5 and Qwen3-Coder, which has a tag for the function and one for each argument.

A string is written bare, and any other value as JSON. So only the tool's schema tells the number 12 from the text "12".
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dspark._text.answers.alternatives import Alternatives, is_of
from dspark._text.answers.formats.base import CallFormat, ParsedCall
from dspark._text.answers.formats.cursor import Cursor
from dspark._text.answers.formats.values import ValueGrammar
from dspark._text.answers.lark import Lark, literal
from dspark._text.answers.tools import Function, ToolUse
from dspark.errors import InvalidArgument

_END_OF_VALUE = "\n</parameter>\n"
_PARAMETER = (
    r"<parameter=([^>\n]+)>\n?(.*?)(?:\n?</parameter>\s*|\n)"
    r"(?=<parameter=|</function>)"  # Models now and then leave out `</parameter>`.
)
_NOT_IN_A_VALUE = ("</parameter>", "<parameter=", "</function>")


@dataclass(frozen=True, kw_only=True)
class XmlCalls(CallFormat):
    """A call is `<function=tide> <parameter=port> Oslo </parameter> </function>`, with newlines for those spaces."""

    opener: str = "<tool_call>"
    closer: str = "</tool_call>"
    padding: str = "\n"

    def _write_call(self, call: ParsedCall) -> str:
        parameters = (f"<parameter={key}>\n{_written(value)}{_END_OF_VALUE}" for key, value in call.arguments.items())
        return f"<function={call.name}>\n{''.join(parameters)}</function>"

    def _parse(self, cursor: Cursor, tools: ToolUse) -> list[ParsedCall]:
        name, texts = cursor.expect(r"<function=([^>\n]+)>")[1], {}
        while not cursor.accept("</function>"):
            key, text = cursor.expect(_PARAMETER).groups()
            texts[key] = text
        types = _argument_types(tools, name)
        return [ParsedCall(name, {key: _typed(text, types.get(key, set())) for key, text in texts.items()})]

    def _call_rule(self, lark: Lark, function: Function) -> str:
        values = ValueGrammar(lark, function)

        def ended(alternative: dict[str, Any]) -> str:
            if alternative["type"] != "string":
                return f"{values.value(alternative)} {literal(_END_OF_VALUE)}"
            return lark.terminal(f"{values.bare_string(alternative, _NOT_IN_A_VALUE)} {literal(_END_OF_VALUE)}")

        def parameter(key: str, schema: Any) -> str:
            return rf'"<parameter=" {key} ">\n" {values.one_of(schema, ended)}'

        start = f"<function={function.name}>\n"
        return f'{literal(start)} {values.arguments(parameter, separator="")} "</function>"'


def _written(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else str(value)


def _argument_types(tools: ToolUse, name: str) -> dict[str, set[str]]:
    """Returns the types that each of a function's arguments may have, as far as its schema can be understood."""
    types: dict[str, set[str]] = {}
    if name in tools.functions:
        with suppress(InvalidArgument, RecursionError):
            function = tools.function(name)
            alternatives = Alternatives(function._replace(is_strict=False))
            for arguments in alternatives.of(function.schema):
                for key, schema in arguments.get("properties", {}).items():
                    types.setdefault(key, set()).update(each["type"] for each in alternatives.of(schema))
    return types


def _typed(text: str, types: set[str]) -> Any:
    """Returns the value that a text spells, or the text itself if that is what the schema asks for."""
    cursor = Cursor(text)
    try:
        value = cursor.value()
        cursor.expect(r"\Z")
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str):
        return text
    return text if "string" in types and not is_of(value, types) else value
