"""One pass over the chunks: a row loss runs on their logits, which their gradient overwrites."""

from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._kernels import backend_for, reference
from ..._kernels.reference.slices import TEMPORARIES
from ..._kernels.tensors.memory import readable
from ..._torch import process_group
from ..autograd.base import Flags, Tensors
from ..rows.base import Room, RowLoss
from ..rows.weights import reduced
from .chosen_rows import ChosenRows, choose_rows, take
from .gemms import gemms_on, widens_operands
from .operands import LinearTensors, Operands, with_blank_logits
from .plan import HeadForm, PartForm, Plan, Request, plan_for
from .projection import Projection
from .scaling import lift_for


class Options(NamedTuple):
    """Of a linear loss, beside its row loss's."""

    dtype: torch.dtype  # of the GEMMs' operands
    max_scratch_bytes: int | None = None
    group: str = ""  # the process group over which the classes are split,
    widest_shard: int = 0  # and the most that a rank has


class Job(NamedTuple):
    """What a pass is to do, beside finding the outputs."""

    wanted: Flags = ()  # the gradients
    upstreams: Tensors = ()  # One that is 0-D serves all the rows.
    kept_logits: Tensors = ()  # For each head. Forward fills them, and backward uses them up.
    is_backward: bool = False
    may_narrow: bool = False  # the head's gradient to the dtype that the head has here


class Results(NamedTuple):
    outputs: list[Tensor]  # of forward
    grads: list[Tensor]
    factor: Tensor | None  # In forward, the gradients still lack it.


def request_for(
    loss: RowLoss, options: Options, tensors: LinearTensors, wanted: Flags, rows: int
) -> Request:
    def form(head: Operands, flags: Flags) -> HeadForm:
        hidden_learns, bias_learns, *parts_learn = flags or [False] * (2 + len(head.parts))
        parts = zip(head.parts, parts_learn, strict=True)
        return HeadForm(
            classes=options.widest_shard or head.parts[0].shape[0],
            hidden_dtype=head.hidden.dtype,
            hidden_learns=hidden_learns,
            has_bias=head.bias is not None,
            bias_learns=bias_learns,
            parts=tuple(PartForm(part.shape[1], part.dtype, learns) for part, learns in parts),
        )

    student, *teachers = tensors.heads
    heads = (form(student, wanted), *(form(teacher, ()) for teacher in teachers))
    gemms = gemms_on(student.hidden.device, options.dtype)
    return Request(
        gemms,
        heads,
        rows,
        loss.wide_logits,
        loss.temporaries,
        loss.whole_temporaries,
        options.max_scratch_bytes,
        widens_operands(options.dtype, student.hidden.device),
    )


def run_pass(loss: RowLoss, options: Options, tensors: LinearTensors, job: Job) -> Results:
    device = tensors.heads[0].hidden.device
    tensors = tensors._replace(others=list(map(_readable, tensors.others)))
    inputs = with_blank_logits(loss, tensors, options.dtype)
    loss.check_rows(inputs)
    rows = choose_rows(loss, inputs)
    if job.kept_logits and len(job.kept_logits[0]) < rows.total:  # A hook has changed the labels.
        job = job._replace(kept_logits=())
    plan = _plan(loss, options, tensors, job, rows)
    divisor = loss.divisor(inputs) if loss.reduction == "mean" else None
    factor = _factor_of_mean(divisor, rows, plan) if any(job.wanted) else None

    # From here on, there is one axis of rows, and only the chosen ones.
    others = [
        tensor if tensor is None or name in loss.shared else rows.of(tensor, device)
        for name, tensor in list(zip(inputs._fields, inputs, strict=True))[loss.heads :]
    ]
    inputs = loss.named([*[None] * loss.heads, *others])
    upstreams = [
        rows.of(upstream, device) if upstream is not None and upstream.ndim else upstream
        for upstream in map(_readable, job.upstreams)
    ]
    # The mean's factor goes into the logits' gradient where it can. That spares backward a pass
    # over the head's, and GEMMs that round their results a second rounding.
    if factor is not None and not plan.gemms.lifts and (job.is_backward or plan.gemms.rounds):
        upstreams = _times(upstreams, factor)
        factor = None
    heads = [
        Projection(
            head, plan, head_plan, rows, job.wanted if head is tensors.heads[0] else (), kept
        )
        for head, head_plan, kept in zip_longest(tensors.heads, plan.heads, job.kept_logits)
    ]
    with torch.autocast(device.type, enabled=False):
        job = job._replace(upstreams=upstreams)
        outputs, lift = _run_chunks(loss.for_chunks(), inputs, heads, rows, plan, job)
        if lift is not None:
            factor = lift.reciprocal() if factor is None else factor / lift
        grads = heads[0].gradients(factor if job.is_backward else None)
    if options.group and any(job.wanted[:1]):
        _sum_over_shards(grads[0], None if job.is_backward else factor, options.group)
    if job.is_backward:
        return Results([], grads, None)
    first, *rest = outputs[: len(loss.outputs)]
    if loss.reduction == "none":
        first = rows.spread(first)
    else:
        first = reduced(first, loss.reduction, divisor)
    return Results([first, *map(rows.spread, rest)], grads, factor)


