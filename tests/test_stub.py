"""An editor reads the docstrings of `_core.pyi`, and `help()` reads those of the extension. They must agree."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import dspark
from dspark import _core

STUB = ast.parse(Path(_core.__file__).with_name("_core.pyi").read_text("utf-8"))
CLASSES = {node.name: node for node in STUB.body if isinstance(node, ast.ClassDef)}
EXPORTED = [
    name for name in CLASSES if getattr(dspark, name, None) is getattr(_core, name, ...) or name == "DeviceArray"
]


def public_members(name):
    return [node for node in CLASSES[name].body if isinstance(node, ast.FunctionDef) and node.name[0] != "_"]


def arguments(function):
    return [each.arg for each in function.args.args + function.args.kwonlyargs if each.arg not in ("self", "cls")]


def documented_arguments(node):
    section = ast.get_docstring(node).partition("Args:\n")[2].partition("\n\n")[0]
    return re.findall(r"^    (\w+):", section, re.MULTILINE)


@pytest.mark.parametrize("name", EXPORTED)
def test_help_shows_what_the_stub_says(name):
    runtime = getattr(_core, name)
    assert inspect.getdoc(runtime) == ast.get_docstring(CLASSES[name])
    assert "Example:" in runtime.__doc__
    for member in public_members(name):
        assert inspect.getdoc(getattr(runtime, member.name)) == ast.get_docstring(member) is not None, member.name


@pytest.mark.parametrize("name", EXPORTED)
def test_every_argument_is_documented(name):
    for member in public_members(name):
        assert documented_arguments(member) == arguments(member), member.name
    for constructor in (node for node in CLASSES[name].body if getattr(node, "name", None) == "__new__"):
        assert documented_arguments(CLASSES[name]) == arguments(constructor)
