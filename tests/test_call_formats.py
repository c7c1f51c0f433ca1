"""The formats of calls that are not one JSON object: how they are read, and what their grammars allow."""

import datetime
import functools
import json
from typing import Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import MOON, TEMPLATES, TIDE, TWO_CALLS, scripted
from toys import greedy

from dspark import SamplingParams
from dspark._text.answers import calls
from dspark._text.answers.formats.base import ParsedCall
from dspark._text.answers.layout import AnswerLayout
from dspark._text.answers.reader import AnswerReader
from dspark._text.answers.reasoning import reasoning_format
from dspark._text.answers.tools import ToolUse
from dspark._text.template import Template
from dspark.errors import InvalidArgument

OWN_NOTATIONS = ["xml", "gemma", "lfm"]
"""The formats for which dspark spells out the grammar of the arguments."""
BOTH_CALLS = [("tide", {"port": "Oslo"}), ("moon", {})]
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}
shared = functools.cache(scripted)


def tool(properties, *, strict=False, **more):
    parameters = {"type": "object", "properties": properties, **more}
    return {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}


def made(answer):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in answer.tool_calls]


def format_of(template):
    return calls.format_of(Template.of(TEMPLATES[template]))


def read(template, text, tools=(TIDE,), size=None):
    """Returns the reasoning, text and calls of an answer that arrives whole, or in pieces of a size."""
    tags = reasoning_format(TEMPLATES[template], ["</think>"])
    use = ToolUse.of(tools, "auto", True)
    reader = AnswerReader(
        AnswerLayout(reasoning="optional", reasoning_format=tags, tools=use, calls=format_of(template))
    )
    pieces = [reader.feed(text[at : at + size], False) for at in range(0, len(text), size)] if size else []
    pieces.append(reader.feed("" if size else text, True))
    found = [(call.name, json.loads(call.arguments)) for piece in pieces for call in piece.calls]
    return "".join(piece.reasoning for piece in pieces), "".join(piece.text for piece in pieces), found


@pytest.mark.parametrize("has_tags", [True, False])
@pytest.mark.parametrize("template", TWO_CALLS)
def test_a_grammar_lets_a_model_write_what_it_would_have(template, has_tags):
    llm, target = shared(template, has_tags=has_tags)
    target.script = TWO_CALLS[template] if has_tags else TWO_CALLS[template].replace("[CALL_ID]a1b2c3d4e", "")
    strict = TIDE | {"function": TIDE["function"] | {"strict": True}}
    for options in ({"tools": [TIDE, MOON], "tool_choice": "required"}, {"tools": [strict, MOON]}):
        (answer,) = llm.chat("?", greedy(400), **options)
        assert (answer.reasoning, answer.text, made(answer)) == ("Ask.", "", BOTH_CALLS)
    assert made(*llm.chat("?", greedy(400), tools=[TIDE, MOON], **ONE_CALL)) == BOTH_CALLS[:1]


@pytest.mark.parametrize(
    ("template", "script"),
    [("ministral", "[THINK]Hm.[/THINK]high"), ("gemma", "<|channel>thought\nHm.\n<channel|>high")],
)
def test_reasoning_is_read_without_tools_and_is_free_under_a_grammar(template, script):
    llm, target = shared(template)
    target.script = script
    for params in (greedy(99), greedy(99, structured_outputs={"choice": ["high", "low"]})):
        (answer,) = llm.chat("?", params)
        assert (answer.reasoning, answer.text) == ("Hm.", "high")


def test_gemma_does_not_reason_after_a_prompt_that_closes_its_thought():
    llm, target = shared("gemma")
    target.script = "<|channel>thought\nHm.\n<channel|>high"
    params = greedy(99, structured_outputs={"choice": ["low"]})
    (answer,) = llm.chat("?", params, chat_template_kwargs={"enable_thinking": False})
    assert (answer.reasoning, answer.text) == (None, "low")


def xml(**texts):
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def python(arguments):
    return f"<|tool_call_start|>[f({arguments})]<|tool_call_end|>"


def gemma(arguments):
    return "<|tool_call>call:f{" + arguments.replace("`", '<|"|>') + "}<tool_call|>"


