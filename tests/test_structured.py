"""Structured output: valid, exact under speculation, and drafted within the grammar."""

import itertools
import json
import re
from pathlib import Path

import jsonschema
import llguidance
import llguidance.hf
import llguidance.numpy
import numpy as np
import pydantic
import pytest
import tokenizer_layouts as layouts
from test_law import DRAFTERS, JAGGED, PROMPT, RULES, V, make_drafter, random_table
from toys import chain, follows, greedy, is_empty, softmax, table_drafter, tokenizer_of, toy_llm

import dspark
from dspark import SamplingParams
from dspark.errors import InvalidArgument

LETTERS = "abcd"
PATTERN = "[abc](ab|[cd]d|d[ab])[abd]b[abcd][cd]"
"""It has choices and forced letters, and which they are depends on the letters before."""
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "mood": {"enum": ["très bien", "so-so", None]},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "$defs": {"pet": {"type": "string", "pattern": "^[a-z]{2,8}$"}},
    "required": ["name", "age", "mood", "pets"],
    "additionalProperties": False,
}
QUESTION = "Invent a person, and describe them as JSON."


def lettered(table, drafter=None, schedule="fixed:7", **options):
    return toy_llm(table, drafter, schedule, tokenizer=tokenizer_of(LETTERS), **options)


def constrained_law(table, matches):
    """The chance of each match, if each letter is drawn from among those that some match goes on with."""
    law = []
    for match in matches:
        text, chance = list(PROMPT), 1.0
        for length, letter in enumerate(match):
            allowed = [any(other.startswith(match[:length] + each) for other in matches) for each in LETTERS]
            chance *= softmax(np.where(allowed, table[text[-2], text[-1]], -np.inf))[LETTERS.index(letter)]
            text.append(LETTERS.index(letter))
        law.append(chance)
    return np.array(law)


@pytest.mark.parametrize("kind", [*DRAFTERS, "guessed draft model"])
@pytest.mark.parametrize(("rule", "schedule"), [*itertools.product(RULES, ["auto"]), ("rejection", "fixed:7")])
def test_answers_follow_the_constrained_model(tmp_path, kind, rule, schedule):
    table, users = random_table(1), 1 if kind == "guessed draft model" else 6
    matches = [text for text in map("".join, itertools.product(LETTERS, repeat=7)) if re.fullmatch(PATTERN, text)]
    llm = lettered(table, make_drafter(tmp_path, kind), schedule, cost=JAGGED, max_batch=users)
    answers = llm.generate(PROMPT, SamplingParams(n=4000, seed=0, rule=rule, structured_outputs={"regex": PATTERN}))
    samples = [matches.index(answer.text) for answer in answers]
    assert follows(samples, constrained_law(table, matches))
    assert not follows(samples, constrained_law(table * 1.2, matches))
    assert sum(answer.stats.accepted for answer in answers) > len(answers)


