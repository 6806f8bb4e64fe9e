"""The driver knows no loss: here it runs one with two heads and two outputs, written in torch."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

from fusestep.loss.autograd import with_autograd
from fusestep.loss.linear.driver import Chunked, RowLoss, early_gradients


@dataclass
class Distance(RowLoss):
    """Takes (logits, other logits, mask). Gives the squared distance; unreduced, also z[:2]."""

    reduction: str = "none"

    heads, per_row = 2, (True,)

    @property
    def outputs(self):
        return (True, True) if self.reduction == "none" else (True,)

    def reference(self, tensors):
        z, other, mask = tensors
        distance, firsts = (z - other).square().sum(-1) * mask, z[..., :2] * mask[..., None]
        return [distance, firsts] if self.reduction == "none" else [distance.sum() / mask.sum()]

    forward = reference

    def empty_results(self, tensors):
        return [torch.empty_like(result) for result in self.reference(tensors)]

    def backward(self, tensors, kept, upstreams, wanted, inplace):
        z, other, mask = tensors
        z.sub_(other).mul_(0 if upstreams[0] is None else 2 * upstreams[0][:, None])
        if len(upstreams) > 1 and upstreams[1] is not None:
            z[:, :2] += upstreams[1]
        return [z.mul_(mask[:, None])]

    def unreduced(self):
        return self if self.reduction == "none" else FirstOutput("none")

    def check_rows(self, tensors):
        assert tensors[0].shape[:-1] == tensors[2].shape

    def live_rows(self, tensors):
        return tensors[2]

    def divisor(self, tensors):
        return tensors[2].sum()

    def gradient_bound(self, tensors, upstreams):
        raise AssertionError("only float16 needs it")


class FirstOutput(Distance):
    outputs = (True,)

    def forward(self, tensors):
        return self.reference(tensors)[:1]


linear_distance = with_autograd("test_distance", Chunked[Distance], list("abcdefg"))


@pytest.mark.parametrize(("reduction", "used"), [("mean", [0]), ("none", [0, 1]), ("none", [1])])
@pytest.mark.parametrize("compiled", [False, True])
def test_another_row_loss(reduction, used, compiled):
    shapes = [(3, 7, 4), (19, 4), (19,), (3, 7, 6), (19, 6), (19,)]
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    leaves, mask = [t.requires_grad_() for t in tensors[:3]], torch.rand(3, 7) < 0.7
    rows = Distance(reduction)

    def chunked(*tensors):
        loss = Chunked(rows, torch.float64, 3000, early_gradients(rows, tensors))
        return linear_distance(loss, (*tensors, mask))

    def whole(*tensors):
        return rows.reference([F.linear(*tensors[:3]), F.linear(*tensors[3:]), mask])

    torch.compiler.reset()
    results = []
    for function in (torch.compile(chunked, backend="aot_eager") if compiled else chunked, whole):
        outputs = function(*tensors)
        total = sum(outputs[index].sin().sum() for index in used)
        results.append((outputs, torch.autograd.grad(total, leaves)))
    torch.testing.assert_close(*results)
