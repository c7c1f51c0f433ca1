"""From a conversation to the text of a prompt, as transformers' `apply_chat_template` makes it."""

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, NoReturn

from dspark._text.answers.calls import format_in_content
from dspark._text.answers.described import with_calls_as_text, with_described_tools
from dspark._text.control_tokens import ControlTokens, has_marks, restore_marks
from dspark._text.messages import (
    REASONING_FIELDS,
    Conversation,
    Message,
    Messages,
    as_documents,
    as_messages,
    as_tools,
    has_parts,
    plain,
    text_of,
    with_parsed_arguments,
)
from dspark._text.template import LengthCheck, Refusal, Template
from dspark.errors import InvalidArgument

_TAG = "DSPARK_TAG_5F3A"
"""This is added to a message, to find where the template puts it."""
_ARGUMENTS_WITH_ONE_VALUE = {
    "tokenize": True,
    "padding": False,
    "truncation": False,
    "max_length": None,
    "return_tensors": None,
    "return_dict": False,
    "return_assistant_tokens_mask": False,
    "tokenizer_kwargs": None,
    "conversation": None,
    "messages": None,
}
"""The arguments of `apply_chat_template` that dspark decides itself, with the value that it acts on."""


@dataclass(frozen=True)
class ChatWithTools:
    """A record of a prompt file that brings its own tools."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class TemplateOptions:
    """The `chat_template_kwargs` that are not the template's variables. All but the last are transformers' own."""

    chat_template: str | None = None
    tools: Any = None
    documents: Any = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | str | None = None
    sanitize_control_tokens: bool | None = None
    describe_tools: bool | None = None

    @classmethod
    def split(cls, given: Mapping[str, Any] | None) -> tuple["TemplateOptions", dict[str, Any]]:
        """Checks `chat_template_kwargs`, and returns the options and the variables."""
        if not isinstance(given, Mapping | None) or not all(isinstance(key, str) for key in given or ()):
            raise InvalidArgument(
                f"chat_template_kwargs must be a mapping, such as {{'enable_thinking': False}}; got {given!r:.100}"
            )
        variables = plain({key: value for key, value in (given or {}).items() if key != "tools"})
        for name, value in _ARGUMENTS_WITH_ONE_VALUE.items():
            if variables.pop(name, None) not in (None, value):
                raise InvalidArgument(f"dspark sets {name} itself; remove it from chat_template_kwargs")
        chosen = {name: variables.pop(name, None) for name in _OPTION_NAMES}
        options = cls(**chosen | {"tools": (given or {}).get("tools")})
        for name, kind, wanted in (
            ("chat_template", str, "a template or the name of one"),
            ("add_generation_prompt", bool, "True or False"),
            ("continue_final_message", bool | str, "True, False or the name of a message's field"),
            ("sanitize_control_tokens", bool, "True or False"),
            ("describe_tools", bool, "True or False"),
        ):
            if chosen[name] is not None and not isinstance(chosen[name], kind):
                raise InvalidArgument(f"{name} must be {wanted}, got {chosen[name]!r:.100}")
        if options.continue_final_message and options.add_generation_prompt:
            raise InvalidArgument(
                "continue_final_message continues the last message, and add_generation_prompt starts a new one; "
                "set only one of them"
            )
        return options, variables


_OPTION_NAMES = [field.name for field in fields(TemplateOptions)]


class ChatTemplate:
    """A model's chat templates, by name, with the special tokens that they may print."""

    def __init__(self, sources: str | Mapping[str, str], named_tokens: Mapping[str, str]) -> None:
        self.sources = {"default": sources} if isinstance(sources, str) else dict(sources)
        self.named_tokens = dict(named_tokens)

    def render(self, messages: Conversation, tools: Any, options: Mapping[str, Any] | None) -> str:
        """Returns the prompt as text, in which a message's control tokens look like the template's own."""
        return Chat(self, messages, tools, options).render()

    def choose(self, wanted: str | None, *, has_tools: bool) -> Template:
        """Returns the template to use. `wanted` is the caller's own template, or the name of one of these."""
        if wanted is not None and wanted not in self.sources and "{" in wanted:
            return Template.of(wanted)
        if not self.sources:
            raise InvalidArgument("this model has no chat template; give it plain text, through generate()")
        name = wanted or ("tool_use" if has_tools and "tool_use" in self.sources else "default")
        if name not in self.sources:
            raise InvalidArgument(
                f"this model has no chat template named {name!r}; set chat_template, in chat_template_kwargs, to one "
                f"of {sorted(self.sources)}"
            )
        return Template.of(self.sources[name])


