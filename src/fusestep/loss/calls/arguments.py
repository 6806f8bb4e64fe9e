"""Checks the losses' arguments, and puts them in the kernels' terms."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..._kernels.contract import FLOAT_DTYPES, LogitTransform, LossSpec, row_shape, working_dtype
from ..._kernels.transfers import refuse_host_read_in_capture, taken_from_caller, to_device
from ..._torch import not_compiled
from ..autograd.schema import as_tensor

REDUCTIONS = ("mean", "sum", "none")
_SIGNED = (torch.int64, torch.int32, torch.int16, torch.int8)
LABEL_DTYPES = (*_SIGNED, torch.uint64, torch.uint32, torch.uint16, torch.uint8)


def check_reduction(reduction: str, allowed: tuple[str, ...] = REDUCTIONS) -> None:
    if reduction not in allowed:
        choices = f"{', '.join(map(repr, allowed[:-1]))} or {allowed[-1]!r}"
        raise ValueError(f"reduction is {reduction!r}: expected {choices}")


def checked_ignore_index(ignore_index: int) -> int:
    if not isinstance(ignore_index, int) and not hasattr(ignore_index, "__index__"):
        raise TypeError(f"ignore_index is {ignore_index!r}: expected an integer")
    if isinstance(ignore_index, Tensor):
        refuse_host_read_in_capture("ignore_index", ignore_index)
    if not -(2**63) <= int(ignore_index) < 2**63:
        raise ValueError(f"ignore_index is {ignore_index}: expected a 64-bit integer")
    return int(ignore_index)


def _number(name: str, value: Any) -> float:
    if isinstance(value, (float, int, Real, torch.SymInt, torch.SymFloat)):
        return float(value)
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}: expected a number")
    if value.numel() != 1:
        raise ValueError(f"{name} has shape {list(value.shape)}: expected one number")
    if value.requires_grad or unpack_dual(value).tangent is not None:
        remedy = "detach it"
        if name.endswith("logit_scale"):
            remedy = "to learn it, multiply the input by it instead"
        raise TypeError(f"{name} is a Tensor that needs a gradient, and would get none: {remedy}")
    if torch.compiler.is_exporting():
        raise ValueError(f"{name} is a Tensor, but an exported program needs it to be a number")
    return _tensor_that_should_be_a_number(name, value)


@not_compiled
def _tensor_that_should_be_a_number(name: str, value: Tensor) -> float:
    """It breaks a compiled graph. With `fullgraph`, torch's error gives this function's name."""
    refuse_host_read_in_capture(name, value)
    return float(value.item())


def checked_transform(logit_scale: float, softcap: float | None, owner: str = "") -> LogitTransform:
    """`owner` goes before the arguments' names."""
    scale = _number(f"{owner}logit_scale", logit_scale)
    if not -math.inf < scale < math.inf:
        raise ValueError(f"{owner}logit_scale is {logit_scale}: expected a finite number")
    cap = None if softcap is None else _number(f"{owner}softcap", softcap)
    if cap is not None and not 0 < cap < math.inf:
        raise ValueError(f"{owner}softcap is {softcap}: expected None or a finite number above 0")
    return LogitTransform(scale, cap)


def checked_temperature(temperature: float) -> float:
    if not 0 < (number := _number("temperature", temperature)) < math.inf:
        raise ValueError(f"temperature is {temperature}: expected a finite number above 0")
    return number


def tempered(transform: LogitTransform, temperature: float) -> LogitTransform:
    """Dividing by the temperature is the same as dividing both the scale and the softcap."""
    temperature = checked_temperature(temperature)
    scale, softcap = transform
    return LogitTransform(scale / temperature, None if softcap is None else softcap / temperature)


