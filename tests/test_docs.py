"""The examples in the README, the docs, the docstrings and examples/ all run."""

import doctest
import importlib
import os
import re
import tomllib
from functools import partial

import pytest
from packaging.version import Version

from tests.helpers import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS = {"huggingface.md": "accelerate", "onnxruntime.md": "onnx", "trl.md": "trl"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages_run_and_their_links_lead_somewhere(page, tmp_path, monkeypatch):
    text, namespace = page.read_text(), {}
    if page.name in NEEDS:
        pytest.importorskip(NEEDS[page.name])
    monkeypatch.chdir(tmp_path)
    for code in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(code, str(page), "exec"), namespace)
    for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / target).exists(), target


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
    results = [item for item in public if hasattr(item, "_fields")]  # which nobody calls
    assert not [item for item in public if item not in results and ">>>" not in item.__doc__]
    owners = [owner for item in public for owner in getattr(item, "__mro__", [item])]
    for module in {owner.__module__ for owner in owners}:
        if module.startswith("fusestep."):
            assert not doctest.testmod(importlib.import_module(module)).failed


def test_the_demo(tmp_path):
    from tests.hf.models import tiny, transformers

    tokenizers = pytest.importorskip("tokenizers")
    words = {f"w{index}": index for index in range(101)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    tiny().save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(list(words)[:9] * 9), "utf-16")
    code = "import sys; from examples.finetune import main; sys.exit(main())"
    options = ["--model", tmp_path, "--text", tmp_path / "text"]
    options += ["--length", 16, "--lr", 0.02, "--steps", 20]
    output = run_python(code, *options).stdout
    losses = [float(loss) for loss in re.findall(r"^ +\d+ +[\d.]+ +([\d.]+)", output, re.MULTILINE)]
    assert float(re.search(r"fusestep agrees with stock: by (\S+)", output)[1]) < 1e-4
    assert "lean agrees with stock" in output
    assert len(losses) == 20
    assert losses[-1] < losses[0] / 2


@pytest.mark.skipif(os.name != "posix", reason="torchrun")
def test_the_torchrun_example_learns_and_resumes_on_fewer_ranks(tmp_path):
    def run(ranks):
        code = "from torch.distributed.run import main; main()"
        launcher = ["--nproc-per-node", ranks, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        launcher += ["--local-addr=127.0.0.1"]
        script = [ROOT / "examples" / "sharded.py", tmp_path, "--steps", 40]
        output = run_python(code, *launcher, *script, CUDA_VISIBLE_DEVICES="").stdout
        return {
            int(step): float(loss) for step, loss in re.findall(r"step +(\d+)  loss (\S+)", output)
        }

    first, second = run(2), run(1)
    assert (list(first), list(second)) == ([0, 20], [40, 60])
    assert second[40] < 0.7 * first[0]


def test_the_floors_that_are_tested_are_those_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = sum(project["optional-dependencies"].values(), project["dependencies"])
    pins = dict(re.findall(r"(\S+)==(\S+)", (ROOT / "requirements" / "floors.txt").read_text()))
    floors = {re.match(r"(\w+)>=([\d.]+)", line).groups() for line in declared}
    assert {(name, Version(floor)) for name, floor in floors} == {
        (name, Version(pin)) for name, pin in pins.items()
    }
