"""What every format of tool calls does: it writes calls, reads them, and gives the grammar for them."""

import abc
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dspark._text.answers.formats.cursor import Cursor
from dspark._text.answers.lark import Lark, literal
from dspark._text.answers.tools import Function, ToolUse
from dspark.errors import InvalidArgument


class Call(NamedTuple):
    name: str
    arguments: str
    """The JSON of an object."""


class ParsedCall(NamedTuple):
    """A call whose arguments are Python's values. Nothing in it has been checked."""

    name: Any
    arguments: Any


class Reading(NamedTuple):
    """What stands after an opener: some calls and their length in characters, or no calls if it is other text."""

    calls: Sequence[Call] = ()
    length: int = 0


@dataclass(frozen=True, kw_only=True)
class CallFormat(abc.ABC):
    """Calls stand between an opener and a closer. A subclass says how one call is spelled."""

    opener: str
    """Without one, a call is known only by being all of the answer, and by naming one of the tools."""
    closer: str = ""
    padding: str = ""
    """The whitespace beside the opener and the closer."""
    is_list: bool = False
    """Whether one opener is followed by all the calls, in square brackets."""
    inner_tags: tuple[str, ...] = ()
    """The tags inside a call, for which a model may have special tokens."""

    @property
    def tags(self) -> list[str]:
        return [self.opener, self.closer, *self.inner_tags]

    def write(self, calls: Sequence[ParsedCall]) -> str:
        bodies = [self._write_call(call) for call in calls]
        if self.is_list:
            bodies = [f"[{', '.join(bodies)}]"]
        return self.padding.join(part for body in bodies for part in (self.opener, body, self.closer))

    def read(self, text: str, tools: ToolUse, is_final: bool) -> Reading | None:
        """Reads the text after an opener. Returns None if that takes more of the answer."""
        if self.closer not in text and not is_final:
            return None
        cursor = Cursor(text)
        try:
            calls = [_checked(call) for call in self._parse(cursor, tools)]
        except (ValueError, RecursionError):
            return Reading() if is_final else None
        if not calls or None in calls:
            return Reading()
        end, rest = cursor.position, text[cursor.position :].lstrip()
        if self.closer and rest.startswith(self.closer):
            end = len(text) - len(rest) + len(self.closer)
        elif self.closer and self.closer.startswith(rest):
            if not is_final:
                return None
            end = len(text)
        return Reading([call for call in calls if call], end)

    def rule(self, lark: Lark, tools: ToolUse) -> str:
        """Returns the grammar for what follows the first opener."""
        try:
            call = lark.rule(" | ".join(self._call_rule(lark, tools.function(name)) for name in tools.functions))
        except RecursionError:
            raise InvalidArgument("a tool's schema is nested too deeply; flatten it") from None
        if self.is_list:
            call = f'"[" {call} (", " {call})* "]"' if tools.allows_several else f'"[" {call} "]"'
        padding = literal(self.padding)
        closed = f"{padding} {call} {padding} {lark.tag(self.closer)}"
        if self.is_list or not tools.allows_several or not self.opener:
            return closed
        return f"{closed} ({padding} {lark.tag(self.opener)} {closed})*"

    @abc.abstractmethod
    def _write_call(self, call: ParsedCall) -> str: ...

    @abc.abstractmethod
    def _parse(self, cursor: Cursor, tools: ToolUse) -> list[ParsedCall]:
        """Reads the calls after one opener, or raises ValueError. More text must not change what has been read."""

    @abc.abstractmethod
    def _call_rule(self, lark: Lark, function: Function) -> str:
        """Returns the expression for one call to a function."""


def _checked(call: ParsedCall) -> Call | None:
    """Returns None for a call that JSON in UTF-8 cannot carry."""
    if not isinstance(call.name, str) or not isinstance(call.arguments, dict):
        return None
    try:
        arguments = json.dumps(call.arguments, ensure_ascii=False, allow_nan=False)
        (call.name + arguments).encode()
    except ValueError:
        return None
    return Call(call.name, arguments)
