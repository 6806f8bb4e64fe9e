"""What passes between the host and a GPU: uploads, waits, CUDA graphs and torch's GEMM settings."""

import copy

import pytest
import torch
import torch.nn.functional as F

import fusestep
from tests.helpers import no_waiting

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CLASSES = 43
LONG_SLEEP = 200_000_000  # Cycles: a tenth of a second.


def operands(rows=8, dtype=torch.float32):
    x = torch.randn(rows, 16, device="cuda", dtype=dtype, requires_grad=True)
    return x, torch.randn(CLASSES, 16, device="cuda", dtype=dtype, requires_grad=True)


def capture():
    return torch.cuda.graph(torch.cuda.CUDAGraph())


def top_k(x, head):
    return fusestep.linear_top_k(x.detach().flip(0), head, 3)


# Each argument that may lie on the host: a call that takes it, and two values for so many rows.
def labels(rows):
    first = torch.randint(CLASSES, (rows,))
    second = torch.randint(CLASSES, (rows,))
    first[::3] = second[1::2] = -100
    return first, second


def whole_labels(rows):
    return torch.randint(CLASSES, (2, rows)).unbind()


def masks(rows):
    return [label >= 0 for label in labels(rows)]


def class_lists(rows):
    return torch.rand(2, rows, CLASSES).argsort()[..., :4].contiguous().unbind()


def temperatures(rows):
    return (torch.rand(2, rows) + 0.5).unbind()


def counts(rows):
    return torch.tensor(3.0), torch.tensor(7.0)


def zeros(x):
    return torch.zeros(len(x), dtype=torch.int64, device="cuda")


HOST_ARGUMENTS = {
    "target": (labels, lambda x, w, y: fusestep.linear_cross_entropy(x, w, y)),
    "target, none ignored": (whole_labels, lambda x, w, y: fusestep.linear_cross_entropy(x, w, y)),
    "target, of scores": (labels, lambda x, w, y: fusestep.linear_log_probs(x, w, y).log_prob),
    "ids": (class_lists, lambda x, w, ids: fusestep.linear_log_probs(x, w, ids=ids).selected),
    "support": (class_lists, lambda x, w, s: fusestep.linear_log_probs(x, w, support=s).entropy),
    "temperature": (
        temperatures,
        lambda x, w, t: fusestep.linear_log_probs(x, w, zeros(x), temperature=t).log_prob,
    ),
    "normalizer": (
        counts,
        lambda x, w, n: fusestep.linear_cross_entropy(x, w, zeros(x), normalizer=n),
    ),
    "mask": (masks, lambda x, w, m: fusestep.linear_divergence(x, w, x.flip(0), w, mask=m)),
    "mask, of a top k": (
        masks,
        lambda x, w, m: fusestep.linear_divergence(x, w, top_k(x, w), mask=m),
    ),
}
each_host_argument = pytest.mark.parametrize("name", HOST_ARGUMENTS)


def with_gradients(loss, leaves):
    return loss.detach(), *torch.autograd.grad(loss.sum(), leaves)


@each_host_argument
def test_a_pinned_buffer_may_be_refilled_as_soon_as_the_call_returns(name):
    values, call = HOST_ARGUMENTS[name]
    leaves = operands()
    first, second = values(8)
    expected = with_gradients(call(*leaves, first.cuda()), leaves)
    buffer = first.pin_memory()
    torch.cuda._sleep(LONG_SLEEP)
    loss = call(*leaves, buffer)
    buffer.numpy()[...] = second.numpy()  # Autograd cannot see this write.
    torch.testing.assert_close(with_gradients(loss, leaves), expected)


@each_host_argument
def test_many_rows_on_the_host_are_sent_without_a_wait(name):
    values, call = HOST_ARGUMENTS[name]
    rows = 70_000 // values(1)[0].itemsize  # The driver takes 64 KiB without waiting.
    leaves = operands(rows)
    on_host, _ = values(rows)
    with no_waiting():
        found = with_gradients(call(*leaves, on_host), leaves)
    assert all(result.isfinite().all() for result in found)


@each_host_argument
def test_a_capture_refuses_an_argument_on_the_host(name):
    values, call = HOST_ARGUMENTS[name]
    leaves = operands()
    pinned = values(8)[0].pin_memory()
    call(*leaves, pinned)
    with pytest.raises(RuntimeError, match=f"{name.split(',')[0]} is a tensor on cpu"), capture():
        call(*leaves, pinned)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["logit_scale", "softcap", "z_loss", "label_smoothing"])
def test_a_capture_refuses_an_option_that_the_host_reads(name, device):
    x = torch.randn(8, CLASSES, device="cuda")
    y = zeros(x)
    option = torch.tensor(0.5, device=device)
    found = fusestep.cross_entropy(x, y, **{name: option})
    assert found == fusestep.cross_entropy(x, y, **{name: 0.5})
    with pytest.raises(RuntimeError, match=f"{name} is a tensor on {device}"), capture():
        fusestep.cross_entropy(x, y, **{name: option})


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1)])
def test_a_captured_score_follows_one_temperature_on_the_device(shape):
    x, head = (leaf.detach() for leaf in operands())
    y = zeros(x)
    temperature = torch.ones(shape, device="cuda")
    with no_waiting():
        fusestep.linear_log_probs(x, head, y, temperature=temperature)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = fusestep.linear_log_probs(x, head, y, temperature=temperature).log_prob
    temperature.fill_(0.5)
    graph.replay()
    torch.testing.assert_close(found, (x @ head.T / 0.5).log_softmax(-1)[:, 0])


