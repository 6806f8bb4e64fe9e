"""Paddle's cross-entropy functions: each works out row weights and a divisor for the one core."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._kernels.contract import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    LossSpec,
    row_shape,
    working_dtype,
)
from .._kernels.labels import assert_on_device, asserts_on_device, bad_labels, label_error
from .._kernels.reference.sums import sum_all
from ..loss.calls.arguments import check_tensor
from ..loss.calls.entry_points import CROSS_ENTROPY
from ..loss.rows.cross_entropy import CrossEntropy
from ..loss.rows.weights import label_weights, live_rows, reduced
from .options import CPU_FLOOR, LOG_OF_ZERO, Options


class _Target(NamedTuple):
    """The target in the core's terms, and what Paddle makes of each row."""

    target: Tensor
    spec: LossSpec
    shape: torch.Size  # of the unreduced loss
    dtype: torch.dtype
    weight: Tensor | None = None
    repeats: Tensor | int = 1  # how many times the row's weight enters the mean's divisor


def _checked_options(
    input: Tensor, label: Tensor, weight: Tensor | None, options: Options
) -> Options:
    options = options.checked()
    check_tensor("input", input)
    check_tensor("label", label, input.device)
    emulate = options.emulate or ("cpu" if input.is_cpu else "gpu")
    if input.dtype not in FLOAT_DTYPES or (emulate == "cpu" and input.dtype in HALF_DTYPES):
        raise RuntimeError(
            f"input has dtype {input.dtype}: expected float32 or float64 "
            "(or, with emulate='gpu', float16 or bfloat16)"
        )
    if input.ndim == 0:
        raise ValueError("input has no dimensions: expected at least a class axis")
    if not -input.ndim <= options.axis < input.ndim:
        raise ValueError(f"axis is {options.axis}: expected {-input.ndim} to {input.ndim - 1}")
    axis = options.axis % input.ndim
    if weight is not None:
        check_tensor("weight", weight, input.device)
        if weight.shape != (input.shape[axis],):
            raise ValueError(
                f"weight has shape {list(weight.shape)}: expected [{input.shape[axis]}]"
            )
        if weight.dtype not in FLOAT_DTYPES:
            raise RuntimeError(f"weight has dtype {weight.dtype}: expected a floating one")
    return options._replace(axis=axis, emulate=emulate)


def _with_one(shape: torch.Size, axis: int) -> torch.Size:
    return torch.Size((*shape[:axis], 1, *shape[axis + 1 :]))


def _indices(label: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    if label.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"label has dtype {label.dtype}: expected int64 or int32 class indices")
    if label.shape not in shapes:
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"label has shape {list(label.shape)}: expected {expected}")
    return label.long()


def _require_in_range(labels: Tensor, classes: int, ignored: int | None, kind: type) -> None:
    if asserts_on_device(labels):
        assert_on_device(~bad_labels(labels, classes, ignored).any())
    elif error := label_error(labels, classes, ignored):
        raise kind(str(error).replace("target", "label", 1))


def _hard_rows(
    input: Tensor, label: Tensor, weight: Tensor | None, spec: LossSpec, ignore_index: int
) -> _Target:
    short = row_shape(input.shape, spec.dim)
    labels = _indices(label, short, _with_one(input.shape, spec.dim)).reshape(short)
    rows = _Target(labels, spec._replace(ignore_index=ignore_index), label.shape, input.dtype)
    if weight is not None:
        # A vector's weight is 0-D, and in Paddle that does not widen the result.
        dtype = torch.promote_types(input.dtype, weight.dtype) if short else input.dtype
        return rows._replace(weight=label_weights(labels, weight, rows.spec), dtype=dtype)
    return rows if ignore_index < 0 else rows._replace(repeats=labels != ignore_index)


def _smoothed(label: Tensor, width: int, options: Options) -> Tensor:
    """Paddle holds epsilon as float32, and on a CPU the two constants made from it as well."""
    epsilon = torch.tensor(options.label_smoothing, dtype=torch.float32, device="cpu")
    if options.emulate == "gpu":
        epsilon = epsilon.to(working_dtype(label.dtype))
    return label * (1 - epsilon) + epsilon / width


