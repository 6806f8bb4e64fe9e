"""The one forward and backward pair of every loss, as a Function and as a registered op.

Plain tensors in eager mode take the Function, which costs a fraction of an op's dispatch. Tracers
and subclasses take the op. Derivatives that no kernel gives come from the loss's `reference`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import compress, zip_longest
from typing import Any

import torch
from torch import Tensor

from .._kernels.tensors.memory import readable
from . import modes
from .modes import Tensors
from .schema import OptionsSchema, flatten

Flags = Sequence[bool]


class Loss(ABC):
    """A dataclass of options. Its methods take the call's tensors, always in one order."""

    operands = 1  # how many of the tensors, from the first, `backward` can differentiate
    # If any is set, forward keeps a factor, and these operands' gradients but for that factor.
    early: Flags = ()

    @property
    @abstractmethod
    def outputs(self) -> tuple[bool, ...]:
        """For each result that the caller gets: whether it is differentiable. Those come first."""

    @abstractmethod
    def forward(self, tensors: Tensors) -> list[Tensor]:
        """From the kernels: the outputs, then what is kept for the first backward pass."""

    @abstractmethod
    def empty_results(self, tensors: Tensors) -> list[Tensor]:
        """Their shapes and dtypes, from tensors that need hold no data."""

    @abstractmethod
    def backward(
        self, tensors: Tensors, kept: Tensors, upstreams: Tensors, wanted: Flags, inplace: bool
    ) -> list[Tensor]:
        """The wanted gradients. `kept` may be empty; an unused output's upstream is None."""

    @abstractmethod
    def reference(self, tensors: Tensors) -> list[Tensor]:
        """The outputs, from torch operations that autograd can differentiate in any way."""


def released(grad: Tensor, logits: Tensor) -> Tensor:
    """A kernel's gradient, for autograd. It may have been written over the logits."""
    if grad is not logits:
        return grad
    torch.autograd.graph.increment_version(logits)
    return logits.detach()


def scaled_gradients(
    grads: Tensors, factor: Tensor, operands: Tensors, wanted: Flags
) -> list[Tensor]:
    """Uses up `grads`. A GPU also narrows each to its operand's dtype, in the same pass.

    A CPU would do that through a wide temporary, so there it is left to autograd.
    """
    results = []
    for grad, operand in zip(grads, compress(operands, wanted), strict=True):
        narrows = not grad.is_cpu and grad.dtype is not operand.dtype
        out = torch.empty_like(grad, dtype=operand.dtype) if narrows else grad
        results.append(torch.mul(grad, factor, out=out))
    return results


def _remember(ctx: Any, loss: Loss, tensors: Tensors, kept: list[Tensor], inplace: bool) -> None:
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)
    # Saved-tensor hooks may hand back other values than forward saw, which `kept` would not fit.
    # They also switch off the check that stops others from using an overwritten tensor.
    hooked = modes.hooks_are_active()
    ctx.loss, ctx.kept = loss, [] if hooked and not any(loss.early) else kept
    ctx.inplace = inplace and not hooked and not modes.made_under_hooks(tensors[0])


def _backward(ctx: Any, upstreams: Tensors, needed: Flags, op: Any) -> list[Any]:
    """A gradient, or None, for each tensor in `needed`."""
    loss, tensors = ctx.loss, ctx.saved_tensors
    kept, ctx.kept = ctx.kept, []  # freed now, so a second pass works it out again
    used = [upstream for upstream in upstreams if upstream is not None]
    if not used:
        return [None] * len(needed)
    wanted, seen = list(needed[: loss.operands]), modes.intercepted([*tensors, *used])
    if True in needed[len(wanted) :] or modes.backward_needs_torch_operations(used):
        grads = _backward_by_reference(loss, tensors, upstreams, needed)
    elif loss.early == wanted and kept:
        factor = upstreams[0] * kept[0]
        if ctx.owns_results and not seen:
            grads = scaled_gradients(kept[1:], factor, tensors, wanted)
        else:  # an op's results must stay as they are
            grads = [grad * factor for grad in kept[1:]]
    elif seen:
        grads = op(kept, list(upstreams), wanted, *tensors, *flatten(loss))
    else:
        grads = loss.backward(tensors, kept, upstreams, wanted, ctx.inplace)
    return [grads.pop(0) if need else None for need in needed] if False in needed else grads


def _backward_by_reference(
    loss: Loss, tensors: Tensors, upstreams: Tensors, needed: Flags
) -> list[Tensor]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the tensors' hooks from firing, and one tensor's history from another's.
        aliases = [t.view_as(t) if need else t for t, need in zip_longest(tensors, needed)]
        pairs = zip(loss.reference(aliases), upstreams, strict=False)
    outputs, used = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
    leaves = [alias for alias, need in zip_longest(aliases, needed) if need]
    return list(torch.autograd.grad(outputs, leaves, used, create_graph=create_graph))


