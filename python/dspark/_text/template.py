"""One compiled chat template: what it reads, and how messages must be shaped for it."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from jinja2 import TemplateError, nodes

from dspark._text import sandbox
from dspark._text.length import check_characters
from dspark._text.messages import Messages, has_parts, text_of, text_of_part
from dspark.errors import InvalidArgument

LengthCheck = Callable[[str], None]
"""Raises if a prompt that starts with this text is too long."""

_TEMPLATE_ERRORS = (
    TemplateError,
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    MemoryError,
    NameError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
)
"""What a template, which is a program, can raise. Anything else, such as an alarm's timeout, is not its doing."""


class Refusal(InvalidArgument):
    """The template does not take the messages in this form."""


class Template:
    def __init__(self, source: str) -> None:
        try:
            tree = sandbox.parse(source)  # Compiling rewrites its tree, so this is another.
            self._compiled = sandbox.compile_template(source)
        except InvalidArgument:
            raise
        except Exception as error:  # Beside Jinja's own errors, Python's compiler refuses what is nested too deeply.
            raise InvalidArgument(f"the chat template is not valid Jinja ({error}); restore it") from None
        self.strings = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
        """The string constants in its expressions."""
        self.text = "\0".join([*self.strings, *(node.data for node in tree.find_all(nodes.TemplateData))])
        """All the text that it has of its own."""
        self.variables = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}

        is_content = _content_finder(tree)
        self._takes_parts = any(is_content(loop.iter) for loop in tree.find_all(nodes.For))
        tells_kinds_apart = any(
            is_content(test.node) and test.name in ("string", "iterable", "sequence", "mapping")
            for test in tree.find_all(nodes.Test)
        )
        self._takes_strings = tells_kinds_apart or not self._takes_parts
        self._takes_thinking_parts = any(
            operand.op == "eq" and isinstance(operand.expr, nodes.Const) and operand.expr.value == "thinking"
            for operand in tree.find_all(nodes.Operand)
        )

    @staticmethod
    @functools.lru_cache(maxsize=32)
    def of(source: str) -> "Template":
        return Template(source)

    def render(self, variables: Mapping[str, Any], check: LengthCheck | None = None) -> str:
        try:
            return sandbox.run(self._compiled, variables, check or (lambda text: check_characters(len(text))))
        except InvalidArgument:
            raise
        except _TEMPLATE_ERRORS as error:
            reason = str(error)[:500] or type(error).__name__
            raise Refusal(f"the model's chat template refuses this conversation: {reason}") from None

    def shape(self, messages: Messages, variables: Mapping[str, Any]) -> Messages:
        """Returns the messages with roles and content of the kinds that this template knows, as vLLM makes them."""
        if "developer" not in self.strings and any(message["role"] == "developer" for message in messages):
            messages = _without_developer(messages, self._takes_later_system_message(variables))
        messages = list(map(self._shape_content, messages))
        if any(map(_is_system_in_parts, messages)) and self._garbles_system_parts(variables):
            return [
                each | {"content": text_of(each["content"])} if _is_system_in_parts(each) else each for each in messages
            ]
        return messages

    def _shape_content(self, message: dict[str, Any]) -> dict[str, Any]:
        content = message.get("content")
        if isinstance(content, str) and not self._takes_strings:
            return {**message, "content": [{"type": "text", "text": content}]}
        # Even a template that takes parts expects a tool's answer as a string.
        wants_string = not self._takes_parts or (message["role"] == "tool" and self._takes_strings)
        is_tools_data = content == [] and message["role"] == "tool"
        if wants_string and has_parts(content) and not is_tools_data:
            return {**message, "content": text_of(content)}
        if content and has_parts(content) and not self._takes_thinking_parts:
            return {**message, "content": [{"type": "text", "text": text_of_part(part)} for part in content]}
        return message

    def _garbles_system_parts(self, variables: Mapping[str, Any]) -> bool:
        """Some templates take parts in other messages, but print a system message's list, or only its first part."""
        if not self._takes_strings:
            return False
        parts = [{"type": "text", "text": f"part{n}"} for n in range(2)]
        trial = [{"role": "system", "content": parts}, {"role": "user", "content": "turn"}]
        try:
            text = self.render({**variables, "messages": trial})
        except Refusal:
            return True
        return "part1" not in text or str(parts) in text

    def _takes_later_system_message(self, variables: Mapping[str, Any]) -> bool:
        roles = ("system", "user", "assistant", "system", "user")
        trial = [self._shape_content({"role": role, "content": f"turn{n}"}) for n, role in enumerate(roles)]
        try:
            text = self.render({**variables, "messages": trial})
        except Refusal:
            return False
        return all(f"turn{n}" in text for n in range(len(roles)))


def _is_system_in_parts(message: dict[str, Any]) -> bool:
    return message["role"] in ("system", "developer") and has_parts(message.get("content"))


def _content_finder(tree: nodes.Template) -> Callable[[nodes.Node], bool]:
    """Returns a test of whether an expression is a message's content, under any name that the template gives to it."""
    names = {"content"}

    def is_content(node: nodes.Node | None) -> bool:
        if isinstance(node, nodes.Filter) or (isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)):
            return is_content(node.node)
        if isinstance(node, nodes.Getitem):
            return isinstance(node.arg, nodes.Const) and node.arg.value == "content"
        if isinstance(node, nodes.Getattr):
            return node.attr == "content"
        return isinstance(node, nodes.Name) and node.name in names

    def is_direct(node: nodes.Node) -> bool:
        return is_content(node) and not isinstance(node, nodes.Filter)

    for assignment in tree.find_all(nodes.Assign):
        if isinstance(assignment.target, nodes.Name) and is_direct(assignment.node):
            names.add(assignment.target.name)
    parameters = {macro.name: [each.name for each in macro.args] for macro in tree.find_all(nodes.Macro)}
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name) and call.node.name in parameters:
            given = [
                *zip(parameters[call.node.name], call.args, strict=False),
                *((k.key, k.value) for k in call.kwargs),
            ]
            names.update([name for name, value in given if is_direct(value)])
    return is_content


def _without_developer(messages: Messages, takes_later_system: bool) -> Messages:
    """Rewrites OpenAI's `developer` messages for a template that has no such role.

    Those at the start become one system message. A later one becomes a system message too, if the template allows one
    there. Otherwise it joins the user's turn beside it.
    """
    opening = list(itertools.takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    later = messages[len(opening) :]
    if any(message["role"] == "developer" for message in opening):
        opening = [_merged("system", opening)]
    if takes_later_system:
        return opening + [{**each, "role": "system"} if each["role"] == "developer" else each for each in later]
    result = opening
    for _, run in itertools.groupby(later, lambda message: message["role"] in ("user", "developer")):
        turns = list(run)
        result += [_merged("user", turns)] if any(turn["role"] == "developer" for turn in turns) else turns
    return result


def _merged(role: str, messages: Messages) -> dict[str, Any]:
    texts = (text_of(message.get("content", "")) for message in messages)
    return {"role": role, "content": "\n\n".join(filter(None, texts))}
