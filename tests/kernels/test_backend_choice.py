import importlib.util
import math
import sys
import warnings

import pytest
import torch

from fusestep import _kernels
from fusestep._kernels import cpu, reference
from fusestep.cli import main
from tests.helpers import run_python

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def test_each_device_gets_its_back_end():
    assert _kernels.backend_for(torch.device("cpu")) is cpu
    assert _kernels.backend_for(torch.device("mps")) is reference


def assert_warns_once_and_uses_the_reference(reason):
    caches = (_kernels._resolve, _kernels._triton_can_launch)
    try:
        for cache in caches:
            cache.cache_clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert {_kernels.backend_for(torch.device("cuda", i)) for i in (0, 1, 0)} == {reference}
        assert [reason in str(warning.message) for warning in caught] == [True]
    finally:
        for cache in caches:
            cache.cache_clear()


def test_cuda_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert_warns_once_and_uses_the_reference("Triton is not installed")


@needs_triton
def test_cuda_without_what_tritons_launcher_needs(monkeypatch, tmp_path, capsys):
    importlib.import_module("fusestep._kernels.gpu")  # while the environment is the usual one
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert_warns_once_and_uses_the_reference("needs a C compiler")
    assert main(["check", "--backend", "gpu"]) == 2
    assert "needs a C compiler" in capsys.readouterr().err

    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr("sysconfig.get_path", lambda _: tmp_path)
    assert_warns_once_and_uses_the_reference("needs Python's headers")
    (tmp_path / "Python.h").touch()
    assert _kernels.missing_for_triton() is None


@needs_triton
@pytest.mark.real_card("place in a child process")
def test_a_step_needs_no_numba_on_gpu():
    code = """
        import contextlib, sys
        sys.modules.update(numba=None, llvmlite=None)
        import torch, fusestep
        from fusestep._kernels import use_backend

        device = "cuda" if torch.cuda.is_available() else "cpu"
        head = torch.zeros(10, 4, device=device, requires_grad=True)
        x, y = torch.ones(3, 4, device=device), torch.zeros(3, dtype=torch.int64, device=device)
        optimizer = fusestep.AdamW([head], 0.5, weight_decay=0, max_grad_norm=1.0)
        with use_backend("gpu") if device == "cpu" else contextlib.nullcontext():
            for _ in range(2):
                optimizer.zero_grad()
                loss = fusestep.linear_cross_entropy(x, head, y)
                loss.backward()
                optimizer.step()
                print(loss.item())
    """
    first, second = map(float, run_python(code).stdout.split())
    assert (first, second) == pytest.approx((math.log(10), math.log1p(9 * math.exp(-4))), rel=1e-5)
