"""The grammar for a function's arguments, in the formats that do not write them as one JSON object.

llguidance compiles a schema only to JSON. So objects, lists and bare strings are spelled out here, and llguidance is
left with numbers and quoted strings. The grammar may allow less than the schema does, such as no unlisted keys.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dspark._text.answers import schemas
from dspark._text.answers.alternatives import Alternatives
from dspark._text.answers.lark import ANY_TEXT, Lark, literal, regex
from dspark._text.answers.schemas import Schema
from dspark._text.answers.tools import Function

Member = Callable[[str, Any], str]
"""Takes the expression for a key and the schema of its value, and returns the expression for the two together."""

FREE_KEY = "/[A-Za-z0-9_][A-Za-z0-9_.-]*/"
"""This matches a bare key that the schema does not name."""

_CONSTANTS = {True: '("true" | "True")', False: '("false" | "False")', None: '("null" | "None")'}
"""Templates print these as JSON does in some places, and as Python does in others."""
_LEAF_KEYWORDS = {
    *("type", "const", "minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_DATE = r"\d{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d)|(?:0[13-9]|1[0-2])-30|(?:0[13578]|1[02])-31)"
_HOUR_AND_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_HOUR_AND_MINUTE})"
_BARE_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_ANCHOR = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|([$^])", re.DOTALL)
"""Escapes and classes are matched too, so that a `^` or a `$` inside one is passed over."""


class ValueGrammar:
    """Writes the rules for one function's values, in JSON's notation. A subclass may change the notation."""

    comma, colon = ", ", ": "

    def __init__(self, lark: Lark, function: Function) -> None:
        self.lark, self._function = lark, function
        self._alternatives = Alternatives(function)
        self._rules: dict[str, str] = {}

    def arguments(self, member: Member, *, separator: str) -> str:
        """Matches the function's arguments, with bare keys, and with nothing around them."""

        def key(name: str | None) -> str:
            return FREE_KEY if name is None else literal(name)

        return self.one_of(self._function.schema, lambda each: self._members(each, key, member, separator))

    def value(self, schema: Any) -> str:
        """Matches what a schema allows. Equal schemas share a rule, which is also how one can contain itself."""
        text = json.dumps(schema)
        if text not in self._rules:
            self._rules[text] = self.lark.declare()
            self.lark.define(self._rules[text], self.one_of(schema, self._of_one_type))
        return self._rules[text]

    def one_of(self, schema: Any, expression: Callable[[Schema], str]) -> str:
        """Matches the expression of any of a schema's alternatives."""
        if not (alternatives := self._alternatives.of(schema)):
            self._alternatives.refuse("has a part that allows no value")
        return self.lark.rule(" | ".join(map(expression, alternatives)))

    def bare_string(self, schema: Schema, excluded: Sequence[str]) -> str:
        """Returns a terminal for a string that has no quotes or escapes, and so cannot hold the tags that end it."""
        if "const" in schema:
            return literal(schema["const"])
        schema = schemas.enforceable(schema, lenient=not self._function.is_strict)
        conditions = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
        conditions.append(f"~({ANY_TEXT} ({' | '.join(map(literal, excluded))}) {ANY_TEXT})")
        if "pattern" in schema:
            conditions.append(_containing(schema["pattern"]))
        if schema.get("format") in _BARE_FORMATS:
            conditions.append(regex(_BARE_FORMATS[schema["format"]]))
        elif "format" in schema:
            self._alternatives.cannot_enforce(f"the format {schema['format']!r:.40}")
        return self.lark.terminal(" & ".join(conditions))

    def ordered(self, keys: Iterable[str]) -> list[str]:
        return list(keys)

    def string(self, schema: Schema) -> str:
        return self._json(schema)

    def key(self, name: str | None) -> str:
        """Matches an object's key. None stands for any key."""
        return self.value({"type": "string"} if name is None else {"const": name})

    def _of_one_type(self, schema: Schema) -> str:
        match schema["type"]:
            case "object":
                members = self._members(schema, self.key, self._member, self.comma)
                return f'"{{" {members} "}}"'
            case "array":
                return f'"[" {self._items(schema)} "]"'
            case "string":
                return self.string(schema)
            case "boolean" if "const" not in schema:
                return f"{_CONSTANTS[True]} | {_CONSTANTS[False]}"
            case "boolean" | "null":
                return _CONSTANTS[schema.get("const")]
            case _:
                return self._json(schema)

    def _json(self, schema: Schema) -> str:
        leaf = {keyword: value for keyword, value in schema.items() if keyword in _LEAF_KEYWORDS}
        return self.lark.json(leaf, lenient=not self._function.is_strict)

    def _member(self, key: str, schema: Any) -> str:
        return f"{key} {literal(self.colon)} {self.value(schema)}"

    def _members(self, schema: Schema, key: Callable[[str | None], str], member: Member, separator: str) -> str:
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        listed = dict(schema.get("properties", {}))
        listed |= {name: others for name in required if name not in listed}
        comma = literal(separator)
        if not listed and others is not False:
            free = self.lark.rule(member(key(None), others))
            return f"({free} ({comma} {free})*)?"
        # Going backwards, these match the remaining members: if none has been written yet, and if one has.
        as_first = as_later = '""'
        for name in reversed(self.ordered(name for name in listed if listed[name] is not False or name in required)):
            one = self.lark.rule(member(key(name), listed[name]))
            if name in required:
                as_first, as_later = f"{one} {as_later}", f"{comma} {one} {as_later}"
            else:
                as_first, as_later = f"{one} {as_later} | {as_first}", f"({comma} {one})? {as_later}"
            as_first, as_later = self.lark.rule(as_first), self.lark.rule(as_later)
        return as_first

    def _items(self, schema: Schema) -> str:
        least, most, comma = schema.get("minItems", 0), schema.get("maxItems"), literal(self.comma)
        first = [self.value(each) for each in schema.get("prefixItems", [])[:most]]
        if len(first) == most or schema.get("items") is False:
            return f" {comma} ".join(first)
        item, written = self.value(schema.get("items", True)), len(first) or 1
        more = f"({comma} {item}){{{max(least - written, 0)},{'' if most is None else most - written}}}"
        items = f"{f' {comma} '.join(first or [item])} {'' if most == written else more}"
        return items if first or least else f"({items})?"


def _containing(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, unless it has anchors, which Lark's expressions lack."""
    anchors = {found[1] for found in _ANCHOR.finditer(pattern)}
    body = _ANCHOR.sub(lambda found: "" if found[1] else found[0], pattern)
    return f"({'' if '^' in anchors else ANY_TEXT} {regex(f'(?:{body})')} {'' if '$' in anchors else ANY_TEXT})"
