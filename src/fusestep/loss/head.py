"""`Head`, and the checks of the linear losses' operands."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.contract import FLOAT_DTYPES, LogitTransform
from .calls.arguments import check_floating, checked_transform
from .linear.driver import Options
from .linear.gemms import default_gemm_dtype
from .linear.operands import Operands


class Head(NamedTuple):
    """A vocabulary head. Wherever one is wanted, a bare weight will do too.

        logits = softcap * tanh(logit_scale * (input @ weight.T + bias) / softcap)

    Attributes:
        weight: (classes, features); or a tuple of such parts, which stand side by side and are
            never really joined. Each has its own dtype, and gets a gradient only if it needs one.
        bias: (classes,).
        logit_scale: As Cohere's models have.
        softcap: As Gemma's have. None leaves the tanh out.

    Examples:
        LoRA on a frozen head is a head of two parts.

        >>> import fusestep
        >>> x, frozen, a = torch.ones(3, 4), torch.zeros(10, 4), torch.ones(2, 4)
        >>> b = torch.zeros(10, 2, requires_grad=True)
        >>> both = torch.cat([x, x @ a.T], -1)
        >>> fusestep.linear_cross_entropy(both, Head((frozen, b)), torch.arange(3)).backward()
        >>> b.grad.shape
        torch.Size([10, 2])
    """

    weight: Tensor | tuple[Tensor, ...]
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None


def checked_head(
    head: Head | Tensor, input: Tensor, prefix: str = ""
) -> tuple[Operands, LogitTransform]:
    """The operands, and what follows their product. `prefix` is that of the arguments' names."""
    name = f"{prefix}head"
    if not isinstance(head, (Head, Tensor)):
        is_module = isinstance(head, torch.nn.Module)
        hint = ", as in Head(module.weight, module.bias)" if is_module else ""
        raise TypeError(f"{name} is a {type(head).__name__}: expected a weight or a Head{hint}")
    head = head if isinstance(head, Head) else Head(head)
    operands = checked_operands(
        input, head, (f"{prefix}input", f"{name}'s weight", f"{name}'s bias")
    )
    if operands.parts[0].ndim != 2:
        raise ValueError(
            f"{name}'s weight has shape {list(operands.parts[0].shape)}: "
            "expected (classes, features)"
        )
    return operands, checked_transform(head.logit_scale, head.softcap, f"{name}'s ")


def checked_operands(input: Tensor, head: Head, names: tuple[str, str, str]) -> Operands:
    input_name, weight_name, bias_name = names
    check_floating(input_name, input)
    parts = tuple(head.weight) if isinstance(head.weight, (tuple, list)) else (head.weight,)
    for part in parts:
        check_floating(weight_name, part, input.device)
    if input.ndim < 1 or not _make_a_head(parts, input.shape[-1]):
        shapes = " beside ".join(str(list(part.shape)) for part in parts) or "with no parts"
        raise ValueError(
            f"{input_name} has shape {list(input.shape)} and {weight_name} {shapes}: "
            "expected (..., features) and (classes, features)"
        )
    if head.bias is not None:
        check_floating(bias_name, head.bias, input.device)
        if head.bias.shape != parts[0].shape[:-1]:
            raise ValueError(
                f"{bias_name} has shape {list(head.bias.shape)}: "
                f"expected {list(parts[0].shape[:-1])}"
            )
    return Operands(input, head.bias, parts)


def _make_a_head(parts: Sequence[Tensor], features: int) -> bool:
    if len(parts) == 1:
        return parts[0].ndim >= 2 and parts[0].shape[-1] == features
    fit = all(part.ndim == 2 and part.shape[0] == parts[0].shape[0] for part in parts)
    return len(parts) > 1 and fit and sum(part.shape[1] for part in parts) == features


def checked_options(
    heads: Sequence[Operands], max_scratch_bytes: int | None, gemm_dtype: torch.dtype | None
) -> Options:
    check_gemm_options(max_scratch_bytes, gemm_dtype)
    if gemm_dtype is not None:
        return Options(gemm_dtype, max_scratch_bytes)
    dtype = _default_dtype(heads[0])
    for teacher in heads[1:]:
        dtype = torch.promote_types(dtype, _default_dtype(teacher))
    return Options(dtype, max_scratch_bytes)


def _default_dtype(head: Operands) -> torch.dtype:
    """The first part sets it, or a float32 adapter would slow down a whole 16-bit head."""
    has_float64 = any(part.dtype is torch.float64 for part in head.parts)
    weight = torch.float64 if has_float64 else head.parts[0].dtype
    return default_gemm_dtype(head.hidden.dtype, weight, head.hidden.device)


def check_gemm_options(scratch: int | None, dtype: torch.dtype | None) -> None:
    if scratch is not None and not (isinstance(scratch, int) and scratch > 0):
        raise ValueError(f"max_scratch_bytes is {scratch!r}: expected None or an integer above 0")
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"gemm_dtype is {dtype!r}: expected None, torch.float32, float64, bfloat16 or float16"
        )
