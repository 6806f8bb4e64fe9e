"""What forward keeps, and the GEMMs that saves. Every route serves any upstream gradient."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fusestep import Head, TopK, linear_cross_entropy, linear_divergence, linear_log_probs
from fusestep.loss.linear import gemms
from tests.helpers import torch_peak_bytes
from tests.loss.post_training import head_logits, torch_divergence, torch_scores

ROWS, WIDTH, CLASSES = (3, 11), 8, 157
LIVE_ROWS = 22
SMALL = 12_000  # Bytes of scratch, for several chunks.


def problem(frozen):
    x = torch.randn(*ROWS, WIDTH, dtype=torch.float64, requires_grad=True)
    head = torch.randn(CLASSES, WIDTH, dtype=torch.float64, requires_grad=not frozen)
    target = torch.randint(CLASSES, ROWS)
    target.view(-1)[::3] = -100
    return x, head, target, [x] if frozen else [x, head]


# Each takes the log-probabilities, the entropy, and random weights that are NaN in ignored rows.
USES = {
    "sum": lambda log_prob, entropy, weights: log_prob.sum() / 7,
    "masked mean": lambda log_prob, entropy, weights: log_prob[~weights.isnan()].mean(),
    "rows": lambda log_prob, entropy, weights: log_prob * weights,
    "entropy": lambda log_prob, entropy, weights: (log_prob + 0.3 * entropy) * weights,
}


@pytest.mark.parametrize(
    ("frozen", "options", "use", "count"),
    [
        (True, {}, "rows", 2),
        (True, {"max_scratch_bytes": SMALL}, "rows", 2),
        (True, {}, "entropy", 4),
        (True, {"expect": "any"}, "entropy", 3),
        (True, {"max_scratch_bytes": 1 << 20}, "entropy", 2),
        (False, {}, "rows", 4),
        (False, {"max_scratch_bytes": SMALL}, "rows", 4),
        (False, {"max_scratch_bytes": 1 << 20}, "entropy", 3),
        (False, {"expect": "sum"}, "sum", 3),
        (False, {"expect": "sum", "max_scratch_bytes": SMALL}, "masked mean", 3),
        (False, {"expect": "sum"}, "rows", 6),
        (False, {"expect": "sum"}, "entropy", 6),
    ],
    ids=str,
)
def test_scores(products, frozen, options, use, count):
    x, head, target, leaves = problem(frozen)
    weights = torch.randn(ROWS).double().masked_fill(target == -100, math.nan)
    spoilt = x.masked_fill((target == -100).unsqueeze(-1), math.nan)
    found = USES[use](*linear_log_probs(spoilt, head, target, **options)[:2], weights).sum()
    grads = torch.autograd.grad(found, leaves, retain_graph=True)
    assert sum(products) == count * LIVE_ROWS * WIDTH * CLASSES
    expected = USES[use](*torch_scores(x @ head.T, target)[:2], weights).sum()
    torch.testing.assert_close(grads, torch.autograd.grad(expected, leaves))
    torch.testing.assert_close(torch.autograd.grad(found, leaves), grads)


@pytest.mark.parametrize("how", ["eager", "compiled", "checkpointed"])
def test_a_frozen_head_unreduced(products, how):
    x, head, target, leaves = problem(frozen=True)
    upstream = torch.randn(ROWS).double()

    def loss(x):
        return linear_cross_entropy(x, head, target, reduction="none", label_smoothing=0.1)

    torch.compiler.reset()
    run = {
        "eager": loss,
        "compiled": torch.compile(loss, fullgraph=True, backend="aot_eager"),
        "checkpointed": lambda x: checkpoint(loss, x, use_reentrant=False),
    }[how]
    grads = torch.autograd.grad(run(x), leaves, upstream)
    assert sum(products) == (4 if how == "checkpointed" else 2) * LIVE_ROWS * WIDTH * CLASSES
    expected = F.cross_entropy((x @ head.T).mT, target, reduction="none", label_smoothing=0.1)
    torch.testing.assert_close(grads, torch.autograd.grad(expected, leaves, upstream))


@pytest.mark.parametrize(
    ("frozen", "expect", "is_summed", "count"),
    [(True, None, False, 3), (False, "sum", True, 4), (False, "sum", False, 8)],
)
def test_an_unreduced_divergence(products, frozen, expect, is_summed, count):
    x, head, target, leaves = problem(frozen)
    teacher = torch.randn_like(x), torch.randn_like(head)
    options = {"beta": 0.3, "mask": target != -100, "reduction": "none"}
    upstream = torch.tensor(0.7).expand(ROWS) if is_summed else torch.randn(ROWS)
    found = linear_divergence(x, head, *teacher, expect=expect, **options)
    grads = torch.autograd.grad(found, leaves, upstream.double())
    assert sum(products) == count * LIVE_ROWS * WIDTH * CLASSES
    expected = torch_divergence(x @ head.T, F.linear(*teacher), **options)
    torch.testing.assert_close(grads, torch.autograd.grad(expected, leaves, upstream.double()))


def test_an_unknown_expectation_is_refused():
    x, head, target, _ = problem(frozen=True)
    with pytest.raises(ValueError, match="expect is 'mean'"):
        linear_log_probs(x, head, target, expect="mean")


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("learns", [(False, True), (True, False), (True, True)], ids=str)
@pytest.mark.parametrize("scratch", [None, 30_000])
def test_a_head_in_parts(backend, products, reduction, learns, scratch):
    x = torch.randn(*ROWS, WIDTH + 3, requires_grad=True)
    parts = torch.randn(CLASSES, WIDTH).bfloat16(), torch.randn(3, CLASSES).T
    parts = tuple(part.requires_grad_(flag) for part, flag in zip(parts, learns, strict=True))
    head = Head(parts, torch.randn(CLASSES, requires_grad=True), 0.7, 9.0)
    leaves = [x, head.bias, *(part for part in parts if part.requires_grad)]
    target = torch.randint(CLASSES, ROWS)
    found = linear_cross_entropy(x, head, target, reduction=reduction, max_scratch_bytes=scratch)
    upstream = torch.randn_like(found)
    grads = torch.autograd.grad(found, leaves, upstream)
    if reduction == "mean":
        widths = 2 * (WIDTH + 3) + WIDTH * learns[0] + 3 * learns[1]
        assert sum(products) == math.prod(ROWS) * CLASSES * widths
    wide = Head(tuple(part.double() for part in parts), head.bias.double(), 0.7, 9.0)
    expected = F.cross_entropy(head_logits(x.double(), wide).mT, target, reduction=reduction)
    torch.testing.assert_close(found, expected.float())
    torch.testing.assert_close(grads, torch.autograd.grad(expected, leaves, upstream.double()))


def test_a_head_in_parts_compiled_and_to_second_order():
    shapes = [(4, 5), (7, 3), (7, 2), (4, 3), (7, 1), (7, 2)]
    x, a, b, teacher, c, d = (torch.randn(shape).double().requires_grad_() for shape in shapes)

    def loss(x, a, b):
        return linear_divergence(x, Head((a, b)), teacher, Head([c, d]), beta=0.5)

    expected = torch_divergence(
        x @ torch.cat([a, b], 1).T, teacher @ torch.cat([c, d], 1).T, beta=0.5
    )
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")(x, a, b)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, a, b)) for y in (compiled, expected)))
    assert torch.autograd.gradgradcheck(loss, (x, a, b))


@pytest.mark.parametrize(
    "shapes", [[(5, 2), (5, 2)], [(5, 2), (4, 1)], [(5, 3), (5,)], []], ids=str
)
def test_parts_that_do_not_fit_are_named(shapes):
    head = Head(tuple(map(torch.ones, shapes)))
    with pytest.raises(ValueError, match=r"input has shape \[2, 3\] and head's weight"):
        linear_log_probs(torch.ones(2, 3), head)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its profiler may give no dtypes")
@pytest.mark.parametrize(("scratch", "conversions"), [(None, 1), (1 << 20, 1), (200_000, 4)])
def test_a_wider_head_is_converted_once_if_the_bound_allows(monkeypatch, scratch, conversions):
    monkeypatch.setattr("fusestep.loss.linear.plan.DEFAULT_CPU_SCRATCH", 199_999)
    x, head = torch.randn(150, 128, requires_grad=True), torch.randn(512, 128)
    options = {"gemm_dtype": torch.bfloat16, "max_scratch_bytes": scratch}
    with torch.profiler.profile(record_shapes=True) as profile:
        linear_cross_entropy(x, head, torch.zeros(150).long(), **options).backward()
    copies = [event for event in profile.events() if event.name == "aten::copy_"]
    of_head = [event for event in copies if event.cpu_parent.name != "aten::_to_copy"]
    narrowing = [e for e in of_head if e.input_dtypes[:2] == ["c10::BFloat16", "float"]]
    assert sum(math.prod(event.input_shapes[0]) for event in narrowing) == conversions * 512 * 128


def test_kept_logits_hold_only_the_live_rows(no_kept_buffers):
    head = torch.randn(4000, 64, requires_grad=True)

    def peak(rows):
        x, target = torch.randn(rows, 64, requires_grad=True), torch.full((rows,), -100)
        target[:3] = 1
        return torch_peak_bytes(lambda: [linear_cross_entropy(x, head, target) for _ in range(4)])

    assert peak(63) == pytest.approx(peak(500), rel=0.1)
    assert peak(63) < 1.2 * 4 * 3 * 4000 * 4


@pytest.mark.parametrize(("rows", "scratch"), [(30, None), (300, None), (300, 60_000)])
def test_float16_gradients_of_a_small_upstream_keep_their_accuracy(rows, scratch):
    """Rounded before its factor is taken out, or after that is put in, it would be far worse."""
    x = torch.randn(rows, 40).half().requires_grad_()
    head = (torch.randn(2000, 40) / 10).half().requires_grad_()
    target, upstream = torch.randint(2000, (rows,)), torch.rand(rows) * 8
    options = {"gemm_dtype": torch.float16, "max_scratch_bytes": scratch, "reduction": "none"}
    found = torch.autograd.grad(linear_cross_entropy(x, head, target, **options), head, upstream)
    wide = head.detach().double().requires_grad_()
    losses = F.cross_entropy(x.double() @ wide.T, target, reduction="none")
    (exact,) = torch.autograd.grad(losses, wide, upstream.double())
    assert (found[0] - exact).norm() < 4e-4 * exact.norm()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("scratch", [None, 30_000])
@pytest.mark.parametrize("kind", ["whole", "top k", "with labels"])
def test_float16_gemms_and_a_teacher_that_masks_classes(reduction, scratch, kind):
    """Only late rows have such a teacher, so the first chunks' gradients must be scaled again."""
    x = torch.randn(40, 8).half().requires_grad_()
    head = (torch.randn(CLASSES, 8) / 3).half().requires_grad_()
    bias = torch.zeros(CLASSES, requires_grad=True)
    logits = torch.randn(40, CLASSES).half()
    logits[30:, ::2] = -1e4
    teacher = logits, torch.eye(CLASSES).half()
    if kind == "top k":
        teacher = [TopK(torch.arange(CLASSES).expand(40, -1), logits.double().log_softmax(-1))]
    labels = torch.randint(CLASSES, (40,))
    options = {"beta": 1.0, "reduction": reduction}
    more = {"target": labels} if kind == "with labels" else {}
    more |= {"gemm_dtype": torch.float16, "max_scratch_bytes": scratch}
    found = linear_divergence(x, Head(head, bias), *teacher, **options, **more)
    z = F.linear(x.double(), head.double(), bias.double())
    expected = torch_divergence(z, logits, **options)
    if kind == "with labels":
        expected = expected + F.cross_entropy(z, labels, reduction=reduction)
    grads = (torch.autograd.grad(loss.mean(), (x, head, bias)) for loss in (found, expected))
    for got, want in zip(*((grad[0][:30], *grad) for grad in grads), strict=True):
        assert (got - want).float().norm() < 2e-3 * want.float().norm()


