"""The ways in which model families write tool calls."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dspark._text.answers.lark import Lark, literal
from dspark._text.template import Template
from dspark.errors import InvalidArgument


class Call(NamedTuple):
    name: str
    arguments: str
    """The JSON of an object."""


class Reading(NamedTuple):
    """What stands after an opener: some calls and their length in characters, or no calls if it is other text."""

    calls: Sequence[Call] = ()
    length: int = 0


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A call is a JSON object with a name and arguments, between an opener and a closer."""

    opener: str
    """Without one, a call is known only by being all of the answer, and by naming one of the tools."""
    closer: str = ""
    padding: str = ""
    """The whitespace beside the opener and the closer."""
    arguments_key: str = "arguments"
    is_list: bool = False
    """Whether one opener is followed by a JSON list of all the calls."""

    def write(self, name: str, arguments: Any) -> str:
        call = {"name": name, self.arguments_key: arguments}
        body = json.dumps([call] if self.is_list else call, ensure_ascii=False)
        return self.padding.join([self.opener, body, self.closer])

    def read(self, text: str, is_final: bool) -> Reading | None:
        """Reads the text after an opener. Returns None if that takes more of the answer."""
        try:
            value, end = json.JSONDecoder().raw_decode(text, len(text) - len(text.lstrip()))
        except (ValueError, RecursionError):
            return Reading() if is_final else None
        calls = [_as_call(each) for each in (value if isinstance(value, list) else [value])]
        if not calls or None in calls:
            return Reading()
        rest = text[end:].lstrip()
        if self.closer and rest.startswith(self.closer):
            end = len(text) - len(rest) + len(self.closer)
        elif self.closer and self.closer.startswith(rest):
            if not is_final:
                return None
            end = len(text)
        return Reading([call for call in calls if call], end)

    def rule(self, lark: Lark, arguments: Mapping[str, str], *, allows_several: bool) -> str:
        """Returns the grammar for what follows the first opener. `arguments` has each function's expression."""
        start = {
            name: f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": ' for name in arguments
        }
        call = lark.rule(" | ".join(f'{literal(start[name])} {arguments[name]} "}}"' for name in arguments))
        if self.is_list:
            return f'"[" {call} (", " {call})* "]"' if allows_several else f'"[" {call} "]"'
        padding = literal(self.padding)
        closed = f"{padding} {call} {padding} {lark.tag(self.closer)}"
        if not allows_several or not self.opener:
            return closed
        return f"{closed} ({padding} {lark.tag(self.opener)} {closed})*"


HERMES = CallFormat(opener="<tool_call>", closer="</tool_call>", padding="\n")
"""Qwen2.5, Qwen3 and the Hermes fine-tunes write this."""
_FORMATS = (
    HERMES,
    CallFormat(opener="[TOOL_CALLS]", is_list=True),  # Mistral 7B and Nemo
    CallFormat(opener="", arguments_key="parameters"),  # Llama 3.1 to 3.3
)


@functools.lru_cache(maxsize=32)
def format_of(template: Template) -> CallFormat | None:
    """Returns the format in which a template writes a call, which is the one that its model was trained on."""
    question = {"role": "user", "content": "Probe?"}
    call = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"depth": 1}}}
    parameters = {"type": "object", "properties": {"depth": {"type": "integer", "description": "How deep."}}}
    tool = {"type": "function", "function": {"name": "probe", "description": "Probes.", "parameters": parameters}}
    variables = {"tools": [tool], "documents": None, "bos_token": "", "eos_token": ""}
    try:
        prompt = template.render({**variables, "messages": [question], "add_generation_prompt": True})
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        whole = template.render({**variables, "messages": [question, answer], "add_generation_prompt": False})
    except InvalidArgument:
        return None
    turn_start, turn = (_unspaced(text.rpartition(question["content"])[2]) for text in (prompt, whole))
    for each in _FORMATS:
        # A template may add fields of its own after the arguments.
        start = _unspaced(each.write("probe", {"depth": 1})).partition("}")[0]
        if start in turn if each.opener else turn.startswith(turn_start + start):
            return each
    return None


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _as_call(value: Any) -> Call | None:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    try:
        # Some models write the arguments as a string of JSON.
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (name + text).encode()
    except (ValueError, RecursionError):
        return None
    return Call(name, text) if isinstance(arguments, dict) else None
