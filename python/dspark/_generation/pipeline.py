"""The internal API for generating: a loaded model, a drafter and an engine's settings, joined."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dspark import _core
from dspark._generation import defaults
from dspark._generation.engine import Caller, Engine, Request
from dspark._generation.engine.grammars import Grammars
from dspark._generation.engine.handle import Handle
from dspark._generation.params import SamplingParams, for_each
from dspark._loading import choice, machine, models
from dspark._loading.drafters import LoadedDrafter
from dspark._loading.loaded import LoadedModel
from dspark._text.chat_prompt import ChatOptions, EncodedPrompt, encode_chat
from dspark._text.messages import Conversation
from dspark._text.tokenizer import Tokenizer
from dspark.errors import InvalidArgument

RawPrompt = str | Sequence[int]
Schedule = str | Callable[[NDArray[np.float32], _core.CostTable], Any]


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """How an engine runs. Apart from the last two, the fields are the arguments of `LLM` with the same names."""

    schedule: Schedule = "auto"
    max_batch: int = 64
    max_context: int | None = None
    kv_cache_bytes: int | None = None
    prefix_cache: bool = True
    cost: _core.CostTable | None = None
    calibration: _core.Calibration | None = None
    layer_ids: Sequence[int] = ()
    """An engine with no drafter keeps the outputs of these layers of the target, which training learns from."""
    long_copies: bool = True
    """A benchmark turns these off, to see what they gain."""


class Pipeline:
    """Encodes prompts for a model, and makes engines on its weights. `LLM` is the public face of this.

    Attributes:
        engine: the engine that runs under `settings`. Jobs that need other settings call `new_engine`.
        max_context: the most tokens that a request to `engine` may hold.
    """

    def __init__(
        self,
        model: LoadedModel,
        drafter: LoadedDrafter | None,
        settings: EngineSettings,
        default_params: SamplingParams,
    ) -> None:
        self.model, self.drafter, self.default_params = model, drafter, default_params
        # Free memory is read once, so that later engines get as much as the first.
        self.settings = replace(
            settings, kv_cache_bytes=settings.kv_cache_bytes or machine.kv_cache_bytes(model.backend)
        )
        self.grammars = Grammars(model.tokenizer, model.end_tokens, model.target.vocab_size)
        self.engine = self.new_engine(settings.schedule)
        self.max_context = self.engine.max_context

    @classmethod
    def load(cls, model: Any, options: models.LoadOptions, drafter: Any, settings: EngineSettings) -> "Pipeline":
        """Loads a model and a drafter, each given as `LLM` takes it."""
        loaded = models.load(model, options)
        params = defaults.default_params(loaded.generation_config, loaded.name, loaded.target.vocab_size)
        return cls(loaded, choice.choose(drafter, loaded), settings, params)

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer. Asking for it fails if the model has none."""
        return self.model.require_tokenizer()

    @property
    def chat_max_tokens(self) -> int | None:
        """The default limit where a person or a client waits for a whole answer: the model's own, or else none."""
        return self.default_params.max_tokens if self.model.generation_config.get("max_new_tokens") else None

    @property
    def calibration(self) -> _core.Calibration | None:
        """The calibration in use: that of the settings, or else the drafter's own."""
        return self.settings.calibration or (self.drafter.calibration if self.drafter else None)

    def with_drafter(self, drafter: Any, schedule: Schedule, **changes: Any) -> "Pipeline":
        """Returns a pipeline on the same weights with another drafter, which brings its own calibration.

        `changes` are other fields of `EngineSettings`, in place of this pipeline's.
        """
        settings = replace(self.settings, schedule=schedule, calibration=None, **changes)
        return Pipeline(self.model, choice.choose(drafter, self.model), settings, self.default_params)

    def new_engine(self, schedule: Schedule | None, **changes: Any) -> Engine:
        """Makes another engine on the same weights.

        Args:
            schedule: how it chooses draft lengths. With None it decodes plainly.
            **changes: other fields of `EngineSettings`, in place of this pipeline's.
        """
        settings = replace(self.settings, **changes)
        if schedule is None:
            return self._build_engine(None, replace(settings, schedule="auto", calibration=None))
        return self._build_engine(self.drafter, replace(settings, schedule=schedule))

    def start(self, token_ids: Any, params: SamplingParams | None) -> Caller:
        """Adds one request to `engine`, and returns the caller at which its deltas arrive."""
        caller = self.engine.caller()
        caller.add([Request(token_ids, for_each(params, 1, self.default_params)[0])])
        return caller

    def encode(self, prompt: RawPrompt) -> EncodedPrompt:
        """Encodes a text, with no chat template. Token ids stay as they are."""
        if isinstance(prompt, str):
            return EncodedPrompt(self.tokenizer.encode(prompt, max_context=self.max_context) if prompt else [])
        return EncodedPrompt(prompt)

    def encode_chat(self, conversation: Conversation, options: ChatOptions) -> EncodedPrompt:
        """Encodes a conversation under the chat template."""
        return encode_chat(self.tokenizer, conversation, options, self.max_context)

    def encode_all(self, prompts: Sequence[Any], template_options: Mapping[str, Any]) -> list[Any]:
        """Encodes prompts of any kind, with the chat template if the model has one. Token ids stay as they are."""

        def encode(prompt: Any) -> Any:
            if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Integral):
                return prompt
            return self.tokenizer.encode_prompt(prompt, template_options, max_context=self.max_context)

        return encode_each(encode, prompts)

    def _build_engine(self, drafter: LoadedDrafter | None, settings: EngineSettings) -> Engine:
        model, tokenizer = self.model, self.model.tokenizer
        from_the_model = {
            "pieces": tokenizer.pieces if tokenizer else [],
            "special_tokens": tokenizer.special_tokens if tokenizer else [],
            "end_tokens": model.end_tokens,
        }
        proposer = drafter.proposer if drafter else None

        def build(target: Any, proposer: Any, schedule: Any) -> _core.Engine:
            fields = vars(settings) | from_the_model | {"schedule": schedule}
            return _core.Engine(model.backend, target, proposer, fields)

        start = functools.partial(Handle, build, model.target, proposer, settings.schedule, model.device, self.grammars)
        return Engine(start, self.default_params)


def encode_each(encode: Callable[[Any], Any], prompts: Sequence[Any]) -> list[Any]:
    """Encodes every prompt. An error says which of several prompts it is about."""
    encoded = []
    for number, prompt in enumerate(prompts, 1):
        try:
            encoded.append(encode(prompt))
        except InvalidArgument as error:
            if len(prompts) == 1:
                raise
            raise type(error)(f"prompt {number} of {len(prompts)}: {error}") from None
    return encoded
