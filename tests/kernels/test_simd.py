"""The vector library's stated accuracy, and its 16-bit conversions, value by value."""

import operator

import mpmath
import numba
import pytest
import torch

from fusestep._kernels.cpu.simd import maths
from fusestep._kernels.cpu.simd.access import Span
from fusestep._kernels.cpu.simd.binding import inlined
from fusestep._kernels.cpu.simd.vector import F64
from tests.helpers import run_python


def apply(function, x, result_dtype=None):
    out = torch.empty_like(x, dtype=result_dtype)

    @inlined
    def one(source, destination, i, n):
        def span(base, dtype):
            return Span(dtype, base + i * dtype.itemsize, 8, n - i)

        span(destination, out.dtype).store(function(span(source, x.dtype).load()))

    @numba.njit
    def loop(source, destination, n):
        for i in range(0, n, 8):
            one(source, destination, i, n)

    loop(x.data_ptr(), out.data_ptr(), len(x))
    return out


def worst_ulps(function, exact, x):
    mpmath.mp.dps, exact = 60, exact if callable(exact) else getattr(mpmath, exact)
    found = apply(function, x)
    spacing = torch.nextafter(found.abs(), found.new_tensor(torch.inf)) - found.abs()
    pairs = zip(x.tolist(), found.tolist(), spacing.tolist(), strict=True)
    return max(abs(y - exact(mpmath.mpf(v))) / gap for v, y, gap in pairs)


def magnitudes(low, high, dtype):
    return torch.cat([torch.logspace(-12, 0, 500), low + (high - low) * torch.rand(6000)]).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_stated_error_bounds(dtype):
    assert worst_ulps(maths.exp, "exp", -magnitudes(-10, 10, dtype)) <= 2
    assert worst_ulps(maths.exp, "exp", -magnitudes(-87, 87, dtype)) <= 1.5 + 87 / 20
    assert worst_ulps(maths.expm1, "expm1", -magnitudes(0, 3, dtype)) <= 2
    assert worst_ulps(lambda x: maths.tanh_and_slope(x)[0], "tanh", magnitudes(-2, 2, dtype)) <= 4
    special = torch.tensor([0, -torch.inf, torch.nan, -800], dtype=dtype)
    torch.testing.assert_close(
        apply(maths.exp, special), special.exp(), atol=0, rtol=0, equal_nan=True
    )


def test_the_rough_exp():
    x = -magnitudes(-10, 10, torch.float32)
    found = apply(lambda x: operator.mul(*maths.exp_factors(x, rough=True)), x)
    assert (found / x.double().exp() - 1).abs().max() <= 3.2e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_divergences_series(dtype):
    def gap(x):
        return x * mpmath.exp(x) - mpmath.expm1(x)

    def log(x):
        s, tail = maths.log1p_terms(x)
        return 2.0 * s + tail

    x = magnitudes(0, 3, dtype)
    x = torch.cat([-x, x])
    assert worst_ulps(lambda x: maths.exp_terms(x)[1], "expm1", x) <= 4
    assert worst_ulps(lambda x: maths.exp_terms(x)[2], gap, x) <= 20
    assert worst_ulps(log, "log1p", 1.5 * torch.rand(3000, dtype=dtype) - 0.5) <= 3


def test_log1p():
    x = torch.cat([magnitudes(0, 9, torch.float64), torch.logspace(0, 12, 500).double()])
    assert worst_ulps(lambda x: maths.log1p(x, F64), "log1p", x) <= 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_conversions_match_torch_for_every_value_and_tie(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    wide = every.float()
    torch.testing.assert_close(
        apply(lambda x: x, every, torch.float32), wide, atol=0, rtol=0, equal_nan=True
    )
    ties = (wide[1:] / 2 + wide[:-1] / 2).view(torch.int32)
    near = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)
    x = torch.cat([wide, near, torch.tensor([65519.9, 65520.0, 3.4e38, -1e30, 1e-45])])
    x = torch.cat([x, torch.tensor([-1, 2**31 - 1]).int().view(torch.float32)]) * 1  # quiet NaNs
    torch.testing.assert_close(
        apply(lambda x: x, x, dtype), x.to(dtype), atol=0, rtol=0, equal_nan=True
    )


def test_the_generic_target():
    """No AVX, no FMA, and float16 converted in software."""
    tests = [f"{__file__}::test_conversions_match_torch_for_every_value_and_tie"]
    tests += ["tests/loss/test_values.py::test_every_row_length"]
    short_rows = "tests/loss/test_values.py::test_short_rows_with_gaps_between_them"
    tests += [f"{short_rows}[on_cpu-torch.bfloat16]"]
    tests += ["tests/optim/test_values.py::test_every_length"]
    code = """
        import os, sys, pytest
        from fusestep._kernels.cpu.build import instruction_set
        from tests.helpers import ROOT
        assert "AVX" not in instruction_set()
        os.chdir(ROOT)
        sys.exit(pytest.main(["-q", "-k", "not on_gpu and not on_reference", *sys.argv[1:]]))
    """
    assert "11 passed" in run_python(code, *tests, NUMBA_CPU_NAME="generic").stdout
