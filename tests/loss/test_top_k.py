"""A teacher's top k, and the divergence from it, against torch in float64 and against TRL."""

import math

import pytest
import torch
import torch.nn.functional as F

import fusestep
from fusestep import Head, TopK, divergence, linear_divergence, linear_top_k
from fusestep._kernels.reference import slices
from fusestep.loss.linear import gemms
from tests.helpers import assert_ulps, torch_peak_bytes, working
from tests.loss.post_training import assert_close_to_float64, torch_divergence, with_gradients


def teacher_for(*shape, k=7):
    """Its rows have different numbers of ids, with rubbish at the padding."""
    values, ids = (torch.randn(shape) * 3).log_softmax(-1).topk(k)
    padding = torch.rand(ids.shape) < 0.3
    padding[..., 3] = False
    return TopK(ids.masked_fill(padding, -1).int(), values.masked_fill(padding, math.nan).half())


def hidden_by_rounding(log_probs, dtype):
    """The least tail, as the manual states it."""
    entropy = (log_probs.exp() * log_probs).nan_to_num().abs().sum().item()
    narrow = (torch.bfloat16, torch.float16) if dtype.itemsize > 2 else ()
    stored = next((each for each in narrow if log_probs.to(each).eq(log_probs).all()), dtype)
    return torch.finfo(working(dtype)).eps + torch.finfo(stored).eps / 2 * entropy


def exact(logits, teacher, beta=0.0, tail=True, temperature=1.0):
    """A row at a time, on just the classes that it lists."""
    losses, k = [], teacher.ids.shape[-1]
    rows = (
        logits.flatten(0, -2) / temperature,
        teacher.ids.view(-1, k),
        teacher.log_probs.view(-1, k),
    )
    for z, ids, t in zip(*rows, strict=True):
        ids, t = ids[ids >= 0].long(), t[ids >= 0].double()
        s = z[ids]
        if tail:
            s = torch.cat([s, z.index_fill(0, ids, -math.inf).logsumexp(0, True)])
            least = hidden_by_rounding(t, teacher.log_probs.dtype)
            t = torch.cat([t, (1 - t.exp().sum(0, True)).clamp(min=least).log()])
        losses.append(torch_divergence(s, t, beta=beta, reduction="none"))
    return torch.stack(losses).view(logits.shape[:-1])


@pytest.mark.parametrize(
    ("dtype", "beta", "tail"),
    [
        (torch.float32, 0, True),
        (torch.bfloat16, 0.3, True),
        (torch.float64, 1, True),
        (torch.float32, 0.5, False),
    ],
    ids=str,
)
def test_on_logits(dtype, beta, tail, backend, kernel_calls, monkeypatch):
    monkeypatch.setattr(slices, "LEAST_SLICE", 700)
    sharpness = 1 if dtype is torch.float64 else 4  # or the oracle's own errors would show
    x, teacher = (torch.randn(2, 4, 301) * sharpness).to(dtype)[:, 1:], teacher_for(2, 3, 301)
    options, before = {"beta": beta, "tail": tail, "temperature": 0.5}, x.clone()
    assert_close_to_float64(
        lambda x: divergence(x, teacher, reduction="none", **options),
        lambda x: exact(x, teacher, **options),
        [x],
        64,
    )
    assert torch.equal(x, before)
    assert (backend, "loss_backward" if tail else "divergence_backward") in kernel_calls


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("tail", [True, False])
def test_on_a_head_with_every_option(reduction, tail):
    leaves = [torch.randn(shape).double() for shape in [(3, 7, 5), (203, 5), (203,)]]
    teacher, mask = teacher_for(3, 7, 203), torch.rand(3, 7) < 0.7
    spoilt = TopK(teacher.ids.masked_fill(~mask[..., None], 999), teacher.log_probs)
    options = {"beta": 0.5, "tail": tail, "temperature": 2.0}

    def logits(*leaves):
        return 3 * torch.tanh(-0.7 * F.linear(*leaves) / 3)

    def ours(x, weight, bias):
        x, head = x.masked_fill(~mask[..., None], math.nan), Head(weight, bias, -0.7, 3.0)
        more = {"mask": mask, "reduction": reduction, "max_scratch_bytes": 40_000}
        loss, entropy = linear_divergence(x, head, spoilt, return_entropy=True, **options, **more)
        whole = torch.distributions.Categorical(logits=logits(*leaves) / 2).entropy()
        torch.testing.assert_close(entropy, whole * mask)
        return loss

    def expected(*leaves):
        losses = exact(logits(*leaves), teacher, **options) * mask
        return losses if reduction == "none" else losses.sum() / mask.sum()

    torch.testing.assert_close(
        *(with_gradients(f, leaves) for f in (ours, expected)), atol=1e-12, rtol=1e-10
    )


