import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from fusestep import LinearCrossEntropyLoss, cross_entropy, linear_cross_entropy, linear_divergence
from fusestep._kernels.contract import LossSpec
from fusestep.bench.timing import Contender, peak_bytes
from fusestep.loss.autograd.ops import packed
from fusestep.loss.autograd.schema import flatten
from fusestep.loss.linear import chosen_rows, gemms, plan
from fusestep.loss.linear.chunked import chunked
from fusestep.loss.linear.driver import Options
from fusestep.loss.linear.operands import LinearTensors, Operands
from fusestep.loss.rows.cross_entropy import CrossEntropy
from tests.helpers import DTYPES, assert_ulps, torch_loss, torch_peak_bytes, working
from tests.loss.post_training import torch_divergence

OPTIONS = {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 6.0, "z_loss": 0.01}


def problem(rows=(3, 7), width=9, classes=41, dtype=torch.float32):
    shapes = [(*rows, width), (classes, width), (classes,)]
    y = torch.randint(classes, rows)
    y.view(-1)[::3] = -100
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes], y


def ours(x, w, b, y, **options):
    return linear_cross_entropy(x, w, y, linear_bias=b, **options)


def unfused(x, w, b, y, max_scratch_bytes=None, gemm_dtype=None, **options):
    return torch_loss(
        F.linear(x.double(), w.double(), b.double()), y.to(x.device), dim=-1, **options
    )


def check(operands, y, function=ours, **options):
    wide = [t.detach().double().requires_grad_() for t in operands]
    loss, expected = function(*operands, y, **options), unfused(*wide, y, **options)
    upstream = torch.randn_like(loss)
    assert loss.dtype == working(operands[1].dtype)
    assert_ulps(loss, expected, 16, scale=1)
    grads = torch.autograd.grad(loss, operands, upstream)
    for grad, want in zip(
        grads, torch.autograd.grad(expected, wide, upstream.double()), strict=True
    ):
        if grad.dtype.itemsize == 2:
            assert_ulps(grad, want, 0.51, scale=want.abs().max() * 4e-3)
        else:
            assert_ulps(grad, want, 16, scale=want.abs().max())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_dtypes_in_several_chunks(backend, dtype, reduction):
    options = {"reduction": reduction, "max_scratch_bytes": 4000, "gemm_dtype": working(dtype)}
    check(*problem(dtype=dtype), **options)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_option(backend, dense, reduction):
    operands, y = problem()
    y = torch.rand(3, 7, 41).softmax(-1) if dense else y
    weights = {"weight": torch.rand(41), "sample_weight": torch.rand(3, 7)}
    check(operands, y, reduction=reduction, max_scratch_bytes=4000, **weights, **OPTIONS)


def test_other_shapes_and_a_normalizer():
    check(*problem(rows=(2,)), normalizer=5)
    check(problem(rows=())[0], torch.tensor(4))
    (x, w, b), y = problem()
    check([x.detach().bfloat16().requires_grad_(), w, b], y)
    check([x.transpose(0, 1), w.T.contiguous().T, b], y.T)


def test_stats_cover_ignored_rows():
    operands, y = problem()
    _, stats = ours(*operands, y, return_stats=True, max_scratch_bytes=2000, softcap=9.0)
    _, expected = cross_entropy(F.linear(*operands), y, dim=-1, return_stats=True, softcap=9.0)
    torch.testing.assert_close(stats, expected)


@pytest.mark.parametrize("rows", [0, 5])
def test_nothing_to_learn(rows):
    operands, y = problem((rows,))
    loss = ours(*operands, y.fill_(-100))
    assert loss.isnan()
    assert not any(grad.any() for grad in torch.autograd.grad(loss, operands))


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=2)))
def test_only_live_rows_and_wanted_gradients_cost_gemms(products, needs):
    operands, y = problem()
    wanted = [t.requires_grad_(need) for t, need in zip(operands, (*needs, True), strict=True)]
    wanted = [t for t in wanted if t.requires_grad]
    with FlopCounterMode(display=False):  # any dispatch mode must be harmless
        grads = torch.autograd.grad(ours(*operands, y), wanted)
    one = 14 * 9 * 41
    assert sum(products) == (1 + sum(needs)) * one
    torch.testing.assert_close(grads, torch.autograd.grad(unfused(*operands, y), wanted))
    products.clear()
    with torch.no_grad():
        ours(*operands, y)
    assert sum(products) == one


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_few_rows_keep_their_logits_and_take_three_gemms(backend, products, dtype, reduction):
    operands, y = problem((2, 3), 16, 141, dtype)
    y = y.cpu()  # Only then can a GPU skip the ignored rows.
    check(operands, y, reduction=reduction, gemm_dtype=torch.float32, **OPTIONS)
    assert sum(products) == 3 * 4 * 16 * 141
    products.clear()
    loss = ours(*operands, y, reduction=reduction).sum()
    assert sum(products) == 4 * 16 * 141
    first = torch.autograd.grad(loss, operands, retain_graph=True)  # which uses the logits up
    torch.testing.assert_close(torch.autograd.grad(loss, operands), first)