def _run_chunks(
    loss: RowLoss, inputs: Any, heads: list[Projection], rows: ChosenRows, plan: Plan, job: Job
) -> tuple[list[Tensor], Tensor | None]:
    """The outputs of the chosen rows, and any power of two by which the gradients are too large."""
    student = heads[0]
    lift = None
    if plan.gemms.lifts and any(job.wanted):
        bounds = loss.gradient_bound(inputs, job.upstreams)
        lift = None if bounds is None else lift_for(bounds, rows.live)
    outputs = []
    for chunk in rows.chunks(plan.chunk_rows):
        run = chunk.among_chosen
        logits = [head.logits(chunk, job.is_backward and bool(job.kept_logits)) for head in heads]
        others = inputs if run is None else loss.take_rows(inputs, run)
        tensors = loss.named([*logits, *others[loss.heads :]])
        upstreams = [u if u is None or not u.ndim else take(u, run) for u in job.upstreams]
        if job.is_backward:
            results = loss.forward_again(tensors, upstreams)
        else:
            results = loss.forward(tensors)
        outputs.append(results[: len(loss.outputs)])
        if not any(job.wanted):
            continue

        live = take(rows.live, run)
        if lift is not None:
            if (bounds := loss.found_bound(results, upstreams)) is not None:
                lower = torch.minimum(lift, lift_for(bounds, live))
                student.rescale(lower / lift)
                lift = lower
            upstreams = _times(upstreams, lift)
        room = Room(inplace=True, narrow=student.narrow_memory())
        grad = loss.gradient(tensors, results[len(loss.outputs) :], upstreams, room)
        student.add_gradient(chunk, grad, live)
    if len(outputs) == 1 or job.is_backward:
        return outputs[0], lift
    return [torch.cat(parts) for parts in zip(*outputs, strict=True)], lift


def _plan(
    loss: RowLoss, options: Options, tensors: LinearTensors, job: Job, rows: ChosenRows
) -> Plan:
    request = request_for(loss, options, tensors, job.wanted, rows.total)
    temporaries = request.temporaries
    if backend_for(tensors.heads[0].hidden.device) is reference:
        temporaries += loss.heads * TEMPORARIES
    return plan_for(
        request._replace(
            temporaries=temporaries,
            is_backward=job.is_backward,
            may_narrow=job.may_narrow,
            one_chunk=bool(job.kept_logits),
        )
    )


def _factor_of_mean(divisor: Tensor | None, rows: ChosenRows, plan: Plan) -> Tensor | None:
    """With no live rows the mean may be NaN, but its gradient is 0."""
    if divisor is None or not rows.total:
        return None
    factor = divisor.reciprocal()
    if factor.dtype is not plan.gemms.real:
        factor = factor.to(plan.gemms.real)
    return factor if rows.live is None else factor.where(rows.live.any(), 0)


def _times(upstreams: Tensors, factor: Tensor) -> list[Any]:
    return [None if upstream is None else upstream * factor for upstream in upstreams]


def _sum_over_shards(grad: Tensor, factor: Tensor | None, group: str) -> None:
    """In place, and in float32. Each rank has its own factor, which is yet to be applied."""
    total = grad.to(torch.promote_types(grad.dtype, torch.float32))
    total = total if factor is None else total * factor
    dist.all_reduce(total, group=process_group(group))
    grad.copy_(total if factor is None else torch.where(factor == 0, 0, total / factor))


def _readable(tensor: Tensor | None) -> Any:
    return None if tensor is None else readable("an input of the loss", tensor, strided=True)
