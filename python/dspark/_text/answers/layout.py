"""The parts that an answer may have, and the grammar that holds it to them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from dspark._text.answers import structured
from dspark._text.answers.calls import HERMES
from dspark._text.answers.formats.base import CallFormat
from dspark._text.answers.lark import ANY_TEXT, Lark, literal
from dspark._text.answers.reasoning import THINK, ReasoningFormat
from dspark._text.answers.tools import ToolUse

_TEXT_THAT_IS_NO_JSON = r"/\s*[^{\s](?s:.*)/"


@dataclass(frozen=True, kw_only=True)
class AnswerLayout:
    """An answer is some reasoning, some text and some calls, in that order. The default is text alone."""

    reasoning: Literal["none", "optional", "begun"] = "none"
    """It has "begun" if the prompt ends inside it."""
    reasoning_format: ReasoningFormat = THINK
    tools: ToolUse | None = None
    calls: CallFormat = HERMES

    @property
    def tags(self) -> list[str]:
        """The tags that a reader of the answer must see."""
        of_reasoning = [self.reasoning_format.opener, self.reasoning_format.closer] if self.reasoning != "none" else []
        return of_reasoning + (self.calls.tags if self.tools else [])

    def grammar(self, structured_outputs: Mapping[str, Any] | None, tag_ids: Mapping[str, int]) -> str | None:
        """Returns the grammar's source, or None if anything may be written. Reasoning is never constrained."""
        if not structured_outputs and not (self.tools and self.tools.needs_grammar):
            return None
        lark = Lark(tag_ids)
        answer = self._answer_rule(lark, structured_outputs)
        if self.reasoning == "none":
            return lark.source(answer)
        form = self.reasoning_format
        rest = lark.text_through(form.closer) + " " + literal("\n" * form.newlines_after)
        reasoning = rest if self.reasoning == "begun" else f"({lark.tag(form.opener)} {literal(form.label)} {rest})?"
        return lark.source(f"{reasoning} {lark.rule(answer)}")

    def _answer_rule(self, lark: Lark, structured_outputs: Mapping[str, Any] | None) -> str:
        if not self.tools:
            assert structured_outputs
            return structured.rule(lark, structured_outputs)
        opener = self.calls.opener
        rest = self.calls.rule(lark, self.tools)
        calls = f"{lark.tag(opener)} {rest}"
        if self.tools.is_required:
            return calls
        if structured_outputs:
            return f"{calls} | {structured.rule(lark, structured_outputs)}"
        if not opener:
            return f"{calls} | {_TEXT_THAT_IS_NO_JSON}"
        return f"{lark.text_through(opener)} {rest} | {ANY_TEXT}"