class Chat:
    """A conversation with its tools and options, checked, and with its template chosen."""

    def __init__(
        self,
        templates: ChatTemplate,
        conversation: Conversation,
        tools: Any,
        kwargs: Mapping[str, Any] | None,
        *,
        shows_tools: bool = True,
    ) -> None:
        self.options, variables = TemplateOptions.split(kwargs)
        if tools is not None and self.options.tools is not None:
            raise InvalidArgument("tools are given twice; remove them from chat_template_kwargs")
        self.tools = as_tools(self.options.tools if tools is None else tools)
        tools, messages = self.tools if shows_tools else None, as_messages(conversation)
        if self.options.describe_tools:
            tools, messages = None, with_described_tools(messages, tools)
        self.template = templates.choose(self.options.chat_template, has_tools=tools is not None)
        _check_spelling(variables, self.template.variables)

        self._other_templates = sorted(set(templates.sources) - {"default", "tool_use"})
        starts_turn = self.options.add_generation_prompt is not False and not self.options.continue_final_message
        self._trusted = {**templates.named_tokens, "add_generation_prompt": starts_turn}
        self._inputs = {**variables, "tools": tools, "documents": as_documents(self.options.documents)}
        self._messages = self.template.shape(messages, self._trusted | self._inputs)

    @property
    def continued(self) -> tuple[str, str] | None:
        """The name and the text of the last message's field that the answer continues, if it continues one."""
        if not (chosen := self.options.continue_final_message):
            return None
        field = "content" if chosen is True else chosen
        return field, str(text_of(self._messages[-1].get(field, "")))

    @property
    def continues_thinking_part(self) -> bool:
        """Whether the answer continues a list of parts, of which the last is reasoning."""
        parts = self._messages[-1].get(self.continued[0]) if self.continued else None
        return bool(parts and has_parts(parts) and parts[-1]["type"] == "thinking")

    def render(self, control_tokens: ControlTokens | None = None, check: LengthCheck | None = None) -> str:
        """Returns the prompt's text. The `control_tokens` in what the caller gave are marked."""
        refusals = []
        for messages in _forms(self._messages):
            try:
                return self._render_form(messages, control_tokens, check)
            except Refusal as refusal:
                refusals.append(refusal)
        raise next((each for each in refusals if isinstance(each, _Dropped)), refusals[0])

    def _render_form(self, messages: Messages, control_tokens: ControlTokens | None, check: LengthCheck | None) -> str:
        given = {**self._inputs, "messages": messages}
        marked = control_tokens.mark(given) if control_tokens else given
        variables: dict[str, Any] = self._trusted | marked
        if any("tool_calls" in each for each in messages) and (form := format_in_content(self.template)):
            # This comes after the marking, so that the tags around a call are the only control tokens in it.
            variables["messages"] = [with_calls_as_text(each, form) for each in variables["messages"]]
        text = self.template.render(variables, check)
        self._check_nothing_is_dropped(variables, text)
        if self.continued:
            text = self._render_open_ended(variables, self.continued[0])
        return text if marked == given else restore_marks(text)

    def _render_open_ended(self, variables: Mapping[str, Any], field: str) -> str:
        """Renders up to the end of one field of the last message."""
        *earlier, last = variables["messages"]
        if field not in last:
            raise InvalidArgument(f"continue_final_message is set, but the last message has no {field!r} to continue")
        # Reasoning is there under several names, and the template reads any one of them.
        copies = [name for name in REASONING_FIELDS if field in REASONING_FIELDS and last.get(name) == last[field]]
        tagged = {name: _followed_by(last[name], f"{_TAG} ") for name in (field, *copies)}
        text, found, rest = self.template.render({**variables, "messages": [*earlier, last | tagged]}).rpartition(_TAG)
        if not found:
            raise InvalidArgument(
                f"continue_final_message is set, but the chat template leaves out the last message's {field!r}"
            )
        if has_marks(given := str(text_of(last[field])).strip()) and given not in text:
            raise InvalidArgument(
                "the chat template rewrites the control tokens in the message to continue; if you trust that text, "
                "add 'sanitize_control_tokens': False to chat_template_kwargs"
            )
        # If the space after the tag is gone, the template trims the message.
        return text if rest.startswith(" ") else text.rstrip()

    def _check_nothing_is_dropped(self, variables: Mapping[str, Any], text: str) -> None:
        """Refuses tools, documents, calls and unknown roles that make no difference to the prompt."""

        def render_with(**changes: Any) -> str | None:
            with suppress(Refusal):
                return self.template.render({**variables, **changes})
            return None

        def refuse(what: str, remedy: str = "a model that was trained for them") -> NoReturn:
            problem = f"the model's chat template would drop {what}; leave them out, or use {remedy}"
            if what in ("the tools", "the messages' tool_calls"):
                raise DroppedTools(f"{problem}, or set describe_tools in chat_template_kwargs to write them as text")
            raise _Dropped(problem)

        for name in ("tools", "documents"):
            if variables[name] and render_with(**{name: None}) == text:
                if self._other_templates:
                    refuse(f"the {name}", f"chat_template_kwargs to choose a chat_template of {self._other_templates}")
                refuse(f"the {name}")
        messages = variables["messages"]
        for field in ("tool_calls", "function_call"):
            if any(field in message for message in messages):
                without = [{key: value for key, value in each.items() if key != field} for each in messages]
                if render_with(messages=without) == text:
                    refuse(f"the messages' {field}")
        known = {"system", "user", "assistant", *self.template.strings}
        if strange := sorted({each["role"] for each in messages if "content" in each} - known):
            tags = {role: f"{_TAG}{number}." for number, role in enumerate(strange)}
            tagged = [{**each, "content": tags[each["role"]]} if each["role"] in tags else each for each in messages]
            shown = render_with(messages=self.template.shape(tagged, variables))
            if shown is not None and (lost := [role for role, tag in tags.items() if tag not in shown]):
                refuse(f"the messages whose role is {lost[0]!r}", "a role that it knows, such as 'user'")


