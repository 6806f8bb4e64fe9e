"""Both losses through torch.export and torch.compile, and on tensor subclasses."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing._internal.two_tensor import TwoTensor

import fusestep
from fusestep import cross_entropy, linear_cross_entropy
from tests.helpers import loss_and_grad

LOSSES = {
    "linear": linear_cross_entropy,
    "plain": lambda x, w, y, **options: cross_entropy(F.linear(x, w), y, **options),
}


def stock(x, w, y, **options):
    return F.cross_entropy(F.linear(x, w), y, **options)


def problem(rows=7, classes=11):
    y = torch.randint(classes, (rows,))
    y[::3] = -100
    return torch.randn(rows, 5), torch.randn(classes, 5), y


class Model(torch.nn.Module):
    def __init__(self, loss, weight, reduction):
        super().__init__()
        self.loss, self.weight, self.reduction = loss, torch.nn.Parameter(weight), reduction

    def forward(self, x, y):
        loss = self.loss(x, self.weight, y, reduction=self.reduction, label_smoothing=0.1)
        return 3 * loss.sum() + self.weight.square().mean() + x.sum()


def results(model, x, y):
    leaves = [x.clone().requires_grad_(), *model.parameters()]
    loss = model(leaves[0], y)
    return loss, torch.autograd.grad(loss, leaves)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(
    ("reduction", "strict", "example_learns"),
    [("mean", False, False), ("mean", True, True), ("none", False, True), ("none", True, False)],
)
def test_an_exported_program_trains_on_any_batch(name, reduction, strict, example_learns):
    (x, w, y), batch = problem(), {0: torch.export.Dim("batch")}
    program = torch.export.export(
        Model(LOSSES[name], w, reduction),
        (x.requires_grad_(example_learns), y),
        dynamic_shapes=(batch, batch),
        strict=strict,
    )
    assert "torch.ops.fusestep." in program.graph_module.code
    torch.export.save(program, file := io.BytesIO())
    for module in (program.module(), torch.export.load(file).module()):
        for rows in (2, 20_000):
            x, _, y = problem(rows)
            expected = results(Model(stock, w.double(), reduction), x.double(), y)
            torch.testing.assert_close(
                results(module, x, y), expected, check_dtype=False, atol=1e-5, rtol=1e-4
            )


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivatives_through_the_eager_compiler(name, reduction):
    def second(function):
        x, w, y = (t.clone() for t in arguments)
        loss = function(x.requires_grad_(), w.requires_grad_(), y, reduction=reduction)
        grads = torch.autograd.grad(loss.square().sum(), (x, w), create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), (x, w))

    torch.compiler.reset()
    x, w, y = problem()
    arguments = x.double(), w.double(), y
    compiled = torch.compile(LOSSES[name], backend="eager", fullgraph=True)
    torch.testing.assert_close(second(compiled), second(stock))


@pytest.mark.parametrize("name", LOSSES)
def test_smoothing_compiles_once_for_all_sizes(name):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x, w, y: LOSSES[name](x, w, y, label_smoothing=0.1),
        backend="aot_eager",
        dynamic=True,
        fullgraph=True,
    )
    loss_and_grad(compiled, *problem())
    for rows, classes in ((9, 13), (4, 200)):
        arguments = problem(rows, classes)
        expected = loss_and_grad(stock, *arguments, label_smoothing=0.1)
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(loss_and_grad(compiled, *arguments), expected)


@pytest.mark.parametrize("name", LOSSES)
def test_a_wrapper_subclass_takes_torch_operations(name, kernel_calls):
    (x, w, y), other = problem(), torch.randn(7, 5)
    loss, grad = loss_and_grad(LOSSES[name], TwoTensor(x, other), w, y)
    assert not kernel_calls
    torch.testing.assert_close((loss.a, grad.a), loss_and_grad(stock, x, w, y))
    torch.testing.assert_close((loss.b, grad.b), loss_and_grad(stock, other, w, y))


@pytest.mark.filterwarnings("ignore")
def test_a_trace_given_other_shapes_raises_and_reads_nothing():
    x, y = torch.randn(6, 6), torch.arange(6)
    traced = torch.fx.experimental.proxy_tensor.make_fx(lambda x, y: cross_entropy(x, y))(x, y)
    for arguments in ((x, y[:3]), (x, y.int()), (x.int(), y)):
        with pytest.raises(RuntimeError, match="changed its shape, dtype or device"):
            traced(*arguments)


def every_float(x, w, y, value):
    logits, head = F.linear(x, w), fusestep.Head(w, logit_scale=value, softcap=9 * value)
    options = {"logit_scale": value, "softcap": 9 * value, "z_loss": value / 9, "normalizer": value}
    return (
        cross_entropy(logits, y, label_smoothing=value, **options)
        + linear_cross_entropy(x, w, y, **options)
        + fusestep.linear_log_probs(x, head, y, temperature=value).entropy.sum()
        + fusestep.divergence(logits, logits.flip(0), beta=value, temperature=value)
        + fusestep.linear_divergence(x, head, x.flip(0), w, temperature=value, normalizer=value)
    )


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_floats_that_change_at_each_call_compile_twice(compiler):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(every_float, backend=counter, fullgraph=True)
    for value in (0.3, 0.4, 0.55, 0.7, 0.9):
        arguments = (*problem(), value)
        torch.testing.assert_close(*(loss_and_grad(f, *arguments) for f in (compiled, every_float)))
    assert counter.frame_count == 2
    if compiler == "eager":
        x, *others = arguments
        grads = [
            torch.autograd.grad(f(x.requires_grad_(), *others), x, create_graph=True)
            for f in (compiled, every_float)
        ]
        torch.testing.assert_close(*grads)