def checked_mask(mask: Tensor | None, logits: Tensor, may_be_on_host: bool) -> Tensor | None:
    if mask is None:
        return None
    on_host = may_be_on_host and isinstance(mask, Tensor) and mask.is_cpu
    check_tensor("mask", mask, None if on_host else logits.device)
    if mask.dtype not in (torch.bool, *LABEL_DTYPES):
        raise TypeError(
            f"mask has dtype {mask.dtype}: expected booleans or integers. Pass mask.bool(); or, to "
            "weight the rows, use reduction='none'"
        )
    if mask.shape != logits.shape[:-1]:
        raise ValueError(
            f"mask has shape {list(mask.shape)}: expected {list(logits.shape[:-1])}, "
            "one for each row"
        )
    return taken_from_caller("mask", mask.bool(), logits.device)


def checked_expectation(expect: str | None, default: str = "rows") -> str:
    if expect not in (None, "rows", "sum", "any"):
        raise ValueError(f"expect is {expect!r}: expected None, 'rows', 'sum' or 'any'")
    return expect or default


def checked_mix(mix: Any) -> tuple[float, float]:
    if not isinstance(mix, (tuple, list)) or len(mix) != 2:
        raise TypeError(
            f"mix is {mix!r}: expected two numbers, the weights of the divergence and of the "
            "cross-entropy"
        )
    soft, hard = (_number("mix", weight) for weight in mix)
    if not (0 <= soft < math.inf and 0 <= hard < math.inf):
        raise ValueError(f"mix is {mix!r}: expected finite numbers, at least 0")
    return soft, hard


def checked_share(name: str, share: float) -> float:
    if not 0 <= (number := _number(name, share)) <= 1:
        raise ValueError(f"{name} is {share}: expected 0 to 1")
    return number


def loss_spec(
    dim: int,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
) -> LossSpec:
    """A cross-entropy's options, checked. From here to the kernel, this is their only form."""
    check_reduction(reduction)
    ignored = checked_ignore_index(ignore_index)
    smoothing = checked_share("label_smoothing", label_smoothing)
    scale, cap = checked_transform(logit_scale, softcap)
    if not 0 <= (penalty := _number("z_loss", z_loss)) < math.inf:
        raise ValueError(f"z_loss is {z_loss}: expected a finite number, at least 0")
    return LossSpec(dim, reduction, ignored, 1.0 - smoothing, smoothing, scale, cap, penalty)


def computed(logits: Any, needed_by: str) -> Any:
    """The logits themselves, unless they are those that a patched model's head has deferred."""
    if type(logits) is Tensor or not hasattr(type(logits), "real_tensor"):
        return logits
    return logits.real_tensor(needed_by)


def check_tensor(name: str, value: Tensor, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        if type(value).__module__.partition(".")[0] == "paddle":
            raise TypeError(
                f"{name} is a Paddle tensor: expected a torch.Tensor. Convert it with "
                f"torch.from_dlpack({name}.detach()). No gradient flows back into Paddle"
            )
        raise TypeError(f"{name} is a {type(value).__name__}: expected a torch.Tensor")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} is sparse or nested: expected a dense (strided) tensor")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}: expected the input's device, {device}")


def check_floating(name: str, value: Tensor, device: torch.device | None = None) -> None:
    check_tensor(name, value, device)
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} has dtype {value.dtype}: expected float32, float64, bfloat16 or float16"
        )


def class_axis(dim: int | None, rank: int) -> int:
    if rank == 0:
        raise ValueError("input has no dimensions: expected at least a class axis")
    if dim is None:
        return min(1, rank - 1)
    if not -rank <= dim < rank:
        raise IndexError(
            f"dim is {dim}: expected {-rank} to {rank - 1} for an input of rank {rank}"
        )
    return int(dim) % rank


