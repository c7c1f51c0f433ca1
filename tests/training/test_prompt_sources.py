"""Training on pipes and on records with tools, and the hashes of prompts that earlier runs stored."""

import io
import json
import shutil
import sys
import warnings
from types import SimpleNamespace

import pytest
import transformers

import dspark
from dspark._generation.llm import pipeline_of
from dspark._training.prompts import PromptFeed, PromptSet
from dspark._training.sources import open_source

Q, A = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
TOOLS = [{"type": "function", "function": {"name": "tide"}}]
UNCHANGED = [
    "Café",
    {"Prompt": "One", "completion": "A"},
    {"question": "Two", "answer": 2},
    {"instruction": "Three", "input": "3", "output": "A"},
    {"instruction": "Four", "input": "", "context": ""},
    {"turns": ["Five", "Why?"]},
    {"messages": [{"role": "system", "content": "S"}, Q | {"name": "Ann", "tool_calls": None}, A]},
    {"conversations": [{"from": "human", "value": "Seven"}, {"from": "gpt", "value": "A"}]},
    [Q, A, Q],
]
READ_WHOLE_NOW = [
    *UNCHANGED,
    {"instruction": "Dolly", "context": "C", "response": "A"},
    {"prompt": "Orca", "system": "S", "image": "cat.png"},
    {"messages": [Q, A, {"role": "tool", "content": "4 m"}, A], "tools": TOOLS},
]


def source(records, keep_answers=False):
    return open_source(records, split=None, config=None, keep_answers=keep_answers, seed=0)


@pytest.mark.parametrize(
    ("keep_answers", "digest"),
    [
        (False, "ce15d6a7b21d30bda51382c44f09fd2f8c45787b7f3a6b70ba3467276fc19855"),
        (True, "307704da4f0dc32e905b6a2cfdca90450e5af63fc2f2b4e2e49382f54c05611e"),
    ],
)
def test_records_that_read_as_before_hash_as_before(keep_answers, digest):
    """The digests are those that version 2 of a run stored."""
    assert PromptSet.scan(source(UNCHANGED, keep_answers)).digest == digest
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        stored = {"format_version": 2, "prompts": digest}
        assert PromptSet.for_run(source(UNCHANGED, keep_answers), stored).digest == digest


@pytest.mark.parametrize(
    ("keep_answers", "digest"),
    [
        (False, "9a6fe72139ab10c64deb5494c99a0b61fdda37fc3b6b1151ab9b507fd203a092"),
        (True, "493d5d23202c8039c57f41482f43870fb2b51832003b71fd0fa57e675358a6db"),
    ],
)
def test_a_run_of_version_2_goes_on_with_the_prompts_that_it_began_with(keep_answers, digest):
    stored = {"format_version": 2, "prompts": digest}
    with pytest.warns(UserWarning, match="a new run reads them whole"):
        assert PromptSet.for_run(source(READ_WHOLE_NOW, keep_answers), stored).digest == digest
    assert PromptSet.for_run(source(READ_WHOLE_NOW[1:], keep_answers), stored).digest != digest


@pytest.mark.parametrize("name", ["prompts.yaml", "prompts.xml"])
def test_a_run_of_version_2_goes_on_with_a_file_that_a_new_run_refuses(tmp_path, name):
    """The release took each line of such a file for a prompt."""
    lines = [f"- question {number}" for number in range(8)]
    (tmp_path / name).write_text("\n".join(lines))
    stored = {"format_version": 2, "prompts": PromptSet.scan(source(lines)).digest}
    with pytest.warns(UserWarning, match="goes on reading its records as it did"):
        assert list(PromptSet.for_run(source(tmp_path / name), stored).source()) == lines
    with pytest.raises(ValueError, match=r"line 1: a line of YAML or XML .* save the prompts as JSON Lines"):
        PromptSet.for_run(source(tmp_path / name), None)


def test_a_new_run_notices_a_change_in_any_part_of_a_record():
    changes = [{}, {"context": "C"}, {"system": "S"}, {"tools": TOOLS}, {"tools": TOOLS * 2}]
    stored = {"format_version": 3, "prompts": "any"}
    digests = {PromptSet.for_run(source([*UNCHANGED, {"prompt": "P", **each}]), stored).digest for each in changes}
    assert len(digests) == len(changes)


def test_a_record_is_fed_with_its_tools_and_its_answer(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokenizer.chat_template = "[{{ tools[0].function.name }}]{% for each in messages %}{{ each.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    rows = [{"prompt": f"Q{number}", "response": "At noon.", "tools": TOOLS} for number in range(8)]
    options = SimpleNamespace(chat_template_kwargs={}, max_tokens=20)
    feed = PromptFeed(
        PromptSet.scan(source(rows, True)), pipeline_of(dspark.LLM(folder, drafter=None)), options, range(8)
    )
    assert tokenizer.decode(feed.next.prompt) == f"[tide]Q{feed.next.number}"
    assert tokenizer.decode(feed.next.answer) == "At noon."


def test_training_reads_its_prompts_from_a_pipe(cli, model, prompts, tmp_path, monkeypatch):
    content = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    status, _, stderr = cli("train", "--model", model, "--out", tmp_path, "--prompts", "-", "--max-tokens", 8)
    assert status == 0, stderr
    assert " on 10 answers" in (tmp_path / "README.md").read_text()


def test_several_processes_cannot_share_a_pipe(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="several processes cannot each read standard input"):
        source("-")
