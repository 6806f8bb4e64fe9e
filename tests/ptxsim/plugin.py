"""`pytest -p tests.ptxsim.plugin`: the gpu back end runs compiled PTX, not the interpreter."""

import gc
import importlib
from types import SimpleNamespace

from .driver import install, settings
from .machine import APPROXIMATIONS

install()  # before conftest.py asks for the interpreter, and before any kernel is defined

# The kernels keep their compiled branches. Only their launcher is told to accept CPU tensors.
importlib.import_module("fusestep._kernels.gpu.launch").INTERPRETED = SimpleNamespace(value=True)
importlib.import_module("fusestep._kernels").missing_for_triton = lambda: None


def pytest_addoption(parser):
    parser.addoption("--sm", type=int, choices=(80, 90), default=90, help="compile for this GPU")
    parser.addoption(
        "--approximation",
        choices=APPROXIMATIONS,
        default="rounded",
        help="approximate instructions err by all that they may: up, down, or either way",
    )
    parser.addoption("--contract", action="store_true", help="fuse all that ptxas may fuse")


def pytest_configure(config):
    settings.capability = config.getoption("sm")
    settings.approximation = config.getoption("approximation")
    settings.contract = config.getoption("contract")


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # so that the search for tensors skips all that has been imported


def pytest_unconfigure():
    gc.unfreeze()