def checked_target(
    target: Tensor, shape: Sequence[int], dim: int, device: torch.device | None
) -> Tensor:
    """`shape` is the logits'."""
    check_tensor("target", target, device)
    if target.dtype in FLOAT_DTYPES:
        if target.shape != tuple(shape):
            raise ValueError(
                f"target is {target.dtype} with shape {list(target.shape)}: expected "
                f"probabilities of the logits' shape, {list(shape)}, or integer labels"
            )
        return target
    if target.dtype not in LABEL_DTYPES:
        raise TypeError(
            f"target has dtype {target.dtype}: expected integer labels or floating probabilities"
        )
    rows = row_shape(shape, dim)
    if target.shape != rows and not (rows == () and target.shape == (1,)):
        hint = ". If the classes are last, pass dim=-1" if target.shape == shape[:-1] else ""
        raise ValueError(
            f"target has shape {list(target.shape)}: expected {list(rows)}, a label for each row "
            f"of logits {list(shape)} with classes on axis {dim}{hint}"
        )
    return target if target.dtype is torch.int64 else target.long()


def checked_weight(
    name: str, weight: Tensor | None, shape: Sequence[int], each: str, like: Tensor
) -> Tensor | None:
    if weight is None:
        return None
    check_tensor(name, weight, like.device)
    if weight.is_complex():
        raise TypeError(f"{name} has dtype {weight.dtype}: expected real numbers")
    if weight.shape != tuple(shape):
        raise ValueError(
            f"{name} has shape {list(weight.shape)}: expected {list(shape)}, one for each {each}"
        )
    return weight.to(working_dtype(like.dtype))


def broadcasts_to_rows(shape: Sequence[int], rows: Sequence[int]) -> bool:
    """Axes of size 1 broadcast. Missing axes do not, since (B,) could pass for the tokens' axis."""
    sizes = zip(shape, rows, strict=False)
    return len(shape) in (0, len(rows)) and all(size in (full, 1) for size, full in sizes)


def _checked_sample_weight(weight: Tensor, rows: Sequence[int], like: Tensor) -> Tensor | None:
    check_tensor("sample_weight", weight)
    if broadcasts_to_rows(weight.shape, rows) and weight.shape != tuple(rows):
        weight = weight.expand(rows)
    return checked_weight("sample_weight", weight, rows, "row (an axis of size 1 broadcasts)", like)


def checked_tensors(
    logits: Tensor,
    spec: LossSpec,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    normalizer: float | Tensor | None,
    host_labels: bool = False,
) -> tuple[Any, ...]:
    """A cross-entropy's tensors after the logits, whose values are not read."""
    shape = logits.shape
    target = checked_target(target, shape, spec.dim, None if host_labels else logits.device)
    target = taken_from_caller("target", target, logits.device)
    if spec.ignore_index is not None and spec.ignore_index >= 0 and target.is_floating_point():
        raise ValueError(
            f"ignore_index is {spec.ignore_index}, but target holds probabilities, not labels: "
            "give those rows a sample_weight of 0 instead"
        )
    if weight is not None:
        weight = checked_weight("weight", weight, (shape[spec.dim],), "class", logits)
    if sample_weight is not None:
        sample_weight = _checked_sample_weight(sample_weight, row_shape(shape, spec.dim), logits)
    if normalizer is not None:
        normalizer = checked_normalizer(normalizer, spec.reduction, logits)
    return target, weight, sample_weight, normalizer


def checked_normalizer(normalizer: float | Tensor, reduction: str, like: Tensor) -> Tensor:
    if reduction != "mean":
        raise ValueError(
            f"normalizer replaces the mean's divisor, but reduction is {reduction!r}: "
            "expected 'mean'"
        )
    dtype = working_dtype(like.dtype)
    if not isinstance(normalizer, Tensor):
        return as_tensor(_number("normalizer", normalizer), dtype, like.device)
    check_tensor("normalizer", normalizer)
    if normalizer.numel() != 1:
        raise ValueError(f"normalizer has shape {list(normalizer.shape)}: expected one element")
    normalizer = taken_from_caller("normalizer", normalizer, like.device)
    return to_device(normalizer.to(dtype).reshape(()), like.device)
