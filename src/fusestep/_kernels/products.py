"""Matrix products in one dtype, by the quickest GEMM that the device has."""

import torch
from torch import Tensor

from . import backend_for, cpu
from .cpu import gemm


def sums_in_float16() -> bool:
    """Whether CUDA's float16 GEMMs do, as the user may ask. They then refuse a float32 result."""
    return torch.backends.cuda.matmul.allow_fp16_accumulation


def multiply(out: Tensor, a: Tensor, b: Tensor, beta: float = 0, alpha: float = 1) -> Tensor:
    """out = alpha * a @ b + beta * out, for matrices or stacks of them. Returns `out`.

    If `beta` is 0, `out` may hold anything. It must not overlap `a` or `b`.
    """
    if backend_for(out.device) is cpu and gemm.is_worthwhile(out, a, b):
        gemm.multiply(out, a, b, beta, alpha)
        return out
    if out.dtype is torch.float16 and out.is_cuda and sums_in_float16():
        return out.copy_(multiply(out.float(), a.float(), b.float(), beta, alpha))
    return (out.addmm_ if out.ndim == 2 else out.baddbmm_)(a, b, beta=beta, alpha=alpha)
