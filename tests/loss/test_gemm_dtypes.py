"""The linear loss on 16-bit GEMMs: when it takes them, and how accurate they are."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fusestep import LinearCrossEntropyLoss
from fusestep._kernels.contract import LossSpec
from fusestep.loss.linear import gemms, plan
from fusestep.loss.rows.cross_entropy import CrossEntropy
from tests.helpers import assert_ulps
from tests.loss.test_linear import ours, planned, problem, unfused

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture
def operand_dtypes(monkeypatch):
    seen, multiply = set(), gemms.multiply

    def watched(out, a, b, add):
        seen.update((a.dtype, b.dtype))
        multiply(out, a, b, add=add)

    monkeypatch.setattr(gemms, "multiply", watched)
    return seen


@pytest.mark.parametrize(
    ("hardware", "dtype", "autocast", "asked", "expected"),
    [
        (True, BF16, None, None, BF16),
        (True, F32, BF16, None, BF16),
        (True, F32, None, None, F32),
        (True, F16, None, None, F32),
        (True, F32, F16, None, F32),
        (True, torch.float64, BF16, None, torch.float64),
        (True, BF16, BF16, F32, F32),
        (False, BF16, BF16, None, F32),
        (False, F32, None, BF16, BF16),
    ],
)
def test_the_choice(monkeypatch, operand_dtypes, hardware, dtype, autocast, asked, expected):
    monkeypatch.setattr(gemms, "HAS_BFLOAT16_HARDWARE", hardware)
    module = LinearCrossEntropyLoss(9, 41, dtype=dtype, gemm_dtype=asked)
    (x, _, _), y = problem(dtype=dtype)
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        loss = module(x, y)
    loss.backward()
    assert operand_dtypes == {expected}


@pytest.mark.skipif(not hasattr(torch.cpu, "get_capabilities"), reason="torch 2.10 cannot tell")
def test_hardware_is_recognised():
    info = Path("/proc/cpuinfo")
    if not info.exists():
        pytest.skip("reads Linux's list of features")
    features = set(info.read_text().split()) & {"avx512_bf16", "amx_bf16", "bf16"}
    assert bool(features) == gemms.HAS_BFLOAT16_HARDWARE


def relative_errors(function, operands, y, upstream=1.0, reduction="mean", **options):
    """Of the loss, and of each gradient."""
    wide, upstream = (
        [t.detach().double().requires_grad_() for t in operands],
        torch.as_tensor(upstream),
    )
    exact = unfused(*wide, y, reduction=reduction)
    loss = function(*operands, y, reduction=reduction, **options)
    found = [loss, *torch.autograd.grad(loss, operands, upstream.to(loss.dtype))]
    wanted = [exact, *torch.autograd.grad(exact, wide, upstream.double())]
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, wanted, strict=True)])


def stock(x, w, b, y, reduction):
    """As transformers runs it: 16-bit GEMMs, and the loss in float32."""
    with torch.autocast("cpu", BF16):
        return F.cross_entropy(F.linear(x, w, b).float(), y, reduction=reduction)


@pytest.mark.parametrize("scratch", [None, 40_000])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (BF16, F32), (F32, F32)], ids=str)
def test_accuracy_beside_unfused(dtypes, reduction, scratch):
    """A bfloat16 gradient that is summed from rounded products is rounded twice: promise 1."""
    allowed = 1.5 if scratch and BF16 in dtypes else 1.05
    (x, w, b), y = problem((301,), 37, 531)
    operands = [
        t.detach().to(d).requires_grad_()
        for t, d in zip((x, w / 3, b), (*dtypes, dtypes[1]), strict=True)
    ]
    arguments = operands, y, torch.randn(301) if reduction == "none" else 1.0, reduction
    errors = relative_errors(ours, *arguments, gemm_dtype=BF16, max_scratch_bytes=scratch)
    assert (errors <= allowed * relative_errors(stock, *arguments) + 1e-7).all()


@pytest.mark.parametrize(("rows", "scratch"), [(73, None), (301, None), (301, 40_000)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_where_gemms_can_give_float32_each_gradient_is_rounded_once(
    monkeypatch, rows, scratch, reduction
):
    """As on a GPU. The fewer rows keep their logits, though they are twice the head's width."""
    monkeypatch.setattr(gemms, "rounds_products", lambda dtype, device: False)
    (x, w, b), y = problem((rows,), 37, 531, BF16)
    operands = [x, (w / 3).detach().requires_grad_(), b]
    loss, _ = planned(CrossEntropy(LossSpec(1)), operands, y, BF16)
    assert (loss.keeps == plan.LOGITS) == (rows == 73)
    arguments = operands, y, torch.randn(rows) if reduction == "none" else 0.3, reduction
    errors = relative_errors(ours, *arguments, gemm_dtype=BF16, max_scratch_bytes=scratch)
    assert (errors <= 1.05 * relative_errors(stock, *arguments) + 1e-7).all()


