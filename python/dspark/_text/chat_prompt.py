"""A conversation as a prompt, together with the layout of the answer that it asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from dspark._text.answers import calls
from dspark._text.answers.layout import AnswerLayout
from dspark._text.answers.reasoning import ReasoningFormat, reasoning_format
from dspark._text.answers.tools import ToolChoice, ToolUse
from dspark._text.chat import Chat, DroppedTools
from dspark._text.messages import REASONING_FIELDS, Conversation
from dspark._text.tokenizer import Tokenizer

_TAIL_TOKENS = 24
"""This many of a prompt's last tokens hold any tag that it ends with, even one that is spelled byte by byte."""


@dataclass(frozen=True)
class ChatOptions:
    """The arguments of `LLM.chat` that have these names."""

    tools: Any = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class EncodedPrompt:
    token_ids: Any
    layout: AnswerLayout = AnswerLayout()  # noqa: RUF009 (it is frozen)
    has_unreadable_calls: bool = False
    """Whether the model has been offered tools that it calls in an unknown format. Its calls then stay in the text."""


def encode_chat(
    tokenizer: Tokenizer, conversation: Conversation, options: ChatOptions, max_context: int
) -> EncodedPrompt:
    def checked(kwargs: Mapping[str, Any] | None) -> Chat:
        shows_tools = options.tool_choice != "none"
        return Chat(tokenizer.chat_templates, conversation, options.tools, kwargs, shows_tools=shows_tools)

    chat = checked(options.chat_template_kwargs)
    tools = ToolUse.of(chat.tools, options.tool_choice, options.parallel_tool_calls)
    try:
        token_ids = tokenizer.encode_checked(chat, max_context)
    except DroppedTools:
        # A model that was not trained for tools seldom chooses to call one, but a grammar can make it.
        if not (tools and tools.is_required) or chat.options.describe_tools is False:
            raise
        chat = checked({**(options.chat_template_kwargs or {}), "describe_tools": True})
        token_ids = tokenizer.encode_checked(chat, max_context)

    layout = AnswerLayout()
    if tags := reasoning_format(chat.template.text, tokenizer.tags):
        layout = AnswerLayout(reasoning=_reasoning(tokenizer, chat, token_ids, tags), reasoning_format=tags)
    if not tools:
        return EncodedPrompt(token_ids, layout)
    form = calls.HERMES if chat.options.describe_tools else calls.format_of(chat.template)
    if form is None and not tools.is_required:
        return EncodedPrompt(token_ids, layout, has_unreadable_calls=True)
    return EncodedPrompt(token_ids, replace(layout, tools=tools, calls=form or calls.HERMES))


def _reasoning(
    tokenizer: Tokenizer, chat: Chat, token_ids: list[int], tags: ReasoningFormat
) -> Literal["none", "optional", "begun"]:
    if chat.continued:
        field, text = chat.continued
        is_open = (
            field in REASONING_FIELDS
            or chat.continues_thinking_part
            or (text.lstrip().startswith(tags.start) and tags.closer not in text)
        )
        return "begun" if is_open else "none"
    ending = tokenizer.decode(token_ids[-_TAIL_TOKENS:]).rstrip()
    return "begun" if ending.endswith(tags.start) else "none" if ending.endswith(tags.closer) else "optional"
