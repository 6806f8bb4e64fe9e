"""The arithmetic and the memory of a training step, stock and ours."""

import math
from collections import Counter
from typing import Any, NamedTuple

import torch

from .._kernels.contract import BLOCK
from ..loss.linear.gemms import default_gemm_dtype, gemms_on
from ..loss.linear.plan import LOGITS, HeadForm, PartForm, Request, plan_for, what_to_keep
from ..optim import adam
from ..optim.storage import Storage
from .anatomy import Anatomy

_WIDE = torch.float32.itemsize


class Run(NamedTuple):
    """How the model is to be trained."""

    tokens: int  # in one call of the model, on one device
    ignored: float  # the share of them whose label is -100
    dtype: torch.dtype  # of the weights
    autocast: bool  # to bfloat16
    lora: int | None  # the rank of adapters on every linear layer but the head
    device: str

    @property
    def labelled(self) -> int:
        return max(1, round(self.tokens * (1 - self.ignored)))

    @property
    def product_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.autocast else self.dtype


def head_share(model: Anatomy, run: Run) -> float:
    """Of the products with weights. Each takes three GEMMs, or two if it is frozen."""
    head = model.classes * model.width
    if run.lora is None:
        return head / (head + model.body_weights)
    adapters = sum(shape.numel() for shape in adapter_shapes(model, run.lora))
    return 2 * head / (2 * (head + model.body_weights) + 3 * adapters)


def adapter_shapes(model: Anatomy, rank: int) -> list[torch.Size]:
    return [torch.Size((rank, side)) for shape in model.linear_layers for side in shape]


def stock_loss_bytes(model: Anatomy, run: Run) -> int:
    """The peak of the head and its loss, forward and backward, with the gradients."""
    size = run.product_dtype.itemsize
    logits = run.tokens * model.classes
    head = model.classes * model.width
    hidden = run.tokens * model.width
    converted = (head + hidden) * size if run.product_dtype is not run.dtype else 0
    # The log-softmax, its gradient and the logits' are all float32. A softcap keeps its tanh.
    in_the_loss = logits * (3 * _WIDE + size * model.has_softcap) + converted
    gradients = hidden + (head if run.lora is None else 0)
    in_the_head = (logits + gradients) * size + converted
    widened = gradients * (size + run.dtype.itemsize) if converted else 0
    return max(in_the_loss, in_the_head, widened)


def our_loss_bytes(model: Anatomy, run: Run) -> int:
    """The same, by the plan that the loss itself would follow."""
    if model.obstacle is not None:
        return stock_loss_bytes(model, run)
    device = torch.device(run.device)
    dtype = run.product_dtype
    if run.device == "cpu":  # Any GPU is taken to multiply 16-bit values.
        dtype = default_gemm_dtype(dtype, dtype, device)
    learns = run.lora is None
    part = PartForm(model.width, run.dtype, learns)
    head = HeadForm(
        classes=model.classes,
        hidden_dtype=run.dtype,
        hidden_learns=True,
        has_bias=model.has_bias,
        bias_learns=learns and model.has_bias,
        parts=(part,),
    )
    request = Request(
        gemms_on(device, dtype),
        (head,),
        run.labelled,
        wide_logits=False,
        temporaries=0,
        whole_temporaries=0,
        max_scratch_bytes=None,
    )
    if what_to_keep(request, "sum", may_keep_logits=True) == LOGITS:
        request = request._replace(is_backward=True, may_narrow=True, one_chunk=True)
    plan = plan_for(request)
    (part_plan,) = plan.heads[0].parts
    weights = model.classes * model.width
    summed = run.dtype if part_plan.narrows else part_plan.sum_dtype
    gradient = weights * summed.itemsize if learns else 0
    converted = weights * dtype.itemsize if part_plan.converts_whole else 0
    # The scratch is freed before the gradient is put into the head's dtype.
    final = weights * run.dtype.itemsize if learns and summed is not run.dtype else 0
    hidden_gradient = run.tokens * model.width * _WIDE
    return gradient + hidden_gradient + max(plan.scratch_bytes + converted, final)


def _optimizer_modes(dtype: torch.dtype) -> list[dict[str, Any]]:
    """From the most memory to the least."""
    if dtype is not torch.bfloat16:
        return [{}, {"state_dtype": torch.bfloat16}, {"state_dtype": "8bit"}]
    return [
        {},
        {"weight_update": "split"},
        {"weight_update": "stochastic"},
        {"weight_update": "split", "state_dtype": "8bit"},
        {"weight_update": "stochastic", "state_dtype": torch.bfloat16},
        {"weight_update": "stochastic", "state_dtype": "8bit"},
    ]


def _state_bytes(shapes: list[torch.Size], dtype: torch.dtype, mode: dict[str, Any]) -> int:
    """Of the tensors that the optimizer itself declares."""
    algorithm = adam.algorithm({"amsgrad": False})
    weight_update = mode.get("weight_update", "master")
    storage = Storage(algorithm, weight_update, mode.get("state_dtype"), averages=False)
    total = 0
    for shape, count in Counter(shapes).items():
        sizes = {"step": 1, "scales": len(algorithm.moments) * math.ceil(shape.numel() / BLOCK)}
        for tensor in storage.layout(torch.empty(shape, dtype=dtype, device="meta")).tensors:
            total += count * sizes.get(tensor.role, shape.numel()) * tensor.dtype.itemsize
    return total


def optimizer_bytes(model: Anatomy, run: Run) -> dict[str, int]:
    """The weights, their gradients and AdamW's state, by `optim_args`. The first is torch's."""
    frozen = 0
    shapes = model.shapes
    dtype = run.dtype
    if run.lora is not None:
        frozen = sum(shape.numel() for shape in shapes) * dtype.itemsize
        shapes = adapter_shapes(model, run.lora)
        dtype = torch.float32  # PEFT widens its adapters.
    weights = sum(shape.numel() for shape in shapes) * dtype.itemsize
    sizes = {"torch": frozen + 4 * weights}
    for mode in _optimizer_modes(dtype):
        name = ",".join(f"{key}={value}" for key, value in mode.items()).replace("torch.", "")
        sizes[name or "default"] = frozen + 2 * weights + _state_bytes(shapes, dtype, mode)
    # It holds one gradient at a time.
    largest = max(shape.numel() for shape in shapes) * dtype.itemsize
    sizes[f"{name},step_in_backward=true"] = sizes[name] - weights + largest
    return sizes
