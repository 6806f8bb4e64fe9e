"""Matrix products in one dtype, by the quickest GEMM that the device has."""

from torch import Tensor

from . import backend_for, cpu
from .cpu import gemm


def multiply(out: Tensor, a: Tensor, b: Tensor, beta: float = 0, alpha: float = 1) -> Tensor:
    """out = alpha * a @ b + beta * out, for matrices or stacks of them. Returns `out`.

    If `beta` is 0, `out` may hold anything. It must not overlap `a` or `b`.
    """
    if backend_for(out.device) is cpu and gemm.is_worthwhile(out, a, b):
        gemm.multiply(out, a, b, beta, alpha)
        return out
    return (out.addmm_ if out.ndim == 2 else out.baddbmm_)(a, b, beta=beta, alpha=alpha)
