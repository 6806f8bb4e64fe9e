"""The compiled GPU kernels are lean enough to keep up with memory. Counts, not timings."""

import json

import pytest

from tests.helpers import run_python

pytest.importorskip("triton")
from tests.kernels.compile_for_gpu import CASES, HOT, WITHIN_BUDGET

# What an H100 can issue, over all its threads, in the time that it takes to move one byte. So a
# bfloat16 element gets 19 instructions in forward, and 38 in backward.
INSTRUCTIONS_A_BYTE = 9.5
# Instructions an element over the whole of forward and of backward, for sm_90: the higher of
# Triton 3.6's count and 3.9's.
COUNTS = {
    "bfloat16, 50,257 classes, smoothed, at an offset": (21, 41),
    "bfloat16, smoothed, class weights": (20, 31),
    "bfloat16, softcap": (35, 49),
    "bfloat16, scores": (30, 29),
    "bfloat16, divergence at beta 0": (83, 52),
    "bfloat16, divergence at beta 0.5": (106, 70),
    "bfloat16, divergence at beta 1": (88, 45),
    "bfloat16, 17 classes": (37, 54),
    "float32, 17 classes": (35, 48),
    "bfloat16, 21 classes on axis 1": (24, 38),
    "float32, 21 classes on axis 1": (26, 43),
    "Adam, 8-bit": (95,),
}
LEEWAY = {90: 1.05, 80: 1.1}


def faults(report, capability):
    case = report["case"]
    if report["spilled"]:
        yield "spills registers"
    if "loop" not in report:
        return
    budget = INSTRUCTIONS_A_BYTE * report["bytes"]
    if case in WITHIN_BUDGET and report["loop"] > budget:
        yield f"is over {budget}"
    if case not in WITHIN_BUDGET:
        count = COUNTS[case]["backward" in report["kernel"]]
        if report["whole"] > count * LEEWAY[capability]:
            yield f"took {count} before"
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
    "Muon, 8-bit",
    "Adam, masters, tracked",
]
# With those, each other kind of tile, and the loops that are nearest to their budgets.
SAMPLE = [
    *EACH_KERNEL,
    "bfloat16, smoothed",
    "bfloat16, scores",
    "bfloat16, 21 classes on axis 1",
    "Adam, 8-bit",
]


def compiled(target, cases):
    code = f"from tests.kernels.compile_for_gpu import main; main({target!r}, {cases})"
    done = run_python(code, TRITON_INTERPRET=None, timeout=900)
    assert "error" not in done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    small = {"reduce_kernel", "prepare_kernel", "count_kernel", "total_kernel", "sums_kernel"}
    assert {report["kernel"] for report in reports} == {*HOT, *small}
    assert {report["case"] for report in reports} == {*cases}
    return reports


@pytest.mark.parametrize(
    ("capability", "cases"),
    [
        (90, SAMPLE),
        *(pytest.param(sm, [*CASES], marks=pytest.mark.slow) for sm in (80, 90)),
    ],
)
def test_every_kernel_compiles_within_its_budget(capability, cases):
    reports = compiled(capability, cases)
    assert all("loop" in r for r in reports if r["kernel"] in HOT and r["case"] in COUNTS)
    assert not [f"{report} {fault}" for report in reports for fault in faults(report, capability)]


@pytest.mark.parametrize(
    "target", ["gfx942", *(pytest.param(sm, marks=pytest.mark.slow) for sm in (70, 75, 100))]
)
def test_each_kernel_compiles_for_other_devices(target):
    assert max(report["spilled"] for report in compiled(target, EACH_KERNEL)) <= 16  # bytes
