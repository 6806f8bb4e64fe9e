"""No CPU kernel reads or writes a byte outside its tensors."""

import platform
import re
import sys

import pytest
import torch
from llvmlite.binding import llvm_version_info

from tests.helpers import run_python


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize(  # the last two add no kind of access
    "dtype",
    [torch.float32, torch.bfloat16]
    + [pytest.param(dtype, marks=pytest.mark.slow) for dtype in (torch.float64, torch.float16)],
    ids=str,
)
def test_every_tensor_may_touch_a_protected_page(dtype):
    code = f"import torch; from tests.kernels.protected_pages import main; main({dtype})"
    assert run_python(code, timeout=900, PYTHONFAULTHANDLER=1).returncode == 0


PRINT_ASSEMBLY = """
    import torch
    from fusestep._kernels.cpu.build import compile_kernel
    from fusestep._kernels.cpu.jobs import UpdateDtypes, UpdateVariant, LossVariant

    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        lanes = 32 if dtype is torch.float64 else 64
        dense = LossVariant(dtype, dtype, lanes, lanes, False, True, *[False] * 7)
        adam = UpdateVariant(UpdateDtypes(*[dtype] * 4))
        variants = {"loss_forward": dense, "loss_backward": dense, "adam": adam}
        for name, variant in {**variants, "sum_of_squares": dtype}.items():
            print(compile_kernel(name, variant, "kernel")._library.get_asm_str(), end="\\f")
"""
# Tensors are read with unaligned moves. Constants and spills are aligned, or on the stack.
TENSOR_LOAD = re.compile(r"vmov(?:up[sd]|dqu\d*)\s+[-\d]*\((?!%rsp).*\), %[xyz]mm.*")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86")
@pytest.mark.parametrize(
    "processor", ["znver4", pytest.param("sapphirerapids", marks=pytest.mark.slow)]
)
def test_tails_keep_their_masks_in_the_assembly(processor):
    """This needs no such processor. #APP marks the barrier that follows each tail's load."""
    if processor == "znver4" and llvm_version_info < (16,):
        pytest.skip("this numba's LLVM does not know it")
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": "+fma,+f16c"}
    kernels = run_python(PRINT_ASSEMBLY, **target).stdout.split("\f")[:-1]
    assert len(kernels) == 12
    for assembly in kernels:
        blocks = re.split(r"^\.LBB.*|^\tj\w+\t.*", assembly, flags=re.MULTILINE)
        tails = [tail for block in blocks for tail in block.split("#APP")[:-1]]
        assert tails
        for tail in tails:
            loads = TENSOR_LOAD.findall(tail)
            assert loads and all("{%k" in load for load in loads), tail
