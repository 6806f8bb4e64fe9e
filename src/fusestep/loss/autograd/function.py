"""The one forward and backward of every loss, as a Function and as a registered op.

Plain tensors in eager mode take the Function, which costs a fraction of an op's dispatch. Tracers
and subclasses take the op. Derivatives that no kernel gives come from the loss's `reference`.
"""

from collections.abc import Callable, Sequence
from itertools import compress, zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch import saved_tensor_hooks
from . import modes
from .base import Flags, Loss, Tensors
from .ops import Arguments, LossOps, unpacked

Run = Callable[..., list[Tensor]]


class _Context(NamedTuple):
    """What a backward pass needs, beside the saved tensors and what forward kept."""

    loss: Loss
    ops: LossOps
    inplace: bool = False  # the gradient may overwrite the first tensor
    is_op: bool = False  # forward ran as the op, whose results must stay as they are
    varying: Tensor | None = None  # see `schema.split_off_varying`


def _remember(ctx: Any, context: _Context, tensors: Tensors, kept: Tensors) -> None:
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)
    # Saved-tensor hooks may hand back other values than forward saw, which `kept` would not fit.
    # They also switch off the check that stops others from using an overwritten tensor.
    is_hooked = saved_tensor_hooks() is not None
    if context.inplace and (is_hooked or modes.made_under_hooks(tensors[0])):
        context = context._replace(inplace=False)
    if is_hooked and not context.loss.keeps_under_hooks:
        kept = []
    ctx.context = context
    ctx.kept = kept


def _backward(ctx: Any, upstreams: Tensors, needed: Flags) -> list[Tensor | None]:
    """A gradient, or None, for each of the loss's tensors."""
    context = ctx.context
    tensors = ctx.saved_tensors
    kept = ctx.kept
    ctx.kept = []  # It is freed now, so a second pass works it out again.
    used = [upstream for upstream in upstreams if upstream is not None]
    if not used:
        return [None] * len(needed)

    operands = context.loss.operands
    if any(needed[operands:]) or modes.backward_needs_torch_operations(used):
        loss = context.ops.with_varying_floats(context.loss, context.varying)
        grads = _backward_by_reference(loss, tensors, upstreams, needed)
    else:
        as_op = context.is_op or modes.intercepted([*tensors, *used])
        wanted = list(map(bool, needed[:operands]))
        grads = _backward_by_kernels(context, tensors, kept, upstreams, wanted, as_op)
    return unpacked(grads, needed)


def _backward_by_kernels(
    context: _Context,
    tensors: Tensors,
    kept: list[Tensor],
    upstreams: Tensors,
    wanted: Flags,
    as_op: bool,
) -> list[Tensor]:
    loss = context.loss
    if kept and loss.keeps_gradients:
        finished = loss.finish_gradients(loss.named(tensors), kept, upstreams, wanted, as_op)
        if finished is not None:
            return finished
        kept.clear()
    if as_op:
        call = Arguments(tensors, context.varying, loss)
        return context.ops.backward(call, kept, upstreams, wanted)

    grads = loss.backward(loss.named(tensors), kept, upstreams, wanted, context.inplace)
    if grads[0] is tensors[0]:
        torch.autograd.graph.increment_version(tensors[0])  # a kernel wrote through its address
        grads[0] = tensors[0].detach()
    return grads


def _backward_by_reference(
    loss: Loss, tensors: Tensors, upstreams: Tensors, needed: Flags
) -> list[Tensor]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the tensors' hooks from firing, and one tensor's history from another's.
        aliases = [
            tensor.view_as(tensor) if is_needed else tensor
            for tensor, is_needed in zip_longest(tensors, needed)
        ]
        outputs = loss.reference(loss.named(aliases))
    used = [index for index, upstream in enumerate(upstreams) if upstream is not None]
    grads = torch.autograd.grad(
        [outputs[index] for index in used],
        list(compress(aliases, needed)),
        [upstreams[index] for index in used],
        create_graph=create_graph,
    )
    return list(grads)


class FusedLoss(torch.autograd.Function):
    """`apply` charges for each tensor, so only the differentiable ones go in and out through it."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *operands: Any) -> tuple[Tensor, ...]:
        context, tensors, detached_outputs = call
        results = context.loss.forward(context.loss.named(tensors))
        outputs = context.loss.outputs
        differentiable = sum(outputs)
        detached_outputs += results[differentiable : len(outputs)]
        _remember(ctx, context, tensors, kept=results[len(outputs) :])
        return tuple(results[:differentiable])

    @staticmethod
    def backward(ctx: Any, *upstreams: Any) -> tuple[Any, ...]:
        return None, *_backward(ctx, upstreams, ctx.needs_input_grad[1:])


def _make_differentiable(ops: LossOps) -> None:
    def setup_context(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        tensors, varying, loss = ops.parse(inputs)
        ctx.mark_non_differentiable(*output[sum(loss.outputs) :])
        ctx.present = [tensor is not None for tensor in tensors]
        context = _Context(loss, ops, is_op=True, varying=varying)
        _remember(ctx, context, tensors, kept=list(output[len(loss.outputs) :]))

    def backward(ctx: Any, upstreams: Tensors) -> tuple[Any, ...]:
        needed, *others = ctx.needs_input_grad
        differentiable = sum(ctx.context.loss.outputs)
        grads = _backward(ctx, upstreams[:differentiable], unpacked(needed, ctx.present))
        return list(compress(grads, ctx.present)), *[None] * len(others)

    for op in (ops.forward_ops.plain, ops.forward_ops.reading_host):
        op.register_autograd(backward, setup_context=setup_context)


def with_autograd(name: str, kind: Any) -> Run:
    """Registers `fusestep::<name>` for a kind of `Loss`, and gives the function that runs one."""
    ops = LossOps(name, kind)
    _make_differentiable(ops)

    def run(loss: Loss, tensors: Tensors, inplace: bool = False) -> list[Tensor]:
        """The outputs. `inplace` lets backward overwrite the first tensor."""
        others_learn = modes.any_requires_grad(tensors[loss.operands :])
        if others_learn or modes.needs_torch_operations(tensors):
            return loss.reference(loss.named(tensors))
        if modes.intercepted(tensors):
            return ops.forward(loss, tensors)
        detached_outputs: list[Tensor] = []
        call = (_Context(loss, ops, inplace), tensors, detached_outputs)
        return [*FusedLoss.apply(call, *tensors[: loss.operands]), *detached_outputs]

    return run
