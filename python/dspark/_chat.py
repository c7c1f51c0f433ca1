"""Chat templates, rendered in a sandbox, as transformers renders them."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from dspark.errors import InvalidArgument

Message = Mapping[str, Any]
Conversation = str | Sequence[Message]


def as_messages(conversation: Conversation) -> Sequence[Message]:
    """A string stands for one user message."""
    messages = [{"role": "user", "content": conversation}] if isinstance(conversation, str) else conversation
    if not isinstance(messages, Sequence) or not all(isinstance(each, Mapping) and "role" in each for each in messages):
        raise InvalidArgument(
            "a conversation is a string or a list of {'role': ..., 'content': ...} messages, "
            f"got {conversation!r:.200}"
        )
    if not any(str(message.get("content") or "").strip() for message in messages):
        raise InvalidArgument("the prompt is empty; give it some text")
    return messages


class ChatTemplate:
    def __init__(self, source: Any, special_tokens: Mapping[str, str]) -> None:
        """`source` is one template, or several by name, as a mapping or as `tokenizer_config.json` lists them."""
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}
        self._sources: dict[str, str] = {"default": source} if isinstance(source, str) else dict(source)
        self._special_tokens = dict(special_tokens)

    def render(self, messages: Sequence[Message], tools: Any, options: Mapping[str, Any]) -> str:
        if any(map(callable, tools or ())):
            raise InvalidArgument(
                "tools must be JSON schemas; transformers.utils.get_json_schema makes one of a function"
            )
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        variables = {"add_generation_prompt": True, "documents": None, **self._special_tokens, **options}
        try:
            return _compile(self._sources[name]).render(variables, messages=messages, tools=tools)
        except (jinja2.TemplateError, TypeError, KeyError) as error:
            raise InvalidArgument(f"the model's chat template refuses this conversation: {error}") from None


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@cache
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    # Jinja's own filter escapes HTML and sorts keys.
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(source)
