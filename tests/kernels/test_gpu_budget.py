"""The compiled GPU kernels are lean enough to keep up with memory. Counts, not timings."""

import json

import pytest

from tests.helpers import run_python

pytest.importorskip("triton")
from tests.kernels.compile_for_gpu import CASES, HOT, WITHIN_BUDGET, WITHIN_TWICE

# What an H100 can issue, over all its threads, in the time that it takes to move one byte. So a
# bfloat16 element gets 19 instructions in forward, and 38 in backward.
INSTRUCTIONS_A_BYTE = 9.5


def faults(report):
    case, loop = report["case"], report["kernel"] in HOT
    if report["spilled"]:
        yield "spills registers"
    if not loop or case not in WITHIN_BUDGET | WITHIN_TWICE:
        return
    budget = INSTRUCTIONS_A_BYTE * report["bytes"]
    if case in WITHIN_BUDGET and report["loop"] > budget:
        yield f"is over {budget}"
    if case in WITHIN_TWICE and report["whole"] > 2 * budget:  # short rows' own work counts too
        yield f"is over {2 * budget}"
    if 16 not in report["widths"]:
        yield "has no 16-byte access"
    # Short rows, and the one-byte scales of 8-bit moments, pass through shared memory.
    if "17 classes" not in case and "8-bit" not in case:
        if report["barriers"]:
            yield "has a barrier in its loop"
        # Beside float32 masters, a thread takes four 16-bit elements.
        if min(report["widths"]) < (8 if "masters" in case else 16):
            yield "has narrow accesses"


EACH_KERNEL = [
    "bfloat16, 50,257 classes",
    "bfloat16, 17 classes",
    "bfloat16, divergence at beta 0.5",
    "Adam, masters, clipped",
]


@pytest.mark.parametrize(
    ("capability", "cases"),
    [(90, [*CASES]), (80, EACH_KERNEL), pytest.param(80, [*CASES], marks=pytest.mark.slow)],
    ids=["sm_90", "sm_80, a sample", "sm_80"],
)
def test_every_kernel_compiles_within_its_budget(capability, cases):
    code = f"from tests.kernels.compile_for_gpu import main; main({capability}, {cases})"
    output = run_python(code, TRITON_INTERPRET=None, timeout=900).stdout
    reports = [json.loads(line) for line in output.splitlines()]
    small = {"reduce_kernel", "prepare_kernel", "total_kernel"}
    assert {report["kernel"] for report in reports} == {*HOT, *small}
    assert {report["case"] for report in reports} == {*cases}
    assert not [f"{report} {fault}" for report in reports for fault in faults(report)]