@pytest.mark.parametrize("loss", ["cross-entropy", "divergence"])
def test_many_small_losses_on_one_head_hold_no_more_than_stock(no_kept_buffers, loss):
    x, y = torch.randn(30, 4, 64, requires_grad=True), torch.randint(2000, (30, 4))
    head = torch.randn(2000, 64, requires_grad=True)
    functions = {
        "cross-entropy": (
            lambda x, y: linear_cross_entropy(x, head, y),
            lambda x, y: F.cross_entropy(x @ head.T, y),
        ),
        "divergence": (
            lambda x, y: linear_divergence(x, head, x.flip(0), head),
            lambda x, y: torch_divergence(x @ head.T, x.flip(0) @ head.T),
        ),
    }[loss]
    runs = [lambda f=f: torch.autograd.grad(sum(map(f, x, y)), (x, head)) for f in functions]
    torch.testing.assert_close(*(run() for run in runs), atol=1e-4, rtol=1e-4)
    ours, stock = (peak_bytes(Contender(run), "cpu") for run in runs)
    assert ours <= 1.02 * stock


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_backward_twice_and_to_second_order(reduction):
    operands, y = problem((4,), 3, 5, torch.float64)

    def function(*operands):
        return ours(*operands, y, reduction=reduction, **OPTIONS)

    assert torch.autograd.gradcheck(function, operands, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, operands)


def test_learned_sample_weights_and_torch_func():
    operands, y = problem()
    weights = torch.rand(3, 7, requires_grad=True)
    a, b = (
        torch.autograd.grad(f(*operands, y, sample_weight=weights), weights)
        for f in (ours, unfused)
    )
    torch.testing.assert_close(a, b)
    torch.testing.assert_close(*(torch.func.grad(f, 1)(*operands, y) for f in (ours, unfused)))


