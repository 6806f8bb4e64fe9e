import json

import pytest

from tests.helpers import run_python

pytest.importorskip("triton")
HOT = ("forward_kernel", "backward_kernel", "adam_kernel", "squares_kernel")


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_with_vector_accesses_and_no_spills(capability):
    code = f"from tests.kernels.compile_for_gpu import main; main({capability})"
    output = run_python(code, TRITON_INTERPRET=None, timeout=600).stdout
    reports = [json.loads(line) for line in output.splitlines()]
    small = {"reduce_kernel", "prepare_kernel", "total_kernel"}
    assert {report["kernel"] for report in reports} == {*HOT, *small}
    for report in reports:
        assert report["spilled"] == 0, report
        if report["kernel"] in HOT and not report["case"].startswith(("unaligned", "one row")):
            assert report["vector_loads"] > 0, report
            if report["kernel"] in ("backward_kernel", "adam_kernel"):
                assert report["vector_stores"] > 0, report