@pytest.mark.parametrize("beta", [0, 0.5])
@pytest.mark.parametrize("teacher_tail", [0.1, 0, -1e-7])
def test_a_students_tail_of_1e_11_and_a_teachers_of_0(beta, teacher_tail, backend):
    x = torch.tensor([[-30.0] * 100 + [0.0, -1.0]])
    teacher = TopK(
        torch.tensor([[101, 100]]),
        torch.tensor([[0.25, 0.75 - teacher_tail]], dtype=torch.float64).log(),
    )
    found = with_gradients(lambda x: divergence(x, teacher, beta=beta), [x])
    expected = with_gradients(lambda x: exact(x, teacher, beta).mean(), [x.double()])
    for got, want in zip(found, expected, strict=True):
        assert_ulps(got, want, 32)


@pytest.mark.parametrize("differentiable_twice", [False, True])
def test_rows_with_no_ids_or_no_tail(differentiable_twice, backend):
    x = torch.randn(3, 4).index_put_(
        (torch.tensor(2), torch.tensor([0, 3])), torch.tensor(-math.inf)
    )
    whole = torch.tensor(
        [[0.1, 0.2, 0.3, 0.4 - 1e-7]] * 2 + [[0, 0.5, 0.5, 0]], dtype=torch.float64
    ).log()
    ids = torch.tensor([[-1] * 4, [0, 1, 2, 3], [-1, 1, 2, -1]])
    loss = divergence(x.requires_grad_(), TopK(ids, whole), reduction="sum")
    expected = divergence(x[1:], whole[1:].float(), reduction="sum")
    grad = torch.autograd.grad(loss, x, create_graph=differentiable_twice)
    torch.testing.assert_close((loss, grad), (expected, torch.autograd.grad(expected, x)))


def test_a_student_that_is_its_teacher_is_never_below_0():
    x, weight = torch.randn(200, 8), torch.randn(500, 8)
    losses = linear_divergence(x, weight, linear_top_k(x, weight, 9), reduction="none")
    assert losses.min() >= 0 and losses.max() < 1e-9


@pytest.mark.parametrize("tail", [True, False])
def test_second_derivatives_torch_func_and_compile(tail):
    x, weight = (torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in (2, 11))
    teacher = teacher_for(2, 11, k=4)

    def loss(x, weight):
        return linear_divergence(x, weight, teacher, beta=0.5, tail=tail)

    def from_a_live_teacher(x, weight):
        return divergence(x @ weight.T, linear_top_k(x + 1, weight, 3), tail=tail)

    assert torch.autograd.gradgradcheck(loss, (x, weight))
    for function in (loss, from_a_live_teacher):
        expected = torch.autograd.grad(function(x, weight), x)[0]
        torch.testing.assert_close(torch.func.grad(function)(x, weight), expected)
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(torch.autograd.grad(compiled(x, weight), x)[0], expected)


@pytest.mark.parametrize(("classes", "k", "scale"), [(3001, 5, 0.5), (3001, 5, -0.5), (9, 9, 1.0)])
def test_linear_top_k(classes, k, scale, backend):
    x, weight, bias = torch.randn(2, 3, 8), torch.randn(classes, 8), torch.randn(classes)
    bias[-1], mask = 20 * scale, torch.tensor([[1, 0, 1]] * 2).bool()
    found = linear_top_k(
        x, Head(weight.requires_grad_(), bias, scale, 30.0), k, temperature=2, mask=mask
    )
    z = 30 * torch.tanh(scale * F.linear(x.double(), weight.double(), bias.double()) / 30)
    values, ids = (z / 2).log_softmax(-1).topk(k)
    assert torch.equal(found.ids, ids.masked_fill(~mask[..., None], -1))
    assert_ulps(found.log_probs, values.masked_fill(~mask[..., None], -math.inf), 16, scale=1)
    assert not found.log_probs.requires_grad


