"""The losses on DTensors: each rank runs the kernels on its own rows and classes."""

from typing import Any

import torch
from torch import Tensor

from .._dtensor import is_dtensor, shard_box
from .._kernels.contract import LossInputs, LossOutputs, LossSpec, row_shape, working_dtype
from .dispatch import fused_loss
from .gradient import backward_by_kernel, kernel_ready
from .linear_chunks import Head
from .linear_function import fused_linear_loss
from .modes import any_requires_grad
from .row_weights import mean_divisor, reduced
from .stats import LossStats, stats_of
from .vocabulary_shards import forward_over_shards


class _Rows:
    """How the rows are spread over a mesh, and which of its axes (if any) splits the classes."""

    def __init__(self, mesh: Any, placements: list[Any], shape: Any, class_axis: int | None):
        self.mesh, self.placements, self.shape = mesh, placements, torch.Size(shape)
        self.group = None if class_axis is None else mesh.get_group(class_axis)

    def local(self, tensor: Any, placements: list[Any] | None = None) -> Any:
        """This rank's part. An ordinary tensor is taken to be the whole, on every rank."""
        if tensor is None:
            return None
        return spread(tensor, self.mesh, placements or self.placements).to_local()

    def whole(self, local: Tensor) -> Any:
        from torch.distributed.tensor import DTensor

        stride = torch.empty(self.shape, device="meta").stride()
        return DTensor.from_local(
            local, self.mesh, self.placements, shape=self.shape, stride=stride
        )

    def total(self, term: Tensor) -> Tensor:
        """The sum of one number over the ranks that hold different rows."""
        for axis, placement in enumerate(self.placements):
            if placement.is_shard():
                term = _SumOverRanks.apply(term, self.mesh.get_group(axis))
        return term

    def divisor(
        self, inputs: LossInputs, spec: LossSpec, normalizer: Tensor | None
    ) -> Tensor | None:
        """The divisor that makes this rank's mean its term of the whole mean."""
        if spec.reduction != "mean" or normalizer is not None:
            return _full(normalizer)
        return self.total(mean_divisor(inputs, spec)).to(working_dtype(inputs.logits.dtype))

    def finish(self, loss: Tensor, stats: LossStats | None, spec: LossSpec) -> tuple[Any, Any]:
        from torch.distributed.tensor import Replicate

        stats = stats and LossStats(*map(self.whole, stats))
        if spec.reduction == "none":
            return self.whole(loss), stats
        return spread(self.total(loss), self.mesh, [Replicate()] * self.mesh.ndim), stats


