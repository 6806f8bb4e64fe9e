"""Cross-entropy when each rank holds some of the classes. Ranks exchange a few numbers a row."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ..._kernels import backend_for
from ..._kernels.contract import LossInputs, LossOutputs, LossSpec
from ..._torch import process_group
from ..autograd.base import Tensors
from ..rows.cross_entropy import CrossEntropy
from ..rows.scores import TokenScores
from ..rows.weights import label_weights, live_rows, reduced


@dataclass
class OverShards:
    """Mixed into a `LabelledLoss`, whose spec then says which of the classes this rank has."""

    group: str = ""  # the name of the process group over which they are split

    def softmax(
        self, inputs: LossInputs, spec: LossSpec, normalizer: Tensor | None, stats: bool
    ) -> LossOutputs:
        return _softmax_over_shards(inputs, spec, normalizer, stats, self.group)

    def add_other_shards(self, values: Tensor) -> None:
        dist.all_reduce(values, group=process_group(self.group))

    def reference(self, tensors: Tensors) -> list[Tensor]:
        raise NotImplementedError(
            "sharded classes allow only first derivatives, by backward, of the logits or head"
        )


@dataclass
class ShardedCrossEntropy(OverShards, CrossEntropy):
    pass


@dataclass
class ShardedTokenScores(OverShards, TokenScores):
    pass


def _softmax_over_shards(
    inputs: LossInputs, spec: LossSpec, normalizer: Tensor | None, stats: bool, group_name: str
) -> LossOutputs:
    """The whole rows' loss, and what this shard's backward needs. A mean needs its `normalizer`."""
    logits, target, class_weight, row_weight, _ = inputs
    group = process_group(group_name)
    local_spec = spec._replace(reduction="none", z_loss=0.0)
    local = backend_for(logits.device).loss_forward(
        inputs._replace(row_weight=None), local_spec, stats=stats
    )
    top, sumexp_m1, soft_mass = local.saved.double()
    live = torch.ones_like(top, dtype=torch.bool)
    own = torch.zeros_like(top)
    classes = logits.shape[spec.dim]
    if not target.is_floating_point():
        labels = target.reshape(-1)
        here = (labels >= spec.first_class) & (labels < spec.first_class + classes)
        live = live_rows(labels, spec)
        own = (label_weights(labels, class_weight, spec) * here).double() * spec.target_scale

    # A shard with no classes, or only masked ones, has no softmax of its own, but the row may.
    void = torch.ones_like(live)
    if classes:
        void = (top == -math.inf) & ~logits.select(spec.dim, 0).reshape(-1).isnan()
    loss = local.loss.reshape(-1).double()
    mine = [top.masked_fill(void, -math.inf), sumexp_m1.masked_fill(void, 0), soft_mass, own]
    mine.append(loss.masked_fill(void, 0))
    if local.entropy is not None and local.argmax is not None:
        mine.append(local.entropy.reshape(-1).double().masked_fill(void, 0))
        mine.append((local.argmax.reshape(-1) + spec.first_class).double())
    gathered = [top.new_empty(len(mine), len(top)) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, torch.stack(mine), group=group)
    tops, shard_sums_m1, soft_masses, owns, losses, *shard_stats = torch.stack(gathered, dim=1)

    top, leader = tops.max(0)
    heights = (tops - top).exp()
    sumexp_m1 = (heights * shard_sums_m1).sum(0) + heights.scatter(0, leader[None], 0).sum(0)
    # The row's logsumexp less the shard's.
    gaps = (top - tops) + (sumexp_m1.log1p() - shard_sums_m1.log1p())
    masses = soft_masses + owns
    loss = (losses + torch.where(masses == 0, 0, masses * gaps)).sum(0)
    if spec.z_loss:
        loss += spec.z_loss * (top + sumexp_m1.log1p()).square()
    if row_weight is not None:
        loss *= row_weight.reshape(-1)

    def shaped(values: Tensor) -> Tensor:
        return values.view_as(local.loss).to(local.loss.dtype)

    saved = torch.stack([top, sumexp_m1, soft_masses.sum(0) + (owns.sum(0) - own)]).to(
        local.saved.dtype
    )
    divisor = normalizer.clone() if spec.reduction == "mean" and normalizer is not None else None
    loss = reduced(shaped(torch.where(live, loss, 0)), spec.reduction, divisor)
    outputs = LossOutputs(loss, saved, divisor)
    if not stats:
        return outputs
    entropies, argmaxes = shard_stats
    entropy = torch.where(gaps == math.inf, 0, (-gaps).exp() * (entropies + gaps)).sum(0)
    argmax = argmaxes.gather(0, leader[None]).long().view_as(local.loss)
    return outputs._replace(entropy=shaped(entropy), argmax=argmax)
