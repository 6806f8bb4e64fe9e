"""Describes a divergence to its kernels, and launches them."""

from ..contract import DivergenceOutputs, LogitTransform, working_dtype
from ..plan import Call, Launcher, Operands
from .divergence_kernels import divergence_backward_kernel, divergence_forward_kernel
from .divergence_terms import Pair
from .launch import launch, loss_options
from .tiles import tiling_for


def prepare(call: Call) -> Launcher:
    spec = call.spec
    tiling = tiling_for(call, weighted=False)
    student = spec.student
    teacher = spec.teacher
    cap = student.softcap or 1.0
    teacher_cap = teacher.softcap or 1.0
    pair = Pair(
        scaled=student.logit_scale != cap,
        softcap=student.softcap is not None,
        teacher_scaled=teacher.logit_scale != teacher_cap,
        teacher_softcap=teacher.softcap is not None,
        forward=spec.kind == "forward",
        reverse=spec.kind == "reverse",
        student_is_lesser=spec.beta > 0.5,
        compensates=max(call.logits_dtype.itemsize, call.target_dtype.itemsize) > 2,
        one_tile=tiling.tile.packed != 0,
    )
    transforms = student.logit_scale / cap, cap, teacher.logit_scale / teacher_cap, teacher_cap
    mixture = spec.mixture(working_dtype(call.logits_dtype))
    shared = (tiling.shape, *transforms, *mixture, 1 / spec.temperature, pair, tiling.tile)
    options = loss_options(call, not student == teacher == LogitTransform())

    def forward(operands: Operands) -> None:
        inputs = operands.inputs
        device = operands.logits.device
        outputs = DivergenceOutputs(operands.loss, operands.entropy, operands.saved)
        arguments = (inputs, outputs, spec.curvature, *shared)
        launch(divergence_forward_kernel, device, tiling.groups, *arguments, **options)

    def backward(operands: Operands) -> None:
        inputs = operands.inputs
        device = operands.logits.device
        scale = spec.gradient_scale * student.logit_scale
        arguments = (inputs, operands.out, operands.saved, operands.loss, scale, *shared)
        launch(divergence_backward_kernel, device, tiling.parts, *arguments, tiling.part, **options)

    return backward if call.task.backward else forward
