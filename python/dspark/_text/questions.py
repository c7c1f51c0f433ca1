"""The text of a user's message, from the fields over which a record spreads it."""

import json
import re
import string
from collections.abc import Mapping
from typing import Any

from dspark._text import turns
from dspark._text.messages import Message
from dspark._text.rows import Broken

_LEADING_KEYS = ("messages", "conversations", "conversation", "prompt", "turns", "instruction")
REQUEST_KEYS = (*_LEADING_KEYS, "question", "problem", "query")
"""The fields that say what the user wants. The others hold material for that."""
CONTEXT_KEYS = ("context", "contexts", "passage", "passages", "paragraph", "article", "document", "documents")
_INPUT_KEYS = ("input", "starter_code")
_MATERIAL_KEYS = ("body", "story", "table", "schema")
"""These are a context only beside a `question`, which is seldom whole without them."""
_CHOICE_COLUMN = re.compile(r"(?:(?:option|choice)_?|op(?=[a-e])|answer_?(?=[a-e]))([a-j0-9])|([a-j])")
_LEAST_COPY = 20
"""A field this long that also stands inside `prompt` is taken for a copy. A shorter one may be there by chance."""


def text(fields: Mapping[str, Any]) -> str:
    """Joins the parts of the message with blank lines, leaving out those that `prompt` already spells out."""
    parts = _parts(fields)
    prompt = parts.get("prompt", "")
    is_spelled_out = any(
        parts[name].strip() in prompt
        for name in ("instruction", "question", "problem", "query", "turns")
        if name in parts
    )
    # Alpaca's `text` is the whole example. Elsewhere, it may be the passage or the answer.
    announces_more = prompt.rstrip().endswith(":")
    asked, other = prompt or parts.get("instruction", parts.get("question")), fields.get("text")
    if asked and (announces_more or not prompt) and isinstance(other, str) and _plain(asked) not in _plain(other):
        raise Broken('it is not clear whether text is a part of the prompt; rename it to "input" or to "output"')
    if "query" in parts and prompt and not _is_within("query", parts["query"], prompt):
        raise Broken('it is not clear whether query is a part of the prompt; rename it to "input" or to "output"')
    kept: list[str] = []
    for name, part in parts.items():
        may_be_copy = name != "prompt" and (is_spelled_out or len(part) >= _LEAST_COPY)
        if not (may_be_copy and _is_within(name, part, prompt)) and (name == "input" or part not in kept):
            kept.append(part)
    return "\n\n".join(kept)


def add_to(conversation: list[Message], fields: Mapping[str, Any]) -> list[Message]:
    """Returns the conversation with what stands beside it, such as a context, added to the user's message."""
    conversation = list(conversation)
    whole = "\n".join(map(turns.text_of, conversation))
    asked = [index for index, message in enumerate(conversation) if message["role"] == "user"]
    first = _plain(turns.text_of(conversation[asked[0]]))
    for name, part in _parts(fields).items():
        is_rendering = name in REQUEST_KEYS and first and first in _plain(part)
        if is_rendering or _is_within(name, part, whole):
            continue
        message = conversation[asked[0]]
        if name in REQUEST_KEYS or len(asked) > 1 or not isinstance(message["content"], str):
            raise Broken(f"it is not clear where {name} belongs in the conversation; put it in a message, or remove it")
        conversation[asked[0]] = {**message, "content": f"{message['content']}\n\n{part}"}
    return conversation


