"""Reasoning and tool calls, whole and streamed; and several answers to one prompt."""

import asyncio
import json
from typing import Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import MOON, TEMPLATES, TIDE, scripted
from toys import chatty, greedy

import dspark
from dspark import SamplingParams
from dspark._text.answers import calls
from dspark._text.answers.layout import AnswerLayout
from dspark._text.answers.reader import AnswerReader
from dspark._text.answers.tools import ToolUse
from dspark._text.template import Template
from dspark.errors import InvalidArgument

OSLO, HULL = ('{"name": "tide", "arguments": {"port": "' + port + '"}}' for port in ("Oslo", "Hull"))
TO_OSLO, TO_HULL = ("tide", {"port": "Oslo"}), ("tide", {"port": "Hull"})
BARE_OSLO = OSLO.replace("arguments", "parameters")
NAMED = {"type": "function", "function": {"name": "tide"}}


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def parts(*pieces):
    """The reasoning, text and calls of a completion, or of all of a stream's deltas."""
    functions = [call["function"] for piece in pieces for call in piece.tool_calls]
    return (
        "".join(piece.reasoning or "" for piece in pieces),
        "".join(piece.text for piece in pieces),
        [(function["name"], json.loads(function["arguments"])) for function in functions],
    )


@pytest.mark.parametrize(
    ("template", "script", "expected"),
    [
        ("hermes", " Low < high.\n", ("", " Low < high.\n", [])),
        ("hermes", "<think>\nHm é.\n</think>\n\nHigh.", ("Hm é.", "High.", [])),
        ("hermes", "<think>\nUnfinished", ("Unfinished", "", [])),
        ("hermes", "Write <think> and </think>.", ("", "Write <think> and </think>.", [])),
        (
            "always thinking",
            f"Use {tagged(OSLO)}?\n</think>\n\n{tagged(HULL)}",
            (f"Use {tagged(OSLO)}?", "", [TO_HULL]),
        ),
        ("hermes", f"Asking.\n{tagged(OSLO)}\n{tagged(HULL)}\n", ("", "Asking.", [TO_OSLO, TO_HULL])),
        ("hermes", f"<tool_call>[{OSLO}, {HULL}]</tool_call>", ("", "", [TO_OSLO, TO_HULL])),
        ("hermes", f"<tool_call>\n{OSLO}", ("", "", [TO_OSLO])),
        ("hermes", tagged(OSLO.replace("Oslo", "</tool_call>")), ("", "", [("tide", {"port": "</tool_call>"})])),
        ("hermes", tagged('{"name": "moon"}'), ("", "", [("moon", {})])),
        ("hermes", f"{tagged(OSLO[:-1])}{tagged(HULL)}", ("", tagged(OSLO[:-1]), [TO_HULL])),
        ("hermes", tagged('{"name": "a", "arguments": {"b": NaN}}'), None),
        ("llama", BARE_OSLO, ("", "", [TO_OSLO])),
        ("llama", f"{BARE_OSLO}; {HULL}", ("", "", [TO_OSLO, TO_HULL])),
        ("llama", '{"name": "Ann", "age": 3}', None),
        ("llama", f"Write {BARE_OSLO}", None),
        ("mistral", f"[TOOL_CALLS] [{OSLO}, {HULL}]", ("", "", [TO_OSLO, TO_HULL])),
    ],
)
def test_an_answer_is_taken_apart_whole_and_while_streaming(template, script, expected):
    llm, target = scripted(template)
    target.script = script
    (answer,) = llm.chat("Tide?", greedy(400), tools=[TIDE, MOON])
    deltas = list(llm.stream("Tide?", greedy(400), tools=[TIDE, MOON]))
    assert parts(answer) == parts(*deltas) == (expected or ("", script, []))
    assert answer.tool_calls == [call for delta in deltas for call in delta.tool_calls]
    assert len({call["id"] for call in answer.tool_calls}) == len(answer.tool_calls)
    assert llm.tokenizer.decode(answer.token_ids) == script + "</s>"


FRAGMENTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    OSLO,
    f"[{HULL}]",
    "<",
    "</t",
    "{",
    "7",
]


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([*FRAGMENTS, "\n", " ", ";", "x"]), max_size=10).map("".join),
    st.sampled_from(["none", "optional", "begun"]),
    st.sampled_from(["hermes", "llama", "mistral"]),
    st.integers(1, 9),
)
def test_the_parts_do_not_depend_on_how_the_text_is_cut(text, reasoning, template, size):
    form = calls.format_of(Template.of(TEMPLATES[template]))
    layout = AnswerLayout(reasoning=reasoning, tools=ToolUse.of([TIDE], "auto", True), calls=form)
    whole, reader = AnswerReader(layout).feed(text, True), AnswerReader(layout)
    pieces = [reader.feed(text[at : at + size], False) for at in range(0, len(text), size)] + [reader.feed("", True)]
    assert "".join(piece.reasoning for piece in pieces) == whole.reasoning
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [call for piece in pieces for call in piece.calls] == whole.calls


