"""Reads the values in a call, which models spell as JSON does, as Python does, or as a mixture of the two."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

_Item = TypeVar("_Item")

_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_DOUBLE_QUOTED = r'"(?:[^"\\]|\\.)*"'
_SINGLE_QUOTED = r"'(?:[^\\]|\\.)*?'(?=\s*[,:)\]}])"
"""Some templates escape no apostrophes, so one ends a string only where a value can end."""
_ESCAPES = {"'": r"\'", "\n": r"\n", "\r": r"\r", "\0": r"\x00", "\\": r"\\"}
_ESCAPED_OR_BARE = re.compile(r"""\\[\\'"abfnrtvxuU0-3]|['\n\r\0\\]""")
"""This matches one of Python's escapes, or else a character that Python would want escaped."""
_JSON = json.JSONDecoder()


class Cursor:
    """A place in a text. A method skips whitespace, and raises ValueError if the text does not go on as it expects."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.position = 0

    def accept(self, pattern: str) -> re.Match[str] | None:
        """Moves past a regular expression, if it comes next."""
        found = re.compile(rf"\s*(?:{pattern})", re.DOTALL).match(self._text, self.position)
        if found:
            self.position = found.end()
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        if found := self.accept(pattern):
            return found
        raise ValueError(f"expected {pattern}")

    def items(self, read_item: Callable[[], _Item], closer: str) -> list[_Item]:
        """Reads items with commas between them, up to and including a closing bracket."""
        items = []
        while not self.accept(re.escape(closer)):
            items.append(read_item())
            self.expect(rf",|(?={re.escape(closer)})")
        return items

    def json(self) -> Any:
        self.accept("")
        value, self.position = _JSON.raw_decode(self._text, self.position)
        return value

    def value(self) -> Any:
        """Reads a literal of JSON's or of Python's."""
        if self.accept(r"\{"):
            return dict(self.items(self._member, "}"))
        if bracket := self.accept(r"([\[(])"):
            return self.items(self.value, "]" if bracket[1] == "[" else ")")
        if self.accept("(?=[\"'])"):
            return self._string()
        return self.scalar()

    def scalar(self) -> Any:
        """Reads a number, a boolean or a null."""
        word = self.expect(r"([\w.+-]+)")[1]
        return _CONSTANTS[word] if word in _CONSTANTS else json.loads(word)

    def _member(self) -> tuple[Any, Any]:
        key = self._string() if self.accept("(?=[\"'])") else self.scalar()
        self.expect(":")
        return key, self.value()

    def _string(self) -> str:
        quoted = self.expect(f"({_DOUBLE_QUOTED}|{_SINGLE_QUOTED})")[1]
        with suppress(ValueError):
            return str(json.loads(quoted, strict=False))
        body = _ESCAPED_OR_BARE.sub(lambda found: _ESCAPES.get(found[0], found[0]), quoted[1:-1])
        try:
            return str(ast.literal_eval(f"'{body}'"))
        except SyntaxError as error:
            raise ValueError(error.msg) from None