def _is_within(name: str, part: str, whole: str) -> bool:
    """Says whether a field's text stands in a longer one. There, choices may have other labels than ours."""
    pieces = re.split(r"(?m)^\w+\. ", part) if name == "choices" else [part]
    return all(_plain(piece) in _plain(whole) for piece in pieces)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _parts(fields: Mapping[str, Any]) -> dict[str, str]:
    """Returns the text of each field that belongs to the message, in the order in which the model reads them."""
    # Beside a question, a `query` is often the answer, in SQL.
    questions = [*_MATERIAL_KEYS, "question"] if "question" in fields else ["problem", "query"]
    names = (*_LEADING_KEYS, *CONTEXT_KEYS, *questions, *_INPUT_KEYS)
    parts = {name: _as_text(name, fields[name]) for name in names if name in fields}
    # Self-Instruct lists several inputs for an instruction. As with `turns`, the first is used.
    instances = fields.get("instances")
    if isinstance(instances, list) and isinstance(instances[0], Mapping) and instances[0].get("input"):
        parts["instances"] = _as_text("input", instances[0]["input"])
    if choices := _choices(fields):
        parts["choices"] = choices
    return parts


def is_number(value: Any) -> bool:
    """Says whether a value is a number. A table's cell holds a number as text."""
    return re.fullmatch(r"\s*-?\d*\.?\d+\s*", str(value)) is not None


def _as_text(name: str, value: Any) -> str:
    if name in CONTEXT_KEYS and isinstance(listed := turns.parsed(value), list):
        if all(isinstance(item, str) for item in listed):
            return "\n\n".join(listed)
        if all(map(is_number, listed)):
            raise Broken(f"{name} holds numbers, which may be token ids; give its text, or remove it")
    if isinstance(value, str) and value.strip():
        return value
    if name in REQUEST_KEYS:
        raise Broken(f"a prompt must be some text or a list of messages, got {value!r:.60}")
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:
        raise Broken(f"{name} must be some text, got {value!r:.60}") from None


def _choices(fields: Mapping[str, Any]) -> str:
    """Returns the answers of a multiple-choice question, one on each line, after their labels."""
    name = "choices" if "choices" in fields else "options"
    value = turns.parsed(fields[name]) if name in fields else _choice_columns(fields)
    if isinstance(value, str):
        return value
    choices = _labelled(value)
    if choices is None or not all(isinstance(each, str | int | float) for choice in choices for each in choice):
        raise Broken(f"{name} must list the answers to choose from, got {value!r:.60}; correct it, or rename it")
    has_labels = all(re.match(rf"(?i)\(?{re.escape(str(label))}\s?[).:] ?\S", str(text)) for label, text in choices)
    is_lettered = all(str(label).isalpha() for label, _ in choices)
    return "\n".join(str(text) if has_labels and is_lettered else f"{label}. {text}" for label, text in choices)


def _choice_columns(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns columns such as `option_a` and `option_b` by their labels. Bare letters count from A, B and C on."""
    matches = [match for name in fields if (match := _CHOICE_COLUMN.fullmatch(name))]
    named = {match[1].upper(): fields[match[0]] for match in matches if match[1]}
    letters = {match[2].upper(): fields[match[0]] for match in matches if match[2]}
    are_scores = "question" not in fields and all(map(is_number, letters.values()))
    return named if len(named) > 1 else letters if letters.keys() >= {"A", "B", "C"} and not are_scores else {}


def _labelled(choices: Any) -> list[tuple[Any, Any]] | None:
    """Returns each choice's label and text, or None if these are not choices in a layout that we know."""
    if isinstance(choices, Mapping):
        labels, texts = choices.get("label"), choices.get("text")
        if isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts):
            return list(zip(labels, texts, strict=True))
        return list(choices.items()) if all(len(str(label)) == 1 for label in choices) else None
    if not isinstance(choices, list | tuple):
        return None
    if not all(isinstance(choice, Mapping) for choice in choices):
        return list(zip([*string.ascii_uppercase, *range(27, len(choices) + 1)], choices, strict=False))
    # A log of OpenAI's API keeps the model's answers under `choices`.
    is_log = any("finish_reason" in choice or "message" in choice for choice in choices)
    return (
        []
        if is_log
        else [(each.get("label", each.get("key")), each.get("text", each.get("value"))) for each in choices]
    )
