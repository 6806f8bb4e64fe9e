"""What only a GPU can show, or its mock."""

import pytest
import torch
import torch.nn.functional as F

import fusestep
from fusestep.bench.timing import Contender, peak_bytes
from fusestep.tryout import training
from tests.helpers import assert_loss_matches_torch, loss_and_grad, no_waiting, run_python

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def trainer(fused_head):
    torch.manual_seed(0)
    head = torch.randn(1000, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    x = torch.randn(256, 64, device="cuda", dtype=torch.bfloat16)
    y, lr = torch.randint(1000, (256,), device="cuda"), torch.tensor(0.01, device="cuda")
    optimizer = fusestep.AdamW([head], lr, max_grad_norm=0.5, capturable=True)

    def step():
        optimizer.zero_grad()
        loss = (
            fusestep.linear_cross_entropy(x, head, y)
            if fused_head
            else fusestep.cross_entropy(x @ head.T, y)
        )
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, head, y, lr


@pytest.mark.parametrize("fused_head", [False, True])
def test_nothing_waits_for_the_device(fused_head):
    step = trainer(fused_head)[0]
    with no_waiting():
        losses = [step() for _ in range(3)]
    assert losses[2] < losses[0]


@pytest.mark.parametrize("fused_head", [False, True])
def test_a_captured_step_follows_new_labels_and_rates(fused_head):
    results = []
    for captured in (False, True):
        step, head, y, lr = trainer(fused_head)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        if captured:
            with torch.cuda.graph(graph):
                loss = step()
        for turn in (2, 3):
            y[::turn] = -100
            lr /= 2
            if captured:
                graph.replay()
            else:
                loss = step()
        results.append((loss.clone(), head))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_scores_and_divergences_do_not_wait_for_the_device():
    x, head = (torch.randn(n, 64, device="cuda").bfloat16().requires_grad_() for n in (256, 1000))
    y, ids = (
        torch.randint(1000, (256,), device="cuda"),
        torch.randint(-1, 9, (256, 4), device="cuda"),
    )
    with no_waiting():
        loss = sum(score.sum() for score in fusestep.linear_log_probs(x, head, y, ids=ids)[:4])
        (loss + fusestep.linear_divergence(x, head, x / 2, head, beta=0.5, mask=y > 9)).backward()
    assert x.grad.isfinite().all() and head.grad.any()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
def test_kernels_run_on_the_tensors_own_device():
    x, y = torch.randn(9, 5000, device="cuda:1"), torch.randint(5000, (9,), device="cuda:1")
    with torch.cuda.device(0):
        loss, x.grad = loss_and_grad(fusestep.cross_entropy, x, y)
        torch.testing.assert_close((loss, x.grad), loss_and_grad(F.cross_entropy, x, y))
        before = x.clone()
        fusestep.Adam([x], 0.5, eps=1e-30, max_grad_norm=1.0).step()
    torch.testing.assert_close(x, before - 0.5 * x.grad.sign())


@pytest.mark.parametrize("classes", [131_072, 250_681])
@pytest.mark.parametrize("offset", [0, 1])
def test_wide_rows_aligned_or_not_and_repeatably(classes, offset):
    x = (
        (torch.randn(64 * classes + offset, device="cuda") * 5)
        .bfloat16()[offset:]
        .view(64, classes)
    )
    y = torch.randint(classes, (64,), device="cuda")
    assert_loss_matches_torch(fusestep.cross_entropy, x, y)
    assert all(map(torch.equal, *(loss_and_grad(fusestep.cross_entropy, x, y) for _ in range(2))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("width", "scratch"), [(64, 1 << 19), (640, None)], ids=["chunks", "kept"])
def test_the_linear_loss_with_16_bit_gemms(dtype, width, scratch):
    x = torch.randn(999, width, device="cuda").to(dtype).requires_grad_()
    head = (torch.randn(3001, width, device="cuda") * 8 / width**0.5).to(dtype).requires_grad_()
    y = torch.randint(3001, (999,), device="cuda")
    wide = [t.detach().double().requires_grad_() for t in (x, head)]
    exact = torch.autograd.grad(F.cross_entropy(F.linear(*wide), y) * 1000, wide)
    ours = torch.autograd.grad(
        fusestep.linear_cross_entropy(x, head, y, max_scratch_bytes=scratch) * 1000, (x, head)
    )
    stock = torch.autograd.grad(F.cross_entropy(F.linear(x, head).float(), y) * 1000, (x, head))
    for a, b, want in zip(ours, stock, exact, strict=True):
        assert (a - want).norm() <= 1.1 * (b - want).norm()


@pytest.mark.real_card("kernels of ours, whose memory this measures")
def test_few_rows_need_no_wide_copy_of_the_heads_gradient():
    x, head = (
        torch.randn(n, 1024, device="cuda").bfloat16().requires_grad_() for n in (1024, 65536)
    )
    y = torch.randint(65536, (1024,), device="cuda")
    step = Contender(
        lambda: torch.autograd.grad(fusestep.linear_cross_entropy(x, head, y), (x, head))
    )
    step.run()  # cuBLAS keeps a workspace.
    assert peak_bytes(step, "cuda") < 2.2 * head.nbytes  # The logits are as large as the head.


@pytest.mark.real_card("device-side assertion")
def test_a_bad_label_is_a_device_side_assertion():
    code = """
        import torch, fusestep
        fusestep.cross_entropy(torch.ones(2, 3, device="cuda"), torch.tensor([0, 3], device="cuda"))
        torch.cuda.synchronize()
    """
    assert "device-side assert" in run_python(code, check=False).stderr


def test_muon_does_not_wait_for_the_device():
    param = torch.zeros(300, 2100, device="cuda")
    param.grad = torch.randn_like(param)
    optimizer = fusestep.Muon([param], torch.ones((), device="cuda"), max_grad_norm=1.0)
    with no_waiting():
        optimizer.step()
    values = torch.linalg.svdvals(param)
    assert values.min() > 0.6 and values.max() < 1.3


def test_the_first_steps_that_a_new_card_takes():
    assert training.main() == 0


def test_labels_on_the_host_may_be_expanded():
    x, head = torch.randn(9, 16, device="cuda"), torch.randn(50, 16, device="cuda")
    y = torch.tensor(3).expand(9)
    want = F.cross_entropy(F.linear(x, head), y.cuda())
    torch.testing.assert_close(fusestep.linear_cross_entropy(x, head, y), want)


@pytest.mark.real_card("NCCL")
def test_fsdp_with_cpu_offload(tmp_path):
    run_python(f"from tests.distributed.offload import main; main('cuda', r'{tmp_path}')")
