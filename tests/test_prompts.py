"""Prompt files, as people save them."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import os
import sys
import threading
import tracemalloc
import zipfile

import datasets
import pandas
import pyarrow
import pytest

from dspark._support.files import read_text
from dspark._text.prompt_files import PromptFile
from dspark._text.prompts import listed, read_prompts, stream_prompts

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
    "one-column.tsv": "prompt\nCafé, or tea?\nTwo; three\n",
    "one-column.csv": 'prompt\nCafé, or tea?\n"Two; three"\n',
    "titled.csv": 'Question\nid,prompt\n1,"Café, or tea?"\n2,Two; three\n',
    "strings.jsonl": '"Café, or tea?"\n"Two; three"\n',
    "indented.jsonl": "\n".join(json.dumps({"prompt": prompt}, indent=2) for prompt in EXPECTED),
    "numbers.jsonl": '{"prompt": "Café, or tea?", "x": NaN}\n{"prompt": "Two; three", "id": 99999999999999999999999}',
    "personas.json": json.dumps([{"role": "a chef", "prompt": prompt} for prompt in EXPECTED]),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("mark", "encoding", "newline"),
    [("", "utf-8", "\n"), ("\ufeff", "utf-8", "\r\n"), ("\ufeff", "utf-16-le", "\r\n"), ("\ufeff", "utf-16-be", "\r")],
)
def test_every_form_gives_the_same_prompts(tmp_path, name, mark, encoding, newline):
    (tmp_path / name).write_text(mark + FILES[name], encoding, newline=newline)
    assert read_prompts(tmp_path / name) == EXPECTED
    assert read_text(tmp_path / name) == FILES[name]


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
@pytest.mark.parametrize(
    ("suffix", "compress"), [(".gz", gzip.compress), (".BZ2", bz2.compress), (".xz", lzma.compress), (".zst", zstd)]
)
def test_a_compressed_file(tmp_path, name, suffix, compress):
    (tmp_path / (name + suffix)).write_bytes(compress(FILES[name].encode("utf-16")))
    assert read_prompts(tmp_path / (name + suffix)) == EXPECTED


def parquet():
    return pandas.DataFrame({"id": [1, 2], "Prompt": EXPECTED}).to_parquet()


def test_what_pandas_and_datasets_write(tmp_path):
    frame = pandas.DataFrame({"prompt": EXPECTED, "system": None})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_parquet(tmp_path / "a.parquet.gz", compression="gzip")
    frame.to_feather(tmp_path / "a.feather")
    frame.to_json(tmp_path / "a.jsonl.gz", orient="records", lines=True)
    datasets.Dataset.from_dict({"prompt": EXPECTED}).save_to_disk(tmp_path / "saved")
    for path in [*tmp_path.glob("a.*"), *tmp_path.glob("saved/*.arrow")]:
        assert read_prompts(path) == EXPECTED, path
    assert listed(frame) == listed(frame.to_dict("records")) == listed(datasets.Dataset.from_pandas(frame)) == EXPECTED


PIPED = {name: FILES[name].encode() for name in ("a.jsonl", "a.json", "strings.jsonl", "a.csv", "a.tsv", "a.txt")}
PIPED |= {"gzip": gzip.compress(PIPED["a.jsonl"]), "parquet": parquet()}


@pytest.mark.parametrize("form", PIPED)
def test_a_pipe_is_recognised_by_its_content(tmp_path, monkeypatch, form):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[PIPED[form]], daemon=True).start()
    assert read_prompts(tmp_path / "pipe") == EXPECTED

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(PIPED[form])))
    file = PromptFile("-")
    file.keep_copy()
    assert list(stream_prompts(file)) == list(stream_prompts(file)) == EXPECTED


@pytest.mark.parametrize("first", ["[INST] Hello [/INST]", "Question, please", '"Hi," she said.'])
def test_text_is_not_taken_for_json_or_a_table(tmp_path, first):
    (tmp_path / "prompts").write_text(f"{first}\nTwo\n")
    assert read_prompts(tmp_path / "prompts") == [first, "Two"]


def test_quotes_in_a_tsv(tmp_path):
    unquoted = ['"Hi," she said', 'It is 6" long', "Last"]
    (tmp_path / "a.tsv").write_text("id\tprompt\n" + "".join(f"1\t{prompt}\n" for prompt in unquoted))
    assert read_prompts(tmp_path / "a.tsv") == unquoted

    quoted = ["Two\nlines", "for x in y:\n\tprint(x)", '"Quoted"', "a\tb", "long " * 50_000 + "end"]
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, "excel-tab").writerows([("id", "prompt"), *enumerate(quoted)])
    assert read_prompts(tmp_path / "a.tsv") == quoted


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv", "a.parquet"])
def test_memory_does_not_grow_with_the_prompts(tmp_path, name):
    """The array of `a.json` is on one line."""
    writers = {
        "a.json": lambda frame, path: frame.to_json(path, orient="records"),
        "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
        "a.csv": pandas.DataFrame.to_csv,
        "a.parquet": pandas.DataFrame.to_parquet,
    }
    prompts = [f"{number} {'é' * 2000}" for number in range(4000)]
    writers[name](pandas.DataFrame({"prompt": prompts}), tmp_path / name)
    stream = stream_prompts(PromptFile(tmp_path / name))
    first = next(stream)
    tracemalloc.start()
    try:
        assert all(a == b for a, b in zip(itertools.chain([first], stream), prompts, strict=True))
        assert tracemalloc.get_traced_memory()[1] < 2_500_000
    finally:
        tracemalloc.stop()


def zipped():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return content.getvalue()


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
        ("a.txt", "fine".encode("utf-16-le"), "line 1: this is binary, or UTF-16 with no byte-order mark"),
        ("a.txt", "fine".encode("utf-16")[:-1], "is not whole UTF-16"),
        ("a.jsonl", b'{"prompt": "a"}\n' * 9000 + b'{"prompt": "caf\xe9"}', "line 9001: this is not UTF-8"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}', "not JSON.*starts on line 2"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "b', "line 2: this is not JSON .Unterminated"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "\\ud83d!"}', "line 2: .*surrogate"),
        ("a.json", b'[\n {"prompt": "a"},\n {\n  "id": 1\n }\n]', "line 3, item 2: expected one of the keys"),
        ("a.json", b'[\n {"prompt": "a"},\n {"prompt": "b"}\n', "line 3: this is not JSON .Unterminated list"),
        ("a.csv", b"prompt,Prompt\na,b", "line 2: two columns are named prompt"),
        ("a.csv", b'id,prompt\n1,"open\n2,b\n3,c\n', "line 2: a quote in this row does not close"),
        ("a.tsv", b'id\tprompt\n1\t"One\n2\tTwo\n3\tIt is 6"\n', "line 2: a quote joins the lines from here to line 4"),
        ("a.tsv", b'prompt\n"One\nTwo\nIt is 6"\n', "line 2: a quote joins the lines from here to line 4"),
        ("a.jsonl.gz", gzip.compress(PIPED["a.jsonl"])[:-12], "copy or download it again"),
        ("a.parquet", parquet()[:-20], "as Parquet: it cannot be read"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("a.xlsx", zipped(), "is an Excel workbook; save it as CSV"),
        ("a.tar.gz", gzip.compress(b"\0"), "is an archive"),
        ("a.rtf", b"{\\rtf1 Hello}", "is a formatted document"),
        ("a.csv", zipped(), "line 1: this is binary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_prompts(tmp_path / name)


def test_parquet_without_pyarrow_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "a.parquet").write_bytes(parquet())
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ValueError, match=r"Parquet file.*\[parquet\]"):
        read_prompts(tmp_path / "a.parquet")
