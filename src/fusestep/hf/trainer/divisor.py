"""`num_items_in_batch`, for a model whose patch has class weights or its own `ignore_index`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._kernels.contract import LossSpec
from ...loss.rows.weights import label_weights
from ..patch_state import Patch, unwrapped


def divisor_with_options(
    trainer: Any, patch: Patch, batches: list[Any], count: Callable[[list[Any]], Any]
) -> Any:
    """The mean's divisor over these batches. `count` is the trainer's, of labels that are not -100.

    That count allows for the ways in which ranks share a batch, so this keeps it, and multiplies it
    by the mean weight of a label.
    """
    if not batches or "labels" not in batches[0]:
        return count(batches)
    shifts = patch.findings_for(unwrapped(trainer.model)).shifts_labels
    targets = [_target_of(batch, shifts) for batch in batches]
    labels = count([{"labels": target, "shift_labels": target} for target in targets])
    if labels is None:  # the model averages each micro-batch by itself
        return None

    present = torch.cat([target[target != -100] for target in targets]).long()
    weight = patch.options.get("weight")
    spec = LossSpec(0, ignore_index=patch.options.get("ignore_index"))
    weights = label_weights(present, None if weight is None else weight.to(present.device), spec)
    sums = torch.stack([weights.float().sum(), torch.ones_like(present).float().sum()])
    sums = sums.to(trainer.args.device)
    if trainer.args.average_tokens_across_devices:
        sums = trainer.accelerator.reduce(sums, "sum")
    total_weight, total_count = sums
    return labels * total_weight / total_count.clamp(min=1)


def _target_of(batch: Any, shifts: bool) -> Tensor:
    if batch.get("shift_labels") is not None:
        return batch["shift_labels"]
    return batch["labels"][..., 1:] if shifts else batch["labels"]
