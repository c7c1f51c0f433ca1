"""The README and the manual: their Python runs, their commands parse, and their links lead somewhere."""

import json
import re
import shlex
from pathlib import Path

import matplotlib
import pytest

from dspark import _cli

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text("utf-8")
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
}


def pages_with(pattern):
    found = {path: re.findall(pattern, text, re.DOTALL | re.MULTILINE) for path, text in PAGES.items()}
    return [pytest.param(path, matches, id=path.stem) for path, matches in found.items() if matches]


@pytest.mark.parametrize(("path", "blocks"), pages_with(r"```python\n(.*?)```"))
def test_the_python_runs(path, blocks, tmp_path, monkeypatch):
    if path.name == "cuda.md":
        pytest.skip("its graph needs a GPU; tests/cuda captures the same calls")
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    names = {}
    for block in blocks:
        exec(block, names)
    assert "dspark" in names


@pytest.mark.parametrize(("path", "commands"), pages_with(r"^    (?:[^\n]*(?:&&|-m) )?dspark ([^\n…]*)$"))
def test_the_commands_parse(path, commands):
    for command in commands:
        assert _cli.build_parser().parse_args(shlex.split(command, comments=True)).run


@pytest.mark.parametrize(("path", "links"), pages_with(r"\]\((?!https:)([^)#]*)#?([^)]*)\)"))
def test_the_links_lead_somewhere(path, links):
    for name, anchor in links:
        target = (path.parent / name).resolve() if name else path
        assert target.exists(), name
        headings = re.findall("^#+ (.*)", target.read_text("utf-8") if anchor else "", re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_readmes_first_command_gives_a_right_answer_from_few_passes(cli):
    (command,) = re.findall(r"^    pip install \. && dspark (.*)$", PAGES[ROOT / "README.md"], re.MULTILINE)
    status, output, _ = cli(*shlex.split(command), "--json", "--schedule", "fixed:7")
    answer, names = json.loads(output), {}
    exec(re.search("```python(.*?)```", answer["text"], re.DOTALL)[1], names)
    assert [number for number in range(30) if names["is_prime"](number)] == [2, 3, 5, 7, 11, 13, 17, 19, 23, 29]
    assert (status, answer["finish_reason"]) == (0, "stop") and answer["stats"]["accepted_length"] > 4
