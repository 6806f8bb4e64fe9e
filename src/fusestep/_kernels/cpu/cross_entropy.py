"""Launches the cross-entropy kernels."""

import struct

from ..labels import label_error
from ..plan import Call, Launcher, Operands
from .build import kernel
from .jobs import BAD_LABEL, BLOCK_TOTALS, LossAddresses
from .loss_settings import settings_for, variant_for
from .threads import launch, pack, record_format

_pack_addresses = struct.Struct(record_format(LossAddresses)).pack


def addresses_of(operands: Operands) -> bytes:
    return _pack_addresses(*[0 if tensor is None else tensor.data_ptr() for tensor in operands])


def prepare(call: Call) -> Launcher:
    variant = variant_for(call)
    settings = settings_for(call, variant)
    compiled = kernel("loss_backward" if call.task.backward else "loss_forward", variant)
    packed_settings = pack(settings)
    blocks = settings.blocks
    result_words = BLOCK_TOTALS + 2 * blocks

    def run(operands: Operands) -> None:
        memory = launch(compiled, addresses_of(operands) + packed_settings, blocks, result_words)
        if memory[BAD_LABEL - result_words]:
            labels = operands.target.view(call.layout.row_shape)
            error = label_error(labels, settings.total_classes, call.spec.ignore_index)
            raise error or RuntimeError("another thread changed target while it was being read")

    return run
