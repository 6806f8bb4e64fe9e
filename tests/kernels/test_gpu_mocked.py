"""Runs a sample of the GPU tests on the mock, which takes over the whole of a process."""

import sys

import pytest
import torch

from tests.conftest import MOCK
from tests.helpers import ROOT, run_python

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.__version__.startswith("2.13.0+cpu"),
    reason="the mock is built on the internals of one CPU build of torch",
)


def test_the_hosts_side():
    paths = ["mockcuda", "kernels/test_gpu_hardware_host.py"]
    arguments = [
        "-q",
        "-p",
        MOCK,
    ]
    arguments += [ROOT / "tests" / path for path in paths]
    code = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    run_python(code, *arguments, timeout=600)