@pytest.mark.parametrize("kind", ["whole", "top k"])
def test_where_gemms_give_float32_a_kernel_narrows_its_gradient(backend, monkeypatch, kind):
    monkeypatch.setattr(gemms, "rounds_products", lambda dtype, device: False)
    x, head = (torch.randn(n, 8).bfloat16().requires_grad_() for n in (9, 1031))
    logits = torch.randn(9, 1031).bfloat16()
    teacher = logits, torch.eye(1031).bfloat16()
    if kind == "top k":
        teacher = [TopK(*reversed(logits.float().log_softmax(-1).topk(5)))]

    def gradients(dtype):
        return torch.autograd.grad(
            linear_divergence(x, head, *teacher, gemm_dtype=dtype), (x, head)
        )

    for got, want in zip(gradients(torch.bfloat16), gradients(torch.float64), strict=True):
        assert (got - want).float().norm() < 2**-8 * want.float().norm()


@pytest.mark.parametrize("ignores", [False, True])
def test_one_chunk_takes_few_operations(ignores):
    x, head = (torch.randn(n, 16, requires_grad=True) for n in (64, 1000))
    target = torch.randint(1000, (64,))
    target[: 9 * ignores] = -100
    with torch.profiler.profile() as profile:
        linear_cross_entropy(x, head, target).backward()
    operations = [event for event in profile.events() if event.name.startswith("aten::")]
    outermost = [e for e in operations if not (e.cpu_parent and e.cpu_parent in operations)]
    assert len(outermost) <= 48


