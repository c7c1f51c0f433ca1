"""Refuses a prompt that is far too long for the context, at a cost that does not grow with the excess.

No number of characters proves that a text is too long, because a normalizer may delete characters and one unknown token
may stand for many. So a long text is counted a chunk at a time, until the count is beyond doubt. A text that is only a
little too long passes, and the engine refuses it with the exact count.
"""

import re

from dspark._text.vocabulary import Vocabulary
from dspark.errors import InvalidArgument

MAX_CHARACTERS = 1 << 24
"""The most characters that a prompt may have, however large the model's context is."""
CHUNK = 1 << 15
"""The characters that are tokenized at a time."""
_TOKENS_AT_A_CUT = 16
"""Cutting a text can add a few tokens, so each chunk is counted as that many fewer."""
_CHARACTERS_PER_TOKEN = 6
"""This is more than ordinary text has, so that a prompt that fits is seldom tokenized twice."""


class PromptTooLong(InvalidArgument):
    """A prompt leaves no room in the context for an answer."""


def check_characters(count: int) -> None:
    if count > MAX_CHARACTERS:
        raise InvalidArgument(f"the prompt has too many characters: the limit is {MAX_CHARACTERS}; shorten it")


def check_length(text: str, vocabulary: Vocabulary, max_context: int | None) -> None:
    if max_context is None or len(text) <= max(CHUNK, _CHARACTERS_PER_TOKEN * max_context):
        return
    text, count = _without_stripped_space(text, vocabulary), 0
    for start in range(0, len(text), CHUNK):
        count += max(0, len(vocabulary.encode(text[start : start + CHUNK])) - _TOKENS_AT_A_CUT)
        check_count(count, max_context)


def check_count(tokens: int, max_context: int | None) -> None:
    """Refuses a count so far beyond the context that no error of an estimate could explain it."""
    if max_context is not None and tokens > 2 * max_context + 256:
        raise PromptTooLong(
            f"the prompt has far more than {max_context} tokens, and the context holds {max_context}, "
            "the answer included; shorten it"
        )


def _without_stripped_space(text: str, vocabulary: Vocabulary) -> str:
    """Leaves out the space that added tokens absorb.

    A token with `lstrip` or `rstrip` takes in any amount of space beside it, even from another chunk.
    """
    stripping = [re.escape(token.content) for token in vocabulary.added_tokens.values() if token.lstrip or token.rstrip]
    if not stripping:
        return text
    parts = re.split(f"({'|'.join(stripping)})", text)
    return "".join(part.strip() for part in parts) if len(parts) > 1 else text
