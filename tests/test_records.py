"""Every part of a record's prompt is used, in the layouts of common datasets, or the record gets a message."""

import json

import datasets
import pandas
import pytest

from dspark._text import records
from dspark._text.chat import ChatWithTools
from dspark._text.prompts import listed, read_prompts
from dspark._text.rows import Row
from dspark._training.sources import open_source


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def sharegpt(*turns):
    return [{"from": who, "value": text} for who, text in turns]


S, Q, A = says("system", "S"), says("user", "Q"), says("assistant", "A")
TIDE = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": TIDE}]
CALL = {"name": "tide", "arguments": {"port": "Brest"}}
CALLING, RESULT = says("assistant", "", tool_calls=[{"type": "function", "function": CALL}]), says("tool", "4 m")
CHOICES = "Q\n\nA. x\nB. y\nC. z"

FLAT = {
    "dolly": ({"instruction": "Q", "context": "C", "response": "A", "category": "qa"}, "Q\n\nC"),
    "dolly without context": ({"instruction": "Q", "context": ""}, "Q"),
    "alpaca": ({"instruction": "Q", "input": "I", "output": "A", "text": "### Q I A"}, "Q\n\nI"),
    "alpaca with only an input": ({"instruction": "", "input": "I"}, "I"),
    "input beside prompt": ({"prompt": "Is 7 or 9 nearer to this?", "input": "7"}, "Is 7 or 9 nearer to this?\n\n7"),
    "question beside instruction": ({"instruction": "Be brief.", "question": "Q"}, "Be brief.\n\nQ"),
    "a prompt that spells out the rest": ({"prompt": "### Q ### I", "instruction": "Q", "input": "I"}, "### Q ### I"),
    "squad": ({"title": "T", "context": "C", "question": "Q", "answers": {"text": ["A"]}}, "C\n\nQ"),
    "boolq": ({"question": "Q", "passage": "C", "answer": True}, "C\n\nQ"),
    "spider": ({"question": "Q", "query": "SELECT 1"}, "Q"),
    "math": ({"problem": "Q", "solution": "A"}, "Q"),
    "openorca": ({"system_prompt": "S", "question": "Q", "response": "A"}, [S, Q]),
    "a spreadsheet's names": ({"System Prompt": "S", "Prompt": "Q"}, [S, Q]),
    "camel case": ({"systemMessage": "S", "prompt": "Q"}, [S, Q]),
    "history": ({"system": "S", "history": [["Q", "A"]], "instruction": "Q"}, [S, Q, A, Q]),
    "history as messages": ({"history": [Q, A], "query": "Q"}, [Q, A, Q]),
    "no history and no tools": ({"history": [], "tools": "[]", "system": None, "instruction": "Q"}, "Q"),
    "mmlu": ({"question": "Q", "choices": ["x", "y", "z"], "answer": 1}, CHOICES),
    "arc": ({"question": "Q", "choices": {"text": ["x", "y", "z"], "label": ["A", "B", "C"]}}, CHOICES),
    "medqa": ({"question": "Q", "options": {"A": "x", "B": "y", "C": "z"}}, CHOICES),
    "aqua": ({"question": "Q", "options": ["A)x", "B)y"]}, "Q\n\nA)x\nB)y"),
    "a column for each choice": ({"question": "Q", "A": "x", "B": "y", "C": "z"}, CHOICES),
    "named columns": ({"question": "Q", "option_a": "x", "option_b": "y", "option_c": "z"}, CHOICES),
    "svamp": ({"Body": "C", "Question": "Q", "Answer": 1}, "C\n\nQ"),
    "a problem beside a prompt": ({"prompt": "Solve it.", "problem": "2 + 2"}, "Solve it.\n\n2 + 2"),
    "medmcqa": ({"question": "Q", "opa": "x", "opb": "y", "opc": "z", "cop": 1}, CHOICES),
    "siqa": ({"question": "Q", "answerA": "x", "answerB": "y", "answerC": "z"}, CHOICES),
    "options with keys": ({"question": "Q", "options": [{"key": "A", "value": "x"}]}, "Q\n\nA. x"),
    "passages": ({"question": "Q", "contexts": ["C", "D"]}, "C\n\nD\n\nQ"),
    "trl": ({"prompt": [S, Q], "completion": [A]}, [S, Q]),
    "quotes side by side": ({"messages": [says("user", '"yes" "no"')]}, [says("user", '"yes" "no"')]),
    "metadata": ({"prompt": "Q", "turns": 3, "documents": [], "video": False, "tools": "none", "table": "t"}, "Q"),
    "scores": ({"prompt": "Q", "A": 0.1, "B": 0.2, "C": 0.3}, "Q"),
    "operands": ({"question": "Q", "a": 1, "b": 2}, "Q"),
    "mt-bench": ({"turns": ["Q", "Why?"], "system": "S"}, [S, Q]),
    "system beside messages": ({"system": "S", "messages": [Q, A]}, [S, Q]),
    "the same system twice": ({"system": "S", "messages": [S, Q]}, [S, Q]),
    "a system message last": ({"messages": [Q, S]}, [Q, S]),
    "ultrachat": ({"prompt": "Q", "messages": [Q, A, says("user", "R"), A]}, [Q, A, says("user", "R")]),
    "context beside messages": ({"messages": [Q], "context": "C"}, [says("user", "Q\n\nC")]),
    "tools": ({"messages": [Q], "tools": TOOLS}, ChatWithTools([Q], TOOLS)),
    "tools beside a prompt": ({"prompt": "Q", "functions": [TIDE]}, ChatWithTools([Q], TOOLS)),
    "a tool's result last": ({"messages": [Q, CALLING, RESULT]}, [Q, CALLING, RESULT]),
    "sharegpt with tools": (
        {
            "conversations": sharegpt(
                ("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "4 m"), ("gpt", "A")
            ),
            "system": "S",
            "tools": json.dumps([TIDE]),
        },
        ChatWithTools([S, Q, CALLING, RESULT], TOOLS),
    ),
    "openai's older calls": (
        {"messages": [Q, says("assistant", "", function_call=CALL), says("function", "4 m")]},
        [Q, CALLING, RESULT],
    ),
}


def batch(url, **body):
    return {"custom_id": "1", "method": "POST", "url": url, "body": {"model": "any", **body}}


NESTED = {
    "batch of chats": (batch("/v1/chat/completions", messages=[S, Q], tools=TOOLS), ChatWithTools([S, Q], TOOLS)),
    "batch of completions": (batch("/v1/completions", prompt="Q"), "Q"),
    "batch of responses": (
        batch("/v1/responses", instructions="S", input=[Q], tools=[{"type": "function", **TIDE}]),
        ChatWithTools([S, Q], TOOLS),
    ),
    "anthropic's batch": (
        {"params": {"system": "S", "messages": [Q], "tools": [{"name": "tide", "input_schema": TIDE["parameters"]}]}},
        ChatWithTools([S, Q], TOOLS),
    ),
    "openai's preferences": ({"input": {"messages": [Q]}, "preferred_output": [A]}, [Q]),
    "openai's log": ({"messages": [Q], "choices": [{"message": A, "finish_reason": "stop"}]}, [Q]),
    "self-instruct": ({"instruction": "Q", "instances": [{"input": "I", "output": "A"}]}, "Q\n\nI"),
    "an input of zero": ({"instruction": "Q", "input": 0}, "Q\n\n0"),
    "an input that pandas left empty": ({"instruction": "Q", "input": float("nan")}, "Q"),
}


@pytest.mark.parametrize("layout", [*FLAT, *NESTED])
def test_a_record_is_read_whole(tmp_path, layout):
    record, expected = (FLAT | NESTED)[layout]
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert read_prompts(tmp_path / "a.jsonl") == listed([record]) == [expected]


@pytest.mark.parametrize("layout", FLAT)
def test_the_same_columns_are_read_from_tables(tmp_path, layout):
    record, expected = FLAT[layout]
    frame = pandas.DataFrame([record])
    frame.to_csv(tmp_path / "a.csv")
    frame.to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    for name in ("a.csv", "a.tsv", "a.parquet"):
        assert read_prompts(tmp_path / name) == [expected], name


def test_one_row_with_tools_changes_no_other_row_of_a_dataset(tmp_path):
    """Arrow gives each message, each schema and each call every key that any of them has."""
    wind = {"name": "wind", "parameters": {"type": "object", "properties": {"day": {"type": "integer"}}}}
    tools = [*TOOLS, {"type": "function", "function": wind}]
    rows = [{"messages": [Q, CALLING, RESULT, A], "tools": tools}, {"messages": [Q, A], "tools": None}]
    expected = [ChatWithTools([Q, CALLING, RESULT], tools), [Q]]
    pandas.DataFrame(rows).to_parquet(tmp_path / "train.parquet")
    dataset = datasets.Dataset.from_parquet(str(tmp_path / "train.parquet"))
    assert dataset[1]["messages"][0]["tool_calls"] is None
    for given in (tmp_path / "train.parquet", tmp_path, dataset, pandas.read_parquet(tmp_path / "train.parquet")):
        source = open_source(given, split=None, config=None, keep_answers=False, seed=0)
        assert list(source()) in (expected, expected[::-1])


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "Q", "system": "S", "output": "A"}, [S, Q, A]),
        ({"messages": [Q, CALLING, RESULT, A], "tools": TOOLS}, ChatWithTools([Q, CALLING, RESULT, A], TOOLS)),
        ({"messages": [Q, says("assistant", [{"type": "text", "text": "A"}])]}, [Q, A]),
        ({"messages": [Q, CALLING | {"content": "I will look."}]}, [Q]),
    ],
)
def test_an_answer_is_kept_only_if_it_is_all_text(record, expected):
    assert records.read(Row("here", record), keep_answer=True) == expected


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"system": "T", "messages": [S, Q]}, "another system message besides system"),
        ({"prompt": "Something else", "messages": [says("user", "Why?")]}, "not clear where prompt belongs"),
        ({"messages": [Q, A, Q], "context": "C"}, "not clear where context belongs"),
        ({"messages": [Q], "conversations": sharegpt(("human", "R"))}, "are different conversations"),
        ({"instruction": "Summarise.", "text": "A passage."}, "not clear whether text is a part"),
        ({"messages": [Q, A, says("customer", "R")]}, "not clear who has the role 'customer'"),
        ({"prompt": "Q", "history": "We spoke."}, "history must be a list"),
        ({"prompt": "Q", "tools": ["search"]}, "tools must be a list of JSON schemas"),
        ({"prompt": "Q", "tools": '[{"name": "tide"'}, "tools must be a list of JSON schemas"),
        ({"prompt": "Q", "options": {"verbose": 0}}, "options must list the answers"),
        ({"prompt": "Summarise this:", "text": "A passage."}, "not clear whether text is a part"),
        ({"prompt": "Answer in SQL.", "query": "Who?"}, "not clear whether query is a part"),
        ({"prompt": "Q", "context": [1, 2]}, "context holds numbers"),
        ({"prompt": "Q", "image": "cat.png"}, "reads only text, and this record has image"),
        ({"prompt": "Q", "Prompt": "R"}, "two columns are named prompt"),
        ({"messages": '[{"role": "user", "content": "Q'}, "messages is not whole JSON"),
        ({"messages": [{"role": "system", "text": "S"}, Q]}, 'keeps its text under "text"'),
        ({"conversations": sharegpt(("human", "Q"), ("function_call", "tide()"))}, "function_call must be JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_ambiguous_gets_a_message_with_its_line(tmp_path, record, message):
    (tmp_path / "a.jsonl").write_text(f'"Fine"\n{json.dumps(record)}')
    with pytest.raises(ValueError, match=f"a.jsonl, line 2: .*{message}"):
        read_prompts(tmp_path / "a.jsonl")


def test_a_batch_files_own_settings_are_said_not_to_apply():
    with pytest.warns(UserWarning, match="not their own max_tokens, temperature"):
        assert listed([batch("/v1/chat/completions", messages=[Q], max_tokens=5, temperature=0)]) == [[Q]]
    with pytest.warns(UserWarning, match="not their own options"):
        assert listed([{"prompt": "Q", "options": {"temperature": 0}}]) == ["Q"]


@pytest.mark.parametrize("layout", ["mmlu", "passages", "trl", "ultrachat"])
def test_a_table_that_pandas_wrote_from_parquet_with_numpys_spelling_of_lists(tmp_path, layout):
    record, expected = FLAT[layout]
    pandas.DataFrame([record]).to_parquet(tmp_path / "a.parquet")
    pandas.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "a.csv")
    assert read_prompts(tmp_path / "a.csv") == [expected]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [("a.csv", "Input,,\nid,prompt,x\n1,Hi,2\n", ["Hi"]), ("a.md", "Question\nHi\n", ["Question", "Hi"])],
)
def test_a_word_that_can_name_a_column_is_not_always_a_header(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert read_prompts(tmp_path / name) == expected
