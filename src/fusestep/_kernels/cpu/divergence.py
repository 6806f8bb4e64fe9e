"""Launches the divergence kernels."""

from ..contract import LossSpec, working_dtype
from ..plan import Call, Launcher, Operands
from .build import kernel
from .cross_entropy import addresses_of
from .jobs import DivergenceTerms, DivergenceVariant
from .loss_settings import settings_for, variant_for
from .threads import launch, pack


def prepare(call: Call) -> Launcher:
    spec = call.spec
    teacher = spec.teacher
    # The rows are walked as those of a cross-entropy whose dense target is the teacher.
    walk = call._replace(spec=LossSpec(0, **spec.student._asdict()))
    variant = DivergenceVariant(
        rows=variant_for(walk),
        teacher_scaled=teacher.logit_scale != 1 or teacher.softcap is not None,
        teacher_softcap=teacher.softcap is not None,
        kind=spec.kind,
    )
    settings = settings_for(walk, variant.rows)
    terms = DivergenceTerms(
        teacher_scale=teacher.logit_scale,
        teacher_softcap=1.0 if teacher.softcap is None else teacher.softcap,
        sharpness=1 / spec.temperature,
        **spec.mixture(working_dtype(call.logits_dtype))._asdict(),
        orientation=1.0 if spec.beta > 0.5 else -1.0,
        curvature=spec.curvature,
        gradient_scale=spec.gradient_scale * spec.student.logit_scale,
    )
    name = "divergence_backward" if call.task.backward else "divergence_forward"
    compiled = kernel(name, variant)
    packed_settings = pack(settings) + pack(terms)

    def run(operands: Operands) -> None:
        launch(compiled, addresses_of(operands) + packed_settings, settings.blocks)

    return run