def test_text_and_reasoning_are_streamed_as_they_are_written():
    llm, target = scripted()
    target.script = "<think>one two three</think>four five six"
    deltas = list(llm.stream("?", greedy(99), tools=[TIDE]))
    assert sum(bool(delta.reasoning) for delta in deltas) > 3 and sum(bool(delta.text) for delta in deltas) > 3


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(("choice", "names"), [("required", {"tide", "moon"}), (NAMED, {"tide"})])
def test_a_required_call_is_made_whatever_the_model_would_say(template, choice, names):
    llm, target = scripted(template)
    target.script = "No.</think> I refuse, and that is that."
    # Reasoning is free, so a model that strayed into it would write noise until it ran out of tokens.
    openers = [token for tag, token in llm.tokenizer.tags.items() if tag in ("[THINK]", "<|channel>")]
    params = SamplingParams(n=6, seed=0, max_tokens=900, logit_bias=dict.fromkeys(openers, -100))
    answers = llm.chat("Tide?", params, tools=[TIDE, MOON], tool_choice=choice)
    for answer in answers:
        _, text, made = parts(answer)
        assert text == "" and made and all(call in (TO_OSLO, TO_HULL, ("moon", {})) for call in made)
        assert {name for name, _ in made} <= names and (choice == "required" or len(made) == 1)


def test_a_grammar_leaves_reasoning_free_and_lets_the_model_make_several_calls():
    llm, target = scripted()
    target.script = f"<think>\nTwo ports.\n</think>\n\n{tagged(OSLO)}\n{tagged(HULL)}"
    ask = {"params": greedy(400), "tools": [TIDE], "tool_choice": "required"}
    assert parts(*llm.chat("?", **ask)) == ("Two ports.", "", [TO_OSLO, TO_HULL])
    assert parts(*llm.chat("?", parallel_tool_calls=False, **ask)) == ("Two ports.", "", [TO_OSLO])
    choice = greedy(400, structured_outputs={"choice": ["high"]})
    assert parts(*llm.chat("?", choice)) == ("Two ports.", "high", [])
    assert parts(*llm.chat("?", choice, chat_template_kwargs={"enable_thinking": False})) == ("", "high", [])


@pytest.mark.parametrize(
    ("template", "script"),
    [("hermes", f"Sure. {tagged(OSLO)}"), ("llama", BARE_OSLO), ("mistral", f"[TOOL_CALLS][{OSLO}]")],
)
def test_a_strict_tool_gets_valid_arguments_and_may_still_go_uncalled(template, script):
    llm, target = scripted(template)
    strict = [{**TIDE, "function": TIDE["function"] | {"strict": True}}]
    target.script = script.replace("Oslo", "Rome")
    assert parts(*llm.chat("?", greedy(400), tools=[TIDE]))[2] == [("tide", {"port": "Rome"})]
    assert parts(*llm.chat("?", greedy(400), tools=strict))[2] in ([TO_OSLO], [TO_HULL])
    target.script = "It is high."
    assert parts(*llm.chat("?", greedy(400), tools=strict)) == ("", "It is high.", [])


def test_tools_beside_structured_output_allow_either():
    llm, target = scripted()
    params = greedy(400, structured_outputs={"json": {"type": "array"}})
    for target.script, expected in {tagged(OSLO): ("", "", [TO_OSLO]), "[1]": ("", "[1]", [])}.items():
        assert parts(*llm.chat("?", params, tools=[TIDE])) == expected


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced():
    llm, target = scripted()
    target.script = tagged("")
    ports = {"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True}
    code = {"type": "string", "pattern": "^(?!x)", "maxLength": 1}
    function = {"name": "tide", "parameters": {"properties": {"ports": ports, "code": code}}}
    assert llm.chat("?", greedy(400), tools=[function], tool_choice=NAMED)[0].tool_calls
    with pytest.raises(InvalidArgument, match="uniqueItems"):
        llm.chat("?", tools=[function | {"strict": True}], tool_choice=NAMED)


class Port(pydantic.BaseModel):
    port: Literal["Oslo"]


@pytest.mark.parametrize("key", ["parameters", "input_schema", "inputSchema"])
def test_a_tools_schema_is_found_under_each_name_and_may_be_a_pydantic_class(key):
    llm, target = scripted()
    target.script = tagged("")
    assert parts(*llm.chat("?", greedy(400), tools=[{"name": "tide", key: Port}], tool_choice=NAMED))[2] == [TO_OSLO]


def test_calls_go_back_into_the_conversation_and_none_hides_the_tools():
    llm, target = scripted()
    target.script = tagged(OSLO)
    (first,) = llm.chat("?", greedy(400), tools=[TIDE])
    history = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": first.text, "tool_calls": first.tool_calls},
        {"role": "tool", "tool_call_id": first.tool_calls[0]["id"], "content": "High."},
    ]
    assert llm.chat(history, greedy(400), tools=[TIDE])[0].tool_calls[0]["id"] != first.tool_calls[0]["id"]
    (silent,) = llm.chat(history, greedy(400), tools=[TIDE], tool_choice="none")
    assert not silent.tool_calls and silent.prompt_tokens == len(llm.tokenizer.encode_chat(history))