def test_the_least_bound_that_an_error_names_is_enough_for_backward_too():
    x, head = (torch.randn(rows, 64, requires_grad=True) for rows in (40, 4000))

    def loss(bound):
        options = {"reduction": "none", "gemm_dtype": torch.float16, "max_scratch_bytes": bound}
        return linear_divergence(x, head, x.detach(), head.detach(), **options)

    with pytest.raises(ValueError, match="expected at least") as caught:
        loss(1)
    loss(int(re.search(r"least (\d+)", str(caught.value))[1])).backward(torch.rand(40))
    assert head.grad.isfinite().all()


def test_the_bound_counts_operands_that_a_gemm_must_widen(no_kept_buffers):
    x, head = torch.randn(200, 64, requires_grad=True), torch.randn(4000, 64)
    options = {"gemm_dtype": torch.float16, "max_scratch_bytes": 1 << 20}
    y = torch.randint(4000, (200,))
    peak = torch_peak_bytes(lambda: linear_cross_entropy(x, head, y, **options).backward())
    assert peak <= (1 << 20) + x.nbytes


def test_a_few_rows_take_a_small_tile_of_a_head_that_is_converted(no_kept_buffers):
    x = torch.randn(8, 256, dtype=torch.bfloat16, requires_grad=True)
    head, y = torch.randn(32000, 256).bfloat16(), torch.randint(32000, (8,))
    peak = torch_peak_bytes(
        lambda: linear_cross_entropy(x, head, y, gemm_dtype=torch.float32).backward()
    )
    assert peak < 1.5 * 8 * 32000 * 4


def test_a_temperature_of_one_element_is_an_input_of_a_compiled_graph():
    x, head, y = torch.randn(1, 3, 8), torch.randn(50, 8), torch.randint(50, (1, 3))

    def scores(temperature):
        return linear_log_probs(x, head, y, temperature=temperature).log_prob

    compiled = torch.compile(scores, fullgraph=True, backend="aot_eager")
    for value in (0.7, 1.5):
        torch.testing.assert_close(compiled(torch.full((1, 1), value)), scores(value))