@pytest.mark.parametrize("kind", [*DRAFTERS, "guessed draft model"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_every_draft_obeys_the_grammar_beside_requests_that_have_none(tmp_path, kind, temperature):
    llm = lettered(random_table(2), make_drafter(tmp_path, kind), "fixed:12")
    grammars = [{"regex": "([ac]bb[cd])+"}, None, {"regex": "[bd]+"}]
    params = [SamplingParams(temperature=temperature, seed=3, max_tokens=60, structured_outputs=g) for g in grammars]
    for batch in (params, params[:1]):
        answers = llm.generate([PROMPT] * len(batch), batch, trace=True)
        plain = lettered(random_table(2)).generate([PROMPT] * len(batch), batch)
        assert [answer.text for answer in answers] == [answer.text for answer in plain]
        assert answers[0].trace.rounds
        for each in answers[0].trace.rounds:
            text = answers[0].text[: each.position] + "".join(LETTERS[token] for token in each.drafts)
            assert re.fullmatch("([ac]bb[cd])*([ac](bb?)?)?", text)


def test_forced_tokens_are_drafted_beyond_the_block_and_outside_the_drafters_vocabulary(tmp_path):
    llm = lettered(random_table(0), make_drafter(tmp_path, "reduced with copying"), "auto")
    (answer,) = llm.generate(PROMPT, greedy(99, structured_outputs={"choice": ["abcdbadcb" * 3]}))
    assert (answer.text, answer.finish_reason, answer.stats.rounds) == ("abcdbadcb" * 3, "stop", 1)


def test_forced_tokens_are_drafted_while_drafting_is_paused(tmp_path):
    dear = dspark.CostTable([1, 64], [100, 90], seconds={"draft": 10})
    llm = lettered(random_table(0), table_drafter(tmp_path, np.zeros(V)), "auto", cost=dear)
    (answer,) = llm.generate(PROMPT, greedy(40, structured_outputs={"regex": "([ab]cdc)+"}))
    assert answer.stats.drafted == answer.stats.accepted >= 28 and re.fullmatch("([ab]cdc)+", answer.text)


class ByLlguidance:
    """A logits processor made of llguidance's own Python package, and its own reading of the tokenizer."""

    def __init__(self, schema, tokenizer):
        layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        self.matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_json_schema(schema, layout))
        self.mask, self.has_started = llguidance.numpy.allocate_token_bitmask(1, tokenizer.vocab_size), False

    def __call__(self, token_ids, logits):
        assert not self.has_started or self.matcher.consume_token(token_ids[-1])
        self.has_started = True
        llguidance.numpy.fill_next_token_bitmask(self.matcher, self.mask)
        llguidance.numpy.apply_token_bitmask_inplace(logits, self.mask)
        return logits


def test_json_from_the_bundled_drafter_is_valid_and_equals_plain_decoding_under_llguidance(smol, smol_torch):
    tokenizer, seeds = llguidance.hf.from_tokenizer(smol_torch[1]), range(8)
    ours = smol.chat([QUESTION] * 8, [SamplingParams(seed=seed, structured_outputs={"json": PERSON}) for seed in seeds])
    reference = [SamplingParams(seed=seed, logits_processors=[ByLlguidance(PERSON, tokenizer)]) for seed in seeds]
    for answer, expected in zip(ours, dspark.LLM(drafter=None).chat([QUESTION] * 8, reference), strict=True):
        jsonschema.validate(json.loads(answer.text), PERSON)
        assert answer.finish_reason == "stop" and answer.token_ids == expected.token_ids[:-1]
    assert len({answer.text for answer in ours}) == 8 and all(answer.stats.accepted for answer in ours)


class City(pydantic.BaseModel, extra="forbid"):
    is_capital: bool


@pytest.mark.parametrize(
    ("structured_outputs", "pattern"),
    [
        ({"json": City}, '{"is_capital": (true|false)}'),
        (
            {"json": json.dumps(City.model_json_schema()), "regex": None, "disable_any_whitespace": False},
            '{"is_capital": (true|false)}',
        ),
        ({"json": {"const": [1], "x-guidance": {"whitespace_pattern": "\t"}}}, r"\[\t?1\t?\]"),
        ({"regex": r"^\d{3}/\/[x-z]" + "\n$"}, "[0-9]{3}//[x-z]\n"),
        ({"choice": ['say "é😀"\n', "a|b\\", "<|im_end|>"]}, 'say "é😀"\n|a\\|b\\\\|<\\|im_end\\|>'),
        ({"grammar": 'start: "(" inner ")"\ninner: "x" | "[" "y" "]"'}, r"\((x|\[y\])\)"),
        ({"grammar": '# GBNF\nroot ::= "SELECT " column\ncolumn ::= "a" | [0-9]'}, "SELECT [a0-9]"),
    ],
)
def test_each_form(smol, structured_outputs, pattern):
    for answer in smol.chat("Say something.", SamplingParams(n=4, seed=0, structured_outputs=structured_outputs)):
        assert re.fullmatch(pattern, answer.text) and answer.finish_reason == "stop"


def test_pydantics_own_formats(smol):
    class Upload(pydantic.BaseModel, extra="forbid"):
        id: pydantic.UUID4
        format: list[bytes] = pydantic.Field(max_length=0)
        folder: Path | None = pydantic.Field(json_schema_extra={"maxLength": 4})

    for answer in smol.chat("Describe a file.", SamplingParams(n=3, seed=0, structured_outputs={"json": Upload})):
        assert Upload.model_validate_json(answer.text).id.version == 4


def test_forced_text_is_spelled_right_by_a_tokenizer_that_adds_a_space(tmp_path):
    raw = layouts.sentencepiece_old(tmp_path)
    llm = toy_llm(np.zeros(raw.get_vocab_size()), tokenizer=raw)
    (answer,) = llm.generate([1], greedy(99, structured_outputs={"choice": ["The tide is ǂ high"]}))
    assert answer.text == "The tide is ǂ high" and raw.token_to_id("▁tide") in answer.token_ids


def test_a_processor_cannot_undo_the_grammar():
    params = greedy(
        structured_outputs={"regex": "[cd]{3}"}, logits_processors=[lambda _, row: np.float32([9, 0, 1, 0])]
    )
    assert lettered(random_table(0), "copy").generate(PROMPT, params)[0].text == "ccc"


def test_the_engine_takes_a_grammar_too():
    llm = lettered(random_table(0))
    llm.engine.add(PROMPT, greedy(structured_outputs={"choice": ["d"]}))
    assert [(delta.text, delta.finish_reason) for delta in llm.engine.step()] == [("d", "stop")]


@pytest.mark.parametrize(
    ("structured_outputs", "message"),
    [
        ({}, "must be one of"),
        ({"regex": "a", "choice": ["a"]}, "must be one of"),
        ({"choice": "ab"}, "must be one of"),
        ({"regex": "a", "whitespace_pattern": " "}, "has no 'whitespace_pattern'"),
        ({"json": "{"}, "must be a JSON schema"),
        ({"json": City(is_capital=True)}, "must be a JSON schema"),
        ({"json": {"name": "string", "age": "integer"}}, "would allow anything"),
        ({"json": {"name": "city", "description": "A city.", "schema": PERSON}}, "would allow anything"),
        ({"json": {"type": "string", "pattern": "(?!x)"}}, "look-around"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "file:///schema.json"}}, "does not fetch"),
        ({"json": {"const": "a" * 300_000}}, "the limit is 262144"),
        ({"regex": "("}, "unclosed group"),
        ({"regex": "a{0}"}, "only an empty answer"),
        ({"grammar": "root ::= ("}, "not valid GBNF"),
    ],
)
def test_what_cannot_be_enforced_is_refused(structured_outputs, message):
    with pytest.raises(InvalidArgument, match=message):
        lettered(random_table(0)).generate(PROMPT, greedy(structured_outputs=structured_outputs))


def test_what_a_grammar_cannot_go_with_is_refused():
    params = {"structured_outputs": {"regex": "a"}}
    with pytest.raises(InvalidArgument, match="needs a tokenizer"):
        toy_llm(random_table(0)).generate(PROMPT, greedy(**params))
    for name, value in (("ignore_eos", True), ("min_tokens", 2)):
        with pytest.raises(InvalidArgument, match=name):
            lettered(random_table(0)).generate(PROMPT, greedy(**params, **{name: value}))


def test_the_longest_chain_of_rules_compiles():
    rules = "".join(f"a{index}:a{index + 1}\n" for index in range(17_000))
    params = greedy(structured_outputs={"grammar": f'start: a0\n{rules}a17000: "c"'})
    assert lettered(random_table(0)).generate(PROMPT, params)[0].text == "c"


def test_a_grammar_that_fails_midway_ends_only_its_own_request():
    llm = lettered(chain([0, 1, 0], V), "copy")
    endless = greedy(structured_outputs={"grammar": 'start: /[cd]/ more\nmore: "a" more'})
    failed, other = llm.generate([[0], [0]], [endless, greedy(4)])
    assert failed.finish_reason == "error" and "cannot be enforced" in failed.error
    assert other.text == "baba" and is_empty(llm)