@pytest.mark.cuda_graphs
def test_reduce_overhead_follows_an_option_that_changes():
    x = torch.randn(1, CLASSES, device="cuda") * 3
    y = zeros(x)

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def score(x, y, temperature):
        return fusestep.log_probs(x, y, temperature=temperature).log_prob

    for temperature in (1.0, 0.9, 0.7, 0.5, 0.3):
        expected = (x / temperature).log_softmax(-1)[:, 0]
        torch.testing.assert_close(score(x, y, temperature), expected)


@pytest.mark.cuda_graphs
def test_reduce_overhead_follows_labels_on_the_host():
    x, head = (leaf.detach() for leaf in operands())
    compiled = torch.compile(
        lambda x, head, y: fusestep.linear_cross_entropy(x, head, y),
        mode="reduce-overhead",
        fullgraph=True,
    )
    for y in (*labels(8), *labels(8)):
        expected = F.cross_entropy(x @ head.T, y.cuda())
        torch.testing.assert_close(compiled(x, head, y.pin_memory()), expected)


def stepping(kind, device="cuda", **options):
    param = torch.randn(8, 16, device=device)
    param.grad = torch.randn_like(param)
    return kind([param], **options), param


@pytest.mark.parametrize("kind", [fusestep.AdamW, fusestep.Muon])
def test_a_capture_refuses_a_step_that_would_make_state(kind):
    optimizer, param = stepping(kind)
    before = param.clone()
    with pytest.raises(RuntimeError, match="take one step before the capture"), capture():
        optimizer.step()
    assert not optimizer.state and torch.equal(param, before)

    optimizer.step()
    optimizer.param_groups[0]["state_dtype"] = torch.bfloat16
    with pytest.raises(RuntimeError, match="take one step before the capture"), capture():
        optimizer.step()


@pytest.mark.parametrize(
    ("kind", "name", "device"),
    [
        (fusestep.AdamW, "lr", "cpu"),
        (fusestep.AdamW, "betas", "cuda"),
        (fusestep.AdamW, "betas", "cpu"),
        (fusestep.AdamW, "weight_decay", "cuda"),
        (fusestep.AdamW, "max_grad_norm", "cuda"),
        (fusestep.Muon, "momentum", "cuda"),
    ],
)
def test_a_capture_refuses_a_steps_option_that_the_host_reads(kind, name, device):
    value = torch.tensor(0.5, device=device)
    optimizer, param = stepping(kind, **{name: (value, 0.99) if name == "betas" else value})
    optimizer.step()
    with pytest.raises(RuntimeError, match=rf"{name}\S* is a tensor on {device}"), capture():
        optimizer.step()
    assert optimizer.state[param]["step"] == 1


def test_a_capture_refuses_a_step_that_the_host_takes_part_in():
    optimizer, _ = stepping(fusestep.AdamW, "cpu")
    optimizer.step()
    with pytest.raises(RuntimeError, match="would not replay its update"), capture():
        optimizer.step()
    tensors = torch.ones(4, 5, device="cuda").unbind()
    with pytest.raises(RuntimeError, match="counts its steps on the host"), capture():
        fusestep.ort.adam_optimizer(0.5, 1, *tensors)


@pytest.fixture
def float16_accumulation():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    yield
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.parametrize("gemm_dtype", [None, torch.float16], ids=str)
def test_gemms_that_sum_in_float16_are_not_used(float16_accumulation, gemm_dtype):
    leaves = operands(99, torch.float16)
    y = torch.randint(CLASSES, (99,), device="cuda")
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    exact = with_gradients(F.cross_entropy(F.linear(*wide), y), wide)
    loss = fusestep.linear_cross_entropy(*leaves, y, gemm_dtype=gemm_dtype)
    for found, expected in zip(with_gradients(loss, leaves), exact, strict=True):
        assert (found - expected).norm() < 2e-3 * expected.norm()


def test_muon_does_not_sum_in_float16_either(float16_accumulation):
    grad = torch.randn(96, 700)

    def update(device):
        weight = torch.zeros_like(grad, device=device, requires_grad=True)
        weight.grad = grad.to(device)
        fusestep.Muon([weight], lr=1.0).step()
        return weight.detach().cpu()

    assert (update("cuda") - update("cpu")).norm() < 1e-4 * update("cpu").norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_16_bit_linear_loss_compiles_whole(dtype):
    x, head = operands(dtype=dtype)
    compiled = torch.compile(fusestep.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    expected = fusestep.linear_cross_entropy(x, head, zeros(x))
    torch.testing.assert_close(compiled(x, head, zeros(x)), expected)


def test_an_option_on_the_device_is_checked():
    with pytest.raises(ValueError, match="max_grad_norm is tensor"):
        stepping(fusestep.AdamW, max_grad_norm=torch.tensor(-1.0, device="cuda"))


def test_replays_go_on_after_an_eager_step_and_a_load():
    def run(is_captured):
        torch.manual_seed(0)
        rate = torch.tensor(0.1, device="cuda")
        optimizer, param = stepping(fusestep.AdamW, lr=rate, max_grad_norm=1.0)
        optimizer.step()
        saved = copy.deepcopy(optimizer.state_dict())
        graph = torch.cuda.CUDAGraph()
        with optimizer.reporting() as report:
            if is_captured:
                with torch.cuda.graph(graph):
                    optimizer.step()
            rate.mul_(3)
            optimizer.step()
            optimizer.load_state_dict(saved)
            param.grad.mul_(10)
            (graph.replay if is_captured else optimizer.step)()
        return param, optimizer.grad_norm, report.grad_norm, optimizer.state[param]

    torch.testing.assert_close(run(True), run(False), atol=0, rtol=0)