def _smoothed_index_rows(
    input: Tensor, labels: Tensor, weight: Tensor | None, spec: LossSpec, options: Options
) -> _Target:
    """The smoothed one-hot rows hold just two values, so they need not be built."""
    classes = input.shape[-1]
    ignore_index = options.ignore_index
    levels = torch.tensor([0, 1], dtype=torch.float32, device="cpu")
    off, on = _smoothed(levels, classes, options).to(input.dtype).tolist()
    spec = spec._replace(target_scale=on - off, smoothing=off * classes)
    count = 1 if ignore_index < 0 else (on != ignore_index) + (classes - 1) * (off != ignore_index)
    rows = _Target(labels, spec, _with_one(input.shape, spec.dim), input.dtype, repeats=count)
    if weight is None:
        return rows
    wide = weight.to(working_dtype(weight.dtype))
    row_weight = off * wide.sum() + (on - off) * label_weights(labels, wide, spec)
    return rows._replace(weight=row_weight, dtype=weight.dtype)


def _soft_rows(
    input: Tensor, label: Tensor, weight: Tensor | None, spec: LossSpec, options: Options
) -> _Target:
    """One-hot encoding, smoothing and class weights use the last axis, whatever `axis` is."""
    width = input.shape[-1]
    if options.smooths and label.ndim == input.ndim - 1:
        labels = _indices(label, input.shape[:-1])
        _require_in_range(labels, width, None, ValueError)
        in_kernel = spec.dim == input.ndim - 1 and options.use_softmax and input.numel() > 0
        if in_kernel and not torch.compiler.is_compiling():  # it reads its constants from a tensor
            return _smoothed_index_rows(input, labels, weight, spec, options)
        label = (labels[..., None] == torch.arange(width, device=labels.device)).float()
    if label.shape != input.shape:
        raise ValueError(
            f"label has shape {list(label.shape)}: expected input's, {list(input.shape)}"
        )
    if options.smooths:
        if label.dtype not in (torch.float32, torch.float64, input.dtype):
            raise RuntimeError(f"label has dtype {label.dtype}: smoothing needs float32 or float64")
        label = _smoothed(label, width, options).to(input.dtype)
    elif label.dtype != input.dtype:
        raise ValueError(f"label has dtype {label.dtype}: expected input's, {input.dtype}")

    ignore_index = options.ignore_index
    count: Tensor | int = 1
    if ignore_index >= 0 and options.reduction == "mean":
        count = (label != ignore_index).sum(spec.dim)
    rows = _Target(
        label.detach(), spec, _with_one(input.shape, spec.dim), input.dtype, repeats=count
    )
    if weight is None:
        return rows
    if width != len(weight):
        raise ValueError(
            f"weight has {len(weight)} elements, but with soft labels Paddle applies it to the "
            f"last axis, which has {width}"
        )
    with torch.autocast(input.device.type, enabled=False):
        row_weight = label.to(weight.dtype) @ weight
    short = row_shape(input.shape, spec.dim)
    return rows._replace(weight=row_weight.reshape(short), dtype=weight.dtype)


def _log_of_probability(p: Tensor) -> Tensor:
    log = p.log()
    with torch.no_grad():  # the gradient stays 1 / p
        log.masked_fill_(p == 0, LOG_OF_ZERO)
    return log


def _losses_without_softmax(input: Tensor, rows: _Target) -> Tensor:
    p = input.to(working_dtype(input.dtype))
    axis = rows.spec.dim
    if rows.target.is_floating_point():
        return -(rows.target * _log_of_probability(p)).sum(axis)
    _require_in_range(rows.target, p.shape[axis], rows.spec.ignore_index, IndexError)
    ignored = ~live_rows(rows.target, rows.spec)
    picked = p.gather(axis, rows.target.masked_fill(ignored, 0).unsqueeze(axis)).squeeze(axis)
    return 0 - _log_of_probability(picked.masked_fill(ignored, 1))