def test_reasoning_that_is_continued_is_reasoning():
    llm, target = scripted()
    target.script = " more</think>Done."
    begun = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "<think>Some"}]
    options = {"continue_final_message": True, "sanitize_control_tokens": False}
    assert parts(*llm.chat(begun, greedy(99), chat_template_kwargs=options)) == (" more", "Done.", [])


def test_calls_in_an_unknown_format_stay_in_the_text():
    llm, target = scripted("unknown")
    target.script = "tide<arg>Oslo</arg>"
    assert parts(*llm.chat("?", greedy(99), tools=[TIDE])) == ("", target.script, [])


def test_a_template_without_tools_has_them_described_only_if_a_call_is_required_or_that_is_asked_for(smol):
    with pytest.raises(InvalidArgument, match=r"would drop the tools.*describe_tools"):
        smol.chat("When is high tide in Hull?", tools=[TIDE])
    (answer,) = smol.chat("When is high tide in Hull?", greedy(99), tools=[TIDE, MOON], tool_choice=NAMED)
    assert parts(answer) in (("", "", [TO_OSLO]), ("", "", [TO_HULL]))
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Tide?"},
        {"role": "assistant", "tool_calls": answer.tool_calls},
        {"role": "tool", "content": {"at": "noon"}},
    ]
    prompt = smol.tokenizer.decode(smol.tokenizer.encode_chat(history, [TIDE], {"describe_tools": True}))
    assert all(
        part in prompt
        for part in ("system\nBe brief.\n\n", json.dumps(TIDE), "\n</tool_call><|im_end|>", '{"at": "noon"}')
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "needs such a function"),
        ({"tools": [MOON], "tool_choice": NAMED}, "needs such a function"),
        ({"tools": [TIDE], "tool_choice": "tide"}, "tool_choice must be"),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}], "tool_choice": "required"}, "of an object"),
        (
            {"tools": [{"name": "a", "parameters": {"b": {"type": "string"}}}], "tool_choice": "required"},
            "allow anything",
        ),
    ],
)
def test_a_wrong_tool_choice_is_refused(options, message):
    with pytest.raises(InvalidArgument, match=message):
        scripted()[0].chat("?", **options)


def test_n_answers_are_consecutive_differ_under_a_seed_and_can_be_streamed(smol):
    prompts, params = ["Name a fruit.", "Name a town."], SamplingParams(n=3, seed=5, max_tokens=10, temperature=1.5)
    texts = [answer.text for answer in smol.chat(prompts, params)]
    alone = [smol.chat(prompts[1], SamplingParams(seed=seed, max_tokens=10, temperature=1.5))[0] for seed in (5, 6)]
    assert len(set(texts)) == 6 and texts[3] == alone[0].text and alone[1].text not in texts
    deltas = list(smol.stream(prompts[1], params))
    assert ["".join(delta.text for delta in deltas if delta.index == index) for index in range(3)] == texts[3:]
    with pytest.raises(InvalidArgument, match="leave it at 1"):
        smol.engine.add([1], params)
    with pytest.raises(InvalidArgument, match="leave it at 1"):
        dspark.bench(smol, params=params, users=[1], schedules=["plain"])


def test_the_stop_string_can_be_kept():
    assert chatty().chat("a", greedy(stop="ca", include_stop_str_in_output=True))[0].text == "bca"


def test_a_stream_takes_a_raw_prompt(smol):
    async def read(*args, **options):
        return "".join([delta.text async for delta in smol.astream(*args, **options)])

    expected, ids = smol.generate("One, two,", greedy(6))[0].text, smol.tokenizer.encode("One, two,")
    assert "".join(delta.text for delta in smol.stream("One, two,", greedy(6), raw=True)) == expected
    assert asyncio.run(read(ids, greedy(6))) == expected
    with pytest.raises(InvalidArgument, match="which a raw prompt skips"):
        smol.stream(ids, tools=[TIDE])
