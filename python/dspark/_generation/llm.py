"""`LLM`, the public way to generate text. It checks arguments, and leaves the work to a `Pipeline`."""

import inspect
import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from dspark import _core
from dspark._generation.answers import Answer, AnswerStream, answers_to
from dspark._generation.params import SamplingParams, for_each
from dspark._generation.pipeline import EngineSettings, Pipeline, RawPrompt, Schedule, encode_each
from dspark._generation.results import Completion, Delta, join, traced
from dspark._loading import drafters
from dspark._loading.models import LoadOptions
from dspark._support.checks import boolean, integer, optional_integer
from dspark._support.files import StrPath
from dspark._support.progress import Progress
from dspark._text.answers.tools import ToolChoice
from dspark._text.chat_prompt import ChatOptions, EncodedPrompt
from dspark._text.messages import Conversation, MessageLike
from dspark._text.tokenizer import Tokenizer
from dspark.errors import Error, InvalidArgument

Params = SamplingParams | Sequence[SamplingParams] | None


class _CannotBeSet(InvalidArgument, AttributeError):
    """An attribute is read-only."""


class LLM:
    """A language model that generates text faster with a drafter, and gives the same output as without one.

    Any number of threads and asyncio tasks may share one `LLM`. Their requests run in the same batches, and are
    admitted fairly. `close`, or a `with` block, frees its memory at once.

    Args:
        model: A Hugging Face id or a folder, of a model or a PEFT adapter; a GGUF file, by its path or as
            "owner/name:Q4_K_M"; or a loaded transformers model.
        tokenizer: A tokenizer to use in place of the model's own: an id, a folder, a GGUF file or a loaded one. A
            loaded model needs this to take or return text.
        quantization: "q8_0" or "q4_0", to round the weights of a 16-bit model while they are loaded. On a CPU that
            makes it smaller and faster, and it changes its text a little. By default no weight is changed.
        revision: The branch, tag or commit of a model that is given by id.
        trust_remote_code: Whether Python code in the model's repository may run.
        drafter: What proposes tokens: a trained drafter's folder or id; a `Drafter`, or an object of your own with
            its `layer_ids`, `num_drafts`, `extend`, `propose` and `release`; a smaller model with the same tokenizer,
            named as `model` is; "mtp", the model's own head for multi-token prediction; "copy", which proposes what
            followed the same words earlier in the text; or None for plain decoding. "auto" takes the best that it
            knows for the model. It may download that, and then says so.
        schedule: How many drafts each request verifies in a round. "auto" chooses the lengths that it expects to
            be fastest. The others are "early-stop", "lagged", "block", "fixed:N", "threshold:X", and a function
            `fn(survival, cost) -> lengths`.
        runtime: What runs the model: "native" (dspark's own kernels), "torch" (transformers), or "auto", which is
            native wherever that supports the model.
        device: "auto", "cpu", "cuda", "cuda:N", or any other torch device for the torch runtime.
        dtype: "float32", "bfloat16", or "auto", which is float32 on a CPU and bfloat16 on a GPU. For a quantised
            model on a CPU, this is only the type of the KV cache, and "auto" is float16.
        max_batch: The most requests in a round. Others wait their turn.
        max_context: The most tokens in a request, its prompt included. The default is the model's limit.
        kv_cache_bytes: How far the KV cache may grow. The default is a quarter of the machine's memory, or half
            of what is free on the GPU.
        threads: How many threads dspark's own kernels use. The default is one for each processor.
        cost: A `CostTable` or its file, to use in place of the table that the engine learns as it runs.
        calibration: A `Calibration` or its file, to use in place of the drafter's own.
        prefix_cache: Whether requests that begin alike share their cached beginning.

    Attributes:
        model: The model's name.
        drafter: The name of the drafter that was chosen, or None.
        schedule: The schedule, as it was given.
        runtime: The runtime that was chosen.
        device: The device that was chosen.
        dtype: The precision that was chosen.
        quantization: The type that the weights were rounded to, or that of a GGUF file, such as "q4_k_m". It
            is None for floats.
        max_batch: The most requests in a round.
        default_params: The model's own sampling defaults, which apply to a call with no `params`.
        engine: The engine, for callers who `add`, `step` and `abort` requests themselves.

    No attribute can be set. To change a setting, make another `LLM`.

    Example:
        >>> llm = dspark.LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> answer = llm.chat("Why is the sky blue?")[0]
        >>> print(answer.text, answer.stats.accepted_length)
    """

    def __init__(
        self,
        model: Any = drafters.BUNDLED_TARGET,
        *,
        tokenizer: Any = None,
        quantization: str | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        drafter: Any = "auto",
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
        options = LoadOptions(
            tokenizer=tokenizer,
            quantization=quantization,
            revision=revision,
            trust_remote_code=trust_remote_code,
            runtime=runtime,
            device=device,
            dtype=dtype,
            threads=threads,
        )
        settings = EngineSettings(
            schedule=schedule,
            max_batch=integer("max_batch", max_batch, 1),
            max_context=optional_integer("max_context", max_context, 2),
            kv_cache_bytes=optional_integer("kv_cache_bytes", kv_cache_bytes, 1, 2**63),
            prefix_cache=boolean("prefix_cache", prefix_cache),
            cost=_stored("cost", cost, _core.CostTable),
            calibration=_stored("calibration", calibration, _core.Calibration),
        )
        pipeline = Pipeline.load(model, options, drafter, settings)
        self._open_pipeline: Pipeline | None = pipeline
        self.model = pipeline.model.name
        self.drafter = pipeline.drafter.name if pipeline.drafter else None
        self.schedule = schedule
        self.runtime = pipeline.model.runtime
        self.device = pipeline.model.device
        self.dtype = pipeline.model.dtype
        self.quantization = pipeline.model.quantization
        self.max_batch = settings.max_batch
        self.default_params = pipeline.default_params
        self.engine = pipeline.engine

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer: `encode(text)` gives token ids, and `decode(ids)` gives text."""
        return self._pipeline.tokenizer

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses to change a setting. The engine reads each once, so a later value would only seem to apply."""
        is_setting = name in vars(self) or name in inspect.signature(LLM).parameters
        has_started = "engine" in vars(self)  # Until then, the LLM is still setting its own attributes.
        if is_setting and has_started and not name.startswith("_"):
            fix = "pass params to each call" if name == "default_params" else f"make a new LLM with {name}=..."
            raise _CannotBeSet(f"an LLM's {name} cannot be changed; {fix}")
        super().__setattr__(name, value)

    def generate(
        self,
        prompts: RawPrompt | Sequence[RawPrompt],
        params: Params = None,
        *,
        trace: bool = False,
        progress: bool = False,
    ) -> list[Completion]:
        """Continues raw text, with no chat template.

        Args:
            prompts: A string or a list of token ids, or a list of such prompts, which then run as a batch.
            params: How to sample and when to stop: one `SamplingParams` for all prompts, or a list with one for
                each. The default is `default_params`.
            trace: Whether each completion gets a `Trace`, which shows what was drafted and accepted in each round.
            progress: Whether to show a progress bar.

        Returns:
            A list with `n` completions for each prompt, in the prompts' order, even if there is only one.

        Example:
            >>> params = dspark.SamplingParams(temperature=0, max_tokens=16)
            >>> print(llm.generate("The capital of France is", params)[0].text)
        """
        listed = _as_list("prompts", prompts, Integral)
        return self._complete(encode_each(self._pipeline.encode, listed), params, trace, progress)

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        trace: bool = False,
        progress: bool = False,
    ) -> list[Completion]:
        """Answers conversations, which the model's chat template turns into prompts.

        Args:
            conversations: One conversation, or a list of them, which then run as a batch. A conversation is a list
                of messages such as `{"role": "user", "content": "Hello"}`, or a string that stands for one user
                message.
            params: How to sample and when to stop: one `SamplingParams` for all conversations, or a list with one
                for each. The default is `default_params`.
            tools: The JSON schemas of the functions that the model may call. The chat template shows them to it.
            tool_choice: "auto", "none", "required", or `{"type": "function", "function": {"name": ...}}`. A grammar
                enforces the last two.
            parallel_tool_calls: Whether one answer may make several calls.
            chat_template_kwargs: Options for the chat template, such as `{"enable_thinking": False}`.
            trace: Whether each completion gets a `Trace`, which shows what was drafted and accepted in each round.
            progress: Whether to show a progress bar.

        Returns:
            A list with `n` completions for each conversation, in their order, even if there is only one.

        Example:
            >>> messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is rain?"}]
            >>> print(llm.chat(messages)[0].text)
        """
        listed = _as_list("conversations", conversations, MessageLike)
        options = ChatOptions(tools, tool_choice, parallel_tool_calls, chat_template_kwargs)
        encoded = encode_each(lambda each: self._pipeline.encode_chat(each, options), listed)
        return self._complete(encoded, params, trace, progress)

    def stream(
        self,
        conversation: Conversation | RawPrompt,
        params: SamplingParams | None = None,
        *,
        raw: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[Delta]:
        """Answers one conversation piece by piece, as the answer is written.

        Args:
            conversation: A list of messages, a string that stands for one user message, or a list of token ids.
            params: How to sample and when to stop. The default is `default_params`.
            raw: Whether to continue a string as `generate` does, with no chat template.
            tools: The JSON schemas of the functions that the model may call. The chat template shows them to it.
            tool_choice: "auto", "none", "required", or `{"type": "function", "function": {"name": ...}}`. A grammar
                enforces the last two.
            parallel_tool_calls: Whether one answer may make several calls.
            chat_template_kwargs: Options for the chat template, such as `{"enable_thinking": False}`.

        Returns:
            An iterator of deltas, each with the text and the tokens that are new. The last has a `finish_reason`.
            Dropping the iterator aborts the request.

        Example:
            >>> for delta in llm.stream("Write a haiku about rain."):
            ...     print(delta.text, end="", flush=True)
        """
        options = ChatOptions(tools, tool_choice, parallel_tool_calls, chat_template_kwargs)
        return AnswerStream(self._pipeline, self._answers_to(conversation, params, raw, options)).deltas()

    async def astream(
        self,
        conversation: Conversation | RawPrompt,
        params: SamplingParams | None = None,
        *,
        raw: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncIterator[Delta]:
        """Answers one conversation piece by piece, for asyncio. It blocks no thread while it waits for tokens.

        Args:
            conversation: A list of messages, a string that stands for one user message, or a list of token ids.
            params: How to sample and when to stop. The default is `default_params`.
            raw: Whether to continue a string as `generate` does, with no chat template.
            tools: The JSON schemas of the functions that the model may call. The chat template shows them to it.
            tool_choice: "auto", "none", "required", or `{"type": "function", "function": {"name": ...}}`. A grammar
                enforces the last two.
            parallel_tool_calls: Whether one answer may make several calls.
            chat_template_kwargs: Options for the chat template, such as `{"enable_thinking": False}`.

        Yields:
            The same deltas as `stream`. Closing the iterator, or cancelling its task, aborts the request.

        Example:
            >>> async def answer(question):
            ...     return "".join([delta.text async for delta in llm.astream(question)])
        """
        import asyncio

        options = ChatOptions(tools, tool_choice, parallel_tool_calls, chat_template_kwargs)
        answers = await asyncio.to_thread(self._answers_to, conversation, params, raw, options)
        stream = AnswerStream(self._pipeline, answers)
        try:
            while stream.caller.unfinished:
                for delta in await stream.receive():
                    yield delta
        finally:
            stream.caller.leave()

    def close(self) -> None:
        """Aborts every request, and frees the weights, the caches and the engine's threads. `with` calls this.

        Calls that are waiting on other threads, and any later ones, raise `dspark.Error`. Closing twice does nothing.

        Example:
            >>> with dspark.LLM() as llm:
            ...     print(llm.chat("Hello")[0].text)
        """
        self.engine.close()
        self._open_pipeline = None

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        shown = ("drafter", "schedule", "runtime", "device", "dtype", *(["quantization"] if self.quantization else []))
        text = f"LLM({self.model!r}, {', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"
        return text if self._open_pipeline else f"<closed {text}>"

    @property
    def _pipeline(self) -> Pipeline:
        if self._open_pipeline is None:
            raise Error("this LLM has been closed; make a new one")
        return self._open_pipeline

    def _complete(
        self, prompts: Sequence[EncodedPrompt], params: Params, trace: bool, progress: bool
    ) -> list[Completion]:
        asked = list(zip(prompts, for_each(params, len(prompts), self.default_params), strict=True))
        groups = encode_each(lambda each: answers_to(self._pipeline, *each), asked)
        answers = [answer for group in groups for answer in group]
        written = self.engine.caller(trace=bool(trace)).run((answer.request for answer in answers), len(answers))
        tokenizer = self._pipeline.model.tokenizer
        pieces = tokenizer.pieces if tokenizer else []
        finished = {}
        for index, deltas in Progress(quiet=not progress).counting(written, len(answers), "answer"):
            deltas = list(map(answers[index].read, deltas))
            finished[index] = traced(deltas, pieces) if trace else join(deltas)
        return [finished[index] for index in range(len(answers))]

    def _answers_to(self, prompt: Any, params: SamplingParams | None, raw: bool, options: ChatOptions) -> list[Answer]:
        """Prepares the answers that a stream will write."""
        pipeline, (params,) = self._pipeline, for_each(params, 1, self.default_params)
        is_raw = _is_token_ids(prompt) or boolean("raw", raw)
        if is_raw and (options != ChatOptions() or not (isinstance(prompt, str) or _is_token_ids(prompt))):
            raise InvalidArgument("messages, tools and their options need the chat template, which a raw prompt skips")
        encoded = pipeline.encode(prompt) if is_raw else pipeline.encode_chat(prompt, options)
        return answers_to(pipeline, encoded, params)


def pipeline_of(llm: LLM) -> Pipeline:
    """Returns what is behind an `LLM`. This is the only way in for code outside this module."""
    return llm._pipeline


def _as_list(name: str, items: Any, part: type) -> list[Any]:
    """Returns the items as a list. One item, which is a string or a sequence of `part`, becomes a list of one."""
    if isinstance(items, str):
        return [items]
    if hasattr(items, "columns"):
        raise InvalidArgument(f"{name} is a table, whose items are its columns' names; pass one column")
    if isinstance(items, Mapping | bytes) or not hasattr(items, "__iter__"):
        raise InvalidArgument(f"{name} must be a string or a list, got {items!r:.100}")
    listed = list(items.tolist() if hasattr(items, "tolist") else items)
    return [listed] if listed and isinstance(listed[0], part) else listed


def _is_token_ids(prompt: Any) -> bool:
    listed = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    return isinstance(listed, list | tuple | range) and len(listed) > 0 and isinstance(listed[0], Integral)


def _stored(name: str, value: Any, kind: Any) -> Any:
    """Returns a `kind` or None as it is, and loads one from a path."""
    if isinstance(value, str | os.PathLike):
        return kind.load(value)
    if value is not None and not isinstance(value, kind):
        raise InvalidArgument(f"{name} must be a {kind.__name__} or the path of one, got {value!r:.100}")
    return value
