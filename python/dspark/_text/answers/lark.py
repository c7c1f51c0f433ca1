"""Builds the source that llguidance compiles: a main grammar in Lark's syntax, and others that it refers to by name."""

import json
import re
from collections.abc import Mapping
from typing import Any

from dspark._text.answers import schemas
from dspark.errors import InvalidArgument

_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""Free whitespace would let a model write blank lines for ever, and would leave fewer tokens forced."""

ANY_TEXT = "/(?s:.*)/"


class Lark:
    """Collects rules. Each method returns an expression that other rules can use.

    A user's schema or grammar is kept as a grammar of its own, so nothing in it can change the rules around it.
    """

    def __init__(self, tag_ids: Mapping[str, int]) -> None:
        self._tag_ids = tag_ids
        self._rules: dict[str, str] = {}
        self._parts: dict[str, dict[str, Any]] = {}

    def source(self, start: str) -> str:
        main = {"name": "main", "lark_grammar": "\n".join([f"start: {start}", *self._rules.values()])}
        return json.dumps({"grammars": [main, *self._parts.values()]}, separators=(",", ":"))

    def rule(self, body: str, options: str = "") -> str:
        name = self.declare()
        self.define(name, body, options)
        return name

    def declare(self) -> str:
        """Returns the name of a rule that `define` will give a body, so that the body can use the name."""
        name = f"rule_{len(self._rules)}"
        self._rules[name] = ""
        return name

    def define(self, name: str, body: str, options: str = "") -> None:
        self._rules[name] = f"{name}{options}: {body}"

    def terminal(self, body: str) -> str:
        """Matches texts and regular expressions as one lexeme. The lexer never backs up from one lexeme to another."""
        name = f"TEXT_{len(self._rules)}"
        self.define(name, body)
        return name

    def has_token(self, tag: str) -> bool:
        return tag in self._tag_ids

    def tag(self, text: str) -> str:
        """Matches a tag such as `<think>`, as one token if the model has such a token."""
        token = self._tag_ids.get(text)
        return literal(text) if token is None else f"<[{token}]>"

    def text_through(self, tag: str) -> str:
        """Matches any text, up to and including the first `tag`, even if that is spelled with ordinary tokens."""
        spelled = self.rule(f"{ANY_TEXT} {literal(tag)}", "[lazy]")
        if tag not in self._tag_ids:
            return spelled
        return self.rule(f"{spelled} | {ANY_TEXT} {self.tag(tag)}")

    def json(self, schema: schemas.Schema, *, lenient: bool = False) -> str:
        """Matches the JSON that a schema allows. If `lenient`, a keyword that cannot be enforced is no error."""
        options = _JSON_LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
        try:
            return self._part(json_schema={"x-guidance": options, **schemas.enforceable(schema, lenient=lenient)})
        except RecursionError:
            raise InvalidArgument("the schema is nested too deeply; flatten it, or use $defs") from None

    def grammar(self, text: str) -> str:
        return self._part(lark_grammar=text)

    def _part(self, **definition: Any) -> str:
        text = json.dumps(definition)
        part = self._parts.setdefault(text, {"name": f"part_{len(self._parts)}", **definition})
        return f"@{part['name']}"


def literal(text: str) -> str:
    return json.dumps(text) if text else ""


def regex(pattern: str) -> str:
    """Escapes what would end the expression early. Digits are ASCII, or a model would now and then write others."""
    escapes = {r"\d": "[0-9]", "/": r"\/", "\n": r"\n", "\\\n": r"\n"}
    return "/" + re.sub(r"\\.|[/\n]", lambda found: escapes.get(found[0], found[0]), pattern, flags=re.DOTALL) + "/"
