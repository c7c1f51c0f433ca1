"""The tools that an answer may call, and whether it must."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from dspark._support.checks import boolean
from dspark._text.answers import schemas
from dspark.errors import InvalidArgument

ToolChoice = Literal["auto", "none", "required"] | Mapping[str, Any]

_NO_PARAMETERS = {"type": "object", "properties": {}}
_MORE_PROPERTIES = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
"""A schema with any of these keywords may mean an object to have properties that it does not list."""


class WrongToolChoice(InvalidArgument):
    """`tool_choice` is malformed, or does not fit the tools."""


class Function(NamedTuple):
    name: str
    schema: schemas.Schema
    """The schema of the object that holds its arguments."""
    is_strict: bool
    """Whether the schema must be enforced in full."""


@dataclass(frozen=True)
class ToolUse:
    """The functions that may be called, by name, each as OpenAI's API describes one."""

    functions: Mapping[str, Mapping[str, Any]]
    is_required: bool
    allows_several: bool

    @classmethod
    def of(cls, tools: Sequence[Mapping[str, Any]] | None, choice: Any, parallel: bool) -> "ToolUse | None":
        """Returns None if the answer may call nothing."""
        described = [tool.get("function", tool) for tool in tools or ()]
        functions = {each["name"]: each for each in described if isinstance(each, dict) and _is_name(each.get("name"))}
        parallel = boolean("parallel_tool_calls", parallel)
        match choice:
            case "none":
                return None
            case "auto":
                return cls(functions, is_required=False, allows_several=parallel) if functions else None
            case "required" if functions:
                return cls(functions, is_required=True, allows_several=parallel)
            case {"type": "function", "function": {"name": str(name)}} if name in functions:
                return cls({name: functions[name]}, is_required=True, allows_several=False)
            case "required" | {"type": "function", "function": {"name": str()}}:
                raise WrongToolChoice(f"tool_choice {choice!r:.200} needs such a function in tools; add it there")
        raise WrongToolChoice(
            "tool_choice must be 'auto', 'none', 'required' or {'type': 'function', 'function': {'name': ...}}; "
            f"got {choice!r:.200}"
        )

    @property
    def needs_grammar(self) -> bool:
        """Whether the request promises anything about the calls."""
        is_strict = any(function.get("strict") for function in self.functions.values())
        return self.is_required or is_strict or not self.allows_several

    def function(self, name: str) -> Function:
        """Returns one of the functions, with its schema checked."""
        described = self.functions[name]
        return Function(name, _arguments_schema(name, described), is_strict=bool(described.get("strict")))


def _is_name(name: object) -> bool:
    return isinstance(name, str) and bool(name)


def _arguments_schema(name: str, function: Mapping[str, Any]) -> dict[str, Any]:
    # Anthropic's API and MCP have other names for it.
    given = function.get("parameters") or function.get("input_schema") or function.get("inputSchema")
    schema = schemas.checked(given or _NO_PARAMETERS, what := f"the schema of the tool {name!r:.100}")
    if schema.get("type", "object") != "object":
        raise InvalidArgument(f"{what} must be that of an object, with a property for each argument")
    # A function takes only the arguments that it lists.
    is_closed = "properties" in schema and not _MORE_PROPERTIES & schema.keys()
    return {"type": "object", **schema, **({"additionalProperties": False} if is_closed else {})}
