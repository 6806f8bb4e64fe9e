"""The examples in the README, the docs and the docstrings all run."""

import doctest
import importlib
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


@pytest.mark.parametrize("name", PACKAGES)
def test_every_public_function_has_an_example_that_runs(name, monkeypatch):
    for needed in PACKAGES[name]:
        pytest.importorskip(needed)
    monkeypatch.chdir(ROOT)
    package = importlib.import_module(name)
    public = [item for item in map(partial(getattr, package), package.__all__) if callable(item)]
    reference = (ROOT / "docs" / "api.md").read_text()
    for each in package.__all__:
        is_listed = re.search(rf" {name}\.{each}\b", reference)
        assert is_listed or not callable(getattr(package, each))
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
