"""The prompts that a training run answers."""

import itertools
import time
from collections.abc import Sequence

from dspark._chat import Conversation
from dspark._llm import LLM
from dspark._params import SamplingParams
from dspark._requests import Mailbox, Request
from dspark._results import join
from dspark.errors import InvalidArgument

_FEWEST = 8
_MARK = "\ue000"


def write_own(llm: LLM, seconds: float, seed: int) -> list[Conversation]:
    """Has the target write prompts: it continues a user's turn, or with no chat template, an empty text."""
    text = llm._text
    if text.template:
        rendered = text.template.render([{"role": "user", "content": _MARK}], None, {})
        opening = text.encode(rendered.partition(_MARK)[0], add_special_tokens=False)
    else:
        opening = text.end_tokens or text.encode("\n")
    deadline = time.monotonic() + seconds
    indices = itertools.takewhile(lambda index: index < 2 * _FEWEST or time.monotonic() < deadline, itertools.count())
    params = (
        SamplingParams(max_tokens=64 if text.template else 16, min_tokens=4, min_p=0.02, seed=seed << 32 | index)
        for index in indices
    )
    finished = Mailbox(llm.engine).run((Request(opening, each) for each in params), 2 * _FEWEST)
    return [prompt for _, deltas in finished if (prompt := join(deltas).text.strip())]


def split(llm: LLM, prompts: Sequence[Conversation]) -> tuple[list[list[int]], list[list[int]]]:
    """Token ids to train on, and to hold out. Prompts that leave no room for an answer are passed over."""
    text, room = llm._text, llm.engine.max_context - 16
    encoded = (
        text.encode(each) if isinstance(each, str) and not text.template else text.encode_chat(each) for each in prompts
    )
    usable = [list(tokens) for tokens in dict.fromkeys(map(tuple, encoded)) if 0 < len(tokens) <= room]
    if len(usable) < _FEWEST:
        raise InvalidArgument(
            f"training needs at least {_FEWEST} different prompts that fit the model's context, and got {len(usable)}; "
            "thousands are better"
        )
    held_out = min(max(len(usable) // 10, 2), 200)
    return usable[:-held_out], usable[-held_out:]
