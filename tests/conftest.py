import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

import fusestep
from fusestep._kernels import BACKENDS, use_backend
from fusestep._kernels.contract import Backend
from fusestep.loss.linear import gemms

SIMULATOR = "tests.ptxsim.plugin"
MOCK = "tests.mockcuda.plugin"

if "TRITON_INTERPRET" in os.environ and importlib.util.find_spec("triton"):
    from tests.interpreter import skip_idle_work

    skip_idle_work()


def pytest_ignore_collect(collection_path, config):
    needed = {"compiled": SIMULATOR, "mockcuda": MOCK}.get(collection_path.name)
    if needed and not config.pluginmanager.has_plugin(needed):
        return True


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _working_device():
    """A kernel's fault fails every later CUDA call of its process. xdist replaces a dead worker."""
    yield
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(params=[pytest.param(name, id=f"on_{name}") for name in BACKENDS])
def backend(request):
    """Runs the test on each back end. Without a GPU, Triton's interpreter stands in for one."""
    if request.param == "gpu" and importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    on_gpu = request.param == "gpu" and torch.cuda.is_available()
    interpreted = (
        request.param == "gpu" and importlib.import_module("triton").knobs.runtime.interpret
    )
    if interpreted and request.node.get_closest_marker("needs_compiler"):
        pytest.skip("`make test-compiled` runs it")
    with use_backend(request.param):
        if on_gpu:
            with torch.device("cuda"):
                yield request.param
        else:
            yield request.param


@pytest.fixture
def no_kept_buffers():
    """torch's profiler sees only what torch allocates."""
    limit = fusestep.set_buffer_limit(0)
    yield
    fusestep.set_buffer_limit(limit)


@pytest.fixture
def kernel_calls(monkeypatch):
    """The (back end, function) of each call that a back end gets."""
    calls = []

    def watch(backend, name):
        module = importlib.import_module(f"fusestep._kernels.{backend}")
        function = getattr(module, name)

        def watched(*args, **kwargs):
            calls.append((backend, name))
            return function(*args, **kwargs)

        monkeypatch.setattr(module, name, watched)

    for backend in BACKENDS:
        if backend != "gpu" or importlib.util.find_spec("triton"):
            for name in vars(Backend):
                if not name.startswith("_"):
                    watch(backend, name)
    return calls


@pytest.fixture
def products(monkeypatch):
    """The multiply-adds of each GEMM."""
    sizes, multiply = [], gemms.multiply

    def counted(out, a, b, add):
        sizes.append(out.numel() * len(b))
        multiply(out, a, b, add=add)

    monkeypatch.setattr(gemms, "multiply", counted)
    return sizes
