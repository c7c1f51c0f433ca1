"""From the body of a request to the answers that the engine will write. This runs off the event loop."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dspark._generation.answers import Answer, answers_to
from dspark._generation.defaults import overridden
from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import Pipeline
from dspark._server.errors import ApiError, blaming, unsupported
from dspark._server.protocol import ChatRequest, CompletionRequest, GenerationRequest
from dspark._server.settings import MAX_PATTERN_LENGTH
from dspark._text.answers.reasoning import reasoning_format
from dspark._text.chat import TemplateOptions
from dspark._text.chat_prompt import ChatOptions, EncodedPrompt
from dspark._text.length import PromptTooLong
from dspark.errors import InvalidArgument

_COMPLETION_TOKENS = 16
"""OpenAI's default `max_tokens` for /v1/completions."""
_LEAST_TOP_P = 1e-9
"""OpenAI allows a `top_p` of 0, which keeps the likeliest token alone."""


def chat_answers(pipeline: Pipeline, body: ChatRequest, template_defaults: Mapping[str, Any]) -> list[Answer]:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
    if body.max_tokens and body.max_completion_tokens and body.max_tokens != body.max_completion_tokens:
        raise ApiError(400, "max_tokens and max_completion_tokens differ; give only one", param="max_tokens")
    params = _params(pipeline, body, body.max_completion_tokens or body.max_tokens or pipeline.chat_max_tokens)
    options = ChatOptions(
        tools=[{"type": each.type, **each.model_dump(exclude_unset=True)} for each in body.tools or ()] or None,
        tool_choice="auto" if body.tool_choice is None else body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls is not False,
        chat_template_kwargs={**template_defaults, **_template_kwargs(pipeline, body, template_defaults)},
    )
    with blaming("chat_template_kwargs"):
        TemplateOptions.split(options.chat_template_kwargs)
    with blaming("messages"):
        prompt = pipeline.encode_chat([each.model_dump(exclude_unset=True) for each in body.messages], options)
        _check_fits(pipeline, prompt.token_ids)
    if prompt.has_unreadable_calls:
        raise unsupported(
            "tools",
            "this model writes its calls in a format that dspark cannot read; "
            "set tool_choice to 'required', or set describe_tools in chat_template_kwargs",
        )
    return _answers(pipeline, body, prompt, params, 0)


def completion_answers(pipeline: Pipeline, body: CompletionRequest) -> list[Answer]:
    max_tokens = _COMPLETION_TOKENS if body.max_tokens is None else max(body.max_tokens, 1)
    params, answers = _params(pipeline, body, max_tokens), list[Answer]()
    for given in body.prompts:
        with blaming("prompt"):
            if isinstance(given, str):
                add_special_tokens = body.add_special_tokens is not False
                given = pipeline.tokenizer.encode(
                    given, add_special_tokens=add_special_tokens, max_context=pipeline.max_context
                )
            _check_fits(pipeline, given)
        _check_tokens(pipeline, "prompt", given)
        answers += _answers(pipeline, body, EncodedPrompt(given), params, len(answers))
    if body.echo and body.logprobs is not None:
        for answer in answers:
            answer.request = answer.request._replace(scored_prompt_tokens=len(answer.request.token_ids))
    return answers


def _answers(
    pipeline: Pipeline, body: GenerationRequest, prompt: EncodedPrompt, params: SamplingParams, first_index: int
) -> list[Answer]:
    with blaming(_constraining_field(body)):
        tools = prompt.layout.tools
        _check_patterns([params.structured_outputs, tools.functions if tools and tools.needs_grammar else None])
        answers = answers_to(pipeline, prompt, params, first_index)
    if body.cache_salt:
        salt = int.from_bytes(hashlib.sha256(ascii(body.cache_salt).encode()).digest()[:8], "little")
        for answer in answers:
            answer.request = answer.request._replace(cache_salt=salt)
    return answers


