"""Prompt files, as people save them."""

import json

import pytest

from dspark._prompts import read_prompts

EXPECTED = ["Café, or tea?", "Two; three"]
FILES = {
    "a.jsonl": '{"prompt": "Café, or tea?"}\n\n{" Prompt": "Two; three", "id": 2}\n',
    "turns.jsonl": '{"turns": ["Café, or tea?", "Why?"]}\n{"turns": ["Two; three"]}',
    "a.json": json.dumps([{"prompt": prompt} for prompt in EXPECTED], indent=2),
    "strings.JSON": json.dumps(EXPECTED),
    "alpaca.json": json.dumps([{"instruction": prompt, "input": "", "output": "x"} for prompt in EXPECTED]),
    "a.csv": 'id,prompt\n1,"Café, or tea?"\n,\n2,Two; three\n',
    "semicolons.csv": 'My prompts\n\nID;PROMPT\n1;Café, or tea?\n2;"Two; three"\n',
    "a.tsv": "prompt\tid\nCafé, or tea?\t1\nTwo; three\t2\n",
    "a.txt": "Café, or tea?\n\n  Two; three \n",
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_every_form_gives_the_same_prompts(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
    assert read_prompts(tmp_path / name) == EXPECTED


def test_conversations_are_cut_back_to_the_last_user_turn(tmp_path):
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]
    rows = [
        {"messages": [*messages, {"role": "assistant", "content": "A"}]},
        {
            "conversations": [
                {"from": who, "value": text} for who, text in zip(("system", "human", "gpt"), "SQA", strict=True)
            ]
        },
        {"instruction": "Sum these.", "input": "1 2"},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read_prompts(tmp_path / "a.jsonl") == [messages, messages, "Sum these.\n\n1 2"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": oops}', "line 2: this is not JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n\n{"text": "b"}', "line 3: expected one of the keys"),
        ("a.jsonl", b'{"prompt": ""}', "line 1: a prompt must be"),
        ("a.jsonl", b'{"messages": [{"role": "assistant", "content": "a"}]}', "line 1: .*no user message"),
        ("a.json", b"[" * 100_000, "line 1: .*too deep"),
        ("a.csv", b"text\nhello", "no column is named prompt"),
        ("a.csv", b"id,prompt\n1,a\n2,b, c", "line 3: there are more cells"),
        ("a.csv", b'id,prompt\n1,"open', "line 2: .*quotes"),
        ("a.txt", b"fine\ncaf\xe9", "line 2: this is not UTF-8"),
        ("a.txt", b"\n\n", "holds no prompts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_prompts(tmp_path / name)
