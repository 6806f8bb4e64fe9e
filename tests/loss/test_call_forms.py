"""Calls that differ in little, one after another: nothing of one may carry into the next."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from fusestep import cross_entropy, linear_cross_entropy, log_probs
from tests.helpers import loss_and_grad


@pytest.fixture
def seen():
    x, y = torch.randn(6, 6, requires_grad=True), torch.randint(6, (6,))
    cross_entropy(x, y).backward()
    return x, y


def test_calls_of_one_shape_and_many_forms(backend):
    changes = [
        lambda x, y: (x, y),
        lambda x, y: (x.t(), y),
        lambda x, y: (x.double(), y),
        lambda x, y: (torch._neg_view(x), y),
        lambda x, y: (torch.randn(50)[7:43].view(6, 6), y),
        lambda x, y: (x, y.repeat_interleave(2)[::2]),
        lambda x, y: (x, x.softmax(1)),
        lambda x, y: (x, x.softmax(0).t()),
        lambda x, y: (x, y, torch.rand(6)),
        lambda x, y: (x, y, torch.rand(1).expand(6)),
    ]
    for change in changes:
        for call in (changes[0], change, change):
            arguments = call(torch.randn(6, 6), torch.randint(6, (6,)))
            ours, theirs = (loss_and_grad(f, *arguments) for f in (cross_entropy, F.cross_entropy))
            torch.testing.assert_close(ours, theirs)


def test_a_normalizer_holds_for_its_own_call_only(seen):
    total = F.cross_entropy(*seen, reduction="sum")
    for normalizer in (2, None, torch.tensor(5), None):
        found = cross_entropy(*seen, normalizer=normalizer)
        torch.testing.assert_close(found, total / (normalizer or 6))


def test_a_class_weight_is_not_taken_for_a_sample_weight(seen):
    weight = torch.rand(6)
    cross_entropy(*seen, weight, reduction="none")
    torch.testing.assert_close(
        cross_entropy(*seen, sample_weight=weight, reduction="none"),
        F.cross_entropy(*seen, reduction="none") * weight,
    )


@pytest.mark.parametrize("first_without_grad", [False, True])
def test_a_weight_that_starts_to_learn_gets_its_gradient(seen, first_without_grad):
    weight = torch.rand(6, requires_grad=first_without_grad)
    with torch.set_grad_enabled(not first_without_grad):
        cross_entropy(*seen, weight)
    cross_entropy(*seen, weight.requires_grad_()).backward()
    assert weight.grad.abs().sum() > 0


def test_an_option_held_in_a_tensor_is_read_each_time(seen):
    ignored = torch.tensor(-100)
    cross_entropy(*seen, ignore_index=ignored)
    ignored.copy_(seen[1][0])
    torch.testing.assert_close(
        cross_entropy(*seen, ignore_index=ignored),
        F.cross_entropy(*seen, ignore_index=int(ignored)),
    )


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_tokens_as_data_sets_store_them(seen, dtype):
    x, y = seen
    expected, stored = F.cross_entropy(x, y, reduction="none"), y.to(dtype)
    for found in (
        cross_entropy(x, stored, reduction="none"),
        linear_cross_entropy(x, torch.eye(6), stored, reduction="none"),
        -log_probs(x, stored, ids=stored[:, None]).selected[:, 0],
    ):
        torch.testing.assert_close(found, expected)


def test_a_tensor_for_label_smoothing_is_read_each_time(seen):
    smoothing = torch.tensor(0.1)
    for _ in range(2):
        losses = (f(*seen, label_smoothing=smoothing) for f in (cross_entropy, F.cross_entropy))
        torch.testing.assert_close(*losses)
        smoothing += 0.3


@pytest.mark.parametrize("shape", [(3, 1), (1, 3), ()], ids=str)
def test_sample_weights_broadcast(shape):
    x, y, weights = torch.randn(3, 3, 5), torch.randint(5, (3, 3)), torch.rand(shape)
    losses = F.cross_entropy(x.mT, y, reduction="none")
    expected = (losses * weights).sum() / weights.expand(3, 3).sum()
    torch.testing.assert_close(cross_entropy(x, y, dim=-1, sample_weight=weights), expected)
    found = linear_cross_entropy(x, torch.eye(5), y, sample_weight=weights)
    torch.testing.assert_close(found, expected)
    with pytest.raises(ValueError, match=r"sample_weight has shape \[3\]"):  # of which axis?
        cross_entropy(x, y, dim=-1, sample_weight=torch.ones(3))
    with pytest.raises(ValueError, match="pass dim=-1"):
        cross_entropy(x, y)


def test_bad_arguments_are_still_named(seen):
    x, y = seen
    with pytest.raises(ValueError, match=r"target has shape \[5\]"):
        cross_entropy(x, y[:5])
    with pytest.raises(TypeError, match="target is a NoneType"):
        cross_entropy(x, None)
    with pytest.raises(IndexError, match="out of bounds"):
        cross_entropy(x, y + 6)
    y.untyped_storage().resize_(40)
    with pytest.raises(ValueError, match="target needs 48 bytes"):
        cross_entropy(x, y)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["input", "target", "weight", "sample_weight", "normalizer"])
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_a_nested_tensor_is_refused(seen, name, layout):
    arguments = {"input": seen[0], "target": seen[1], "normalizer": torch.ones(1)}
    arguments |= {"weight": torch.ones(6), "sample_weight": torch.ones(6)}
    cross_entropy(**arguments)
    arguments[name] = torch.nested.nested_tensor([arguments[name].detach()], layout=layout)
    with pytest.raises(TypeError, match=f"^{name} is sparse or nested"):
        cross_entropy(**arguments)
    with pytest.raises(TypeError, match=f"^{name} is sparse or nested"):
        linear_cross_entropy(linear_weight=torch.eye(6), **arguments)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(lambda f, *inputs: make_fx(f)(*inputs), id="dispatch mode"),
        pytest.param(
            lambda f, *inputs: torch.jit.trace(f, inputs),
            id="jit",
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="gone in torch 2.16"),
        ),
    ],
)
def test_tracers_see_the_call(seen, trace):
    traced = trace(lambda x, y: cross_entropy(x, y), *seen)
    other = torch.randn(6, 6), seen[1]
    torch.testing.assert_close(traced(*other), F.cross_entropy(*other))


def test_a_tracer_sees_a_backward_pass_whose_forward_it_missed(seen):
    loss = cross_entropy(*seen)
    traced = make_fx(lambda upstream: torch.autograd.grad(loss, seen[0], upstream))(torch.ones(()))
    expected = 3 * loss_and_grad(F.cross_entropy, *seen)[1]
    torch.testing.assert_close(traced(torch.tensor(3.0))[0], expected)


def test_a_tangent_is_not_dropped(seen):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(seen[0], torch.eye(6))
        ours, theirs = (
            forward_ad.unpack_dual(f(dual, seen[1])) for f in (cross_entropy, F.cross_entropy)
        )
    torch.testing.assert_close(ours.tangent, theirs.tangent)


def test_a_saved_tensor_hook_may_change_the_strides(seen):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.t().contiguous(), torch.t):
        found = loss_and_grad(cross_entropy, *seen)
    torch.testing.assert_close(found, loss_and_grad(F.cross_entropy, *seen))


@pytest.mark.parametrize(
    ("name", "linear"),
    [
        ("input", False),
        ("target", False),
        ("sample_weight", False),
        ("weight", False),
        ("weight", True),
    ],
)
def test_data_swapped_before_backward_is_refused(name, linear):
    arguments = {"input": torch.ones(6, 6, requires_grad=True), "target": torch.ones(6).long()}
    arguments |= {"weight": torch.ones(6), "sample_weight": torch.ones(6)}
    if linear:
        head = torch.ones(6, 6, requires_grad=True)
        loss = linear_cross_entropy(**arguments, linear_weight=head, reduction="none")
    else:
        loss = cross_entropy(**arguments, reduction="none")
    arguments[name].data = arguments[name].data[:2]
    with pytest.raises(RuntimeError, match="changed its shape"):
        loss.sum().backward()
