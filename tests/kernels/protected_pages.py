"""Runs every CPU kernel with each of its tensors against a page that may not be touched.

A stray access ends the process, so test_bounds.py runs this in one of its own.
"""

import ctypes
import itertools
import mmap
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusestep
from fusestep._kernels import cpu, front, reference
from fusestep._kernels.contract import DivergenceSpec, ExtraGradient, LossInputs, LossSpec
from fusestep._kernels.cpu import gemm, loss_settings
from tests.helpers import working

# A shape and the step between its classes, for each way of filling a vector.
ROW_LAYOUTS = {
    "along": [((64, 2000), 1), ((3, 1), 1), ((3, 33), 1)],
    "bundled": [((11, 3), 1), ((11, 13), 1), ((9, 45), 1), ((9, 131), 1)],
    "across": [((2, 5, 19), 1), ((1, 3, 33), 1)],
    "gathered": [((11, 5), 2)],
    "strided": [((3, 45), 2)],
}


class Fence(TorchDispatchMode):
    """Copies a tensor to such a place. As a mode, it puts every new empty tensor in one."""

    def __init__(self, at_end):
        super().__init__()
        self.at_end = at_end

    def empty(self, shape, strides, dtype):
        count = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        size, page = count * dtype.itemsize, mmap.PAGESIZE
        usable = -(-size // page) * page
        memory = mmap.mmap(-1, usable + 2 * page)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        for guard in (start, start + page + usable):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), page, 0) == 0
        offset = page + (usable - size) * self.at_end
        flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)
        return flat.as_strided(shape, strides)

    def __call__(self, tensor, step=1):
        strides = [stride * step for stride in tensor.stride()]
        return self.empty(tensor.shape, strides, tensor.dtype).copy_(tensor)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "empty" in function.name():
            return self.empty(result.shape, result.stride(), result.dtype)
        return result


def assert_agree(found, expected):
    for a, b in zip(found, expected, strict=True):
        if b is not None:
            torch.testing.assert_close(a, b)


def run_loss(fence, dtype, shape, step, target_dtype, everything):
    rows, real = shape[:1] + shape[2:], working(dtype)
    target = fence(torch.full(rows, shape[1] - 1))
    if target_dtype is not torch.int64:
        target = fence(torch.randn(shape).softmax(1).to(target_dtype), step)
    inputs, spec = LossInputs(fence(torch.randn(shape).to(dtype), step), target), LossSpec(1)
    normalizer = upstream = fence(torch.rand((), dtype=real) + 1)
    if everything:
        weights = [fence(torch.rand(size, dtype=real)) for size in (shape[1], rows)]
        inputs, spec = LossInputs(*inputs[:2], *weights), LossSpec(1, "none", smoothing=0.1)
        normalizer, upstream = None, fence(torch.rand(rows, dtype=real))

    def run(backend):
        out = backend.loss_forward(inputs, spec, normalizer, stats=everything, log_prob=everything)
        grad = backend.loss_backward(inputs, spec, out.saved, upstream, out.divisor)
        return out, [out.loss, out.entropy, out.argmax, out.log_prob, grad]

    expected = run(reference)[1]
    with fence:
        out, found = run(cpu)
        assert_agree(found, expected)
        if everything and step == 1:
            cpu.loss_backward(inputs._replace(logits=out.log_prob), spec, None, upstream, None)
        grad = cpu.loss_backward(inputs, spec, out.saved, upstream, out.divisor, inplace=True)
    assert_agree([grad], expected[-1:])


def run_post_training(fence, dtype, shape, step):
    x, teacher = (fence(torch.randn(shape).to(dtype), step).movedim(1, -1) for _ in range(2))
    rows, last, real = x.shape[:-1], x.ndim - 1, working(dtype)
    upstream, intercept, slope, weight = (fence(torch.ones(rows, dtype=real)) for _ in range(4))
    pair, spec = LossInputs(x, teacher, None, weight), DivergenceSpec(0.3)
    target = fence(torch.full(rows, shape[1] - 1))
    temperature = fence(torch.full(rows, 0.7, dtype=real))
    labelled = LossInputs(x, target, temperature=temperature), LossSpec(last, "none")

    def run(backend):
        out, saved = backend.divergence_forward(pair, spec), backend.loss_forward(*labelled).saved
        extra = ExtraGradient(intercept, slope)
        return [
            *out[:2],
            backend.divergence_backward(pair, spec, out.saved, upstream),
            backend.loss_backward(*labelled, saved, upstream, None, extra=extra),
        ]

    expected = run(reference)
    with fence:
        assert_agree(run(cpu), expected)