TYPED = tool(
    {
        "text": {"$ref": "#/$defs/text"},
        "count": {"type": "integer"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    **{"$defs": {"text": {"type": "string"}}},
)


@pytest.mark.parametrize(
    ("template", "text", "arguments"),
    [
        ("xml", xml(text=12, count=12, note=12), {"text": "12", "count": 12, "note": "12"}),
        ("xml", xml(text=None, count="few", note=None), {"text": "None", "count": "few", "note": None}),
        ("xml", xml(a=True, b="[1, 'x']", c="1 or 2", d="NaN"), {"a": True, "b": [1, "x"], "c": "1 or 2", "d": "NaN"}),
        ("xml", xml(text="\n  a </parameter> </tool_call>\n"), {"text": "\n  a </parameter> </tool_call>\n"}),
        ("xml", xml(text="", count=1), {"text": "", "count": 1}),
        ("xml", xml(text="a", count=1).replace("</parameter>\n", ""), {"text": "a", "count": 1}),
        ("xml", xml(text="a").removesuffix("\n</tool_call>"), {"text": "a"}),
        ("xml", xml(text="a").partition("</parameter>")[0], None),
        ("lfm", python("from='it's', b='a\nb\\t\\d', c=(-2e3,)"), {"from": "it's", "b": "a\nb\t\\d", "c": [-2e3]}),
        ("lfm", python('a={"b": true, \'c\': None}, d="\\ud83d\\ude00)]"'), {"a": {"b": True, "c": None}, "d": "😀)]"}),
        ("lfm", python("a=open('x')"), None),
        ("lfm", python("1, 2"), None),
        ("lfm", python("a='\\x'"), None),
        ("lfm", python("a=1e999"), None),
        ("gemma", gemma('a:`"x",\n\\n}`,b:[1.5,{c d:None,`e:`:true}]'), {"a": '"x",\n\\n}', "b": [1.5, {"c d": None, "e:": True}]}),  # noqa: E501
        ("gemma", gemma("a:`<tool_call|>`, b: ``"), {"a": "<tool_call|>", "b": ""}),
        ("gemma", gemma("a:`open"), None),
        ("ministral", '[TOOL_CALLS]f[ARGS]{"a": "[TOOL_CALLS]"}', {"a": "[TOOL_CALLS]"}),
        ("ministral", '[TOOL_CALLS]f[ARGS]{"a": ', None),
        ("ministral", "[TOOL_CALLS]f[ARGS]12", None),
    ],
)  # fmt: skip
def test_a_call_is_read_or_else_stays_in_the_text(template, text, arguments):
    expected = ("", text, []) if arguments is None else ("", "", [("f", arguments)])
    assert read(template, text, [TYPED]) == read(template, text, [TYPED], size=1) == expected


@pytest.mark.parametrize("template", ["xml", "ministral", "gemma", "lfm"])
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.data(), st.integers(1, 9))
def test_the_parts_do_not_depend_on_how_damaged_text_is_cut(template, data, size):
    script = TWO_CALLS[template]
    cuts = st.tuples(st.integers(0, len(script)), st.integers(0, len(script)))
    text = "".join(script[:end] + script[start:] for end, start in data.draw(st.lists(cuts, max_size=2)))
    assert read(template, text, size=size) == read(template, text)


_TEXTS = st.text("ab \n\\'\"é,:{}[]<>=1")
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | _TEXTS,
    lambda values: st.lists(values) | st.dictionaries(st.sampled_from(["a", "B c"]), values),
    max_leaves=5,
)


@pytest.mark.parametrize("template", ["xml", "ministral", "gemma", "lfm"])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(_TEXTS, _VALUES)
def test_what_is_written_is_read_back(template, text, value):
    both = [ParsedCall("f", {"text": text, "values": [value]}), ParsedCall("get-moon", {})]
    assert read(template, format_of(template).write(both), [TYPED]) == ("", "", both)


class Stop(pydantic.BaseModel, extra="forbid"):
    port: Literal["Oslo", "Hull", 7]
    then: "Stop | None" = None


class Voyage(pydantic.BaseModel, extra="forbid"):
    ship: str = pydantic.Field(min_length=1, max_length=4)
    code: str = pydantic.Field(pattern=r"^[A-C]{2}\d$")
    day: datetime.date
    crew: int = pydantic.Field(ge=2, le=40)
    is_armed: bool = False
    stops: list[Stop] = pydantic.Field(min_length=1, max_length=2)
    position: tuple[bool, Literal["N"]] | None = None


VOYAGE = {"name": "f", "parameters": Voyage.model_json_schema(), "strict": True}
ODD = tool(
    {
        "fixed": {"const": {"a": [1, "x"], "b:": False}},
        "both": {"allOf": [{"type": "number", "minimum": 1}, {"type": "integer", "maximum": 3}]},
        "either": {"oneOf": [{"type": "boolean"}, {"type": "array", "items": {"type": "null"}, "maxItems": 1}]},
        "inside": {"type": "string", "pattern": "[$^]b", "maxLength": 3},
        "never": False,
    },
    strict=True,
    required=["fixed", "inside"],
)["function"]


