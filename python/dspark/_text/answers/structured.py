"""The `structured_outputs` of a request: checking them, and turning them into a grammar."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dspark._support import extras
from dspark._text.answers import schemas
from dspark._text.answers.lark import Lark, regex
from dspark.errors import InvalidArgument

_GBNF_START = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)


def checked(given: object) -> dict[str, Any] | None:
    """Returns a plain copy with exactly one key. A schema becomes a mapping, whichever form it was given in."""
    if given is None:
        return None
    # vLLM's clients send all of its options, with None or False for those that are not set.
    items = given.items() if isinstance(given, Mapping) else ()
    named = {key: value for key, value in items if value is not None and value is not False}
    if unknown := [key for key in named if key not in ("json", "json_object", "regex", "choice", "grammar")]:
        raise InvalidArgument(f"structured_outputs has no {unknown[0]!r:.100}; give json, regex, choice or grammar")
    match list(named.items()):
        case [("json", schema)]:
            return {"json": schemas.checked(schema, "the schema")}
        case [("json_object", True)]:
            return {"json": {"type": "object"}}
        case [(("regex" | "grammar") as kind, str(text))] if text:
            return {kind: text}
        case [("choice", Sequence() as texts)] if texts and not isinstance(texts, str):
            if all(isinstance(text, str) and text for text in texts):
                return {"choice": list(texts)}
    raise InvalidArgument(
        "structured_outputs must be one of {'json': schema}, {'regex': text}, {'choice': [texts]} and "
        f"{{'grammar': text}}, with no text empty; got {given!r:.200}"
    )


def rule(lark: Lark, structured_outputs: Mapping[str, Any]) -> str:
    """Returns the expression for what `checked` has returned."""
    ((kind, value),) = structured_outputs.items()
    match kind:
        case "json":
            return lark.json(value)
        case "regex":
            return lark.grammar(f"start: {regex(value)}")
        case "choice":
            return lark.grammar(f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, value))}")
        case _:
            return lark.grammar(_from_gbnf(value) if _GBNF_START.search(value) else value)


def _from_gbnf(text: str) -> str:
    extras.require("serve", "llguidance", what="a grammar in GBNF, as opposed to Lark's syntax, needs")
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return gbnf_to_lark(text)
    except Exception as error:  # It raises nothing narrower.
        raise InvalidArgument(f"the grammar is not valid GBNF; correct it: {error!s:.500}") from None
