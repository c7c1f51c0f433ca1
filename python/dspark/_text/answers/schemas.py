"""JSON schemas as people give them, made ready for llguidance."""

import json
import re
from collections.abc import Mapping
from typing import Any

from dspark.errors import InvalidArgument

Schema = dict[str, Any]

_MAPS_OF_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_SHAPING_KEYWORDS = {"type", "const", "enum", "$ref", "required", "pattern", "not", *_MAPS_OF_SCHEMAS, *_SCHEMAS}
ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$id", "$comment", "x-guidance"}
_ANY_STRING_FORMATS = ("path", "file-path", "directory-path", "password", "binary")
"""pydantic writes these formats, which say what a string is for and allow any."""
_VERSIONED_UUID = re.compile("uuid([1-8])")
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")


def checked(given: Any, name: str) -> Schema:
    """Returns a plain copy of a schema, which may also be given as its JSON or as a pydantic model."""
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    try:
        schema = json.loads(given if isinstance(given, str) else json.dumps(given, default=_as_dict, allow_nan=False))
    except (ValueError, TypeError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise InvalidArgument(f"{name} must be a JSON schema, its text or a pydantic class; got {given!r:.200}")
    # The standard ignores unknown keywords, so an example of the wanted JSON would be a schema that allows anything.
    if (unknown := schema.keys() - ANNOTATIONS) and not _SHAPING_KEYWORDS & unknown:
        raise InvalidArgument(
            f"{name} has the keys {sorted(unknown)!s:.200} but no 'type', so it would allow anything; "
            "write a JSON schema, as in {'type': 'object', 'properties': {'age': {'type': 'integer'}}}"
        )
    return schema


def enforceable(schema: Any, *, lenient: bool) -> Any:
    """Returns a copy without the formats that llguidance lacks, or if `lenient` the patterns that it lacks too."""
    if isinstance(schema, list):
        return [enforceable(each, lenient=lenient) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for keyword in _SCHEMAS & copy.keys():
        copy[keyword] = enforceable(copy[keyword], lenient=lenient)
    for keyword in _MAPS_OF_SCHEMAS & copy.keys():
        if isinstance(named := copy[keyword], dict):
            copy[keyword] = {name: enforceable(each, lenient=lenient) for name, each in named.items()}
    if lenient and _LOOK_AROUND.search(str(copy.get("pattern"))):
        del copy["pattern"]
    if copy.get("format") in _ANY_STRING_FORMATS:
        del copy["format"]
    elif (uuid := _VERSIONED_UUID.fullmatch(str(copy.get("format")))) and "pattern" not in copy:
        copy |= {"format": "uuid", "pattern": f"^.{{14}}{uuid[1]}.{{4}}[89ab]"}
    return copy


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError
    return dict(value)