class FusedLoss(torch.autograd.Function):
    """Only what is differentiated goes through `apply`, which charges for each tensor."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *operands: Any) -> tuple[Tensor, ...]:
        (loss, tensors, inplace, ctx.backward_op, detached), ctx.owns_results = call, True
        results, outputs = loss.forward(tensors), loss.outputs
        differentiable, given = sum(outputs), len(outputs)
        _remember(ctx, loss, tensors, results[given:], inplace)
        detached += results[differentiable:given]
        return tuple(results[:differentiable])

    @staticmethod
    def backward(ctx: Any, *upstreams: Any) -> tuple[Any, ...]:
        return None, *_backward(ctx, upstreams, ctx.needs_input_grad[1:], ctx.backward_op)


def _register_ops(name: str, kind: Any, tensor_names: Sequence[str]) -> tuple[Any, Any]:
    options, count = OptionsSchema(kind), len(tensor_names)
    arguments = ", ".join([*(f"Tensor? {name}" for name in tensor_names), options.declaration()])

    def split(flat: Sequence[Any]) -> tuple[Loss, Tensors]:
        return options.rebuild(iter(flat[count:])), flat[:count]

    def forward(*flat: Any) -> list[Tensor]:
        loss, tensors = split(flat)
        return loss.forward(tensors)

    def empty_results(*flat: Any) -> list[Tensor]:
        loss, tensors = split(flat)
        return loss.empty_results(tensors)

    def empty_grads(kept: Any, upstreams: Any, wanted: Any, *flat: Any, **where: Any) -> Any:
        return [torch.empty_like(t, **where) for t, want in zip(flat, wanted, strict=False) if want]

    def backward(kept: Any, upstreams: Any, wanted: Any, *flat: Any) -> list[Tensor]:
        loss, tensors = split(flat)
        # A compiled graph saves these, so its hooks may have changed them.
        expected = loss.empty_results([t if t is None else t.to("meta") for t in tensors])
        forms = [[(t.shape, t.dtype) for t in ts] for ts in (kept, expected[len(loss.outputs) :])]
        kept = [readable("a saved tensor", t) for t in kept] if forms[0] == forms[1] else []
        grads = loss.backward(tensors, kept, upstreams, wanted, False)
        promised = empty_grads(kept, upstreams, wanted, *flat, device="meta")
        return list(map(_laid_out_as, promised, grads))

    def setup_context(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        (loss, tensors), ctx.owns_results = split(inputs), False
        ctx.mark_non_differentiable(*output[sum(loss.outputs) :])
        _remember(ctx, loss, tensors, output[len(loss.outputs) :], False)

    def differentiate(ctx: Any, upstreams: Tensors) -> tuple[Any, ...]:
        needed, upstreams = ctx.needs_input_grad, upstreams[: sum(ctx.loss.outputs)]
        return *_backward(ctx, upstreams, needed[:count], backward_op), *[None] * len(
            needed[count:]
        )

    forward_op = torch.library.custom_op(
        f"fusestep::{name}", forward, mutates_args=(), schema=f"({arguments}) -> Tensor[]"
    )
    backward_op = torch.library.custom_op(
        f"fusestep::{name}_backward",
        backward,
        mutates_args=(),
        schema=f"(Tensor[] kept, Tensor?[] upstreams, bool[] wanted, {arguments}) -> Tensor[]",
    )
    forward_op.register_fake(empty_results)
    forward_op.register_autograd(differentiate, setup_context=setup_context)
    backward_op.register_fake(empty_grads)
    return forward_op, backward_op


def _laid_out_as(model: Tensor, tensor: Tensor) -> Tensor:
    if (tensor.stride(), tensor.dtype) == (model.stride(), model.dtype):
        return tensor
    return torch.empty_like(model, device=tensor.device).copy_(tensor)


def with_autograd(name: str, kind: Any, tensor_names: Sequence[str]) -> Callable[..., list[Tensor]]:
    """Registers `fusestep::<name>` for a kind of `Loss`, and gives the function that runs one."""
    forward_op, backward_op = _register_ops(name, kind, tensor_names)

    def run(loss: Loss, tensors: Tensors, inplace: bool = False) -> list[Tensor]:
        """The outputs. `inplace` lets backward overwrite the first tensor."""
        if modes.any_requires_grad(tensors[loss.operands :]) or modes.needs_torch_operations(
            tensors
        ):
            return loss.reference(tensors)
        if modes.intercepted(tensors):
            return forward_op(*tensors, *flatten(loss))[: len(loss.outputs)]
        detached: list[Tensor] = []
        call = (loss, tensors, inplace, backward_op, detached)
        return [*FusedLoss.apply(call, *tensors[: loss.operands]), *detached]

    return run
