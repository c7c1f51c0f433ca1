"""Tools for a model whose chat template takes none: they are described in its system message instead."""

import json
from collections.abc import Sequence
from typing import Any

from dspark._text.answers.calls import HERMES
from dspark._text.messages import Messages, text_of, with_parsed_arguments

_INSTRUCTION = """You can call these functions, each of which is given as a JSON schema:
<tools>
{tools}
</tools>
To call one, answer in this form:
{example}"""


def with_described_tools(messages: Messages, tools: Sequence[Any] | None) -> Messages:
    """Returns the conversation with its tools, calls and results as text, in the `HERMES` format."""
    plain = list(map(_as_text, messages))
    if not tools:
        return plain
    instruction = _INSTRUCTION.format(
        tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools),
        example=HERMES.write("function_name", {"argument_name": "value"}),
    )
    if plain[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": instruction}, *plain]
    return [plain[0] | {"content": f"{text_of(plain[0].get('content', ''))}\n\n{instruction}"}, *plain[1:]]


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    content = text_of(message.get("content", ""))
    if message["role"] == "tool":
        result = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        return {"role": "user", "content": f"<tool_response>\n{result}\n</tool_response>"}
    if "tool_calls" not in message:
        return message
    functions = [call.get("function", call) for call in with_parsed_arguments(message)["tool_calls"]]
    calls = [
        HERMES.write(each.get("name", ""), each.get("arguments", {})) for each in functions if isinstance(each, dict)
    ]
    others = {field: value for field, value in message.items() if field != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [str(content), *calls]))}
