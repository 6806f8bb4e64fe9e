"""Describes a loss to the cross-entropy kernels, and launches them."""

import torch

from ..labels import assert_on_device, bad_labels
from ..plan import Call, Launcher, Operands
from .backward_kernel import Upstream, backward_kernel
from .forward_kernel import PARTIALS, Results, forward_kernel, reduce_kernel
from .launch import launch, loss_options
from .loss_terms import Formula, Numbering
from .tiles import tiling_for


def prepare(call: Call) -> Launcher:
    spec = call.spec
    task = call.task
    classes = call.layout.classes
    cap = spec.softcap or 1.0
    soft_target = call.dense or spec.smoothing != 0
    tiling = tiling_for(call, weighted=soft_target and task.class_weight)
    formula = Formula(
        dense=call.dense,
        soft_target=soft_target,
        weighted=soft_target and task.class_weight,
        scaled=spec.logit_scale != cap or task.temperature,
        softcap=spec.softcap is not None,
        z_loss=spec.z_loss != 0,
        floor=spec.floor,
        unit_mass=spec.unit_mass,
        stats=task.stats,
        one_tile=tiling.tile.packed != 0,
        from_log_prob=task.backward and task.log_prob,
        extra_intercept=task.extra_intercept,
        extra_slope=task.extra_slope,
    )
    numbering = Numbering(spec.ignore_index, spec.first_class, spec.total_classes or classes)
    numbers = (
        spec.target_scale,
        spec.target_shift(classes),
        spec.logit_scale / cap,
        cap,
        spec.z_loss,
    )
    shared = (tiling.shape, numbering, *numbers, formula, tiling.tile)
    options = loss_options(call, formula.scaled or formula.softcap)

    def forward(operands: Operands) -> None:
        inputs = operands.inputs
        device = operands.logits.device
        groups = tiling.groups
        partials = torch.empty(groups * PARTIALS.value, dtype=torch.float64, device=device)
        labels_are_good = partials.new_empty((), dtype=torch.int32)
        losses, total = (operands.loss, None) if task.per_row else (None, operands.loss)
        results = Results(operands.saved, losses, operands.entropy, operands.argmax, partials)
        launch(forward_kernel, device, groups, inputs, operands.out, results, *shared, **options)
        totals = (operands.normalizer, total, operands.divisor, labels_are_good)
        launch(reduce_kernel, device, 1, partials, groups, *totals, num_warps=16)
        if not call.dense:
            assert_on_device(labels_are_good)

    def backward(operands: Operands) -> None:
        inputs = operands.inputs
        device = operands.logits.device
        if task.log_prob and not call.dense:  # no forward has seen these labels
            bad = bad_labels(inputs.target, spec.total_classes or classes, spec.ignore_index)
            assert_on_device(~bad.any())
        extra = operands.extra_intercept, operands.extra_slope
        upstream = Upstream(
            operands.saved, operands.loss, int(task.per_row), operands.divisor, *extra
        )
        arguments = (inputs, operands.out, upstream, *shared, tiling.part)
        launch(backward_kernel, device, tiling.parts, *arguments, **options)

    return backward if task.backward else forward
