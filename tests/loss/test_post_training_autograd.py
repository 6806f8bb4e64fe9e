"""Token scores and divergences as citizens of autograd, on logits and on heads."""

from functools import partial

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import fusestep
from fusestep.bench.timing import Contender, peak_bytes
from tests.loss.post_training import torch_divergence, torch_scores, with_gradients

FORMS = ["scores", "linear scores", "divergence", "linear divergence"]


class Objective(torch.nn.Module):
    """One number from a hidden state and a head. Without `fused`, by the definition."""

    def __init__(self, form, fused=True):
        super().__init__()
        self.form, self.fused = form, fused

    def widened(self, logits):
        """The definition must not compute in autocast's dtype."""
        return logits if self.fused else logits.to(torch.promote_types(logits.dtype, torch.float32))

    def forward(self, x, head, target, ids, teacher, teacher_head):
        linear = self.fused and self.form.startswith("linear")
        if "scores" in self.form:
            function = fusestep.log_probs if self.fused else torch_scores
            operands = (x, head) if linear else (self.widened(x @ head.T),)
            function = fusestep.linear_log_probs if linear else function
            scores = function(*operands, target, ids=ids, temperature=0.7)
            return sum(score.sin().sum() for score in scores[:4])
        function = fusestep.divergence if self.fused else torch_divergence
        operands = (self.widened(x @ head.T), teacher @ teacher_head.T)
        if linear:
            function, operands = fusestep.linear_divergence, (x, head, teacher, teacher_head)
        return function(*operands, beta=0.3, temperature=0.7, mask=target >= 0).sin()


def problem(rows=6, dtype=torch.float32):
    target, ids = torch.randint(131, (rows,)), torch.randint(-1, 131, (rows, 3))
    target[1] = -100
    x, head, *teacher = (torch.randn(n, 4, dtype=dtype) for n in (rows, 131, rows, 131))
    return [x, head], (target, ids, *teacher)


def assert_matches(function, form, rows=6):
    leaves, others = problem(rows)
    found = with_gradients(lambda *leaves: function(*leaves, *others), leaves)
    expected = with_gradients(lambda *leaves: Objective(form, False)(*leaves, *others), leaves)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def assert_kernels_ran(kernel_calls):
    assert {backend for backend, _ in kernel_calls} == {"cpu"}
    assert {name.split("_")[1] for _, name in kernel_calls} == {"forward", "backward"}


@pytest.mark.parametrize("form", FORMS)
def test_compiles_as_one_graph_with_dynamic_shapes(form, kernel_calls):
    torch.compiler.reset()
    compiled = torch.compile(Objective(form), backend="aot_eager", fullgraph=True, dynamic=True)
    assert_matches(compiled, form)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches(compiled, form, rows=7)
    assert_kernels_ran(kernel_calls)


@pytest.mark.parametrize("form", FORMS)
def test_exports(form, kernel_calls):
    leaves, others = problem()
    assert_matches(torch.export.export(Objective(form), (*leaves, *others)).module(), form)
    assert_kernels_ran(kernel_calls)


@pytest.mark.parametrize("form", FORMS)
def test_the_ops_keep_their_promises(form):
    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "fusestep":
                calls.append((op, args))
            return op(*args, **(kwargs or {}))

    ((x, head), (target, ids, teacher, teacher_head)), calls = problem(), []
    x, target, ids, teacher = (
        t.unflatten(0, (2, 3)).transpose(0, 1) for t in (x, target, ids, teacher)
    )
    with Recorder():
        Objective(form)(x.requires_grad_(), head, target, ids, teacher, teacher_head).backward()
    assert calls
    for op, args in calls:
        args = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("form", FORMS)
def test_hooks_and_checkpointing(form, kernel_calls):
    def offloaded(*arguments):
        with torch.autograd.graph.save_on_cpu():
            return Objective(form)(*arguments)

    assert_matches(offloaded, form)
    assert_matches(partial(checkpoint, Objective(form), use_reentrant=False), form)
    assert_kernels_ran(kernel_calls)


@pytest.mark.parametrize("form", FORMS)
def test_autocast_is_as_accurate_as_the_definition_under_it(form, kernel_calls):
    leaves, others = problem(200)

    def results(objective, dtype):
        def run(*leaves):
            wide = [t.to(dtype) if t.is_floating_point() else t for t in others]
            with torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.float32):
                return objective(*leaves, *wide)

        return with_gradients(run, [leaf.to(dtype) for leaf in leaves])

    exact = results(Objective(form, False), torch.float64)
    ours, unfused = (results(Objective(form, fused), torch.float32) for fused in (True, False))
    assert ours[0].dtype is torch.float32
    assert ours[0].item() == pytest.approx(exact[0].item(), rel=0.005)
    for found, theirs, expected in zip(ours[1:], unfused[1:], exact[1:], strict=True):
        assert (found - expected).norm() <= 1.5 * (theirs - expected).norm() < 0.1 * expected.norm()
    assert_kernels_ran(kernel_calls)


