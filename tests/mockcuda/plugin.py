"""`pytest -p tests.mockcuda.plugin`: the tests find a CUDA device, which is the mock."""

from unittest import mock

import pytest

from .installation import install
from .runtime import cudagraphify

CARD = install()  # Before conftest.py looks for a device.
_variants = set()


@pytest.fixture(autouse=True)
def card():
    yield CARD
    CARD.is_dry = CARD.waits_raise = False
    CARD.graph = CARD.backlog = CARD.log = None


@pytest.fixture(autouse=True)
def _graph_trees(request):
    if not request.node.get_closest_marker("cuda_graphs"):
        yield
        return
    from torch._inductor import compile_fx, config

    # The few host operations need no vectors, and probing for those is slow.
    quick = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    with config.patch(quick), mock.patch.object(compile_fx, "cudagraphify", cudagraphify):
        yield


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("real_card"):
        pytest.skip(f"the mock has no {marker.args[0]}")


def pytest_sessionfinish(session):
    _variants.update(map(str, CARD.variants))
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["variants"] = sorted(_variants)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _variants.update(getattr(node, "workeroutput", {}).get("variants", ()))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"A card would compile {len(_variants)} variants of the kernels.")
