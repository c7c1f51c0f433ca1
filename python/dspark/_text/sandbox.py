"""Runs a chat template, which is code from a model's files, within limits on its work and its memory.

Jinja's sandbox keeps a template away from Python's internals, but lets it loop or grow without end. So the work is
counted in steps. A turn of a loop is one step, and calls, and text that is made or copied, are charged in proportion.
"""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
from jinja2 import nodes

from dspark._text.length import CHUNK, MAX_CHARACTERS
from dspark.errors import InvalidArgument

MAX_SOURCE = 1 << 18
"""The most characters that a template may have."""
MAX_STEPS = 1 << 20
STEPS_PER_MESSAGE = 1 << 10
"""Each message adds this many to the limit, and two for each other message, since some templates look back."""
_STEPS_PER_CALL = 4
_CHARACTERS_PER_STEP = 512
_MAX_BITS = 1 << 12


@dataclass
class _Budget:
    steps_left: int


_budget: ContextVar[_Budget] = ContextVar("budget")


def parse(source: str) -> nodes.Template:
    if len(source) > MAX_SOURCE:
        raise InvalidArgument(f"the chat template has {len(source)} characters, and the limit is {MAX_SOURCE}")
    return _environment().parse(source)


def compile_template(source: str) -> jinja2.Template:
    tree = parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = _through("count_turns", loop.iter)
    for joined in list(tree.find_all(nodes.Concat)):
        joined.nodes = [_through("weigh", each) for each in joined.nodes]
    for sliced in list(tree.find_all(nodes.Getitem)):
        if isinstance(sliced.arg, nodes.Slice):
            sliced.node = _through("weigh_copy", sliced.node)
    return _environment().from_string(tree.set_environment(_environment()))  # type: ignore[arg-type]


def run(template: jinja2.Template, variables: Mapping[str, Any], check_start: Callable[[str], None]) -> str:
    """Renders a template. `check_start` sees the text each time that it has doubled, and may raise to end the work."""
    messages = len(variables["messages"])
    previous = _budget.set(_Budget(MAX_STEPS + messages * (STEPS_PER_MESSAGE + 2 * messages)))
    try:
        parts, size, next_check = [], 0, CHUNK
        for part in template.generate(variables):
            parts.append(part)
            if (size := size + len(part)) > next_check:
                check_start("".join(parts))
                next_check = min(2 * size, MAX_CHARACTERS)
        return "".join(parts)
    finally:
        _budget.reset(previous)


def _spend(steps: int) -> None:
    budget = _budget.get()
    budget.steps_left -= steps
    if budget.steps_left < 0:
        raise InvalidArgument(
            f"the chat template does not finish: the limit is {MAX_STEPS} steps, and more for a long conversation; "
            "restore the template"
        )


