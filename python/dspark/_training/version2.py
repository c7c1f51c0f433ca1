"""How version 2 of a training run read its records, which the hash in its `run.json` depends on.

That reading took one field of a record, and left out such parts as its context, system message and tools. A run that
began so goes on so: its place in the prompts, and the prompts that it holds out, mean nothing under another reading.
"""

from collections.abc import Mapping
from typing import Any

from dspark._text.messages import Conversation
from dspark._text.rows import Broken, Row, key

_PROMPT_KEYS = ("messages", "conversations", "conversation", "prompt", "turns", "instruction", "question")
_ANSWER_KEYS = ("output", "response", "completion", "answer")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}


def read(row: Row, keep_answer: bool) -> Conversation:
    prompt, answer = row.value, None
    if isinstance(prompt, Mapping):
        fields = {key(name): value for name, value in prompt.items()}
        found = next((name for name in _PROMPT_KEYS if fields.get(name) is not None), "prompt")
        prompt, answer = fields.get(found), next(filter(None, map(fields.get, _ANSWER_KEYS)), None)
        if found == "turns" and isinstance(prompt, list) and prompt:
            prompt = prompt[0]
        if found == "instruction" and isinstance(prompt, str) and fields.get("input"):
            prompt = f"{prompt}\n\n{fields['input']}"
    if isinstance(prompt, list | tuple) and all(isinstance(turn, Mapping) for turn in prompt):
        messages = [_message(turn) for turn in prompt]
        while messages and messages[-1]["role"] != "user":
            last = messages.pop()
            answer = last["content"] if last["role"] == "assistant" else None
        is_usable = bool(messages and messages[-1]["content"])
    else:
        messages, is_usable = [{"role": "user", "content": prompt}], isinstance(prompt, str) and bool(prompt.strip())
    if not is_usable:
        raise Broken(f"{row.where}: it holds no prompt")
    if keep_answer and isinstance(answer, str) and answer.strip():
        return [*messages, {"role": "assistant", "content": answer}]
    return prompt if isinstance(prompt, str) else messages


def _message(turn: Mapping[str, Any]) -> dict[str, Any]:
    fields = {key(name): value for name, value in turn.items()}
    role = key(fields.pop("role", None) or fields.pop("from", None) or "")
    if not role:
        raise Broken("a message has no role")
    return {"content": fields.pop("value", None), **fields, "role": _ROLES.get(role, role)}
