"""Generating text."""

import copy
import inspect
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dspark import _core
from dspark._generation import defaults
from dspark._generation.params import SamplingParams, for_each
from dspark._generation.requests import Mailbox, Request
from dspark._generation.results import Completion, Delta, join, traced
from dspark._loading import drafters, machine, targets
from dspark._support.checks import boolean, choice, integer, optional_integer
from dspark._support.files import StrPath
from dspark._support.progress import Progress
from dspark._text.messages import Conversation, MessageLike
from dspark._text.tokenizer import Tokenizer
from dspark.errors import InvalidArgument

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None
Schedule = str | Callable[[NDArray[np.float32], _core.CostTable], Any]


class _CannotBeSet(InvalidArgument, AttributeError):
    """An attribute is read-only."""


class LLM:
    """A model with a drafter and a scheduler. Threads may share one, and then share its batches.

    Args:
        model: a Hugging Face id or a folder, of a model or a PEFT adapter; or a loaded transformers model.
        tokenizer: in place of the model's own: an id, a folder or a loaded one. A loaded model needs it for text.
        revision: the branch, tag or commit of a model that is given by id.
        trust_remote_code: whether Python code in the model's repository may run.
        drafter: "auto" (the bundled one if it fits, else "copy"), "copy", None, a folder, an id or a `Drafter`.
        schedule: "auto", "early-stop", "lagged", "fixed:N", "threshold:X", or `fn(survival, cost) -> lengths`.
        runtime: "auto", "native" or "torch".
        device: "auto", "cpu", "cuda", "cuda:N", or any other torch device for the torch runtime.
        dtype: "auto" (float32 on a CPU, bfloat16 on a GPU), "float32" or "bfloat16".
        max_batch: the most requests in a round. Others wait.
        max_context: the most tokens in a request, its prompt included. By default the model's limit.
        kv_cache_bytes: how far the KV cache may grow. By default a quarter of the machine's memory, or half
            of what is free on the GPU.
        threads: for dspark's own kernels. By default every processor.
        cost: a `CostTable` or its file, in place of the one that is learned.
        calibration: a `Calibration` or its file, in place of the drafter's own.
        prefix_cache: whether requests that begin alike share their cached beginning.

    The attributes `drafter`, `runtime`, `device` and `dtype` say what each "auto" chose. `default_params` holds the
    model's own sampling defaults, which apply to a call with no `params`. No attribute can be set.
    """

    def __init__(
        self,
        model: Any = drafters.BUNDLED_TARGET,
        *,
        tokenizer: Any = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        drafter: "StrPath | _core.Drafter | None" = "auto",
        schedule: Schedule = "auto",
        runtime: str = "auto",
        device: str = "auto",
        dtype: str = "auto",
        max_batch: int = 64,
        max_context: int | None = None,
        kv_cache_bytes: int | None = None,
        threads: int | None = None,
        cost: _core.CostTable | StrPath | None = None,
        calibration: _core.Calibration | StrPath | None = None,
        prefix_cache: bool = True,
    ) -> None:
        if schedule is None:
            raise InvalidArgument("schedule cannot be None; pass drafter=None for plain decoding")
        choice("runtime", runtime, "auto", "native", "torch")
        choice("dtype", dtype, "auto", "float32", "bfloat16")
        self.max_batch = integer("max_batch", max_batch, 1)
        settings = {
            "max_batch": self.max_batch,
            "max_context": optional_integer("max_context", max_context, 2),
            "kv_cache_bytes": optional_integer("kv_cache_bytes", kv_cache_bytes, 1, 2**63),
            "prefix_cache": boolean("prefix_cache", prefix_cache),
            "cost": _stored("cost", cost, _core.CostTable),
            "calibration": _stored("calibration", calibration, _core.Calibration),
        }
        options = targets.LoadOptions(
            runtime=runtime,
            device=str(device),
            dtype=dtype,
            threads=optional_integer("threads", threads, 1, 1024),
            revision=revision,
            trust_remote_code=boolean("trust_remote_code", trust_remote_code),
        )
        loaded = targets.load(model, tokenizer, options)
        self.default_params = defaults.default_params(loaded.generation_config, loaded.name, loaded.target.vocab_size)
        self._loaded, self._device = loaded, loaded.backend
        chosen, self.drafter = drafters.choose(drafter, loaded)
        self.model, self.runtime, self.device, self.dtype = (
            loaded.name,
            loaded.runtime,
            loaded.device,
            loaded.dtype,
        )
        self.schedule = schedule
        self._target, self._tokenizer, self._drafter = loaded.target, loaded.tokenizer, chosen
        self._calibration = settings["calibration"] or getattr(chosen, "calibration", None)
        self._settings: dict[str, Any] = settings | {
            "kv_cache_bytes": settings["kv_cache_bytes"] or machine.kv_cache_bytes(self._device),
            "layer_ids": [],
            "pieces": self._tokenizer.pieces if self._tokenizer else [],
            "special_tokens": self._tokenizer.special_tokens if self._tokenizer else [],
            "end_tokens": loaded.end_tokens,
            "default_params": self.default_params,
        }
        self.engine = self._new_engine(schedule)
        self._max_context = self.engine.max_context

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer: `encode(text)` gives token ids, and `decode(ids)` gives text."""
        if self._tokenizer is None:
            raise InvalidArgument("this model came without a tokenizer.json; pass tokenizer=, or give token ids")
        return self._tokenizer

    def __setattr__(self, name: str, value: Any) -> None:
        """The engine reads its settings once, so a later value would only seem to apply."""
        is_setting = name in vars(self) or name in inspect.signature(LLM).parameters
        has_started = "engine" in vars(self)  # Until then, the LLM is still setting its own attributes.
        if is_setting and has_started and not name.startswith("_"):
            fix = "pass params to each call" if name == "default_params" else f"make a new LLM with {name}=..."
            raise _CannotBeSet(f"an LLM's {name} cannot be changed; {fix}")
        super().__setattr__(name, value)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, trace: bool = False, progress: bool = False
    ) -> list[Completion]:
        """Continues raw strings or lists of token ids. The completions are in the prompts' order.

        With no `params`, `default_params` applies. `trace` gives each completion a round-by-round `Trace`, and
        `progress` shows a bar.
        """
        listed = _as_list("prompts", prompts, Integral)
        return self._complete(_encode_each(self._encode, listed), params, trace, progress)

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        trace: bool = False,
        progress: bool = False,
    ) -> list[Completion]:
        """As `generate`, for lists of messages, or strings that each stand for one user message."""
        listed = _as_list("conversations", conversations, MessageLike)
        encoded = _encode_each(lambda each: self._encode_chat(each, tools, chat_template_kwargs), listed)
        return self._complete(encoded, params, trace, progress)

    def stream(
        self,
        conversation: Conversation,
        params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[Delta]:
        """As `chat`, for one conversation, as the answer is written. Dropping the iterator aborts."""
        return self._start(self._encode_chat(conversation, tools, chat_template_kwargs), params).deltas()

    async def astream(
        self,
        conversation: Conversation,
        params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncIterator[Delta]:
        """As `stream`, for asyncio. Tokenising and rounds run off the event loop; closing or cancelling aborts."""
        import asyncio

        token_ids = await asyncio.to_thread(self._encode_chat, conversation, tools, chat_template_kwargs)
        with await asyncio.to_thread(self._start, token_ids, params) as mailbox:
            while mailbox.unfinished:
                for delta in await asyncio.to_thread(mailbox.receive):
                    yield delta

    def __repr__(self) -> str:
        shown = ("drafter", "schedule", "runtime", "device", "dtype")
        return f"LLM({self.model!r}, {', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    def _new_engine(self, schedule: Schedule | None, **changes: Any) -> _core.Engine:
        """Another engine on the same weights. With no schedule it decodes plainly."""
        settings = self._settings | {"schedule": schedule} | changes
        if schedule is None:
            return _core.Engine(self._device, self._target, None, settings | {"schedule": "auto", "calibration": None})
        return _core.Engine(self._device, self._target, self._drafter, settings)

    def _with_drafter(self, drafter: Any, schedule: Schedule) -> "LLM":
        """Another `LLM` on the same weights."""
        other = copy.copy(self)
        del other.engine  # This lets its attributes be set.
        other._drafter, other.drafter = drafters.choose(drafter, self._loaded)
        other._calibration, other.schedule = getattr(other._drafter, "calibration", None), schedule
        other._settings = self._settings | {"calibration": None}
        other.engine = other._new_engine(schedule)
        return other

    def _encode(self, prompt: Prompt) -> Any:
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, max_context=self._max_context) if prompt else []
        return prompt

    def _encode_chat(self, conversation: Conversation, tools: Any, options: Mapping[str, Any] | None) -> list[int]:
        return self.tokenizer.encode_chat(conversation, tools, options, max_context=self._max_context)

    def _encode_all(self, prompts: Sequence[Any], template_options: Mapping[str, Any]) -> list[Any]:
        """Token ids stay as they are. The rest go through the chat template, if the model has one."""

        def encode(prompt: Any) -> Any:
            if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Integral):
                return prompt
            return self.tokenizer.encode_prompt(prompt, template_options, max_context=self._max_context)

        return _encode_each(encode, prompts)

    def _start(self, token_ids: Any, params: SamplingParams | None) -> Mailbox:
        mailbox = Mailbox(self.engine)
        mailbox.add([Request(token_ids, for_each(params, 1, self.default_params)[0])])
        return mailbox

    def _complete(self, prompts: Sequence[Any], params: Params, trace: bool, progress: bool) -> list[Completion]:
        requests = map(Request, prompts, for_each(params, len(prompts), self.default_params))
        answers = Mailbox(self.engine, trace=bool(trace)).run(requests, len(prompts))
        finished = {
            index: traced(deltas, self._settings["pieces"]) if trace else join(deltas)
            for index, deltas in Progress(quiet=not progress).counting(answers, len(prompts), "answer")
        }
        return [finished[index] for index in range(len(prompts))]


def _as_list(name: str, items: Any, part: type) -> list[Any]:
    """One item, which is a string or a sequence of `part`, stands for a list of one."""
    if isinstance(items, str):
        return [items]
    if hasattr(items, "columns"):
        raise InvalidArgument(f"{name} is a table, whose items are its columns' names; pass one column")
    if isinstance(items, Mapping | bytes) or not hasattr(items, "__iter__"):
        raise InvalidArgument(f"{name} must be a string or a list, got {items!r:.100}")
    listed = list(items.tolist() if hasattr(items, "tolist") else items)
    return [listed] if listed and isinstance(listed[0], part) else listed


def _encode_each(encode: Callable[[Any], Any], prompts: Sequence[Any]) -> list[Any]:
    """An error says which of several prompts it is about."""
    encoded = []
    for number, prompt in enumerate(prompts, 1):
        try:
            encoded.append(encode(prompt))
        except InvalidArgument as error:
            if len(prompts) == 1:
                raise
            raise type(error)(f"prompt {number} of {len(prompts)}: {error}") from None
    return encoded


def _stored(name: str, value: Any, kind: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return kind.load(value)
    if value is not None and not isinstance(value, kind):
        raise InvalidArgument(f"{name} must be a {kind.__name__} or the path of one, got {value!r:.100}")
    return value