def run_adam(fence, dtype, **options):
    params = [fence(torch.randn(size).to(dtype)) for size in (1, 15, 33, 32_769, (99, 43))]
    run_steps(fence, params, fusestep.AdamW(params, max_grad_norm=1.0, amsgrad=True, **options))


def run_muon(fence, dtype, **options):
    params = [fence(torch.randn(size).to(dtype)) for size in ((1, 1), (3, 11), (99, 43))]
    with mock.patch.object(torch, "empty", lambda size, **kind: fence(torch.zeros(size, **kind))):
        run_steps(fence, params, fusestep.Muon(params, **options))


def run_steps(fence, params, optimizer):
    for param in params:
        param.grad = fence(torch.randn_like(param))
    optimizer.step()
    for state in optimizer.state.values():
        state.update({key: fence(tensor) for key, tensor in state.items()})
    optimizer.step()
    assert all(state["step"] == 2 for state in optimizer.state.values())
    if optimizer.defaults["ema_decay"] is not None:
        run_tracked_steps(fence, params, optimizer)


def run_tracked_steps(fence, params, optimizer):
    """A report of a step, and of a skipped one; then the averages of weights at rest."""
    for limit in (None, 1e-9):
        optimizer.param_groups[0]["skip_above"] = limit
        with optimizer.reporting() as report, fence:
            optimizer.step()
        expected = torch.stack([param.grad.double().norm() for param in params])
        torch.testing.assert_close(report.grad_norm.float(), expected.float())
    optimizer.zero_grad()
    optimizer.step()


def run_adam_with_delta(fence, dtype):
    weight = fence(torch.randn(33, dtype=working(dtype)))
    grad, m, v = (fence(torch.rand(33).to(dtype)) for _ in range(3))
    fusestep.ort.adam_optimizer(0.1, 1, weight, grad, m, v, write_delta=True)
    assert (grad < 0).all()


def run_gemm(fence):
    a, b = torch.randn(53, 19), torch.randn(19, 71)
    for a_copy, b_copy in itertools.product(*([x, x.T.contiguous().T] for x in (a, b))):
        out = fence(torch.ones(53, 71))
        gemm.multiply(out, fence(a_copy), fence(b_copy), True)
        torch.testing.assert_close(out, a @ b + 1)


def main(dtype):
    torch.manual_seed(0)
    layouts = list(itertools.chain(*ROW_LAYOUTS.values()))
    for fence in (Fence(at_end=True), Fence(at_end=False)):
        for (shape, step), target_dtype in itertools.product(layouts, (torch.int64, dtype)):
            for everything in (False, True):
                run_loss(fence, dtype, shape, step, target_dtype, everything)
        if dtype in (torch.float32, torch.bfloat16):  # the other dtypes' accesses are covered above
            for shapes in ROW_LAYOUTS.values():
                run_post_training(fence, dtype, *shapes[-1])
        other = torch.bfloat16 if dtype is torch.float32 else torch.float32
        run_loss(fence, dtype, (64, 2000), 1, other, False)
        with (
            mock.patch.object(loss_settings, "LEAST_STREAMED", 0),
            mock.patch.object(front, "plan", front.plan.__wrapped__),
        ):
            for shape in ((2, 160), (2, 3, 32)):
                run_loss(fence, dtype, shape, 1, torch.int64, True)
        run_adam(fence, dtype)
        run_adam_with_delta(fence, dtype)
        if dtype is torch.bfloat16:
            run_adam(fence, dtype, weight_update="split", state_dtype="8bit", ema_decay=0.9)
            run_adam(fence, dtype, weight_update="stochastic", state_dtype=dtype)
            run_adam(fence, dtype, weight_update="split", state_dtype="8bit")
            run_muon(fence, dtype, weight_update="split", state_dtype="8bit")
        if dtype is torch.float32:
            run_adam(fence, dtype, state_dtype="8bit")
            run_muon(fence, dtype, ema_decay=0.9)
            run_gemm(fence)