def _loss(input: Tensor, label: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    floor = CPU_FLOOR if options.emulate == "cpu" else None
    spec = LossSpec(options.axis, options.reduction, floor=floor, unit_mass=True)
    if options.soft:
        rows = _soft_rows(input, label, weight, spec, options)
    else:
        rows = _hard_rows(input, label, weight, spec, options.ignore_index)
    if input.numel() == 0:
        if spec.reduction == "mean":
            return input.mean().to(rows.dtype)
        loss = reduced(input.sum(spec.dim), spec.reduction, None)
        return (loss.reshape(rows.shape) if spec.reduction == "none" else loss).to(rows.dtype)

    real = working_dtype(input.dtype)
    row_weight = None if rows.weight is None else rows.weight.to(real)
    divisor = None
    if spec.reduction == "mean":
        shares = (
            input.new_ones(rows.shape.numel(), dtype=real) if row_weight is None else row_weight
        )
        count = rows.repeats.reshape(-1) if isinstance(rows.repeats, Tensor) else rows.repeats
        divisor = sum_all(shares.reshape(-1) * count).to(real)
        divisor = divisor + (divisor == 0)
    if options.use_softmax:
        tensors = (input, rows.target, None, row_weight, divisor)
        (loss,) = CROSS_ENTROPY.on_logits(CrossEntropy(rows.spec), tensors)
    else:
        losses = _losses_without_softmax(input, rows)
        loss = reduced(
            losses if row_weight is None else losses * row_weight, spec.reduction, divisor
        )
    return (loss.reshape(rows.shape) if spec.reduction == "none" else loss).to(rows.dtype)


def cross_entropy(
    input: Tensor,
    label: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
    name: str | None = None,
    *,
    target: Tensor | None = None,
    emulate: str | None = None,
) -> Tensor:
    """`paddle.nn.functional.cross_entropy`: Paddle's loss, gradient, shape and dtype.

    A row's loss is -sum(label * log_softmax(input)) along `axis`, times the row's weight. `label`
    holds a class for each row, with or without an axis of size 1; or, if it is soft, has `input`'s
    shape. docs/paddle.md lists where the weights and the mean differ from torch's.

    Args:
        target: Paddle's other name for `label`.
        emulate: "cpu" or "gpu", whose kernels differ in Paddle. None follows `input`'s device.

    Examples:
        >>> logits = torch.tensor([[1.0, 2.0, 3.0], [1.0, 0.0, -1.0]])
        >>> cross_entropy(logits, torch.tensor([2, -100]))  # the ignored row counts in the mean
        tensor(0.2038)
    """
    if (label is None) == (target is None):
        raise TypeError("expected exactly one of label and its alias, target")
    label = target if label is None else label
    assert label is not None
    options = Options(
        ignore_index, reduction, soft_label, axis, use_softmax, label_smoothing, emulate
    )
    return _loss(input, label, weight, _checked_options(input, label, weight, options))


def softmax_with_cross_entropy(
    logits: Tensor,
    label: Tensor,
    soft_label: bool = False,
    ignore_index: int = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
    *,
    emulate: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`paddle.nn.functional.softmax_with_cross_entropy`: unreduced, with size 1 on `axis`.

    The loss is -sum(label * log_softmax(logits)) along `axis`. A hard `label` has the loss's shape.
    The softmax that `return_softmax` adds is differentiable; in Paddle, trying that crashes.

    Examples:
        >>> softmax_with_cross_entropy(torch.zeros(1, 4), torch.tensor([[3]]))  # log 4
        tensor([[1.3863]])
    """
    options = Options(
        -100 if soft_label else ignore_index, "none", soft_label, axis, emulate=emulate
    )
    options = _checked_options(logits, label, None, options)
    if not numeric_stable_mode and options.axis != logits.ndim - 1:
        raise ValueError(f"axis is {axis}: without numeric_stable_mode, expected the last")
    if label.ndim == logits.ndim - 1 and logits.shape[options.axis] <= 1:
        label = label.unsqueeze(options.axis)
    if label.ndim != logits.ndim:
        raise ValueError(f"label has rank {label.ndim}: expected the logits', {logits.ndim}")
    loss = _loss(logits, label, None, options)
    if not return_softmax:
        return loss
    if options.emulate == "cpu" and logits.numel():
        logits = logits - logits.detach().amax(options.axis, keepdim=True)
        with torch.no_grad():
            logits.clamp_(min=CPU_FLOOR)
    return loss, F.softmax(logits, options.axis)
