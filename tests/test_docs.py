"""The examples in the README, the docs and the docstrings all run."""

import doctest
import importlib
import inspect
import re
import tomllib
from functools import partial

import pytest
from packaging.version import Version

from tests.helpers import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
NEEDS = {"huggingface.md": "accelerate", "onnxruntime.md": "onnx", "trl.md": "trl"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages_run(page, tmp_path, monkeypatch):
    """`make docs` checks their links."""
    text, namespace = page.read_text(), {}
    if page.name in NEEDS:
        pytest.importorskip(NEEDS[page.name])
    monkeypatch.chdir(tmp_path)
    for code in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(code, str(page), "exec"), namespace)


PACKAGES = {  # and what their examples need
    "fusestep": [],
    "fusestep.hf": ["accelerate", "trl"],
    "fusestep.ort": ["onnx"],
    "fusestep.ort.training": ["onnx", "flatbuffers"],
    "fusestep.paddle": [],
}


def assert_listed_truly(name, function):
    """api.md may cut a signature short, but what it shows must be so."""
    page = (ROOT / "docs" / "api.md").read_text()
    name = re.escape(name.removeprefix("fusestep."))
    shown = re.search(rf"^{name}\((.*?)\)(  #.*?)?$", page, re.DOTALL | re.MULTILINE)[1]
    listed = inspect.signature(eval(f"(lambda {shown.replace('...', '**shared')}: 0)")).parameters
    real = inspect.signature(function).parameters
    for position, parameter in enumerate(listed.values()):
        if parameter.name != "shared":
            assert parameter == real[parameter.name].replace(annotation=parameter.empty)
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            assert parameter.name == list(real)[position]


@pytest.mark.parametrize("name", PACKAGES)
def test_every_public_function_has_an_example_that_runs(name, monkeypatch):
    for needed in PACKAGES[name]:
        pytest.importorskip(needed)
    monkeypatch.chdir(ROOT)
    package = importlib.import_module(name)
    public = [item for item in map(partial(getattr, package), package.__all__) if callable(item)]
    on_the_site = (ROOT / "docs" / "api_docstrings.txt").read_text()
    for each in package.__all__:
        if callable(getattr(package, each)):
            assert re.search(rf" {name}\.{each}\b", on_the_site)
            assert_listed_truly(f"{name}.{each}", getattr(package, each))
    results = [item for item in public if hasattr(item, "_fields")]  # which nobody calls
    assert not [item for item in public if item not in results and ">>>" not in item.__doc__]
    owners = [owner for item in public for owner in getattr(item, "__mro__", [item])]
    for module in {owner.__module__ for owner in owners}:
        if module.startswith("fusestep."):
            assert not doctest.testmod(importlib.import_module(module)).failed


def test_every_example_is_in_the_index():
    index = (ROOT / "examples" / "README.md").read_text()
    assert not [script for script in ROOT.glob("examples/*.py") if script.name not in index]


def test_the_floors_that_are_tested_are_those_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = sum(project["optional-dependencies"].values(), project["dependencies"])
    pins = dict(re.findall(r"(\S+)==(\S+)", (ROOT / "requirements" / "floors.txt").read_text()))
    floors = {re.match(r"(\w+)>=([\d.]+)", line).groups() for line in declared}
    assert {(name, Version(floor)) for name, floor in floors} == {
        (name, Version(pin)) for name, pin in pins.items()
    }
