"""The prompt that a record holds, in the layouts of common datasets and batch files.

A record may spread its prompt over several fields. Each of those is used, or the record is refused. A field that is
not named here, such as an id or a category, is no part of the prompt.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from dspark._text import questions, turns
from dspark._text.chat import ChatWithTools
from dspark._text.messages import Conversation, Message, is_nan
from dspark._text.rows import Broken, Row, is_message, key

Prompt = Conversation | ChatWithTools

PROMPT_KEYS = (*questions.REQUEST_KEYS, "input")
"""A record needs one of these."""
_LIST_KEYS = ("messages", "conversations", "conversation", "turns")
_SYSTEM_KEYS = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
_HISTORY_KEYS = ("history", "chat_history", "conversation_history")
_TOOL_KEYS = ("tools", "functions")
_ANSWER_KEYS = ("output", "response", "completion", "answer")
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_SETTING_KEYS = ("max_tokens", "max_completion_tokens", "temperature", "top_p", "seed", "stop", "response_format")
_KNOWN_KEYS = {*PROMPT_KEYS, *questions.CONTEXT_KEYS, *_SYSTEM_KEYS, *_HISTORY_KEYS, *_TOOL_KEYS, "choices", "options"}
_UNSEPARATED = {name.replace("_", ""): name for name in _KNOWN_KEYS}

Fields = dict[str, Any]


def read(row: Row, keep_answer: bool = False) -> Prompt:
    """Returns a row's prompt. If `keep_answer`, it ends with the row's answer, where the row has one."""
    try:
        if row.ambiguity:
            raise Broken(row.ambiguity)
        if isinstance(row.value, str) and row.value.strip():
            return row.value
        record = _without_nulls(row.value) if row.is_padded else row.value
        return _prompt(record if isinstance(record, Mapping) else {"prompt": record}, keep_answer)
    except Broken as error:
        raise Broken(f"{row.where}: {error}") from None


def _prompt(record: Mapping[str, Any], keep_answer: bool) -> Prompt:
    fields = _fields(record)
    if not fields.keys() & PROMPT_KEYS:
        if empty := [value for name, value in record.items() if key(name) in PROMPT_KEYS]:
            raise Broken(f"a prompt must be some text or a list of messages, got {empty[0]!r:.60}")
        raise Broken(f"expected one of the keys {', '.join(PROMPT_KEYS)}, with a value; found {list(record)!s:.200}")
    if media := fields.keys() & _MEDIA_KEYS:
        raise Broken(f"dspark reads only text, and this record has {min(media)}; remove that field, or the record")

    answer = next((fields[name] for name in _ANSWER_KEYS if name in fields), None)
    conversation = _pop_conversation(fields)
    if conversation:
        conversation, reply = turns.split_answer(conversation)
        conversation = questions.add_to(conversation, fields)
        if reply:
            is_whole = reply["role"] == "assistant" and not reply.get("tool_calls")
            answer = turns.text_of(reply) if is_whole else None
    if isinstance(context := fields.get("context"), list) and is_message(context[0]):
        fields.setdefault("history", fields.pop("context"))
    history = [message for name in _HISTORY_KEYS if name in fields for message in turns.history(name, fields[name])]
    if conversation[: len(history)] == history:
        history = []
    messages = [*history, *(conversation or [{"role": "user", "content": questions.text(fields)}])]
    for name in _SYSTEM_KEYS:
        if name in fields:
            messages = with_system(messages, fields[name], name)
    if keep_answer and isinstance(answer, str) and answer.strip():
        messages.append({"role": "assistant", "content": answer})
    if tools := [tool for name in _TOOL_KEYS if name in fields for tool in turns.tools(name, fields[name])]:
        return ChatWithTools(messages, tools)
    return messages if conversation or len(messages) > 1 else str(messages[0]["content"])


def with_system(messages: Sequence[Message], content: Any, name: str) -> list[Message]:
    """Puts a system message first, unless it is there already. `name` says where it comes from."""
    system = {"role": "system", "content": content}
    if not isinstance(content, str | list):
        raise Broken(f"{name} must be some text, got {content!r:.60}")
    if not messages or messages[0]["role"] not in ("system", "developer"):
        return [system, *messages]
    if turns.text_of(messages[0]).strip() != turns.text_of(system).strip():
        raise Broken(f"it has another system message besides {name}; keep one of them")
    return list(messages)


def _fields(record: Mapping[str, Any]) -> Fields:
    """Returns the fields that have a value, under names such as `system_prompt`, however the record spells them."""
    fields: Fields = {}
    for spelling, value in record.items():
        name = key(spelling).replace(" ", "_").replace("-", "_")
        name = _UNSEPARATED.get(name, name)
        if _is_empty(value) or _is_metadata(name, value):
            continue
        if name in _KNOWN_KEYS and fields.get(name, value) != value:
            raise Broken(f"two columns are named {name}; rename one")
        fields[name] = value
    # OpenAI's batch files keep the request under `body`, and Anthropic's under `params`.
    request = fields.get("body", fields.get("params"))
    settings: tuple[str, ...] = ("chat_template_kwargs", "tool_choice")
    if isinstance(request, Mapping) and not fields.keys() & PROMPT_KEYS:
        fields, settings = _fields(request), _SETTING_KEYS
    elif isinstance(fields.get("input"), Mapping) and "messages" in fields["input"]:
        # OpenAI's preference files have this form.
        fields = _fields(fields["input"])
    # Ollama's requests keep their settings under `options`.
    if isinstance(options := fields.get("options"), Mapping) and options.keys() & _SETTING_KEYS:
        fields["options"], settings = None, (*settings, "options")
    if unused := [name for name in settings if fields.get(name, "auto") != "auto"]:
        warnings.warn(f"one set of options applies to all records, and not their own {', '.join(unused)}", stacklevel=1)
    return {name: value for name, value in fields.items() if value is not None}


def _is_metadata(name: str, value: Any) -> bool:
    """Says whether a field only describes the prompt.

    Some names that can hold a part of the prompt more often hold a count of it, or say that there is none.
    """
    if name in (*_MEDIA_KEYS, *_TOOL_KEYS, *_HISTORY_KEYS):
        return str(value).strip().lower() in ("false", "0", "no", "none", "null", "nan")
    if name in questions.CONTEXT_KEYS:
        return isinstance(value, str) and value.strip() == "[]"
    return name == "turns" and questions.is_number(value)


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | tuple | Mapping):
        return not value
    return value is None or is_nan(value)  # pandas writes NaN for an empty cell.


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _pop_conversation(fields: Fields) -> list[Message]:
    """Takes the record's list of messages out of its fields. Returns an empty list if it has only text."""
    found = []
    for name in (*_LIST_KEYS, "prompt", "input"):
        value = fields.get(name)
        if name in _LIST_KEYS:
            value = turns.parsed(value)
            if turns.looks_structured(value):
                raise Broken(f"{name} is not whole JSON; correct it")
        elif isinstance(listed := turns.parsed(value), list) and listed and all(map(is_message, listed)):
            value = listed
        if not isinstance(value, list | tuple) or not value:
            continue
        if name == "turns" and not is_message(value[0]):
            fields[name] = value[0]
        elif name != "input" or is_message(value[0]):
            if not isinstance(turns.parsed(value[0]), Mapping):
                raise Broken(f"a prompt must be some text or a list of messages, got {value!r:.60}")
            found.append((name, turns.messages(value)))
            del fields[name]
    for name, other in found[1:]:
        if not {*map(turns.text_of, other)} <= {*map(turns.text_of, found[0][1])}:
            raise Broken(f"{found[0][0]} and {name} are different conversations; remove one of them")
    return found[0][1] if found else []
