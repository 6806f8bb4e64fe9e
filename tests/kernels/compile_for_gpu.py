"""Compiles the GPU kernels with no GPU, and prints a JSON line about each. A script, not a test.

The real launch code runs on CPU tensors, so Triton specialises just as it would on a device.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import fusestep
from fusestep._kernels import gpu, updates, use_backend
from fusestep._kernels.contract import AdamSpec, LossInputs, LossSpec

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def loss(shape, dtype, dense=False, **options):
    x = torch.zeros(shape, dtype=dtype, requires_grad=True)
    target = x.detach() if dense else torch.zeros(shape[:1] + shape[2:], dtype=torch.int64)
    result = fusestep.cross_entropy(x, target, **options)
    (result[0] if options.get("return_stats") else result).sum().backward()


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


def step_with_float16_moments():
    roles = ("exp_avg", "exp_avg_sq", "rounded", "grad")
    tensors = dict(zip(roles, torch.zeros(4, 64, dtype=F16), strict=True), weight=torch.zeros(64))
    spec = AdamSpec(0.1, 0.9, 0.99, 1e-8, step=1, decay_after=True, write_delta=True)
    updates.run_adam(updates.describe(tensors, {role: role for role in tensors}), spec)


EVERYTHING = {"label_smoothing": 0.1, "softcap": 30.0, "z_loss": 1e-4, "return_stats": True}
CASES = {
    "wide bfloat16": lambda: loss((16, 131072), BF16),
    "wide float32": lambda: loss((16, 32000), F32, reduction="none"),
    "wide float64": lambda: loss((16, 32000), F64),
    "dense float16": lambda: loss((16, 33712), F16, dense=True),
    "every option": lambda: loss(
        (16, 32000), BF16, weight=torch.ones(32000), sample_weight=torch.ones(16), **EVERYTHING
    ),
    "narrow": lambda: loss((4096, 16), F32, normalizer=3),
    "unaligned narrow": lambda: loss((4096, 17), F32),
    "unaligned wide": lambda: loss((16, 50257), BF16),
    "one row of one class": lambda: loss((1, 1), F32),
    "classes on axis 1": lambda: loss((2, 21, 64, 64), F32),
    "log_prob": through_log_prob,
    "adam float32": lambda: step(F32, lr=torch.tensor(0.1)),
    "adam float64": lambda: step(F64, amsgrad=True, max_grad_norm=1.0),
    "adam master": lambda: step(BF16, max_grad_norm=1.0),
    "adam stochastic": lambda: step(BF16, weight_update="stochastic", state_dtype=BF16),
    "adam float16 moments": step_with_float16_moments,
}


def describe(compiled):
    ptx = compiled.asm["ptx"]
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(compiled.asm["cubin"])
        log = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin])
    sixteen_bytes = r"\.global[.\w:]*\.(?:v4\.[bf]32|v2\.[bf]64)"
    return {
        "registers": int(re.search(rb"REG:(\d+)", log)[1]),
        "spilled": int(re.search(rb"STACK:(\d+)", log)[1]),
        "vector_loads": len(re.findall("ld" + sixteen_bytes, ptx)),
        "vector_stores": len(re.findall("st" + sixteen_bytes, ptx)),
    }


def main(capability):
    driver = mock.Mock()
    driver.get_current_device.return_value = driver.get_current_stream.return_value = 0
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, device, programs, /, **arguments):
        compiled = kernel.warmup(grid=(programs,), **{"enable_fp_fusion": True, **arguments})
        print(json.dumps({"case": case, "kernel": kernel.__name__, **describe(compiled)}))

    for module in (sys.modules[f"{gpu.__name__}.{name}"] for name in ("adam", "cross_entropy")):
        module.launch = compile_only
        module.assert_on_device = lambda flag: None
    with use_backend("gpu"):
        for case, run in CASES.items():  # noqa: B007
            run()