@pytest.mark.parametrize("form", FORMS)
def test_backward_twice_leaves_the_inputs_intact(form):
    leaves, others = problem()
    copies = [t.clone() for t in (*leaves, *others)]
    loss = Objective(form)(*(leaf.requires_grad_() for leaf in leaves), *others)
    first = torch.autograd.grad(loss * 2, leaves, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss * 3, leaves), [1.5 * g for g in first])
    assert all(map(torch.equal, copies, (*leaves, *others)))


@pytest.mark.parametrize("form", FORMS)
def test_second_derivatives_forward_mode_and_vmap(form):
    (x, head), others = problem(3, torch.float64)
    results = []
    for objective in (Objective(form), Objective(form, False)):

        def loss(x, objective=objective):
            return objective(x, head, *others)

        batched = torch.func.vmap(torch.func.grad(loss))(torch.stack([x, x / 2]))
        tangent = torch.func.jvp(loss, (x,), (x.flip(0),))[1]
        results.append((torch.autograd.functional.hessian(loss, x), tangent, batched))
    torch.testing.assert_close(*results, atol=1e-10, rtol=1e-10)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_the_hessian_at_agreement_is_the_fisher_information(beta):
    x = torch.randn(5, dtype=torch.float64)
    hessian = torch.autograd.functional.hessian(lambda s: fusestep.divergence(s, x, beta=beta), x)
    p = x.softmax(0)
    torch.testing.assert_close(hessian, (beta * (1 - beta) or 1) * (p.diag() - p.outer(p)))


def test_a_wrapper_subclass_takes_torch_operations():
    x, teacher, target = *torch.randn(2, 3, 131), torch.tensor([1, -100, 5])
    for function in (
        lambda x: fusestep.log_probs(x, target, ids=target[:, None]).selected,
        lambda x: fusestep.divergence(x, teacher, beta=0.3),
    ):
        torch.testing.assert_close(function(TwoTensor(x, x.clone())).b, function(x))


def test_outputs_may_be_changed_in_place():
    (x, head), (target, _, *teacher) = problem()
    x, target = x.view(2, 3, 4).requires_grad_(), target.view(2, 3)
    for output in (
        fusestep.linear_log_probs(x, head, target).log_prob,
        fusestep.linear_cross_entropy(x, head, target, reduction="none"),
        fusestep.linear_divergence(x, head, teacher[0].view_as(x), teacher[1], reduction="none"),
    ):
        output[0] = 0
        (grad,) = torch.autograd.grad(output.sum(), x)
        assert grad[1].all() and not grad[0].any()


@pytest.mark.parametrize("form", ["divergence", "linear divergence"])
def test_a_teacher_that_ran_in_inference_mode(form):
    def objective(x, head, target, ids, *teacher):
        with torch.inference_mode():
            teacher = [t.clone() for t in teacher]
            logits = teacher[0] @ teacher[1].T
        if form == "divergence":
            return fusestep.divergence(
                x @ head.T, logits, beta=0.3, temperature=0.7, mask=target >= 0
            ).sin()
        return Objective(form)(x, head, target, ids, *teacher)

    assert_matches(objective, form)


@pytest.mark.parametrize("create_graph", [False, True])
def test_no_classes(create_graph):
    x, target = torch.zeros(3, 0, requires_grad=True), torch.full((3,), -100)
    scores = fusestep.log_probs(x, target, ids=torch.full((3, 2), -1))
    total = sum(score.sum() for score in scores[:4]) + fusestep.divergence(x, x)
    assert total == 0
    assert torch.autograd.grad(total, x, create_graph=create_graph)[0].shape == x.shape


def test_the_thread_count_changes_no_bit():
    x, teacher = torch.randn(2, 64, 5003) * 3
    target, ids = torch.randint(5003, (64,)), torch.randint(9, (64, 40))
    threads, results = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        try:
            scores = with_gradients(
                lambda x: fusestep.log_probs(x, target, ids=ids, temperature=0.7), [x]
            )
            results.append(scores + with_gradients(lambda x: fusestep.divergence(x, teacher), [x]))
        finally:
            torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("form", ["linear scores", "linear divergence"])
def test_the_logits_never_exist_whole(form, no_kept_buffers):
    x, head = torch.randn(512, 4, requires_grad=True), torch.randn(4001, 4, requires_grad=True)
    target, budget = torch.randint(4001, (512,)), 1 << 20

    def run():
        if form == "linear scores":
            loss = fusestep.linear_log_probs(
                x, head, target, max_scratch_bytes=budget
            ).entropy.sum()
        else:
            loss = fusestep.linear_divergence(x, head, x.flip(0), head, max_scratch_bytes=budget)
        return torch.autograd.grad(loss, (x, head))

    assert budget / 2 < peak_bytes(Contender(run), "cpu") < budget + 2 * (x.nbytes + head.nbytes)


@pytest.mark.parametrize("rows", [2, 9])
def test_a_mean_does_not_need_the_teachers_head_in_backward(rows):
    x, head, teacher, teacher_head = (torch.randn(n, 8) for n in (rows, 131, rows, 131))
    expected = torch_divergence(x @ head.requires_grad_().T, teacher @ teacher_head.T)
    loss = fusestep.linear_divergence(x, head, teacher, teacher_head)
    teacher_head.untyped_storage().resize_(0)  # as FSDP does
    torch.testing.assert_close(*(torch.autograd.grad(value, head) for value in (loss, expected)))
