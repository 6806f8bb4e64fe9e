"""Hooks may change what backward gets, and they switch off autograd's version checks."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from fusestep import cross_entropy, linear_cross_entropy
from tests.helpers import loss_and_grad


def offloaded(function, *arguments):
    with save_on_cpu():
        return function(*arguments)


def checkpointed(function, *arguments):
    return checkpoint(function, *arguments, use_reentrant=False)


@pytest.mark.parametrize("under_hooks", [offloaded, checkpointed])
@pytest.mark.parametrize("loss_inside", [True, False])
@pytest.mark.parametrize("producer", [torch.tanh, lambda x: x * x + 1], ids=["saves", "does not"])
def test_inplace_backward_spares_logits_that_hooks_may_hold(under_hooks, loss_inside, producer):
    x, y = torch.randn(2, 4, 11) * 2, torch.randint(11, (8,))

    def total(x, loss):
        def model(x):
            logits = producer(x)
            term = logits.logsumexp(-1).square().sum()
            return logits, term + loss(logits.view(8, 11), y) if loss_inside else term

        logits, term = under_hooks(model, x)
        return term if loss_inside else term + loss(logits.view(8, 11), y)

    found = loss_and_grad(total, x, lambda z, y: cross_entropy(z, y, inplace_backward=True))
    torch.testing.assert_close(found, loss_and_grad(total, x, F.cross_entropy))


def narrowing(least_elements, widen):
    def pack(t):
        return t.bfloat16() if t.dtype is torch.float32 and t.numel() >= least_elements else t

    return saved_tensors_hooks(pack, lambda t: t.float() if widen and t.itemsize == 2 else t)


@pytest.mark.parametrize("least_elements", [0, 1000])
@pytest.mark.parametrize("widen", [False, True])
def test_narrowed_logits_get_their_own_gradient(backend, least_elements, widen):
    """Forward's maximum would not be theirs, which a confident row would show."""
    x, y = torch.randn(64, 50), torch.randint(50, (64,))
    x[range(64), y] += 30
    with narrowing(least_elements, widen):
        loss = cross_entropy(x.requires_grad_(), y)
    expected = loss_and_grad(F.cross_entropy, x.bfloat16().double(), y)[1]
    torch.testing.assert_close(
        torch.autograd.grad(loss, x)[0].double(),
        expected,
        atol=1e-17,
        rtol=1e-5 if widen else 2**-8,
    )


@pytest.mark.parametrize("name", ["weight", "sample_weight"])
def test_narrowed_weights_are_refused(name):
    x, y = torch.randn(9, 9, requires_grad=True), torch.arange(9)
    with narrowing(0, widen=False):
        loss = cross_entropy(x, y, **{name: torch.rand(9)})
    with pytest.raises(RuntimeError, match=f"{name} has changed .* saved-tensor hook"):
        loss.backward()


def test_narrowing_in_a_compiled_graph():
    torch.compiler.reset()
    x, y = torch.randn(64, 50).bfloat16().float().requires_grad_(), torch.randint(50, (64,))
    with narrowing(0, widen=False):
        loss = torch.compile(lambda x: cross_entropy(x, y), backend="aot_eager")(x)
    expected = loss_and_grad(F.cross_entropy, x, y)[1]
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], expected, atol=0, rtol=2**-8)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("hooks", [checkpointed, offloaded, "narrowing"])
@pytest.mark.parametrize("width", [8, 12])
def test_the_linear_loss(hooks, reduction, width):
    operands = [torch.randn(n, width).bfloat16().float().requires_grad_() for n in (9, 33)]
    y = torch.randint(33, (9,))

    def ours(x, w):
        return linear_cross_entropy(x, w, y, reduction=reduction).sum()

    if hooks == "narrowing":
        with narrowing(0, widen=False):
            loss = ours(*operands)
    else:
        loss = hooks(ours, *operands)
    expected = F.cross_entropy(F.linear(*operands), y, reduction=reduction).sum()
    torch.testing.assert_close(*(torch.autograd.grad(v, operands) for v in (loss, expected)))
