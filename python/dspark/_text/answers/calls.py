"""The formats in which model families write tool calls, and how a chat template tells which one is its model's."""

import functools
import re
from typing import Any

from dspark._text.answers.formats.base import CallFormat, ParsedCall
from dspark._text.answers.formats.gemma_calls import GemmaCalls
from dspark._text.answers.formats.json_calls import CALL_ID, JsonCalls, MistralCalls
from dspark._text.answers.formats.python_calls import PythonCalls
from dspark._text.answers.formats.xml_calls import XmlCalls
from dspark._text.template import Template
from dspark.errors import InvalidArgument

HERMES = JsonCalls(opener="<tool_call>", closer="</tool_call>", padding="\n")
"""Qwen2.5, Qwen3 and the Hermes fine-tunes write this."""
_LFM2 = PythonCalls()
_FORMATS = (
    HERMES,
    XmlCalls(),  # Qwen3.5 and Qwen3-Coder
    JsonCalls(opener="[TOOL_CALLS]", is_list=True),  # Mistral 7B and Nemo
    MistralCalls(),  # Mistral Small 3.2 and later
    GemmaCalls(),  # Gemma 4
    _LFM2,
    JsonCalls(opener="", arguments_key="parameters"),  # Llama 3.1 to 3.3
)

_QUESTION, _PROBE, _PROBE_ID = "Probe?", ParsedCall("probe", {"depth": 1}), "123456789"
_LFM2_TOOL_LIST = re.compile(r"List of tools: (<\|tool_list_start\|>)?\[")


@functools.lru_cache(maxsize=32)
def format_of(template: Template) -> CallFormat | None:
    """Returns the format in which a template writes a call, which is the one that its model was trained on."""
    turn_start, turn = (_unspaced(text.rpartition(_QUESTION)[2]) for text in _probe(template))
    turn = turn.replace(CALL_ID + _PROBE_ID, "")
    for each in _FORMATS:
        # A template may add fields of its own after the arguments.
        start = _unspaced(each.write([_PROBE])).partition("}")[0]
        if start in turn if each.opener else turn.startswith(turn_start + start):
            return each
    return format_in_content(template)


@functools.lru_cache(maxsize=32)
def format_in_content(template: Template) -> CallFormat | None:
    """Returns the format of a template that shows tools, and expects earlier calls to be in the messages' content.

    LFM2's first templates are of this kind. They are known by the way in which they list the tools.
    """
    prompt, whole = _probe(template)
    return _LFM2 if _LFM2_TOOL_LIST.search(prompt) and _PROBE.name not in whole.rpartition(_QUESTION)[2] else None


def _probe(template: Template) -> tuple[str, str]:
    """Returns the prompt for a question, and the conversation in which a call answers it. Both are empty if refused."""
    question = {"role": "user", "content": _QUESTION}
    call = {"id": _PROBE_ID, "type": "function", "function": _PROBE._asdict()}
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    parameters = {"type": "object", "properties": {"depth": {"type": "integer", "description": "How deep."}}}
    tool = {"type": "function", "function": {"name": _PROBE.name, "description": "Probes.", "parameters": parameters}}
    variables: dict[str, Any] = {"tools": [tool], "documents": None, "bos_token": "", "eos_token": ""}
    try:
        return (
            template.render({**variables, "messages": [question], "add_generation_prompt": True}),
            template.render({**variables, "messages": [question, answer], "add_generation_prompt": False}),
        )
    except InvalidArgument:
        return "", ""


def _unspaced(text: str) -> str:
    return "".join(text.split())
