"""Takes a tool's JSON schema apart into alternatives, each of which has one type, and no reference or choice."""

import math
from collections.abc import Collection
from typing import Any, NoReturn
from urllib.parse import unquote

from dspark._text.answers.schemas import ANNOTATIONS, Schema
from dspark._text.answers.tools import Function
from dspark.errors import InvalidArgument

_TYPES = {dict: "object", list: "array", str: "string", float: "number", int: "integer", bool: "boolean"}
_TYPE_NAMES = [*_TYPES.values(), "null"]
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_KINDS_OF_VALUE: dict[str, Any] = {
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "required", "prefixItems"), list),
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys(_COUNTS, int),
    "properties": dict,
    "type": str | list,
}
_UNENFORCED = (
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties", "patternProperties"),
    *("propertyNames", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
)
_MAX_STEPS = 20_000
"""References can make a short schema stand for a vast one, so no more than this many parts are looked at."""


def is_of(value: Any, types: Collection[str]) -> bool:
    """Returns whether a JSON value has one of a schema's types."""
    return _allows(types, _type_of(value))


class Alternatives:
    """Takes apart the parts of one function's schema. What cannot be enforced is an error only if that is strict."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._steps = 0

    def of(self, schema: Any) -> list[Schema]:
        """Returns schemas that each have one `type`. An `enum` gives a `const` for each of its values."""
        if schema is False:
            return []
        schema = self._checked(schema)
        if "$ref" in schema:
            return self.of(self._merged(self._target(schema.pop("$ref")), schema))
        if parts := schema.pop("allOf", None):
            return self.of(self._merged(parts[0], schema | {"allOf": parts[1:]}))
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                branches = [self.of(self._merged(each, schema, without=keyword)) for each in schema[keyword]]
                if keyword == "oneOf" and _may_overlap(branches):
                    self.cannot_enforce("a oneOf whose branches have the same type")
                return [alternative for branch in branches for alternative in branch]
        types = self._types(schema)
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            return [_exactly(value) for value in values if is_of(value, types)]
        return [schema | {"type": name} for name in types if _has_room(schema, name)]

    def cannot_enforce(self, what: str) -> None:
        if self._function.is_strict:
            self.refuse(f"has {what}, which cannot be enforced in this model's calls", "remove that, or 'strict'")

    def refuse(self, problem: str, remedy: str = "correct it") -> NoReturn:
        raise InvalidArgument(f"the schema of the tool {self._function.name!r:.100} {problem}; {remedy}")

    def _checked(self, schema: Any) -> Schema:
        """Returns a copy whose keywords have values of the right kinds."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            self.refuse(f"has more than {_MAX_STEPS} parts", "simplify it")
        if schema is True:
            return {}
        if not isinstance(schema, dict):
            self.refuse(f"has {schema!r:.100} where a schema belongs")
        for keyword, value in schema.items():
            if (
                not isinstance(value, _KINDS_OF_VALUE.get(keyword, object))
                or (keyword in _COUNTS and (isinstance(value, bool) or value < 0))
                or (keyword == "required" and not all(isinstance(name, str) for name in value))
            ):
                self.refuse(f"has {value!r:.100} as its {keyword}")
            if keyword in _UNENFORCED and value is not False:
                self.cannot_enforce(keyword)
        return dict(schema)

    def _types(self, schema: Schema) -> list[str]:
        if "type" not in schema:
            return ["object"] if "properties" in schema else ["array"] if "items" in schema else _TYPE_NAMES
        types = _listed(schema["type"])
        if any(name not in _TYPE_NAMES for name in types):
            self.refuse(f"has the type {schema['type']!r:.100}", f"use one of {_TYPE_NAMES}")
        return types

    def _target(self, reference: str) -> Any:
        start, *path = unquote(reference).split("/")
        target: Any = self._function.schema if start == "#" else None
        for step in path:
            members = {str(index): item for index, item in enumerate(target)} if isinstance(target, list) else target
            target = members.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(members, dict) else None
        if target is None:
            self.refuse(f"has the $ref {reference!r:.100}, which points to nothing within it")
        return target

    def _merged(self, part: Any, rest: Schema, without: str = "") -> Schema | bool:
        """Returns one schema for the values that both allow, or False if there are none."""
        if part is False:
            return False
        merged = self._checked(part)
        for keyword, value in rest.items():
            if keyword == without or merged.setdefault(keyword, value) == value or keyword in ANNOTATIONS:
                continue
            if keyword in ("required", "allOf"):
                merged[keyword] = merged[keyword] + value
            elif keyword == "type":
                merged[keyword] = _common_types(_listed(merged[keyword]), _listed(value))
            elif keyword == "properties":
                if "additionalProperties" in merged or "additionalProperties" in rest:
                    self.cannot_enforce("additionalProperties beside two lists of properties")
                both = {name: {"allOf": [own, value[name]]} for name, own in merged[keyword].items() if name in value}
                merged[keyword] = value | merged[keyword] | both
            else:
                self.cannot_enforce(f"two values of {keyword} that apply at once")
        return merged


def _listed(types: Any) -> list[Any]:
    return types if isinstance(types, list) else [types]


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def _allows(types: Collection[Any], name: str) -> bool:
    return name in types or (name == "integer" and "number" in types)


def _common_types(one: list[Any], other: list[Any]) -> list[str]:
    return [name for name in _TYPE_NAMES if _allows(one, name) and _allows(other, name)]


def _has_room(schema: Schema, type_name: str) -> bool:
    """Returns False if a string or a list must be longer than it may be."""
    if type_name == "string":
        return bool(schema.get("minLength", 0) <= schema.get("maxLength", math.inf))
    room = len(schema.get("prefixItems", [])) if schema.get("items") is False else math.inf
    return type_name != "array" or schema.get("minItems", 0) <= min(room, schema.get("maxItems", math.inf))


def _may_overlap(branches: list[list[Schema]]) -> bool:
    """Returns False if each branch has types of its own, so that no value can fit two of them."""
    types = [name for branch in branches for name in {each["type"].replace("integer", "number") for each in branch}]
    return len(types) != len(set(types))


def _exactly(value: Any) -> Schema:
    """Returns a schema that allows one value. That of an object or a list is made of the schemas of its parts."""
    if isinstance(value, dict):
        properties = {name: {"const": each} for name, each in value.items()}
        return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
    if isinstance(value, list):
        return {"type": "array", "prefixItems": [{"const": each} for each in value], "items": False}
    return {"type": _type_of(value), "const": value}