def _spend_on_text(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise InvalidArgument(
            f"the chat template makes too long a text: the limit is {MAX_CHARACTERS} characters; shorten the "
            "conversation, or restore the template"
        )
    _spend(characters // _CHARACTERS_PER_STEP)


def _count_turns(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _spend(1)
        yield item


def _weigh(value: Any) -> Any:
    """Charges for printing a value. A short list can hold the same long list many times, so all of it is walked."""
    characters, waiting = 0, [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str):
            characters += len(item)
        elif isinstance(item, dict | list | tuple | range | MappingView):
            _spend(len(item))
            waiting.extend(item.items() if isinstance(item, dict) else item)  # type: ignore[arg-type]
    _spend_on_text(characters)
    return value


def _weigh_copy(value: Any) -> Any:
    """Charges for copying a string or a list, without what the list's items hold."""
    if isinstance(value, str | bytes | list | tuple | range):
        _spend_on_text(len(value) * (1 if isinstance(value, str | bytes) else 16))
    return value


_PADDING = frozenset(("center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"))
_INSERTING = frozenset(("join", "indent", "expandtabs", "wordwrap", "tojson"))


def _check_growth(name: str, values: Sequence[Any]) -> None:
    """Refuses, before it runs, a filter or method whose result could dwarf its subject, which is the first value."""
    subject, arguments = values[0], values[1:]
    number = max((abs(each) for each in arguments if isinstance(each, int)), default=0)
    if name in _PADDING:
        _spend_on_text(number)
    elif name == "replace" and len(arguments) > 1 and all(isinstance(each, str) for each in values[:3]):
        _spend_on_text(subject.count(arguments[0]) * len(arguments[1]))
    elif name in ("format", "format_map") and isinstance(subject, str):
        widths = re.findall(r"(?:%|\{[^{}:]*:)[^\d%{}\s]{0,3}(\d+)", subject)
        _spend_on_text(sum(map(int, widths)) + (number if re.search(r"%\S?\*|:\S?\S?\{", subject) else 0))
    elif name in _INSERTING:
        inserted = max([number, *(len(each) for each in arguments if isinstance(each, str))])
        places = len(subject) if isinstance(subject, list | tuple | range) else 1
        if isinstance(subject, str):
            places += len(subject) if name == "join" else subject.count("\t" if name == "expandtabs" else "\n")
        _spend_on_text(places * inserted)


_FREE_FILTERS = frozenset(("length", "count", "first", "last", "default", "d"))
_COPYING_FILTERS = frozenset(("list", "reverse", "items", "map", "select", "reject", "selectattr", "rejectattr"))


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a filter that charges for its work."""
    # Jinja gives some filters its context or environment, before the value that is filtered.
    first = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        _spend(1)
        if name in _COPYING_FILTERS:
            _spend(len(args[first]) if isinstance(args[first], Sequence) else 0)
            result = function(*args, **kwargs)
            return _count_turns(result) if isinstance(result, Iterator) else result
        values = [list(each) if isinstance(each, Iterator) else each for each in args[first:]]
        _check_growth(name, _weigh([*values, *kwargs.values()]))
        return function(*args[:first], *values, **kwargs)

    return function if name in _FREE_FILTERS else limited


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _spend(_STEPS_PER_CALL)
        if isinstance(function, jinja2.runtime.LoopContext):  # A recursive loop is given its next items.
            args = tuple(map(_count_turns, args))
        # The sandbox replaces `str.format` by a wrapper of its own.
        method = getattr(function, "__wrapped__", function)
        if isinstance(subject := getattr(method, "__self__", None), str):
            args = tuple(list(each) if isinstance(each, Iterator) else each for each in args)
            given = [each for key, each in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
            values = _weigh([subject, *args, *given])
            _check_growth(method.__name__, values[::-1] if method.__name__ == "join" else values)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_BITS:
                raise InvalidArgument(f"the chat template makes too large a number: the limit is {_MAX_BITS} bits")
        elif operator == "*":
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(count, int) and isinstance(repeated, Sequence):
                _spend_on_text(max(count, 0) * len(repeated))
        elif operator == "%":
            _check_growth("format", _weigh([left, *(right if isinstance(right, tuple) else [right])]))
        return _weigh_copy(super().call_binop(context, operator, left, right))

    @staticmethod
    def concat(parts: Iterable[str]) -> str:
        """Joins the output of a macro or a block."""
        listed = list(parts)
        _spend_on_text(sum(map(len, listed)))
        return "".join(listed)


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _through(name: str, expression: nodes.Node) -> nodes.Expr:
    return nodes.Filter(expression, name, [], [], None, None, lineno=expression.lineno)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Replaces Jinja's own filter, which escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.cache
def _environment() -> _Environment:
    """Returns an environment with the settings, filters and functions that transformers gives to templates."""
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols], finalize=_weigh
    )
    filters: dict[str, Any] = {**environment.filters, "tojson": _to_json}
    environment.filters = {name: _limited(name, function) for name, function in filters.items()}
    environment.filters.update(count_turns=_count_turns, weigh=_weigh, weigh_copy=_weigh_copy)
    del environment.globals["lipsum"]
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment
