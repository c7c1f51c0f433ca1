"""A request, and the form in which the core takes it."""

import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dspark import _core
from dspark._generation.engine.context import CallerContext
from dspark._generation.engine.grammars import Grammars
from dspark._generation.params import SamplingParams
from dspark._generation.processors import BoundProcessor
from dspark._text.answers.layout import AnswerLayout
from dspark.errors import InvalidArgument


class Request(NamedTuple):
    token_ids: Any
    params: SamplingParams
    stop_when: Callable[[list[int]], bool] | None = None
    """It is called with all the tokens after each new one, and returns whether to stop."""
    scored_prompt_tokens: int = 0
    """How many of the prompt's last tokens get logprobs too."""
    grammar: _core.Grammar | None = None
    """It takes the place of `params.structured_outputs`."""
    shown_tokens: Sequence[int] = ()
    """The text holds these even under `skip_special_tokens`."""
    cache_salt: int = 0
    """Requests share cached prefixes only if this is equal."""

    @property
    def has_callbacks(self) -> bool:
        return bool(self.params.logits_processors or self.stop_when)


class Submission:
    """A request as the core takes it, with callbacks that run in its caller's context.

    The garbage collector cannot see what the core holds, so the core gets only weak references. The caller keeps
    `callbacks` alive until the request is over.
    """

    def __init__(self, request: Request, context: CallerContext | None, grammars: Grammars) -> None:
        if request.params.n != 1:
            raise InvalidArgument("only generate, chat and the streams take n; leave it at 1, and repeat the prompt")
        self.grammar = request.grammar or grammars.compile(request.params, AnswerLayout())
        self.shown_tokens, self.cache_salt = request.shown_tokens, request.cache_salt
        self.token_ids, self.params = request.token_ids, request.params
        self.scored_prompt_tokens = request.scored_prompt_tokens
        self.callbacks: list[Callable[..., Any]] = []
        self.processors = [self._lend(BoundProcessor(each), context) for each in request.params.logits_processors]
        self.stop_when = self._lend(request.stop_when, context) if request.stop_when else None

    def _lend(self, callback: Callable[..., Any], context: CallerContext | None) -> Any:
        assert context is not None
        self.callbacks.append(functools.partial(context.run, callback))
        return weakref.proxy(self.callbacks[-1])


def cut_off(deadline: float, least: int) -> Callable[[list[int]], bool]:
    """Returns a `stop_when` that ends a request after the deadline, once it has `least` tokens with its prompt."""
    return lambda tokens: len(tokens) >= least and time.monotonic() > deadline