@pytest.mark.parametrize("upstream", [0.3, -1.7])
def test_an_upstream_gradient_that_rounds_again_still_beats_torchs_bfloat16(upstream):
    (x, w, b), y = problem((301,), 37, 531, BF16)
    arguments = [x, (w / 3).detach().requires_grad_(), b], y, upstream

    def all_in_bfloat16(x, w, b, y, reduction):
        return F.cross_entropy(F.linear(x, w, b), y, reduction=reduction)

    errors = relative_errors(ours, *arguments, gemm_dtype=BF16)
    assert (errors <= relative_errors(all_in_bfloat16, *arguments)).all()


@pytest.mark.parametrize("gemm_dtype", [F32, BF16], ids=str)
def test_error_does_not_grow_with_the_number_of_chunks(gemm_dtype):
    operands, y = problem((4096,), 8, 64, BF16)
    few, many = (
        relative_errors(ours, operands, y, max_scratch_bytes=n, gemm_dtype=gemm_dtype)[1:]
        for n in (300_000, 2200)
    )
    assert (many <= few * (1.01 if gemm_dtype is F32 else 1.1)).all()
    assert (many <= relative_errors(stock, operands, y)[1:] * 1.5).all()


@pytest.mark.parametrize("gemm_dtype", [F32, F16], ids=str)
def test_float16_gradients_do_not_underflow_before_the_loss_scale(gemm_dtype):
    operands, y = problem((512,), 8, 256, F16)
    operands[1].data *= 1e-3
    assert relative_errors(ours, operands, y, 4096.0, gemm_dtype=gemm_dtype).max() < 4e-4


@pytest.mark.parametrize("gemm_dtype", [F32, F16], ids=str)
def test_no_gradient_term_is_dropped(gemm_dtype):
    operands, y = problem((16,), 8, 50_000, F16)
    operands[1].data *= 1e-2
    operands[2].data.zero_()
    y, wide = y.clamp(max=9), [t.detach().double().requires_grad_() for t in operands]
    grad = torch.autograd.grad(ours(*operands, y, gemm_dtype=gemm_dtype) * 2**16, operands[1])[0]
    exact = torch.autograd.grad(unfused(*wide, y) * 2**16, wide[1])[0]
    assert_ulps(grad[10:], exact[10:], 1, scale=exact[10:].abs().max())


def test_autocast(backend):
    """The operands are exact in bfloat16, and small enough for their logits to be."""
    operands, y = problem()
    for operand in operands:
        operand.data.mul_(2).round_().clamp_(-3, 3).div_(2)
    with torch.autocast(y.device.type, BF16):
        loss = ours(*operands, y)
    assert loss.dtype == F32
    assert_ulps(loss, unfused(*operands, y), 4)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("scratch", [None, 4000])
def test_compiled_gives_the_same_bits(reduction, scratch):
    torch.compiler.reset()
    (operands, y), results = problem(dtype=BF16), []
    for function in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        loss = function(
            *operands, y, reduction=reduction, gemm_dtype=BF16, max_scratch_bytes=scratch
        )
        results.append([loss, *torch.autograd.grad(loss.sum(), operands)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("rows", [0, 5])
def test_nothing_to_learn(rows):
    operands, y = problem((rows,), dtype=BF16)
    loss = ours(*operands, y.fill_(-100), gemm_dtype=BF16)
    assert loss.isnan()
    assert not any(grad.any() for grad in torch.autograd.grad(loss, operands))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.needs_compiler
def test_gemms_are_aligned_as_cublas_wants(backend, monkeypatch, dtype, reduction):
    """All of 1,033 classes but the last 9. bfloat16 operands are converted, a tile at a time."""
    calls, multiply = [], gemms.multiply

    def watched(out, a, b, add):
        calls.append((out, a, b))
        multiply(out, a, b, add=add)

    monkeypatch.setattr(gemms, "multiply", watched)
    monkeypatch.setattr(gemms, "alignment", lambda device: 128)
    shapes, y = [(64, 128), (1033, 128), (1033,)], torch.randint(1033, (64,))
    operands = [(torch.randn(shape) / 3).to(dtype).requires_grad_() for shape in shapes]
    options = {"gemm_dtype": F32, "max_scratch_bytes": 1_300_000}
    upstream = torch.randn(64) if reduction == "none" else 1.0
    errors = relative_errors(ours, operands, y, upstream, reduction, **options)
    assert max(errors) < (1e-6 if dtype is F32 else 2**-8)
    assert any(9 in out.shape for out, _, _ in calls)
    for operand in (operand for call in calls for operand in call):
        assert max(operand.stride()) % 128 == operand.storage_offset() % 128 == 0
        assert all(size in (9, 64) or size % 128 == 0 for size in operand.shape)


def test_a_bfloat16_head_of_several_chunks_takes_three_gemms(monkeypatch):
    products, multiply = [], gemms.multiply

    def counted(out, a, b, add):
        products.append(out.numel() * a.shape[1])
        multiply(out, a, b, add=add)

    monkeypatch.setattr(gemms, "multiply", counted)
    operands, y = problem((301,), 37, 531, BF16)
    ours(*operands, y.clamp(min=0), gemm_dtype=BF16, max_scratch_bytes=40_000).backward()
    assert len(products) > 3 and sum(products) == 3 * 301 * 37 * 531
