"""The losses on DTensors: each rank runs the kernels on its own rows and classes."""

from typing import Any

import torch
from torch import Tensor

from ..._dtensor import is_dtensor, whole
from ..._kernels.contract import LossInputs, LossSpec, row_shape, working_dtype
from ..._torch import not_compiled, shard_box
from ..autograd.base import Tensors
from ..autograd.modes import any_requires_grad
from ..calls.entry_points import CROSS_ENTROPY, SCORES, EntryPoints
from ..linear.driver import Options
from ..linear.operands import LinearTensors, Operands
from ..rows.cross_entropy import CrossEntropy
from ..rows.labelled import LabelledLoss
from ..rows.scores import TokenScores
from ..rows.weights import mean_divisor
from .vocabulary import ShardedCrossEntropy, ShardedTokenScores

_WITH_WHOLE_CLASSES: dict[type, EntryPoints] = {CrossEntropy: CROSS_ENTROPY, TokenScores: SCORES}
_WITH_SHARDED_CLASSES: dict[type, tuple[Any, EntryPoints]] = {
    CrossEntropy: (ShardedCrossEntropy, EntryPoints("sharded_cross_entropy", ShardedCrossEntropy)),
    TokenScores: (ShardedTokenScores, EntryPoints("sharded_log_probs", ShardedTokenScores)),
}


class _SpreadRows:
    """How the rows are spread over a mesh, and which of its axes (if any) splits the classes."""

    def __init__(self, mesh: Any, placements: list[Any], shape: Any, class_axis: int | None):
        self.mesh = mesh
        self.placements = placements
        self.shape = torch.Size(shape)
        self.group = "" if class_axis is None else mesh.get_group(class_axis).group_name

    def local(self, tensor: Any, placements: list[Any] | None = None) -> Any:
        """This rank's part. An ordinary tensor is taken to be the whole, on every rank."""
        if tensor is None:
            return None
        return _placed(tensor, self.mesh, placements or self.placements).to_local()

    def distributed(self, local: Tensor) -> Any:
        from torch.distributed.tensor import DTensor

        shape = self.shape + local.shape[len(self.shape) :]
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local, self.mesh, self.placements, shape=shape, stride=stride)

    def total(self, term: Tensor) -> Tensor:
        """The sum of one number over the ranks that hold different rows."""
        for axis, placement in enumerate(self.placements):
            if placement.is_shard():
                term = _SumOverRanks.apply(term, self.mesh.get_group(axis))
        return term

    def local_arguments(
        self, logits: Tensor, others: Tensors, loss: LabelledLoss, dense_placements: list[Any]
    ) -> tuple[Any, ...]:
        """This rank's target and weights, and a divisor that makes its mean a term of the whole."""
        if isinstance(loss, TokenScores):
            return tuple(map(self.local, others))
        target, class_weight, row_weight, normalizer = others
        spec = loss.spec
        if any_requires_grad(others[:3]):
            raise NotImplementedError(
                "with DTensors, target, weight and sample_weight cannot require a gradient: "
                "detach them"
            )
        target = self.local(target, dense_placements if target.is_floating_point() else None)
        local = (target, whole(class_weight), self.local(row_weight))
        if spec.reduction == "mean" and normalizer is None:
            divisor = self.total(mean_divisor(LossInputs(logits, *local), spec))
            normalizer = divisor.to(working_dtype(logits.dtype))
        return *local, whole(normalizer)

    def finish(self, outputs: list[Tensor], spec: LossSpec) -> list[Any]:
        from torch.distributed.tensor import Replicate

        if spec.reduction == "none":
            return list(map(self.distributed, outputs))
        loss = _placed(self.total(outputs[0]), self.mesh, [Replicate()] * self.mesh.ndim)
        return [loss, *map(self.distributed, outputs[1:])]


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


