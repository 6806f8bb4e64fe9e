"""What each device's GEMMs are quick at, and what they can give."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels import products
from ..._kernels.contract import working_dtype
from ..._kernels.products import sums_in_float16
from ..._torch import constant_when_compiled

PROCESSOR: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
# AVX512-BF16, AMX or Arm's BF16. Without one, bfloat16 GEMMs are many times slower than float32.
HAS_BFLOAT16_HARDWARE = torch.backends.mkldnn.is_available() and any(
    PROCESSOR.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16")
)


@constant_when_compiled  # A graph cannot read the setting. `multiply` asks again as it runs.
def _has_gemms(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the device has hardware for GEMMs of a 16-bit dtype that sum in float32."""
    if device.type == "cuda" and dtype is torch.float16:
        return not sums_in_float16()
    if device.type == "cuda":  # `is_bf16_supported` is true on a T4 too, which only emulates it
        return torch.cuda.get_device_properties(device).major >= 8
    return device.type == "cpu" and dtype is torch.bfloat16 and HAS_BFLOAT16_HARDWARE


def default_gemm_dtype(
    hidden: torch.dtype, weight: torch.dtype, device: torch.device
) -> torch.dtype:
    """What torch's own GEMM would take, if the device is quick at that; or else a wide one."""
    dtype = torch.promote_types(hidden, weight)
    if device.type not in ("cpu", "cuda") or dtype is torch.float64:
        return working_dtype(dtype)
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    return dtype if dtype.itemsize == 2 and _has_gemms(dtype, device) else working_dtype(dtype)


def rounds_products(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether each call's result is rounded to 16 bits. CUDA can give it in float32."""
    return dtype is torch.bfloat16 and device.type == "cpu"


def widens_operands(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `multiply` has to, for want of a GEMM in this dtype."""
    return not (dtype.itemsize > 2 or rounds_products(dtype, device) or _has_gemms(dtype, device))


def alignment(device: torch.device) -> int:
    """In elements. cuBLAS leaves its fast kernels for sizes and strides that are not aligned."""
    return 1 if device.type == "cpu" else 128


class Gemms(NamedTuple):
    """What a plan needs to know of a device's GEMMs in one dtype."""

    dtype: torch.dtype  # of the operands
    real: torch.dtype  # float32 or wider
    product_dtype: torch.dtype  # the widest that a result can have
    rounds: bool  # Each result is rounded to 16 bits.
    lifts: bool  # The dtype's range is too small for a gradient as it is: see `scaling`.
    alignment: int
    on_cpu: bool


def gemms_on(device: torch.device, dtype: torch.dtype) -> Gemms:
    rounds = rounds_products(dtype, device)
    real = working_dtype(dtype)
    return Gemms(
        dtype,
        real,
        product_dtype=dtype if rounds else real,
        rounds=rounds,
        lifts=dtype is torch.float16,
        alignment=alignment(device),
        on_cpu=device.type == "cpu",
    )


def multiply(out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    """out = a @ b, or out += a @ b. It is rounded once, to the dtype of `out`."""
    if a.dtype is out.dtype:
        products.multiply(out, a, b, beta=int(add))
    elif a.is_cuda and _has_gemms(a.dtype, a.device):
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)
    else:
        products.multiply(out, a.to(out.dtype), b.to(out.dtype), beta=int(add))
