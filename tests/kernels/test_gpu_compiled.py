"""Runs tests/compiled. Triton is either interpreted or compiled, for the whole of a process."""

import pytest
import torch

from tests.conftest import SIMULATOR
from tests.helpers import ROOT, run_python

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real device is better")


@pytest.mark.parametrize("name", ["accuracy", "optimizer"])
def test_compiled_ptx(name):
    arguments = "-q", "-p", SIMULATOR, ROOT / "tests" / "compiled" / f"test_{name}.py"
    run_python("import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))", *arguments, timeout=600)