def _placed(tensor: Any, mesh: Any, placements: Any) -> Any:
    from torch.distributed.tensor import DTensor, Replicate

    if not is_dtensor(tensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    if tensor.device_mesh != mesh:
        raise ValueError(f"an argument is on {tensor.device_mesh}: expected the logits', {mesh}")
    if list(tensor.placements) == list(placements):
        return tensor
    return tensor.redistribute(mesh, placements)


def _plain_shards(tensor: Any, mesh: Any) -> list[Any]:
    """Its placements, with any that is not a plain Shard (Partial, say) made Replicate."""
    from torch.distributed.tensor import Replicate, Shard

    placements = tensor.placements if is_dtensor(tensor) else [Replicate()] * mesh.ndim
    return [Shard(p.dim % tensor.ndim) if type(p) is Shard else Replicate() for p in placements]


def _axis_splitting(placements: list[Any], dim: int) -> int | None:
    """If several mesh axes do, the last: the others are gathered."""
    return max((axis for axis, p in enumerate(placements) if p.is_shard(dim)), default=None)


def _on_shard(
    loss: Any, rows: _SpreadRows, tensor: Any, axis: int
) -> tuple[LabelledLoss, EntryPoints]:
    """The loss for this rank's classes, which `tensor` has on `axis`, and what runs that."""
    if not rows.group:
        return loss, _WITH_WHOLE_CLASSES[type(loss)]
    _, corner = shard_box(tensor)
    spec = loss.spec._replace(first_class=corner[axis], total_classes=tensor.shape[axis])
    kind, entry_points = _WITH_SHARDED_CLASSES[type(loss)]
    return kind(**{**vars(loss), "spec": spec, "group": rows.group}), entry_points


@not_compiled
def sharded(loss: LabelledLoss, tensors: Tensors, inplace: bool = False) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    logits = tensors[0]
    spec = loss.spec
    if not is_dtensor(logits):
        raise TypeError("input is an ordinary tensor but another argument is a DTensor")
    placements = _plain_shards(logits, logits.device_mesh)
    class_axis = _axis_splitting(placements, spec.dim)
    placements = [
        Replicate() if p.is_shard(spec.dim) and axis != class_axis else p
        for axis, p in enumerate(placements)
    ]
    logits = _placed(logits, logits.device_mesh, placements)
    row_placements = [
        Shard(p.dim - (p.dim > spec.dim)) if p.is_shard() and p.dim != spec.dim else Replicate()
        for p in placements
    ]
    rows = _SpreadRows(
        logits.device_mesh, row_placements, row_shape(logits.shape, spec.dim), class_axis
    )
    local = logits.to_local()
    others = rows.local_arguments(local, tensors[1:], loss, placements)
    shard, entry_points = _on_shard(loss, rows, logits, spec.dim)
    return rows.finish(entry_points.on_logits(shard, (local, *others), inplace), spec)


@not_compiled
def sharded_linear(
    loss: LabelledLoss, tensors: LinearTensors, options: Options, upstream: str = "rows"
) -> list[Any]:
    """For a hidden state that is a DTensor. So are the results."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    head: Any = tensors.heads[0]
    hidden, bias, parts = head
    spec = loss.spec
    mesh = hidden.device_mesh
    replicated = [Replicate()] * mesh.ndim
    class_axis = _axis_splitting(_plain_shards(parts[0], mesh), 0)
    row_placements = [
        Replicate() if axis == class_axis or p.is_shard(hidden.ndim - 1) else p
        for axis, p in enumerate(_plain_shards(hidden, mesh))
    ]
    rows = _SpreadRows(mesh, row_placements, hidden.shape[:-1], class_axis)

    def with_classes(dim: int, others: list[Any]) -> list[Any]:
        return [Shard(dim) if axis == class_axis else p for axis, p in enumerate(others)]

    # Ranks with different rows each hold a term of the head's gradient.
    head_grads = with_classes(0, [Partial() if p.is_shard() else p for p in row_placements])
    parts = tuple(_placed(part, mesh, with_classes(0, replicated)) for part in parts)
    if bias is not None:
        bias = _placed(bias, mesh, with_classes(0, replicated)).to_local(grad_placements=head_grads)
    local_parts = tuple(part.to_local(grad_placements=head_grads) for part in parts)
    local = rows.local(hidden)
    blank = local.new_empty((*local.shape[:-1], 0), dtype=options.dtype)
    others = rows.local_arguments(
        blank, tensors.others, loss, with_classes(spec.dim, row_placements)
    )
    widest = 0 if class_axis is None else -(-len(parts[0]) // mesh.size(class_axis))
    shard, entry_points = _on_shard(loss, rows, parts[0], 0)
    options = options._replace(group=rows.group, widest_shard=widest)
    tensors = LinearTensors([Operands(local, bias, local_parts)], others)
    return rows.finish(entry_points.on_heads(shard, tensors, options, upstream), spec)
