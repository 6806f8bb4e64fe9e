"""The driver knows no loss: here it runs one with two heads and two outputs, written in torch."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from fusestep.loss.calls.entry_points import EntryPoints
from fusestep.loss.linear.driver import Options
from fusestep.loss.linear.operands import LinearTensors, Operands
from fusestep.loss.rows.base import RowLoss


class Pair(NamedTuple):
    logits: torch.Tensor
    other: torch.Tensor
    mask: torch.Tensor


@dataclass
class Distance(RowLoss):
    """Gives the squared distance; unreduced, also z[:2]."""

    reduction: str = "none"

    record = Pair
    heads = 2

    @property
    def outputs(self):
        return (True, True) if self.reduction == "none" else (True,)

    def reference(self, tensors):
        z, other, mask = tensors
        distance, firsts = (z - other).square().sum(-1) * mask, z[..., :2] * mask[..., None]
        return [distance, firsts] if self.reduction == "none" else [distance.sum() / mask.sum()]

    def empty_results(self, tensors):
        return [torch.empty_like(result) for result in self.reference(tensors)]

    def gradient(self, tensors, kept, upstreams, room):
        z, other, mask = tensors
        z = z if room.inplace else z.clone()
        z.sub_(other).mul_(0 if upstreams[0] is None else 2 * upstreams[0][..., None])
        if len(upstreams) > 1 and upstreams[1] is not None:
            z[:, :2] += upstreams[1]
        return z.mul_(mask[:, None])

    def live_rows(self, tensors):
        return tensors.mask


distance = EntryPoints("test_distance", Distance)


@pytest.mark.parametrize(("reduction", "used"), [("mean", [0]), ("none", [0, 1]), ("none", [1])])
@pytest.mark.parametrize("compiled", [False, True])
def test_another_row_loss(reduction, used, compiled):
    shapes = [(3, 7, 4), (19, 4), (19,), (3, 7, 6), (19, 6), (19,)]
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    leaves, mask = [t.requires_grad_() for t in tensors[:3]], torch.rand(3, 7) < 0.7
    rows = Distance(reduction)

    def in_chunks(*tensors):
        heads = [Operands(x, bias, (weight,)) for x, weight, bias in (tensors[:3], tensors[3:])]
        return distance.on_heads(rows, LinearTensors(heads, [mask]), Options(torch.float64, 3000))

    def whole(*tensors):
        return rows.reference([F.linear(*tensors[:3]), F.linear(*tensors[3:]), mask])

    torch.compiler.reset()
    results = []
    for function in (
        torch.compile(in_chunks, backend="aot_eager") if compiled else in_chunks,
        whole,
    ):
        outputs = function(*tensors)
        total = sum(outputs[index].sin().sum() for index in used)
        results.append((outputs, torch.autograd.grad(total, leaves)))
    torch.testing.assert_close(*results)