@pytest.mark.parametrize("function", [VOYAGE, ODD], ids=["voyage", "odd"])
@pytest.mark.parametrize("has_tags", [True, False])
@pytest.mark.parametrize("template", OWN_NOTATIONS)
def test_whatever_a_model_writes_under_a_grammar_fits_the_schema(template, has_tags, function):
    llm, _ = shared(template, has_tags=has_tags)
    tags = [llm.tokenizer.tags["<think>"], *llm.tokenizer.encode("<|channel>")[:has_tags]]
    params = SamplingParams(n=8, seed=0, max_tokens=600, temperature=50, logit_bias=dict.fromkeys(tags, -100))
    answers = llm.chat("?", params, tools=[function], chat_template_kwargs={"enable_thinking": False}, **ONE_CALL)
    found = [arguments for answer in answers for _, arguments in made(answer)]
    assert len(found) == len(answers) and len(set(map(json.dumps, found))) > 4
    for arguments in found:
        jsonschema.validate(arguments, function["parameters"], format_checker=jsonschema.FormatChecker(["date"]))


@pytest.mark.parametrize("template", OWN_NOTATIONS)
def test_a_grammar_allows_any_valid_arguments_in_the_models_order(template):
    llm, target = shared(template)
    free = tool({"z": {"type": "string"}, "map": {"additionalProperties": {"type": "number"}}, "any": {}})
    stops = [{"port": 7, "then": {"port": "Hull", "then": None}}, {"port": "Oslo"}]
    for function, arguments in [
        (VOYAGE, {"ship": 'é"\n', "code": "AB1", "day": "2030-01-31", "crew": 40, "is_armed": True, "stops": stops}),
        (free, {"z": "if a < b:\n    print('</p>')\n", "map": {"k": -1.5, "l": 2}, "any": [{"a": "b"}, None]}),
        (free, {"any": False}),
        (free, {}),
    ]:
        target.script = format_of(template).write([ParsedCall("f", arguments)])
        assert made(*llm.chat("?", greedy(600), tools=[function], **ONE_CALL)) == [("f", arguments)]


@pytest.mark.parametrize("template", OWN_NOTATIONS)
@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"allOf": [{"type": "string", "maxLength": 1}, {"maxLength": 2}]}, "maxLength"),
        ({"type": "string", "format": "brand-new"}, "brand-new"),
    ],
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(template, schema, named):
    llm, target = shared(template)
    target.script = format_of(template).write([ParsedCall("f", {})])
    assert made(*llm.chat("?", greedy(99), tools=[tool({"a": schema})], **ONE_CALL)) == [("f", {})]
    with pytest.raises(InvalidArgument, match=named):
        llm.chat("?", tools=[tool({"a": schema}, strict=True)])


_DOUBLING = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)} | {"40": {"type": "null"}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "text"}, "has the type 'text'"),
        ({"type": "string", "maxLength": "3}/"}, "as its maxLength"),
        ({"type": "array", "items": 3}, "where a schema belongs"),
        ({"type": "array", "minItems": 3, "maxItems": 2}, "allows no value"),
        ({"enum": []}, "allows no value"),
        ({"$ref": "other.json"}, "points to nothing"),
        ({"$ref": "#/properties/a"}, "nested too deeply"),
        ({"$ref": "#/$defs/0"}, "more than 20000 parts"),
    ],
)
def test_a_wrong_schema_is_refused_by_a_grammar_and_does_not_stop_a_call_from_being_read(schema, message):
    tools = [tool({"a": schema}, **{"$defs": _DOUBLING})]
    with pytest.raises(InvalidArgument, match=message):
        shared("xml")[0].chat("?", tools=tools, **ONE_CALL)
    assert read("xml", xml(a="b"), tools) == ("", "", [("f", {"a": "b"})])


def test_calls_are_written_for_a_template_that_leaves_them_to_the_content_and_their_arguments_stay_text():
    tokenizer = shared("lfm without calls")[0].tokenizer
    call = {"type": "function", "function": {"name": "f", "arguments": '{"a": "<|tool_call_end|></s>", "b": true}'}}
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "So.", "tool_calls": [call]}]
    ids = tokenizer.encode_chat(chat, [TIDE])
    assert "assistant:So." + python('a="<|tool_call_end|></s>", b=True') + "</s>" in tokenizer.decode(ids)
    counts = [ids.count(tokenizer.tags[tag]) for tag in ("<|tool_call_start|>", "<|tool_call_end|>", "</s>")]
    assert counts == [1, 1, 2]
