"""What a request asks for."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

from dspark._generation.processors import LogitsProcessor
from dspark._support.checks import boolean, choice, integer, number, optional_integer
from dspark._text.answers import structured
from dspark.errors import InvalidArgument

_MOST_ANSWERS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample, and when to stop. The fields that vLLM has mean what they mean there.

    The defaults below apply to a `SamplingParams()` that you make. A call with no params uses the model's own,
    `llm.default_params`, which `dataclasses.replace` can vary.

    Args:
        n: How many answers each prompt gets. They differ even under a seed, unless decoding is greedy.
        max_tokens: The most tokens in an answer. None goes on to the end of the context.
        temperature: The logits are divided by this. 0 is greedy decoding.
        top_k: Sample only from this many of the likeliest tokens. 0 and -1 keep all.
        top_p: Sample only from the fewest likeliest tokens whose probabilities add up to this.
        min_p: Leave out tokens that are less likely than this share of the likeliest token's probability.
        seed: A number that makes sampling repeatable. None and -1 are no seed.
        stop: A string, or several, that end the answer. The text leaves the stop string out.
        include_stop_str_in_output: Whether the text keeps the stop string after all.
        stop_token_ids: Tokens that end the answer, beside the model's own end tokens.
        ignore_eos: Whether to go on past the model's own end tokens.
        min_tokens: The end tokens are masked until the answer has this many tokens, even under `ignore_eos`.
        repetition_penalty: Above 1, this discourages tokens that are in the prompt or the answer already.
        presence_penalty: This is subtracted from the logit of each token that is in the answer already.
        frequency_penalty: This is subtracted from a token's logit for each time that it is in the answer already.
        logit_bias: Numbers to add to logits, by token id. `-math.inf` forbids a token.
        logprobs: Return each token's log-probability, with those of this many of the likeliest tokens. -1 gives
            the whole vocabulary's.
        skip_special_tokens: Whether the text leaves out tokens such as `<|im_end|>`.
        structured_outputs: What the text must match: `{"json": schema}`, `{"regex": pattern}`, `{"choice": texts}` or
            `{"grammar": text}`. A schema may be a pydantic model, and a grammar is in Lark's syntax or in GBNF.
        rule: How drafts are judged. Both rules keep the model's distribution. Under "coupled", a seed gives one text
            whatever the drafter, schedule or batch. "rejection" accepts slightly more drafts. "auto" is coupled with
            a seed, and rejection without.
        logits_processors: Functions `fn(token_ids, logits) -> logits`. Each is called once for each emitted token,
            in order, with the prompt and the answer so far, and a float32 NumPy row that it may change. One that
            keeps state serves one request at a time, unless it has a `clone()` that makes one for each.

    Example:
        >>> params = dspark.SamplingParams(temperature=0.7, top_p=0.9, max_tokens=64, seed=0)
        >>> print(llm.chat("Name a colour.", params)[0].text)
    """

    n: int = 1
    max_tokens: int | None = 256
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    include_stop_str_in_output: bool = False
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    skip_special_tokens: bool = True
    structured_outputs: Mapping[str, Any] | None = None
    rule: Literal["auto", "coupled", "rejection"] = "auto"
    logits_processors: Sequence[LogitsProcessor] = ()

    def __post_init__(self) -> None:
        max_tokens = optional_integer("max_tokens", self.max_tokens, 1)
        min_tokens = integer("min_tokens", self.min_tokens, 0)
        if max_tokens is not None and min_tokens > max_tokens:
            raise InvalidArgument(f"min_tokens must be at most max_tokens, got {min_tokens} and {max_tokens}")
        choice("rule", self.rule, "auto", "coupled", "rejection")
        stop = _items("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        if not all(isinstance(text, str) and text for text in stop):
            raise InvalidArgument(f"stop must be a string or a list of strings, none empty; got {self.stop!r}")
        for text in stop:
            if any("\ud800" <= character <= "\udfff" for character in text):
                raise InvalidArgument(f"the stop string {text!r} is not valid Unicode; use UTF-8")
        seed = optional_integer("seed", self.seed, -(2**63), 2**64 - 1)
        processors = _items("logits_processors", self.logits_processors)
        if not all(map(callable, processors)):
            raise InvalidArgument("logits_processors must hold functions: fn(token_ids, logits) -> logits")
        if not isinstance(self.logit_bias or {}, Mapping):
            raise InvalidArgument(f"logit_bias must map token ids to numbers, got {self.logit_bias!r}")
        checked = {
            "n": integer("n", self.n, 1, _MOST_ANSWERS),
            "max_tokens": max_tokens,
            "temperature": number("temperature", self.temperature, 0),
            "top_k": integer("top_k", self.top_k, -1, 2**63 - 1),
            "top_p": number("top_p", self.top_p, 0, 1, above=True),
            "min_p": number("min_p", self.min_p, 0, 1),
            "seed": None if seed == -1 else seed,
            "stop": stop,
            "include_stop_str_in_output": boolean("include_stop_str_in_output", self.include_stop_str_in_output),
            "stop_token_ids": tuple(
                integer("each of stop_token_ids", token, 0) for token in _items("stop_token_ids", self.stop_token_ids)
            ),
            "ignore_eos": boolean("ignore_eos", self.ignore_eos),
            "min_tokens": min_tokens,
            "repetition_penalty": number("repetition_penalty", self.repetition_penalty, 0, above=True),
            "presence_penalty": number("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": number("frequency_penalty", self.frequency_penalty, -2, 2),
            "logit_bias": {
                integer("each key of logit_bias", token, 0): (
                    bias if bias == -math.inf else number("each value of logit_bias", bias, -1e30)
                )
                for token, bias in (self.logit_bias or {}).items()
            },
            "logprobs": optional_integer("logprobs", self.logprobs, -1),
            "skip_special_tokens": boolean("skip_special_tokens", self.skip_special_tokens),
            "structured_outputs": structured.checked(self.structured_outputs),
            "logits_processors": processors,
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True, kw_only=True, eq=False)
class SamplingBatch:
    """Sampling options for a batch of R requests, as tensors, for `Drafter`, `SequentialHead` and `Verifier`.

    A serving stack that keeps its options on a GPU passes this in place of a list of `SamplingParams`, and the host
    then never reads them. Each field but `rule` is one value for all requests, or a tensor [R]. Leave a filter that
    no request uses at its default, since that saves its work.

    Args:
        temperature: The logits are divided by this. 0 is greedy decoding.
        top_k: Sample only from this many of the likeliest tokens. 0 keeps all.
        top_p: Sample only from the fewest likeliest tokens whose probabilities add up to this.
        min_p: Leave out tokens that are less likely than this share of the likeliest token's probability.
        seed: A number that makes sampling repeatable. In a tensor, a negative seed stands for none.
        rule: How drafts are judged, as for `SamplingParams`.

    Example:
        >>> params = dspark.SamplingBatch(temperature=torch.tensor([0.0, 0.8]), top_p=0.95)
    """

    temperature: Any = 1.0
    top_k: Any = 0
    top_p: Any = 1.0
    min_p: Any = 0.0
    seed: Any = None
    rule: Literal["auto", "coupled", "rejection"] = "auto"
    _split: tuple[list[SamplingParams], list[Any]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        given = {name: getattr(self, name) for name in _COLUMNS}
        shared = {name: value for name, value in given.items() if value is None or isinstance(value, Real)}
        columns = [None if name in shared else value for name, value in given.items()]
        options: dict[str, Any] = shared | {"rule": self.rule}
        object.__setattr__(self, "_split", ([SamplingParams(**options)], columns))


_COLUMNS = ("temperature", "top_k", "top_p", "min_p", "seed")


def _items(name: str, values: object) -> tuple[Any, ...]:
    if values is None:
        return ()
    if not isinstance(values, Iterable):
        raise InvalidArgument(f"{name} must be a list, got {values!r}")
    return tuple(values)


def for_each(params: object, count: int, default: SamplingParams | None = None) -> list[SamplingParams]:
    """Returns one `SamplingParams` for each of `count` requests, from one, from a list, or for None from `default`."""
    if params is None or isinstance(params, SamplingParams):
        return [params or default or SamplingParams()] * count
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
        raise InvalidArgument(f"params must be a SamplingParams or a list of them, got {params!r}")
    if len(params) != count:
        raise InvalidArgument(f"params has {len(params)} entries for {count} requests; pass one, or one for each")
    return list(params)


def for_stages(params: object, count: int) -> tuple[list[SamplingParams], list[Any]]:
    """Returns options for all requests or for each, and any tensors that take the place of their fields.

    It refuses what the stage classes cannot honour without a request's history.
    """
    if isinstance(params, SamplingBatch):
        return params._split
    each = for_each(params, count if isinstance(params, Sequence) else 1)
    for one in {id(one): one for one in each}.values():
        if one.n != 1:
            raise InvalidArgument("the stages take params for each request; leave n at 1")
        for name, neutral in _NEED_HISTORY.items():
            if getattr(one, name) != neutral:
                raise InvalidArgument(
                    f"the stages do not apply {name}; apply it to the target's logits, and leave it out of params"
                )
    return each, [None] * len(_COLUMNS)


_NEED_HISTORY: dict[str, object] = {
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "min_tokens": 0,
    "logit_bias": {},
    "structured_outputs": None,
    "logits_processors": (),
}
