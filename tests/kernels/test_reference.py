"""The reference back end, which serves other accelerators: its slices, memory and checks."""

import pytest
import torch
import torch.nn.functional as F

import fusestep
from fusestep._kernels import labels, use_backend
from fusestep._kernels.reference import slices
from tests.helpers import torch_peak_bytes

BF16, MIB = torch.bfloat16, 1 << 20


@pytest.fixture(autouse=True)
def _on_reference(no_kept_buffers):
    with use_backend("reference"):
        yield


def whole_and_sliced(compute, monkeypatch):
    results = []
    for least in (slices.LEAST_SLICE, 70):
        monkeypatch.setattr(slices, "LEAST_SLICE", least)
        torch.manual_seed(0)
        results.append(compute())
    return results


LOSSES = {
    "classes on axis 1": lambda x, y: fusestep.cross_entropy(
        x, y[:, :1].expand(5, 11), torch.rand(7), label_smoothing=0.1, reduction="none"
    ),
    "weighted mean": lambda x, y: fusestep.cross_entropy(
        x, y, torch.rand(11), dim=2, ignore_index=3, sample_weight=torch.rand(5, 7)
    ),
    "dense": lambda x, y: fusestep.cross_entropy(x, torch.rand_like(x), inplace_backward=True),
    "scores": lambda x, y: torch.stack(fusestep.log_probs(x, y)[:3]),
    "divergence": lambda x, y: fusestep.divergence(x, torch.randn_like(x), mask=y != 3, beta=0.3),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_slices_change_no_loss(loss, monkeypatch):
    def compute():
        x = torch.randn(5, 7, 11, dtype=torch.float64, requires_grad=True)
        value = LOSSES[loss](x * 4, torch.randint(7, (5, 7)))
        return value, *torch.autograd.grad(value, x, torch.randn_like(value))

    torch.testing.assert_close(*whole_and_sliced(compute, monkeypatch), rtol=1e-14, atol=1e-15)


@pytest.mark.parametrize("state_dtype", [BF16, "8bit"], ids=str)
def test_slices_change_no_bit_of_a_step(state_dtype, monkeypatch):
    def compute():
        params = [torch.randn(shape).to(BF16) for shape in [(5001,), (100, 50), (3, 2000), (7,)]]
        params.append(torch.randn(60, 70).to(BF16).T)
        optimizer = fusestep.AdamW(params, weight_update="stochastic", state_dtype=state_dtype)
        for _ in range(2):
            for param in params:
                param.grad = torch.randn_like(param)
            optimizer.step()
        return params, optimizer.state_dict()["state"]

    torch.testing.assert_close(*whole_and_sliced(compute, monkeypatch), rtol=0, atol=0)


def test_a_bad_label_is_named_by_its_place_in_the_whole(monkeypatch):
    """On a device that, like MPS on an older torch, cannot assert."""
    monkeypatch.setattr(slices, "LEAST_SLICE", 70)
    monkeypatch.setattr(labels, "assert_async", None)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    x, y = torch.randn(40, 9), torch.arange(40) % 9
    torch.testing.assert_close(fusestep.cross_entropy(x, y), F.cross_entropy(x, y))
    y[33] = 9
    with pytest.raises(IndexError, match=r"label 9 at position \[33\]"):
        fusestep.cross_entropy(x, y)


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_a_loss_takes_no_more_memory_than_torchs(dtype):
    x, y = torch.randn(512, 4096).to(dtype).requires_grad_(), torch.randint(4096, (512,))
    ours, stock = (
        torch_peak_bytes(lambda f=f: torch.autograd.grad(f(x, y), x))
        for f in (fusestep.cross_entropy, F.cross_entropy)
    )
    assert ours <= stock


def test_an_8_bit_step_takes_no_more_memory_than_torchs():
    param = torch.randn(2048, 1024).to(BF16)
    param.grad = torch.randn_like(param)
    options = {"weight_update": "stochastic", "state_dtype": "8bit", "max_grad_norm": 1.0}
    peaks = []
    for optimizer in fusestep.AdamW([param], **options), torch.optim.AdamW([param]):
        optimizer.step()
        peaks.append(torch_peak_bytes(optimizer.step))
    assert peaks[0] <= peaks[1]


@pytest.mark.parametrize("loss", ["cross-entropy", "scores", "divergence"])
def test_a_linear_loss_keeps_to_its_budget(loss):
    x, head = torch.randn(200, 8, requires_grad=True), torch.randn(8000, 8)
    y, options = torch.randint(8000, (200,)), {"max_scratch_bytes": 4 * MIB}
    compute = {
        "cross-entropy": lambda: fusestep.linear_cross_entropy(
            x, head, y, label_smoothing=0.1, softcap=30.0, **options
        ),
        "scores": lambda: fusestep.linear_log_probs(x, head, y, **options).entropy.sum(),
        "divergence": lambda: fusestep.linear_divergence(x, head, x + 1, head, beta=0.5, **options),
    }[loss]
    assert torch_peak_bytes(lambda: compute().backward()) <= 4 * MIB
