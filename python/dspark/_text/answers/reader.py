"""Takes an answer apart as it is written. The parts are the same however the text is cut into pieces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from dspark._text.answers.formats.base import Call
from dspark._text.answers.layout import AnswerLayout


@dataclass
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[Call] = field(default_factory=list)


class AnswerReader:
    """Holds back only what may yet turn out to be a tag or a call. A call that cannot be read stays in the text.

    Each state is a method. It takes what it can from the held text, and returns the next state, or None to wait.
    """

    def __init__(self, layout: AnswerLayout) -> None:
        self._layout = layout
        first_states = {"none": self._text, "optional": self._start, "begun": self._before_reasoning}
        self._state: _State = first_states[layout.reasoning]
        self._held, self._parts = "", Parts()
        self._is_final = self._has_text = self._has_calls = False

    def feed(self, text: str, is_final: bool) -> Parts:
        """Takes the next piece of the answer, and returns what has become certain."""
        self._held, self._is_final, self._parts = self._held + text, is_final, Parts()
        while following := self._state():
            self._state = following
        return self._parts

    def _start(self) -> "_State | None":
        start, opening = self._held.lstrip(), self._layout.reasoning_format.start
        if start.startswith(opening):
            self._held = start.removeprefix(opening)
            return self._before_reasoning
        return None if opening.startswith(start) and not self._is_final else self._text

    def _before_reasoning(self) -> "_State | None":
        self._held = self._held.lstrip("\n")
        return self._reasoning if self._held else None

    def _reasoning(self) -> "_State | None":
        closer = self._layout.reasoning_format.closer
        reasoning, tag, rest = self._held.partition(closer)
        if not tag:
            self._parts.reasoning += self._take(self._certain_length(closer))
            return None
        self._parts.reasoning += reasoning.rstrip()
        self._held = rest
        return self._after_reasoning

    def _after_reasoning(self) -> "_State | None":
        gap = "\n" * self._layout.reasoning_format.newlines_after
        if gap.startswith(self._held) and not self._is_final:
            return None
        self._held = self._held[: len(gap)].lstrip("\n") + self._held[len(gap) :]
        return self._text

    def _text(self) -> "_State | None":
        opener = self._layout.calls.opener
        if not self._layout.tools or (not opener and self._has_text):
            self._give_text(len(self._held))
            return None
        if not opener:
            return self._bare_call
        text, tag, _ = self._held.partition(opener)
        if tag:
            self._give_text(len(text.rstrip()))
            return self._call
        text = self._held[: self._certain_length(opener)]
        self._give_text(len(text.rstrip() if self._has_calls else text))
        return None

    def _call(self) -> "_State | None":
        assert self._layout.tools
        form = self._layout.calls
        start = self._held.index(form.opener) + len(form.opener)
        if (reading := form.read(self._held[start:], self._layout.tools, self._is_final)) is None:
            return None
        if reading.calls:
            self._give_calls(reading.calls, start + reading.length)
        else:
            self._give_text(start)
        return self._text

    def _bare_call(self) -> "_State | None":
        """Reads a call that has no opener. A semicolon may come between two of them."""
        assert self._layout.tools
        body = self._held.lstrip().removeprefix(";").lstrip() if self._has_calls else self._held.lstrip()
        if not body and (self._has_calls or not self._is_final):
            return None
        if body.startswith("{"):
            if (reading := self._layout.calls.read(body, self._layout.tools, self._is_final)) is None:
                return None
            if reading.calls and reading.calls[0].name in self._layout.tools.functions:
                self._give_calls(reading.calls, len(self._held) - len(body) + reading.length)
                return self._bare_call
        self._has_text = True
        return self._text

    def _certain_length(self, tag: str) -> int:
        """Returns how much of the held text is neither the start of `tag` nor the whitespace before that."""
        if self._is_final:
            return len(self._held)
        begun = next(length for length in reversed(range(len(tag))) if self._held.endswith(tag[:length]))
        return len(self._held[: len(self._held) - begun].rstrip())

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _give_text(self, length: int) -> None:
        self._parts.text += self._take(length)

    def _give_calls(self, calls: Sequence[Call], length: int) -> None:
        self._take(length)
        self._parts.calls += calls
        self._has_calls = True


_State = Callable[[], "_State | None"]