def _params(pipeline: Pipeline, body: GenerationRequest, max_tokens: int | None) -> SamplingParams:
    """Returns the model's defaults, with the fields that the request names in their place."""
    names = {field.name for field in dataclasses.fields(SamplingParams)} & body.model_fields_set
    named = {name: getattr(body, name) for name in names} | {"max_tokens": max_tokens, "logprobs": body.wanted_logprobs}
    if body.stop is not None:
        named["stop"] = [text for text in ([body.stop] if isinstance(body.stop, str) else body.stop) if text]
    if body.top_p is not None:
        named["top_p"] = max(body.top_p, _LEAST_TOP_P)
    if body.logit_bias is not None:
        named["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
    _check_tokens(pipeline, "logit_bias", map(int, body.logit_bias or ()))
    _check_tokens(pipeline, "stop_token_ids", body.stop_token_ids or ())
    # The types and ranges have been checked, which leaves only these two fields to be wrong.
    with blaming("min_tokens" if max_tokens and (body.min_tokens or 0) > max_tokens else "stop"):
        params = overridden(pipeline.default_params, named | {"structured_outputs": None})
    with blaming(_constraining_field(body)):
        return dataclasses.replace(params, structured_outputs=_structured_outputs(body))


def _structured_outputs(body: GenerationRequest) -> Mapping[str, Any] | None:
    form = body.response_format
    if form and (form.type == "json_schema") != (form.json_schema is not None):
        raise ApiError(400, "response_format takes a json_schema exactly if that is its type", param="response_format")
    if form is None or form.type == "text":
        return body.structured_outputs
    if body.structured_outputs is not None:
        raise ApiError(400, "give either response_format or structured_outputs", param="structured_outputs")
    return {"json": form.json_schema.definition} if form.json_schema else {"json_object": True}


def _constraining_field(body: GenerationRequest) -> str:
    if body.structured_outputs is not None:
        return "structured_outputs"
    return "response_format" if body.response_format and body.response_format.type != "text" else "tools"


def _template_kwargs(pipeline: Pipeline, body: ChatRequest, defaults: Mapping[str, Any]) -> dict[str, Any]:
    kwargs, templates = dict(body.chat_template_kwargs or {}), pipeline.tokenizer.chat_templates
    # A template is a program, so only the operator may bring one.
    if kwargs.get("chat_template") not in (None, *templates.sources):
        raise unsupported("chat_template_kwargs.chat_template", "start the server with --chat-template FILE instead")
    if "tools" in kwargs:
        raise unsupported("chat_template_kwargs.tools", "use the request's own tools")
    for name in {"add_generation_prompt", "continue_final_message", "documents"} & body.model_fields_set:
        kwargs[name] = getattr(body, name)
    if effort := body.reasoning_effort:
        with blaming("chat_template_kwargs"):
            template = templates.choose({**defaults, **kwargs}.get("chat_template"), has_tools=bool(body.tools))
        if "reasoning_effort" in template.variables:
            kwargs["reasoning_effort"] = effort
        elif effort == "none" and ("enable_thinking" in template.variables or not reasoning_format(template.text)):
            kwargs["enable_thinking"] = False
        else:
            raise unsupported("reasoning_effort", f"the model's chat template has no effort {effort!r}; leave it out")
    return kwargs


def _check_patterns(unchecked: list[Any]) -> None:
    """Refuses a long regular expression or grammar, at any depth."""
    while unchecked:
        match unchecked.pop():
            case list(items):
                unchecked += items
            case dict(fields):
                # The keys of a schema's `patternProperties` are regular expressions too.
                texts = [*fields, *(fields.get(name) for name in ("regex", "grammar", "pattern"))]
                if any(isinstance(text, str) and len(text) > MAX_PATTERN_LENGTH for text in texts):
                    raise InvalidArgument(f"a pattern or grammar has over {MAX_PATTERN_LENGTH} characters; shorten it")
                unchecked += fields.values()


def _check_tokens(pipeline: Pipeline, name: str, tokens: Iterable[int]) -> None:
    if (largest := max(tokens, default=0)) >= (size := pipeline.model.target.vocab_size):
        raise ApiError(400, f"{name} has the token id {largest}, and the model's ids are below {size}", param=name)


def _check_fits(pipeline: Pipeline, token_ids: Sequence[int]) -> None:
    """Makes two of the engine's checks ahead of it, so that the error can name the field and carry OpenAI's code."""
    if not token_ids:
        raise InvalidArgument("the prompt is empty; give it some text")
    if (count := len(token_ids)) >= pipeline.max_context:
        raise PromptTooLong(
            f"the prompt has {count} tokens, and the context holds {pipeline.max_context}, the answer included; "
            "shorten it"
        )
