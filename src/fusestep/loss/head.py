"""`Head`, and the checks of the linear losses' operands."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.contract import FLOAT_DTYPES, LogitTransform
from .arguments import check_floating, checked_transform


class Head(NamedTuple):
    """A vocabulary head. Wherever one is wanted, a bare weight will do too.

        logits = softcap * tanh(logit_scale * (input @ weight.T + bias) / softcap)

    Attributes:
        weight: (classes, features).
        bias: (classes,).
        logit_scale: As Cohere's models have.
        softcap: As Gemma's have. None leaves the tanh out.

    Examples:
        >>> linear = torch.nn.Linear(4, 10)
        >>> Head(linear.weight, linear.bias, softcap=30.0).logit_scale
        1.0
    """

    weight: Tensor
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None


def checked_head(
    head: Head | Tensor, input: Tensor, prefix: str = ""
) -> tuple[tuple[Tensor, Tensor, Tensor | None], LogitTransform]:
    """The operands, and what follows their product. `prefix` is that of the arguments' names."""
    name = f"{prefix}head"
    if not isinstance(head, (Head, Tensor)):
        is_module = isinstance(head, torch.nn.Module)
        hint = ", as in Head(module.weight, module.bias)" if is_module else ""
        raise TypeError(f"{name} is a {type(head).__name__}: expected a weight or a Head{hint}")
    weight, bias, scale, softcap = head if isinstance(head, Head) else Head(head)
    check_operands(input, weight, bias, (f"{prefix}input", f"{name}'s weight", f"{name}'s bias"))
    if weight.ndim != 2:
        raise ValueError(
            f"{name}'s weight has shape {list(weight.shape)}: expected (classes, features)"
        )
    return (input, weight, bias), checked_transform(scale, softcap, f"{name}'s ")


def check_operands(
    input: Tensor, weight: Tensor, bias: Tensor | None, names: tuple[str, str, str]
) -> None:
    check_floating(names[0], input)
    check_floating(names[1], weight, input.device)
    if input.ndim < 1 or weight.ndim < 2 or input.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"{names[0]} has shape {list(input.shape)} and {names[1]} {list(weight.shape)}: "
            "expected (..., features) and (classes, features)"
        )
    if bias is not None:
        check_floating(names[2], bias, input.device)
        if bias.shape != weight.shape[:-1]:
            raise ValueError(
                f"{names[2]} has shape {list(bias.shape)}: expected {list(weight.shape[:-1])}"
            )


def check_gemm_options(scratch: int | None, dtype: torch.dtype | None) -> None:
    if scratch is not None and not (isinstance(scratch, int) and scratch > 0):
        raise ValueError(f"max_scratch_bytes is {scratch!r}: expected None or an integer above 0")
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"gemm_dtype is {dtype!r}: expected None, torch.float32, float64, bfloat16 or float16"
        )


def blank_logits(input: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Their shape, dtype and device, for checks. They take no memory."""
    blank = torch.empty((), dtype=dtype, device=input.device)
    return blank.expand(*input.shape[:-1], weight.shape[0])
