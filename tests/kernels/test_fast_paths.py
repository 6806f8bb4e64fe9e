"""Results alone would not show a call that fell back on plain torch, or on a slow layout."""

import contextlib
import cProfile

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import fusestep
from fusestep._kernels import front
from fusestep._kernels.cpu import cross_entropy as launcher
from fusestep._kernels.cpu import loss_settings
from fusestep._kernels.cpu.build import compile_kernel, instruction_set
from fusestep._kernels.updates import launches
from fusestep.optim.storage import Storage
from tests.helpers import loss_and_grad


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def under_a_mode(function):
    def run(*arguments):
        with FlopCounterMode(display=False):
            return function(*arguments)

    return run


@pytest.mark.parametrize("wrap", [lambda f: f, compiled, under_a_mode], ids=["eager", "op", "mode"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: fusestep.cross_entropy(x, y, z_loss=0.1, normalizer=3),
        lambda x, y: fusestep.cross_entropy(x, F.one_hot(y, 9).float()),
        lambda x, y: fusestep.linear_cross_entropy(x, torch.eye(9, device=x.device), y),
        lambda x, y: fusestep.paddle.cross_entropy(x, y),
    ],
    ids=["labels", "dense", "linear", "paddle"],
)
def test_a_loss_is_one_kernel_each_way(backend, kernel_calls, loss, wrap):
    torch.compiler.reset()
    assert fusestep.paddle  # imported before it is traced
    wrap(loss)(torch.randn(5, 9, requires_grad=True), torch.arange(5)).backward()
    assert kernel_calls == [(backend, "loss_forward"), (backend, "loss_backward")]


@pytest.fixture
def variants(monkeypatch):
    """Of each CPU loss kernel that runs."""
    seen = []

    def variant_for(call):
        seen.append(loss_settings.variant_for(call))
        return seen[-1]

    monkeypatch.setattr(front, "plan", front.plan.__wrapped__)
    monkeypatch.setattr(launcher, "variant_for", variant_for)
    return seen


@pytest.mark.parametrize(
    ("x", "rows_a_vector", "strided"),
    [
        (torch.zeros(9, 5000), 1, False),
        (torch.zeros(9, 500), 4, False),
        (torch.zeros(9, 50), 8, False),
        (torch.zeros(2, 21, 9), 32, False),
        (torch.zeros(9, 100)[:, ::2], 8, True),
    ],
)
def test_each_layout_gets_its_kind_of_vector(variants, x, rows_a_vector, strided):
    fusestep.cross_entropy(x, torch.zeros_like(x[:, 0]).long())
    assert [(v.group_rows, v.strided) for v in variants] == [(rows_a_vector, strided)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "streams"), [((7, 2080), True), ((7, 2081), False), ((3, 5, 96), True)]
)
def test_large_aligned_outputs_go_round_the_cache(variants, monkeypatch, dtype, shape, streams):
    x = (torch.randn(shape) * 5).to(dtype)
    y = torch.randint(shape[1], shape[:1] + shape[2:]).index_fill(0, torch.tensor(1), -100)
    expected = loss_and_grad(fusestep.cross_entropy, x, y)
    monkeypatch.setattr(loss_settings, "LEAST_STREAMED", x.nbytes)
    for inplace in (False, True):
        found = loss_and_grad(fusestep.cross_entropy, x.clone(), y, inplace_backward=inplace)
        assert all(map(torch.equal, found, expected))
    assert [v.streaming for v in variants[1::2]] == [False, streams, False]


def test_the_kernels_use_the_widest_registers():
    register = {"AVX-512": "zmm", "AVX2": "ymm"}.get(instruction_set().split()[0])
    if register is None:
        pytest.skip("reads x86 assembly")
    variant = loss_settings.LossVariant(torch.float32, torch.int64, 32, 32, *[False] * 9)
    for name in ("loss_forward", "loss_backward"):
        lines = compile_kernel(name, variant, f"widest_{name}")._library.get_asm_str().splitlines()
        assert sum("vfmadd" in line and register in line for line in lines) >= 8


def test_a_step_is_one_launch_and_completes_each_state_once(kernel_calls, monkeypatch):
    completed, complete = [], Storage.complete

    def counted(storage, name, *others):
        completed.append(name)
        return complete(storage, name, *others)

    monkeypatch.setattr(Storage, "complete", counted)
    monkeypatch.setattr(launches, "_dense_copies", None)
    params = [torch.randn(3, 5), torch.randn(5, 3).t(), torch.randn(7), torch.randn(())]
    optimizer = fusestep.AdamW(params, max_grad_norm=1.0)
    for step in range(8):
        for index, param in enumerate(params):
            param.grad = None if index == step % 4 else torch.randn_like(param)
        optimizer.step()
    assert sorted(completed) == [f"parameter {index}" for index in range(4)]
    assert kernel_calls == [("cpu", "sum_of_squares"), ("cpu", "adam")] * 8


@pytest.mark.parametrize("in_backward", [False, True])
def test_the_first_steps_work_is_linear_in_the_number_of_groups(in_backward):
    def calls(groups):
        params = [torch.ones(2, requires_grad=True) for _ in range(groups)]
        optimizer = fusestep.AdamW([{"params": [param]} for param in params])
        block = optimizer.step_in_backward() if in_backward else contextlib.nullcontext()
        with cProfile.Profile() as profile, block:
            torch.stack(params).sum().backward()
            optimizer.step()
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)  # which compiles the kernel
    assert calls(300) < 10.1 * calls(30)