class _Dropped(Refusal):
    """The template would leave out a part of the conversation."""


class DroppedTools(_Dropped):
    """That part is the tools, or the calls to them."""


def _forms(messages: Messages) -> Iterator[Messages]:
    """Yields the ways to give a template these messages, to be tried in turn.

    In transformers' form a call's arguments are a mapping, and a message may lack a content. vLLM's gives it an empty
    one. Some templates, such as DeepSeek's, take only OpenAI's own, with a JSON string and None.
    """
    tried = [parsed := list(map(with_parsed_arguments, messages))]
    yield parsed
    for base, content in ((parsed, ""), (messages, ""), (messages, None)):
        form = [each if "content" in each else {**each, "content": content} for each in base]
        if form not in tried:
            tried.append(form)
            yield form


def _followed_by(content: Any, suffix: str) -> Any:
    if isinstance(content, str):
        return content + suffix
    if content and has_parts(content):
        kind = content[-1]["type"]
        return [*content[:-1], {"type": kind, kind: content[-1][kind] + suffix}]
    raise InvalidArgument(f"continue_final_message needs text to continue, got {content!r:.100}")


def _check_spelling(given: Collection[str], read: Collection[str]) -> None:
    """Refuses a variable that looks misspelled.

    One set of variables may serve several models, so one that a template does not read is refused only as a slip.
    """
    unset = [name for name in (*read, *_OPTION_NAMES) if name not in given]
    for name in given:
        if name not in read and (meant := difflib.get_close_matches(name, unset, n=1, cutoff=0.88)):
            raise InvalidArgument(f"the chat template has no variable {name!r}; did you mean {meant[0]!r}?")