def test_three_gemms_within_the_budget(monkeypatch, no_kept_buffers):
    x, weight = torch.randn(600, 8, requires_grad=True), torch.randn(8000, 8, requires_grad=True)
    work, multiply, budget = [], gemms.multiply, {"max_scratch_bytes": 4 << 20}

    def counted(out, a, b, add):
        work.append(out.numel() * len(b))
        multiply(out, a, b, add=add)

    monkeypatch.setattr(gemms, "multiply", counted)
    peak = torch_peak_bytes(
        lambda: linear_divergence(
            x, weight, linear_top_k(x, weight, 8, **budget), **budget
        ).backward()
    )
    assert sum(work) == (1 + 3) * 600 * 8000 * 8
    assert peak <= (4 << 20) + weight.nbytes + x.nbytes


@pytest.mark.parametrize("tail", [True, False])
@pytest.mark.parametrize("beta", [0.0, 0.4, 1.0])
def test_against_trls_sdpo_and_server_distillation(beta, tail):
    sdpo = pytest.importorskip("trl.experimental.sdpo.loss_utils")
    server = pytest.importorskip("trl.experimental.server_distillation.server_distillation_trainer")
    x, whole = torch.randn(2, 2, 5, 60, dtype=torch.float64)
    ids = x.topk(6).indices
    teacher = TopK(ids, whole.log_softmax(-1).gather(-1, ids))
    options = {"distillation_topk": 6, "distillation_alpha": beta, "distillation_add_tail": tail}

    def of_the_server_trainer(x):
        sides, valid = (x.log_softmax(-1).gather(-1, ids), teacher.log_probs), ids >= 0
        if tail:
            (s, mask), (t, _) = (server._add_tail_bucket(side, valid) for side in sides)
        else:
            s, t, mask = *(side.log_softmax(-1) for side in sides), valid
        return server._jsd_divergence(s, t, beta, mask).sum(-1)

    found = with_gradients(
        lambda x: divergence(x, teacher, beta=beta, tail=tail, reduction="none"), [x]
    )
    for theirs in (
        lambda x: sdpo.compute_topk_self_distillation_loss(x, whole, **options),
        of_the_server_trainer,
    ):
        torch.testing.assert_close(found, with_gradients(theirs, [x]))


IDS, HALVES = torch.tensor([[0, 2]]), torch.tensor([[-0.7, -0.7]])


@pytest.mark.parametrize(
    ("teacher", "kind", "message"),
    [
        (
            TopK(IDS + 2, HALVES),
            IndexError,
            r"holds 4 at position \[0, 1\], which is out of bounds",
        ),
        (TopK(IDS - 2, HALVES), IndexError, "holds -2"),
        (TopK(IDS * 0, HALVES - IDS), ValueError, r"position \[0, 1\], which differs from an"),
        (TopK(IDS, -HALVES), ValueError, "expected log-probabilities, and not logits"),
        (TopK(IDS, HALVES * math.nan), ValueError, "holds nan"),
        (TopK(IDS, HALVES[:, :1]), ValueError, "expected that of its ids"),
        (TopK(HALVES, IDS), TypeError, "expected integer classes"),
        (TopK(IDS[0], HALVES[0]), ValueError, "one more axis"),
    ],
)
def test_a_bad_top_k(teacher, kind, message):
    with pytest.raises(kind, match=message):
        divergence(torch.ones(1, 4), teacher)
    with pytest.raises(kind, match=message):
        linear_divergence(torch.ones(1, 3), torch.ones(4, 3), teacher)


def test_other_bad_arguments():
    x, weight = torch.ones(1, 3), torch.ones(4, 3)
    for k in (0, 5, 2.0):
        with pytest.raises(ValueError, match=f"k is {k}: expected a whole number from 1 to 4"):
            linear_top_k(x, weight, k)
    with pytest.raises(ValueError, match="temperature is 0"):
        linear_top_k(x, weight, 2, temperature=0)
    for teacher in ([x], [TopK(IDS, HALVES), weight]):
        with pytest.raises(TypeError, match="or as a TopK alone"):
            linear_divergence(x, weight, *teacher)
    with pytest.raises(ValueError, match="tail is False"):
        fusestep.divergence(x, x, tail=False)
