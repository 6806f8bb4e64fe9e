"""The float32 GEMM. Only AMD's AVX-512 processors choose it, but it runs on any."""

import itertools
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusestep import Muon
from fusestep._kernels import use_backend
from fusestep._kernels.cpu import gemm
from fusestep.loss.linear import gemms
from tests.loss.test_gemm_dtypes import relative_errors
from tests.loss.test_linear import ours, problem


def inside_nans(rows, columns, column_major=False):
    """A random matrix, and the larger one of which it is the middle."""
    shape = (columns, rows) if column_major else (rows, columns)
    whole = torch.full((shape[0] + 2, shape[1] + 5), torch.nan)
    middle = whole[1:-1, 2:-3].normal_()
    return middle.T if column_major else middle, whole


# Each size is below, at and past a patch, a band, a slab and a tile in turn.
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 1, 1), (5, 15, 63), (6, 256, 64), (49, 257, 65), (97, 530, 1301), (2111, 33, 129)],
)
def test_products_match_float64_and_touch_nothing_else(rows, depth, columns):
    for a_transposed, b_transposed, add in itertools.product((False, True), repeat=3):
        a, b = (
            inside_nans(rows, depth, a_transposed)[0],
            inside_nans(depth, columns, b_transposed)[0],
        )
        out, whole = inside_nans(rows, columns)
        start = out.double() if add else torch.zeros(())
        if not add:
            out.fill_(torch.nan)
        gemm.multiply(out, a, b, add)
        size = a.double().abs() @ b.double().abs() + start.abs()
        assert ((out - (a.double() @ b.double() + start)).abs() <= 4e-7 * size).all()
        assert whole.isnan().sum() == whole.numel() - out.numel()


def test_a_stack_with_both_factors():
    a, b, out = (
        torch.randn(3, 300, 53).mT,
        torch.randn(3, 300, 90)[..., :71],
        torch.randn(3, 53, 71),
    )
    exact = -0.7 * a.double() @ b.double() + 2.5 * out
    gemm.multiply(out, a, b, beta=2.5, alpha=-0.7)
    assert (out - exact).abs().max() < 1e-6 * exact.abs().max()


def test_a_long_sum_is_as_accurate_as_torchs():
    a, b, out = torch.rand(24, 49152), torch.randn(49152, 70), torch.empty(24, 70)
    gemm.multiply(out, a, b, False)
    exact = a.double() @ b.double()
    assert (out - exact).norm() < 5e-7 * exact.norm()  # one running sum would give 4e-6


def test_the_bits_do_not_depend_on_the_threads(monkeypatch):
    a, b, results = torch.randn(301, 700), torch.randn(700, 203), []
    for threads in (1, 2, 7):
        monkeypatch.setattr(gemm, "thread_count", lambda threads=threads: threads)
        monkeypatch.setattr("fusestep._kernels.cpu.threads.thread_count", gemm.thread_count)
        results.append(torch.empty(301, 203))
        gemm.multiply(results[-1], a, b, False)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("beta", [0.0, 2.5])
def test_a_long_depth_is_cut_so_that_many_threads_have_work(monkeypatch, beta):
    monkeypatch.setattr(gemm, "thread_count", lambda: 32)
    a, b = inside_nans(50, 9011)[0], inside_nans(9011, 70)[0]
    out, whole = inside_nans(50, 70)
    exact = -0.7 * a.double() @ b.double() + beta * out
    if not beta:
        out.fill_(torch.nan)
    assert 9011 % gemm.depth_cuts(50, 70, 9011, 32)
    gemm.multiply(out, a, b, beta, alpha=-0.7)
    assert (out - exact).norm() < 5e-7 * exact.norm()
    assert whole.isnan().sum() == whole.numel() - out.numel()


@pytest.mark.parametrize("rows", [171, 512, 2048])
def test_by_its_model_an_inputs_gradient_keeps_32_threads_busy_in_little_scratch(rows):
    cuts = gemm.depth_cuts(rows, 576, 49152, 32)
    assert rows * 576 * 49152 / 32 > 0.6 * gemm.modelled_time(rows, 576, 49152, 32, cuts)
    assert cuts * rows * 576 * 4 <= 16 << 20


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="cannot multiply"):
        gemm.multiply(torch.empty(3, 5), torch.ones(3, 4), torch.ones(4, 6), False)


@pytest.fixture
def launches(monkeypatch):
    monkeypatch.setattr(gemm, "beats_torch", lambda: True)
    monkeypatch.setattr(gemm, "multiply", mock.Mock(wraps=gemm.multiply))
    return gemm.multiply


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_linear_loss_runs_on_it(launches, reduction):
    operands, y = problem((301,), 67, 1031)
    arguments = operands, y, torch.randn(301) if reduction == "none" else 1.0, reduction
    errors = relative_errors(ours, *arguments, max_scratch_bytes=900_000)
    assert launches.call_count == (6 if reduction == "mean" else 8)

    def in_float32(x, w, b, y, reduction):
        return F.cross_entropy(F.linear(x, w, b), y, reduction=reduction)

    assert (errors <= 1.2 * relative_errors(in_float32, *arguments) + 1e-7).all()


def test_muon_runs_on_it(launches):
    start, grad, steps = torch.zeros(600, 260), torch.randn(600, 260), []
    for dtype in (torch.float32, torch.float64):
        param = start.to(dtype, copy=True)
        param.grad = grad.to(dtype)
        Muon([param]).step()
        steps.append(param)
    assert launches.called
    assert (steps[0] - steps[1]).norm() < 1e-4 * steps[1].norm()


def test_other_layouts_and_the_reference_back_end_take_torchs(launches):
    a, b, out = torch.randn(200, 400), torch.randn(200, 200), torch.empty(200, 200)
    for first, result in [(a[:, ::2], out), (b, out.T)]:
        gemms.multiply(result, first, b, add=False)
        torch.testing.assert_close(result, first @ b)
    with use_backend("reference"):
        gemms.multiply(out, b, b, add=False)
    assert not launches.called


def test_the_processor_is_recognised():
    info = Path("/proc/cpuinfo")
    if not info.exists():
        pytest.skip("reads Linux's list of features")
    assert gemm.beats_torch() == ({"AuthenticAMD", "avx512f"} <= set(info.read_text().split()))