class _SumOverRanks(torch.autograd.Function):
    """Every rank goes on with the same sum, so each term's gradient is that rank's own."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, group: Any) -> Tensor:
        total = term.clone()
        torch.distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None


def spread(tensor: Any, mesh: Any, placements: Any) -> Any:
    from torch.distributed.tensor import DTensor, Replicate

    if not is_dtensor(tensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    if tensor.device_mesh != mesh:
        raise ValueError(f"an argument is on {tensor.device_mesh}: expected the logits', {mesh}")
    return (
        tensor
        if list(tensor.placements) == list(placements)
        else tensor.redistribute(mesh, placements)
    )


def _plain_shards(tensor: Any, mesh: Any) -> list[Any]:
    """Its placements, with any that is not a plain Shard (Partial, say) made Replicate."""
    from torch.distributed.tensor import Replicate, Shard

    placements = tensor.placements if is_dtensor(tensor) else [Replicate()] * mesh.ndim
    return [Shard(p.dim % tensor.ndim) if type(p) is Shard else Replicate() for p in placements]


def _axis_splitting(placements: list[Any], dim: int) -> int | None:
    """If several mesh axes do, the last: the others are gathered."""
    return max((axis for axis, p in enumerate(placements) if p.is_shard(dim)), default=None)


def _full(tensor: Any) -> Any:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def _refuse_other_gradients(inputs: LossInputs) -> None:
    if any_requires_grad(*inputs[1:]):
        raise NotImplementedError(
            "with DTensors, target, weight and sample_weight cannot require a gradient: detach them"
        )


class _ShardedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: tuple[Any, ...]) -> Tensor:
        inputs, ctx.spec, group, stats, ctx.inplace, results = call
        inputs = kernel_ready(inputs)
        results.append(forward_over_shards(inputs, ctx.spec, group, stats))
        ctx.save_for_backward(*inputs, results[0].saved)
        return results[0].loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise NotImplementedError("create_graph is not supported for sharded classes")
        *tensors, saved = ctx.saved_tensors
        inputs = LossInputs(*tensors)
        return backward_by_kernel(inputs, ctx.spec, saved, upstream, None, ctx.inplace), None


@torch._disable_dynamo
def distributed_loss(
    inputs: LossInputs, spec: LossSpec, normalizer: Tensor | None, stats: bool, inplace: bool
) -> tuple[Any, LossStats | None]:
    from torch.distributed.tensor import Replicate, Shard

    _refuse_other_gradients(inputs)
    logits: Any = inputs.logits
    if not is_dtensor(logits):
        raise TypeError("input is an ordinary tensor but another argument is a DTensor")
    placements = _plain_shards(logits, logits.device_mesh)
    class_axis = _axis_splitting(placements, spec.dim)
    placements = [
        Replicate() if p.is_shard(spec.dim) and axis != class_axis else p
        for axis, p in enumerate(placements)
    ]
    logits = spread(logits, logits.device_mesh, placements)
    row_placements = [
        Shard(p.dim - (p.dim > spec.dim)) if p.is_shard() and p.dim != spec.dim else Replicate()
        for p in placements
    ]
    rows = _Rows(logits.device_mesh, row_placements, row_shape(logits.shape, spec.dim), class_axis)
    local = LossInputs(
        logits.to_local(),
        rows.local(inputs.target, placements if inputs.target.is_floating_point() else None),
        _full(inputs.class_weight),
        rows.local(inputs.row_weight),
    )
    divisor = rows.divisor(local, spec, normalizer)
    if class_axis is None:
        outputs = fused_loss(local, spec, divisor, stats=stats, inplace=inplace)
        loss = outputs.loss
    else:
        shard = spec._replace(
            first_class=shard_box(logits)[1][spec.dim], total_classes=logits.shape[spec.dim]
        )
        results: list[LossOutputs] = []
        loss = _ShardedLoss.apply(local.logits, (local, shard, rows.group, stats, inplace, results))
        loss, outputs = reduced(loss, spec, divisor), results[0]
    return rows.finish(loss, stats_of(outputs) if stats else None, spec)


@torch._disable_dynamo
def distributed_linear_loss(
    head: Head, inputs: LossInputs, spec: LossSpec, normalizer: Tensor | None, stats: bool
) -> tuple[Any, LossStats | None]:
    """`inputs.logits` is the hidden state. The results are DTensors if it is one."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    _refuse_other_gradients(inputs)
    hidden: Any = inputs.logits
    weight: Any = head.weight
    if not (is_dtensor(hidden) or is_dtensor(weight)):
        raise TypeError("input and linear_weight are ordinary tensors, but another is a DTensor")
    mesh = (weight if is_dtensor(weight) else hidden).device_mesh
    replicated = [Replicate()] * mesh.ndim
    class_axis = _axis_splitting(_plain_shards(weight, mesh), 0)
    row_placements = [
        Replicate() if axis == class_axis or p.is_shard(hidden.ndim - 1) else p
        for axis, p in enumerate(_plain_shards(hidden, mesh))
    ]
    rows = _Rows(mesh, row_placements, hidden.shape[:-1], class_axis)

    def with_classes(dim: int, others: list[Any]) -> list[Any]:
        return [Shard(dim) if axis == class_axis else p for axis, p in enumerate(others)]

    # Ranks with different rows each hold a term of the head's gradient.
    head_grads = with_classes(0, [Partial() if p.is_shard() else p for p in row_placements])
    weight = spread(weight, mesh, with_classes(0, replicated))
    bias = None if head.bias is None else spread(head.bias, mesh, weight.placements)
    head = head._replace(
        weight=weight.to_local(grad_placements=head_grads),
        bias=None if bias is None else bias.to_local(grad_placements=head_grads),
        group="" if rows.group is None else rows.group.group_name,
    )
    dense = inputs.target.is_floating_point()
    local = LossInputs(
        rows.local(hidden),
        rows.local(inputs.target, with_classes(hidden.ndim - 1, row_placements) if dense else None),
        _full(inputs.class_weight),
        rows.local(inputs.row_weight),
    )
    shard = spec._replace(first_class=shard_box(weight)[1][0], total_classes=len(weight))
    results = fused_linear_loss(head, local, shard, rows.divisor(local, spec, normalizer), stats)
    return rows.finish(*results, spec) if is_dtensor(hidden) else results
