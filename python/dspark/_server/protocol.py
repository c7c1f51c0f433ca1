"""The bodies of requests, as OpenAI's specification and vLLM's extensions of it have them.

A field that is not listed here is refused, unless it is null. So nothing that could change an answer is ignored.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from dspark._server.settings import MAX_CHOICES, MAX_STOP_LENGTH, MAX_STOP_STRINGS, MAX_TOP_LOGPROBS
from dspark._support.checks import INT_MAX

TokenId = Annotated[int, Field(ge=0, le=INT_MAX)]
TokenIds = Annotated[list[TokenId], Field(min_length=1, fail_fast=True)]
StopString = Annotated[str, StringConstraints(max_length=MAX_STOP_LENGTH)]
TokenKey = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,9}$")]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    NEUTRAL: ClassVar[dict[str, Any]] = {}
    """Fields that we cannot honour, each with the value that asks for nothing. Many clients always send those."""

    @model_validator(mode="before")
    @classmethod
    def _leave_out_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value not in (None, cls.NEUTRAL.get(name))}


class Message(BaseModel):
    """Its other fields are for the chat template."""

    model_config = ConfigDict(extra="allow", strict=True)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tool_calls: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None


class Function(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = Field(default=None, description="The schema is enforced either way.")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Body):
    NEUTRAL: ClassVar[dict[str, Any]] = {"include_obfuscation": False}

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = Field(default=None, description="Every chunk carries the usage so far.")


class GenerationRequest(Body):
    """What both endpoints take."""

    NEUTRAL: ClassVar[dict[str, Any]] = {"best_of": 1, "use_beam_search": False, "length_penalty": 1, "priority": 0}

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(default=None, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(default=None, ge=1, le=INT_MAX)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), le=2**64 - 1)
    stop: StopString | Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)] | None = None
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] | None = None
    response_format: ResponseFormat | None = None
    user: str | None = None

    top_k: int | None = Field(default=None, ge=-1, le=INT_MAX)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    min_tokens: int | None = Field(default=None, ge=0, le=INT_MAX)
    stop_token_ids: Annotated[list[TokenId], Field(max_length=MAX_STOP_STRINGS)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    structured_outputs: dict[str, Any] | None = None
    cache_salt: str | None = Field(default=None, min_length=1, description="Only equal salts share the prefix cache.")

    return_speculation: bool | None = Field(default=None, description="Each choice says how its tokens came about.")

    @property
    def choices(self) -> int:
        """How many answers it asks for."""
        return self.n or 1

    @property
    def wanted_logprobs(self) -> int | None:
        """How many of the likeliest tokens to report beside each token, or None for no log-probabilities at all."""
        raise NotImplementedError


class ChatRequest(GenerationRequest):
    NEUTRAL: ClassVar[dict[str, Any]] = GenerationRequest.NEUTRAL | {
        "modalities": ["text"],
        "verbosity": "medium",
        "echo": False,
    }

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(default=None, ge=1, le=INT_MAX)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    tools: Annotated[list[Tool], Field(fail_fast=True)] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None

    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None

    # These are labels, and hints about speed or billing. None of them can change an answer.
    store: bool | None = None
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prediction: dict[str, Any] | None = None

    @property
    def wanted_logprobs(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None


class CompletionRequest(GenerationRequest):
    NEUTRAL: ClassVar[dict[str, Any]] = GenerationRequest.NEUTRAL | {"suffix": ""}

    prompt: str | TokenIds | Annotated[list[str | TokenIds], Field(min_length=1, max_length=MAX_CHOICES)]
    max_tokens: int | None = Field(default=None, ge=0, le=INT_MAX, description="With echo, 0 only scores the prompt.")
    echo: bool | None = None
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    add_special_tokens: bool | None = None

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def choices(self) -> int:
        return super().choices * len(self.prompts)

    @property
    def wanted_logprobs(self) -> int | None:
        return self.logprobs


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail
