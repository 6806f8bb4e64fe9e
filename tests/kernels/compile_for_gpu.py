"""Compiles the GPU kernels with no GPU, and prints a JSON line about each.

    python -m tests.kernels.compile_for_gpu 90
    python -m tests.kernels.compile_for_gpu gfx942

The real launch code runs on CPU tensors, so Triton specialises just as it would on a device.
"""

import json
import math
import re
import sys
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import fusestep
from fusestep._kernels import gpu, use_backend
from fusestep._kernels.contract import LossInputs, LossSpec
from fusestep._kernels.gpu.launch import compiler_options
from tests.kernels.sass import Code, access_widths, disassemble

HOT = ("forward_kernel", "backward_kernel", "adam_kernel", "squares_kernel")
HOT += (
    "momentum_kernel",
    "descend_kernel",
    "hold_kernel",
    "divergence_forward_kernel",
    "divergence_backward_kernel",
)
PASSES = {"divergence_forward_kernel": 2}  # over the inputs
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def loss(shape, dtype, dense=False, offset=0, **options):
    x = torch.zeros(math.prod(shape) + offset, dtype=dtype)[offset:].view(shape).requires_grad_()
    target = x.detach() if dense else torch.zeros(shape[:1] + shape[2:], dtype=torch.int64)
    result = fusestep.cross_entropy(x, target, **options)
    (result[0] if options.get("return_stats") else result).sum().backward()


def scores(shape, dtype, temperature=0.7):
    x = torch.zeros(shape, dtype=dtype, requires_grad=True)
    result = fusestep.log_probs(
        x, torch.zeros(shape[0], dtype=torch.int64), temperature=temperature
    )
    (result.log_prob + result.entropy).sum().backward()


def divergence(shape, dtype, beta):
    x = torch.zeros(shape, dtype=dtype, requires_grad=True)
    fusestep.divergence(x, x.detach(), beta=beta, mask=torch.ones(shape[0]).bool()).backward()


def divergence_of_capped_heads():
    x, head = torch.zeros(16, 8, requires_grad=True), torch.zeros(4096, 8)
    heads = fusestep.Head(head, softcap=30.0), fusestep.Head(head, logit_scale=0.5)
    fusestep.linear_divergence(x, heads[0], x, heads[1], beta=0.5)


def through_log_prob():
    inputs = LossInputs(torch.zeros(16, 4096), torch.zeros(16, dtype=torch.int64))
    spec = LossSpec(1, floor=-64.0, unit_mass=True)
    gpu.loss_forward(inputs, spec, log_prob=True)
    gpu.loss_backward(inputs, spec, None, torch.ones(()), None)


def step(dtype, **options):
    param = torch.zeros(4096, dtype=dtype, requires_grad=True)
    param.grad = torch.zeros_like(param)
    optimizer = fusestep.AdamW([param], **options)
    if "max_grad_norm" in options:
        gpu.sum_of_squares([param.grad])
    with mock.patch(
        "fusestep.optim.base.global_sum_of_squares", lambda *_: torch.ones(()).double()
    ):
        optimizer.step()


def muon_step(dtype, **options):
    param = torch.zeros(64, 64, dtype=dtype)
    param.grad = torch.zeros_like(param)
    fusestep.Muon([param], **options).step()


def tracked_steps(kind, dtype, **options):
    """With an average and a report, and then with a weight at rest."""
    param = torch.zeros(64, 64, dtype=dtype)
    param.grad = torch.zeros_like(param)
    optimizer = kind([param], ema_decay=0.99, **options)
    with optimizer.reporting():
        optimizer.step()
    param.grad = None
    optimizer.step()


def skipped_report():
    optimizer = fusestep.AdamW([param := torch.zeros(4096, dtype=BF16)], fused=True)
    param.grad = torch.zeros_like(param)
    optimizer.found_inf = torch.ones(())
    with optimizer.reporting():
        optimizer.step()


def step_with_float16_moments():
    grad, m, v, rounded = torch.zeros(4, 64, dtype=F16)
    options = {"weight_decay_mode": 1, "write_delta": True}
    fusestep.ort.adam_optimizer(0.1, 1, torch.zeros(64), grad, m, v, rounded, **options)


LLAMA, GPT2 = (16, 131072), (16, 50257)
EVERYTHING = {"label_smoothing": 0.1, "softcap": 30.0, "z_loss": 1e-4, "return_stats": True}
WEIGHTS = {"weight": torch.ones(LLAMA[1])}
WITHIN_BUDGET = {
    "bfloat16": lambda: loss(LLAMA, BF16),
    "bfloat16, smoothed": lambda: loss(LLAMA, BF16, label_smoothing=0.1),
    "bfloat16, z-loss": lambda: loss(LLAMA, BF16, z_loss=1e-4),
    "bfloat16, class weights": lambda: loss(LLAMA, BF16, **WEIGHTS),
    "bfloat16, 50,257 classes": lambda: loss(GPT2, BF16),
    "bfloat16, 1,000 classes": lambda: loss((4096, 1000), BF16),
    "float16, dense target": lambda: loss((16, 33712), F16, dense=True),
    "float32": lambda: loss((16, 32000), F32, reduction="none"),
    "float32, 50,257 classes, smoothed, z-loss, class weights": lambda: loss(
        GPT2, F32, label_smoothing=0.1, z_loss=1e-4, weight=torch.ones(GPT2[1])
    ),
    "float32, scores": lambda: scores(GPT2, F32),
    "float32, divergence at beta 0.5": lambda: divergence(GPT2, F32, 0.5),
    "Adam, float32": lambda: step(F32, lr=torch.tensor(0.1)),
    "Adam, masters, clipped": lambda: step(BF16, max_grad_norm=1.0),
    "Adam, stochastic": lambda: step(BF16, weight_update="stochastic", state_dtype=BF16),
    "Adam, split masters": lambda: step(BF16, weight_update="split"),
    "Adam, masters, tracked": lambda: tracked_steps(fusestep.AdamW, BF16),
    "masters, skipped and reported": skipped_report,
    "Muon, 8-bit": lambda: muon_step(BF16, weight_update="stochastic", state_dtype="8bit"),
}
# Arithmetic may limit these, or the work that is done once a row. Each has its own count.
PINNED = {
    "bfloat16, 50,257 classes, smoothed, at an offset": lambda: loss(
        GPT2, BF16, offset=3, label_smoothing=0.1
    ),
    "bfloat16, smoothed, class weights": lambda: loss(LLAMA, BF16, label_smoothing=0.1, **WEIGHTS),
    "bfloat16, softcap": lambda: loss(LLAMA, BF16, softcap=30.0),
    "bfloat16, scores": lambda: scores(LLAMA, BF16),
    "bfloat16, divergence at beta 0": lambda: divergence(LLAMA, BF16, 0),
    "bfloat16, divergence at beta 0.5": lambda: divergence(LLAMA, BF16, 0.5),
    "bfloat16, divergence at beta 1": lambda: divergence(LLAMA, BF16, 1),
    "bfloat16, 17 classes": lambda: loss((4096, 17), BF16),
    "float32, 17 classes": lambda: loss((4096, 17), F32, normalizer=3),
    "bfloat16, 21 classes on axis 1": lambda: loss((2, 21, 64, 64), BF16),
    "float32, 21 classes on axis 1": lambda: loss((2, 21, 64, 64), F32),
    "Adam, 8-bit": lambda: step(BF16, weight_update="stochastic", state_dtype="8bit"),
}
WITHOUT_BUDGET = {
    "float64": lambda: loss((16, 32000), F64),
    "every option": lambda: loss(
        LLAMA, BF16, sample_weight=torch.ones(16), **WEIGHTS, **EVERYTHING
    ),
    "one row of one class": lambda: loss((1, 1), F32),
    "divergence, float64": lambda: divergence((16, 1000), F64, 0.5),
    "divergence, capped heads": divergence_of_capped_heads,
    "scores, a temperature for each row": lambda: scores(LLAMA, BF16, torch.ones(LLAMA[0])),
    "log_prob": through_log_prob,
    "Adam, float64": lambda: step(F64, amsgrad=True, max_grad_norm=1.0),
    "Adam, 8-bit, tracked": lambda: tracked_steps(
        fusestep.AdamW, BF16, weight_update="stochastic", state_dtype="8bit"
    ),
    "Muon, tracked": lambda: tracked_steps(fusestep.Muon, BF16, weight_update="split"),
    "Adam, float16 moments": step_with_float16_moments,
}
CASES = WITHIN_BUDGET | PINNED | WITHOUT_BUDGET


class Launch(NamedTuple):
    name: str
    arguments: dict[str, Any]
    compiled: Any


def compiled_by(run, capability):
    driver, launches = mock.Mock(), []
    target = GPUTarget(
        *(("cuda", int(capability), 32) if capability.isdigit() else ("hip", capability, 64))
    )
    driver.get_current_device.return_value = driver.get_current_stream.return_value = 0
    driver.get_current_target.return_value = target
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, device, programs, *arguments, **options):
        options = compiler_options(target.warp_size, **options)
        compiled = kernel.warmup(*arguments, grid=(programs,), **options)
        named = dict(zip(kernel.arg_names, arguments, strict=False), **options)
        launches.append(Launch(kernel.__name__, named, compiled))

    for name in ("updates", "cross_entropy", "divergence"):
        module = sys.modules[f"{gpu.__name__}.{name}"]
        module.launch = compile_only
        module.assert_on_device = lambda flag: None
    # Compiling a kernel takes no C compiler; only launching one does.
    with use_backend("gpu"), mock.patch("fusestep._kernels.missing_for_triton", lambda: None):
        run()
    return launches


def instructions_an_element(launch, code, loop):
    """In the main loop; and with the work that is done once a program, for the loss."""
    threads = 32 * launch.compiled.metadata.num_warps
    if "TILE" not in launch.arguments:
        return dict.fromkeys(("loop", "whole"), loop * threads / launch.arguments["BLOCKS"].block)
    tile, classes = launch.arguments["TILE"], launch.arguments["shape"].classes
    if tile.packed:
        return dict.fromkeys(("loop", "whole"), loop * threads / (tile.rows * classes))
    width, part = tile.classes * tile.unroll, launch.arguments.get("PART", classes)
    whole = code.outside_main_loop() * -(-classes // part) + loop * -(-classes // width)
    return {
        "loop": loop * threads / (tile.rows * width),
        "whole": whole * threads / (tile.rows * classes),
    }


def bytes_an_element(launch):
    arguments = launch.arguments
    if launch.name == "squares_kernel":
        return arguments["DTYPE"].itemsize
    if launch.name == "hold_kernel":  # only an average is written
        dtypes = arguments["DTYPES"]
        return sum(dtype.itemsize for dtype in (*dtypes, dtypes.average) if dtype is not None)
    if "DTYPES" in arguments:  # all but the gradient are read and written
        dtypes = arguments["DTYPES"]
        sizes = [dtype.itemsize for dtype in dtypes._replace(scales=None) if dtype is not None]
        only_written = dtypes.weight.itemsize if launch.name == "momentum_kernel" else 0
        return 2 * sum(sizes) - dtypes.grad.itemsize - only_written
    operands = (*arguments["inputs"][:2], arguments.get("out"))
    size = sum(t.itemsize for t in operands if t is not None and t.is_floating_point())
    return size * PASSES.get(launch.name, 1)


def describe_for_rocm(launch):
    """Triton may print an error about inline PTX, and carry on with a wrong kernel."""
    assembly = launch.compiled.asm["amdgcn"]
    assert "inline_asm" not in launch.compiled.asm["ttir"]
    return {
        "kernel": launch.name,
        "registers": int(re.search(r"\.vgpr_count:\s*(\d+)", assembly)[1]),
        "spilled": int(re.search(r"\.vgpr_spill_count:\s*(\d+)", assembly)[1]),
    }


def describe(launch, has_budget):
    if "amdgcn" in launch.compiled.asm:
        return describe_for_rocm(launch)
    usage = disassemble(launch.compiled, "-res-usage")
    report = {
        "kernel": launch.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
    }
    if launch.name in HOT and has_budget:
        code = Code(launch.compiled)
        loop = code.main_loop(PASSES.get(launch.name, 1))
        report |= instructions_an_element(launch, code, len(loop))
        report["bytes"] = bytes_an_element(launch)
        report["barriers"] = sum(text.startswith("BAR") for text in loop)
        report["widths"] = sorted(set(access_widths(loop)))
    return report


def main(capability, cases=CASES):
    for case in cases:
        for launch in compiled_by(CASES[case], str(capability)):
            has_budget = case not in WITHOUT_BUDGET and str(capability) in ("80", "90")
            report = describe(launch, has_budget)
            print(json.dumps({"case": case, **report}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
