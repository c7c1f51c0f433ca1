"""The Python packages stay in layers, and `LLM`'s private members stay private. Both are read from the source."""

import ast
import functools
import graphlib
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]

LAYERS = [
    ["__init__", "__main__"],
    ["_cli", "_server", "_vllm", "plot"],
    ["_training", "_export", "_measuring"],
    ["_generation"],
    ["_loading", "_torch"],
    ["_text"],
    ["_support", "errors", "_core"],
]
"""A package may import from the lines below its own, and from its own line if that makes no cycle."""
DEPTHS = {package: depth for depth, line in enumerate(LAYERS) for package in line}

LLM_FILE = "_generation/llm.py"


class Import(NamedTuple):
    place: str
    importer: str
    module: str
    """The name is relative to `dspark`."""

    @property
    def imported(self):
        first = self.module.partition(".")[0]
        return first if first in DEPTHS or is_private(first) else "__init__"


def read_sources(folder):
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in sorted(folder.rglob("*.py"))}


SOURCES = read_sources(ROOT / "python/dspark")


@functools.cache
def nodes(source):
    return list(ast.walk(ast.parse(source)))


def package_of(file):
    return file.partition("/")[0].removesuffix(".py")


def imports(sources):
    """Yields every import of one of dspark's packages by another, those inside functions included."""
    for file, source in sources.items():
        for node in nodes(source):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                parents = ["dspark", *file.split("/")][: -node.level] if node.level else []
                names = [".".join(filter(None, [*parents, node.module, alias.name])) for alias in node.names]
            else:
                continue
            for top, _, module in (name.partition(".") for name in names):
                found = Import(f"{file}:{node.lineno}", package_of(file), module)
                if top == "dspark" and found.imported != found.importer:
                    yield found


def layering_faults(sources):
    if unplaced := sorted({package_of(file) for file in sources} - DEPTHS.keys()):
        return [f"{package} has no place in LAYERS" for package in unplaced]
    faults, needs = [], {}
    for each in imports(sources):
        if DEPTHS[each.imported] < DEPTHS[each.importer]:
            faults.append(f"{each.place} imports {each.imported}, which is above it")
        else:
            needs.setdefault(each.importer, set()).add(each.imported)
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        faults.append(f"there is a cycle: {', '.join(error.args[1])}")
    return faults


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def privacy_faults(sources):
    """Finds uses of a name that is private in `LLM` on anything but `self`, and of any private name on an `llm`."""
    (llm,) = (node for node in ast.parse(sources[LLM_FILE]).body if getattr(node, "name", None) == "LLM")
    members = {getattr(node, "attr", None) or getattr(node, "name", None) for node in ast.walk(llm)}
    faults = []
    for file, source in sources.items():
        for node in nodes(source) if file != LLM_FILE else ():
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                owner = ast.unparse(node.value)
                if owner.endswith("llm") or (owner != "self" and node.attr in members):
                    faults.append(f"{file}:{node.lineno} uses {owner}.{node.attr}; call pipeline_of")
    return faults


def test_imports_go_down_the_layers_and_make_no_cycle():
    assert layering_faults(SOURCES) == []


def test_only_llm_py_uses_an_llms_private_members():
    benchmarks = {f"benchmarks/{file}": source for file, source in read_sources(ROOT / "benchmarks").items()}
    assert privacy_faults(SOURCES | benchmarks) == []


@pytest.mark.parametrize(
    ("file", "source", "fault"),
    [
        ("_text/new.py", "from dspark._generation.llm import LLM", "imports _generation, which is above"),
        ("_torch/new.py", "def later():\n    import dspark._measuring.profile", "new.py:2 imports _measuring"),
        ("_export/new.py", "from dspark import plot", "imports plot"),
        ("_cli/new.py", "from dspark import LLM", "imports __init__"),
        ("_cli/new.py", "import dspark", "imports __init__"),
        ("_support/new.py", "from .._text import chat", "imports _text"),
        ("_measuring/new.py", "from dspark._export import configs", "cycle"),
        ("_torch/new.py", "from dspark._loading import hub", "cycle"),
        ("_loose.py", "", "_loose has no place"),
    ],
)
def test_a_wrong_import_is_found(file, source, fault):
    (found,) = layering_faults(SOURCES | {file: source})
    assert fault in found


@pytest.mark.parametrize("source", ["plain._pipeline.model", "self._llm._anything()"])
def test_a_use_of_a_private_member_is_found(source):
    assert len(privacy_faults({LLM_FILE: SOURCES[LLM_FILE], "_cli/new.py": source})) == 1