@pytest.mark.parametrize("gemm_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [600, 63])
def test_scratch_stays_within_its_budget(rows, dtype, gemm_dtype, no_kept_buffers, monkeypatch):
    operands, y = problem((rows,), 64, 8000, dtype)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its workspace is not ours
    peak = torch_peak_bytes(
        lambda: ours(*operands, y, max_scratch_bytes=1 << 20, gemm_dtype=gemm_dtype)
    )
    scratch = (peak - sum(4 * t.numel() for t in operands)) / 2**20
    assert scratch <= 1 and (scratch > 0.5 or rows < 600)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("why_all_rows", [None, "stats", "labels on the device"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_ignored_rows_may_hold_nan(dtype, monkeypatch, why_all_rows, create_graph, reduction):
    if why_all_rows == "labels on the device":  # where rows are never picked out
        monkeypatch.setattr(chosen_rows, "_on_host", lambda *arguments: None)
    (x, w, b), y = problem(dtype=torch.float16)
    weights, results = torch.rand(y.shape), []
    for filler in (0, torch.nan):
        x.data[y == -100], weights[y == -100] = filler, filler
        options = {"reduction": reduction, "sample_weight": weights, "gemm_dtype": dtype, **OPTIONS}
        loss = ours(x, w, b, y, return_stats=why_all_rows == "stats", **options)
        loss = loss[0] if why_all_rows == "stats" else loss
        results.append(
            (loss, torch.autograd.grad(loss.sum(), (x, w, b), create_graph=create_graph))
        )
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_bad_label_is_named_by_its_index():
    operands, y = problem()
    y[2, 1] = 41
    for function in (ours, lambda *a: cross_entropy(F.linear(*a[:3]), a[3], dim=-1)):
        with pytest.raises(IndexError, match=r"label 41 at position \[2, 1\]"):
            function(*operands, y)


@pytest.mark.parametrize(("reduction", "compiler"), [("mean", "inductor"), ("none", "aot_eager")])
def test_compiles_as_one_graph(reduction, compiler):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend=compiler)
    check(*problem(), compiled, reduction=reduction, **OPTIONS)
    if compiler == "aot_eager":
        check(*problem((2, 5)), compiled, reduction="mean")
        torch.compiler.reset()
        check(*problem((2, 3)), compiled, reduction="mean")  # which keeps its logits


def planned(row_loss, operands, y, dtype=torch.float32):
    x, w, b = operands
    tensors = LinearTensors([Operands(x, b, (w,))], (y, None, None, None))
    return chunked(row_loss, tensors, Options(dtype))


@pytest.mark.parametrize(
    ("reduction", "width", "keeps"),
    [
        ("mean", 9, plan.GRADIENTS),
        ("none", 9, plan.NOTHING),
        ("none", 9, plan.ROW_GRADIENTS),
        ("mean", 30, plan.LOGITS),
    ],
)
def test_opcheck(reduction, width, keeps):
    operands, y = problem(width=width)
    for operand in operands[1:]:
        operand.requires_grad_(keeps != plan.ROW_GRADIENTS)
    with FlopCounterMode(display=False):  # The plan is then that of an op.
        row_loss = CrossEntropy(LossSpec(2, reduction, -100), stats=True)
        loss, tensors = planned(row_loss, operands, y)
    assert loss.keeps == keeps
    options = (None, *flatten(loss))
    torch.library.opcheck(torch.ops.fusestep.linear_cross_entropy, (*packed(tensors), *options))
    upstream = torch.randn(y.shape if reduction == "none" else ())
    detached = packed([None if tensor is None else tensor.detach() for tensor in tensors])
    arguments = ([], [upstream], [True, True, False], *detached, *options)
    torch.library.opcheck(torch.ops.fusestep.linear_cross_entropy_backward, arguments)


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyLoss"), reason="new in torch 2.13")
@pytest.mark.parametrize("out_features", [(), (2, 3)])
def test_module_matches_torchs(out_features):
    options = {"out_features": out_features, "label_smoothing": 0.1, "weight": torch.rand(11)}
    module, theirs = (
        m(6, 11, **options) for m in (LinearCrossEntropyLoss, torch.nn.LinearCrossEntropyLoss)
    )
    module.load_state_dict(theirs.state_dict())
    x, y = torch.randn(5, 6), torch.randint(11, (5, *out_features))
    torch.testing.assert_close(module(x, y), theirs(x, y))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"linear_weight": torch.ones(5, 4)}, ValueError, r"linear_weight \[5, 4\]"),
        ({"linear_bias": torch.ones(4)}, ValueError, r"linear_bias has shape \[4\]"),
        ({"target": torch.tensor([0, 5])}, IndexError, r"label 5 at position \[1\]"),
        ({"target": torch.tensor([0])}, ValueError, r"target has shape \[1\]"),
        ({"max_scratch_bytes": 10}, ValueError, "max_scratch_bytes is 10: expected at least"),
        ({"gemm_dtype": "bfloat16"}, TypeError, "gemm_dtype is 'bfloat16': expected None"),
        ({"gemm_dtype": torch.int8}, TypeError, "gemm_dtype is torch.int8"),
        ({"max_scratch_bytes": 0}, ValueError, "max_scratch_bytes is 0"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"input": torch.ones(2, 3), "linear_weight": torch.ones(5, 3)}
    with pytest.raises(error, match=message):
        linear_cross_entropy(**{**arguments, "target": torch.tensor([0, 1]), **change})


@pytest.mark.parametrize(("capability", "expected"), [(7, torch.float32), (8, torch.bfloat16)])
def test_a_gpu_without_bfloat16_takes_float32_gemms(capability, expected, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=capability)
    )
    cuda = torch.device("cuda")
    assert gemms.default_gemm_dtype(torch.bfloat16, torch.bfloat16, cuda) is expected
    assert gemms.default_gemm_dtype(torch.float16, torch.float16, cuda) is torch.float16
