"""Token scores, for autograd to differentiate to any order."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._torch import in_torch_func
from ..contract import LossInputs, LossSpec
from ..labels import check_ids
from .cross_entropy import check_labels, differentiable_softmax, live_rows_of
from .sums import sum_last


def differentiable_scores(
    inputs: LossInputs, ids: Tensor | None, spec: LossSpec, moments: bool
) -> list[Tensor]:
    """Those fields of `fusestep.Scores` that are not None."""
    logits = inputs.logits
    labels = inputs.target.unsqueeze(-1)
    classes = logits.shape[-1]
    live = live_rows_of(inputs, spec, logits)
    if classes == 0:  # so every row is ignored, but `gather` still needs something to read
        check_labels(inputs, spec)
        padded = inputs._replace(logits=F.pad(logits, (0, 1)))
        return differentiable_scores(padded, ids, spec, moments)
    softmax = differentiable_softmax(inputs, spec)

    def at(columns: Tensor, wanted: Tensor) -> Tensor:
        return torch.where(wanted, softmax.log_prob.gather(-1, columns.where(wanted, 0)), 0)

    def per_row(*values: Tensor) -> list[Tensor]:
        return [torch.where(live, x, 0).squeeze(-1) for x in values]

    outputs = per_row(at(labels, live), softmax.entropy, softmax.logsumexp)
    if ids is not None:
        if not in_torch_func():  # there, only `gather` can check its bounds
            check_ids(ids, live.squeeze(-1), classes)
        outputs.append(at(ids, live & (ids != -1)))
    # A softcap keeps the order, but would round distinct logits to a tie.
    scaled = logits.detach().to(softmax.top.dtype) * spec.logit_scale
    outputs += per_row(scaled.argmax(-1, keepdim=True))
    if moments:
        mean = softmax.top + sum_last(softmax.depth) / classes
        squares = (2 * softmax.log_prob).logsumexp(-1, keepdim=True)
        outputs += per_row(mean.detach(), squares.detach())
    return outputs
