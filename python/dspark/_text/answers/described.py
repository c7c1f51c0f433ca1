"""Tools and calls as text, for a chat template that would leave them out."""

import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

from dspark._text.answers.calls import HERMES
from dspark._text.answers.formats.base import CallFormat, ParsedCall
from dspark._text.messages import Messages, text_of, with_parsed_arguments
from dspark.errors import InvalidArgument

_INSTRUCTION = """You can call these functions, each of which is given as a JSON schema:
<tools>
{tools}
</tools>
To call one, answer in this form:
{example}
If you need none, answer in plain text."""
_AFTER_RESULTS = "Now answer my question in plain text, or call another function if you must."
"""Without this, SmolLM2 makes the same call again and again."""


def with_described_tools(messages: Messages, tools: Sequence[Any] | None) -> Messages:
    """Returns the conversation with its tools, calls and results as text. Calls are in the `HERMES` format."""
    plain: Messages = []
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        plain += [_results_as_text(run)] if are_results else [with_calls_as_text(each, HERMES) for each in run]
    if not tools:
        return plain
    instruction = _INSTRUCTION.format(
        tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools),
        example=HERMES.write([ParsedCall("function_name", {"argument_name": "value"})]),
    )
    if plain[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": instruction}, *plain]
    return [plain[0] | {"content": f"{text_of(plain[0].get('content', ''))}\n\n{instruction}"}, *plain[1:]]


def _results_as_text(messages: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Returns one turn of the user's, since many templates insist that the roles alternate."""
    results = (text_of(message.get("content", "")) for message in messages)
    texts = (each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in results)
    return {"role": "user", "content": "".join(f"The function returned: {text}\n" for text in texts) + _AFTER_RESULTS}


def with_calls_as_text(message: dict[str, Any], form: CallFormat) -> dict[str, Any]:
    """Returns a message with its calls at the end of its content, as the model would have written them."""
    if "tool_calls" not in message:
        return message
    functions = [call.get("function", call) for call in with_parsed_arguments(message)["tool_calls"]]
    calls = form.write([_parsed(each) for each in functions if isinstance(each, dict)])
    others = {field: value for field, value in message.items() if field != "tool_calls"}
    return others | {"content": form.padding.join(filter(None, [str(text_of(message.get("content", ""))), calls]))}


def _parsed(function: dict[str, Any]) -> ParsedCall:
    name, arguments = function.get("name", ""), function.get("arguments", {})
    if not isinstance(arguments, dict):
        raise InvalidArgument(f"the arguments of a call to {name!r:.100} must be a JSON object, got {arguments!r:.100}")
    return ParsedCall(name, arguments)
