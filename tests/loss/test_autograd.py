"""The loss as a citizen of autograd, autocast, the compiler and torch.func."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from fusestep import cross_entropy, linear_cross_entropy
from fusestep._kernels.contract import LossSpec
from fusestep.loss.autograd.schema import flatten
from fusestep.loss.rows.cross_entropy import CrossEntropy
from tests.helpers import loss_and_grad, torch_loss

OPTIONS = {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 6.0, "z_loss": 0.01}


def problem(rows=7, classes=11, dtype=torch.float32):
    x, y = torch.randn(rows, classes, dtype=dtype) * 3, torch.randint(classes, (rows,))
    y[::4] = -100
    return x.requires_grad_(), y


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.needs_compiler
def test_gradcheck_to_second_order(backend, reduction):
    x, y = problem(3, 4, torch.float64)
    weight = torch.rand(4, dtype=torch.float64)
    loss = functools.partial(cross_entropy, target=y, weight=weight, reduction=reduction, **OPTIONS)
    with torch.device("cpu"):  # gradcheck draws numbers from a CPU generator
        assert torch.autograd.gradcheck(loss, x, check_batched_grad=True, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(loss, x)


def test_backward_twice(backend):
    x, y = problem()
    loss = cross_entropy(x, y)
    loss.backward(torch.tensor(2.0), retain_graph=True)
    loss.backward(torch.tensor(3.0))
    torch.testing.assert_close(x.grad, 5 * loss_and_grad(F.cross_entropy, x, y)[1])


def lazy_zeros_like(tensor):
    return torch._efficientzerotensor(tensor.shape, device=tensor.device)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("kind", ["plain", "linear", "op"])
@pytest.mark.parametrize("lazy", [torch._neg_view, lazy_zeros_like])
def test_an_upstream_gradient_whose_values_are_not_in_memory(backend, lazy, kind, reduction):
    """torch only marks a tensor as negated, or as zero: the derivative of `sgn` is such a zero."""
    x, y = problem()
    if kind == "plain":
        loss = cross_entropy(x, y, reduction=reduction)
    elif kind == "linear":
        loss = linear_cross_entropy(x, torch.eye(11), y, reduction=reduction)
    else:
        options = flatten(CrossEntropy(LossSpec(1, reduction, -100)))
        loss = torch.ops.fusestep.cross_entropy([x, y], [1, 1, 0, 0, 0], None, *options)[0]
    upstream = lazy(torch.randn_like(loss))
    expected = torch.autograd.grad(F.cross_entropy(x, y, reduction=reduction), x, upstream.clone())
    torch.testing.assert_close(torch.autograd.grad(loss, x, upstream), expected)


def test_logits_saved_by_an_earlier_op_stay_intact(backend):
    x, y = problem()
    logits = x.tanh()
    cross_entropy(logits, y).backward()
    assert torch.equal(logits, x.tanh())
    torch.testing.assert_close(x.grad, loss_and_grad(lambda x: F.cross_entropy(x.tanh(), y), x)[1])


@pytest.mark.parametrize("shape", [(7, 11), (20, 11), (3, 5000)])
def test_inplace_backward_reuses_the_logits(backend, shape):
    x, y = problem(*shape)
    logits, seen = x * 1, []
    logits.register_hook(lambda grad: seen.append(grad.data_ptr()))
    loss = cross_entropy(logits, y, inplace_backward=True)
    loss.backward(retain_graph=True)
    assert seen == [logits.data_ptr()]
    torch.testing.assert_close(x.grad, loss_and_grad(F.cross_entropy, x, y)[1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inplace_backward_cannot_corrupt_an_earlier_op_in_silence(backend):
    x, y = problem()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        cross_entropy(x.tanh(), y, inplace_backward=True).backward()


def test_inplace_backward_spares_logits_that_overlap_themselves(backend):
    x, y = problem(1)[0], torch.arange(5)
    cross_entropy((x * 1).expand(5, -1), y, inplace_backward=True).backward()
    expected = loss_and_grad(lambda x: F.cross_entropy(x.expand(5, -1), y), x)[1]
    torch.testing.assert_close(x.grad, expected)


@pytest.mark.parametrize("changed", [0, 1])
def test_changing_an_input_before_backward_is_noticed(changed):
    x, y = problem()
    inputs = (x * 1, y)
    loss = cross_entropy(*inputs)
    inputs[changed].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_loss_may_be_changed_in_place():
    x, y = problem()
    loss = cross_entropy(x, y)
    loss /= 4
    loss.backward()
    torch.testing.assert_close(x.grad, loss_and_grad(F.cross_entropy, x, y)[1] / 4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    x, y = problem()
    with mode():
        loss = cross_entropy(x, y)
    assert not loss.requires_grad
    torch.testing.assert_close(loss, F.cross_entropy(x, y).detach())


@pytest.mark.parametrize("name", ["target", "weight", "sample_weight", "normalizer"])
def test_other_inputs_get_their_gradients(name):
    x = problem(dtype=torch.float64)[0]
    arguments = {"target": torch.rand_like(x), "weight": x.new(11).uniform_()}
    arguments |= {"sample_weight": x.new(7).uniform_()}
    if name == "normalizer":
        arguments[name] = x.new_tensor(3.0)
    wanted = (x, arguments[name].requires_grad_())
    ours, theirs = (
        torch.autograd.grad(f(x, **arguments, **OPTIONS), wanted)
        for f in (cross_entropy, torch_loss)
    )
    torch.testing.assert_close(ours, theirs)


def test_create_graph_keeps_confident_rows_accurate():
    x = torch.tensor([[20.0, 0.0]], requires_grad=True)
    (grad,) = torch.autograd.grad(cross_entropy(x, torch.tensor([0])), x, create_graph=True)
    torch.testing.assert_close(
        grad, torch.tensor([[-2.0611536e-9, 2.0611536e-9]]), atol=0, rtol=1e-5
    )


def test_create_graph_with_a_softcap_and_an_ignored_row_of_nan():
    x, y = problem()
    results = []
    for filler in (0, torch.nan):
        x.data[y == -100] = filler
        (grad,) = torch.autograd.grad(cross_entropy(x, y, **OPTIONS), x, create_graph=True)
        results.append((grad, *torch.autograd.grad(grad.square().sum(), x)))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_torch_func():
    x, y = problem()
    y = y.clamp(min=0)
    for transform in (
        lambda f: torch.func.vmap(torch.func.grad(f))(x, y),
        lambda f: torch.func.hessian(f)(x, y),
        lambda f: torch.func.jvp(lambda x: f(x, y), (x,), (x.cos(),)),
    ):
        torch.testing.assert_close(transform(cross_entropy), transform(F.cross_entropy))
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.func.vmap(cross_entropy)(x, y + 11)


def test_a_forward_mode_tangent_is_not_dropped():
    x, y = problem()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), x.detach().cos())
        ours, theirs = (
            forward_ad.unpack_dual(f(dual, y)) for f in (cross_entropy, F.cross_entropy)
        )
    torch.testing.assert_close(ours.tangent, theirs.tangent)


def test_autocast(backend):
    layer, x, y = torch.nn.Linear(8, 11), torch.randn(7, 8), problem()[1]
    results = []
    for function in (cross_entropy, lambda z, y: F.cross_entropy(z.float(), y)):
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = function(layer(x), y)
        results.append((loss, *torch.autograd.grad(loss, layer.weight)))
    torch.testing.assert_close(*results)


def test_activation_checkpointing():
    x, y = problem()
    torch.utils.checkpoint.checkpoint(cross_entropy, x, y, use_reentrant=False).backward()
    torch.testing.assert_close(x.grad, loss_and_grad(F.cross_entropy, x, y)[1])


def test_inductor_compiles_one_graph_with_ignored_rows():
    compiled = torch.compile(lambda x, y: cross_entropy(x, y), fullgraph=True)
    x, y = problem(256, 33)
    torch.testing.assert_close(
        loss_and_grad(compiled, x, y), loss_and_grad(cross_entropy, x, y), atol=0, rtol=0
    )
    with torch.no_grad():
        assert compiled(x, y) == cross_entropy(x, y)
    with pytest.raises(IndexError, match="label 33"):
        compiled(x, torch.full_like(y, 33))


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_option_compiles(dynamic):
    def step(x, y, weight, sample_weight, count):
        loss, stats = cross_entropy(
            x * 1,
            y,
            weight,
            sample_weight=sample_weight,
            normalizer=count,
            return_stats=True,
            inplace_backward=True,
            **OPTIONS,
        )
        return loss + stats.entropy.sum() + stats.logsumexp.sum() + stats.argmax.sum()

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for rows, classes in ((7, 11), (5, 13)):
        arguments = (*problem(rows, classes), torch.rand(classes), torch.rand(rows), rows - 1)
        torch.testing.assert_close(
            loss_and_grad(compiled, *arguments), loss_and_grad(step, *arguments)
        )


def test_a_learned_target_compiles():
    x, target = problem()[0], torch.rand(7, 11, requires_grad=True)
    compiled = torch.compile(cross_entropy, fullgraph=True, backend="aot_eager")
    ours, theirs = (torch.autograd.grad(f(x, target), target) for f in (compiled, F.cross_entropy))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dense", [False, True])
def test_opcheck(reduction, dense):
    x = torch.randn(3, 2, 5).transpose(1, 2).requires_grad_()
    target = torch.rand(3, 5, 2) if dense else torch.tensor([[0, 4], [-100, 1], [2, 2]])
    options = flatten(CrossEntropy(LossSpec(1, reduction, -100), stats=dense))
    rest, ops = ([1, 1, 1, 0, 0], None, *options), torch.ops.fusestep
    others = [target, torch.rand(5)]
    torch.library.opcheck(ops.cross_entropy, ([x, *others], *rest))
    detached = ([x.detach(), *others], *rest)
    loss, *results = ops.cross_entropy(*detached)
    arguments = (results[3 * dense :], [torch.randn_like(loss)], [True], *detached)
    torch.library.opcheck(ops.cross_entropy_backward, arguments)


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), torch._subclasses.FakeTensorMode])
def test_tensors_without_data_get_shapes_and_no_kernel(mode):
    with mode():
        x = torch.empty(4, 9, 2, dtype=torch.bfloat16, requires_grad=True)
        loss = cross_entropy(x, torch.empty(4, 2, dtype=torch.int64), reduction="none")
        loss.sum().backward()
    assert (loss.shape, loss.dtype, x.grad.shape) == ((4, 2), torch.float32, x.shape)


def test_nothing_of_the_logits_size_is_allocated_but_the_gradient():
    x = torch.randn(4, 33, 1000)[:, :-1].requires_grad_()
    with torch.profiler.profile(profile_memory=True) as profile:
        loss = cross_entropy(x, torch.randint(1000, (4, 32)), dim=-1, label_smoothing=0.1)
        torch.autograd.grad(loss, x)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert x.numel() * 4 <= allocated < x.numel() * 4 * 1.02
