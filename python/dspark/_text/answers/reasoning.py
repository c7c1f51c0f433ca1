"""The tags between which model families write their reasoning."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    opener: str
    label: str = ""
    """The ordinary text that always follows the opener."""
    closer: str
    newlines_after: int = 0
    """How many newlines part the closer from the answer."""

    @property
    def start(self) -> str:
        return self.opener + self.label


THINK = ReasoningFormat(opener="<think>", closer="</think>", newlines_after=2)
"""Qwen3, DeepSeek-R1 and most others write this."""
_FORMATS = (
    THINK,
    ReasoningFormat(opener="[THINK]", closer="[/THINK]"),  # Magistral and Ministral 3
    ReasoningFormat(opener="<|channel>", label="thought", closer="<channel|>"),  # Gemma 4
)


def reasoning_format(template_text: str, tags: Collection[str] = ()) -> ReasoningFormat | None:
    """Returns the format that a chat template mentions, or else the one for which the tokenizer has `tags`."""
    mentioned = [each for each in _FORMATS if each.opener in template_text or each.closer in template_text]
    return next(iter(mentioned or [each for each in _FORMATS if each.closer in tags]), None)
