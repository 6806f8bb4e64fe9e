"""`fusestep check` and `fusestep bench`. Nothing here depends on how long anything takes."""

import importlib.util
import json
import sys
from functools import partial

import pytest
import torch

from fusestep._kernels import cpu
from fusestep.bench import cases, workloads
from fusestep.bench.report import Report, print_tables
from fusestep.cli import main
from fusestep.loss.linear import gemms
from fusestep.tryout import command as tryout
from tests.helpers import run_python

TINY = ["bench", "--device", "cpu", "--no-compile", "--repeats", "1", "--scale", "0.004"]


def test_check_passes(backend, capsys):
    if backend == "gpu" and not torch.cuda.is_available():
        pytest.skip("tests/compiled runs these cases")
    with torch.device("cpu"):
        assert main(["check", "--backend", backend]) == 0
    output = capsys.readouterr().out
    assert "40 of 40 checks passed" in output
    chosen = "bfloat16" if gemms.HAS_BFLOAT16_HARDWARE else "float32"
    assert torch.cuda.is_available() or f"bfloat16 heads take {chosen} GEMMs" in output


@pytest.mark.parametrize("factor", [1.00001, torch.nan])
def test_check_notices_a_wrong_gradient(monkeypatch, capsys, factor):
    backward = cpu.loss_backward
    monkeypatch.setattr(cpu, "loss_backward", lambda *a, **k: backward(*a, **k) * factor)
    assert main(["check", "--backend", "cpu"]) == 1
    output = capsys.readouterr().out
    assert "MISMATCH  cross-entropy, wide rows, float32" in output
    assert "threads" in output


def test_bench_runs_every_kind_of_case(capsys, tmp_path):
    names = [
        "32000 bfloat16",
        "64M bfloat16",
        "dense",
        "ort",
        "half ignored",
        "1000x768",
        "changing length",
    ]
    names += ["muon 4x384", "top-k 4096x32x49152", "top-k divergence 4096x32x49152"]
    names += ["averaged", "with norms", "448 groups", "adamw 290", "LoRA", "frozen", "with labels"]
    plot = ["--plot", str(tmp_path / "plot.png")] if importlib.util.find_spec("matplotlib") else []
    assert main([*TINY, *names, *plot, "--json"]) == 0
    records = {record["case"]: record for record in json.loads(capsys.readouterr().out)["cases"]}
    assert len(records) == 23
    ours = records["loss 2048x32000 bfloat16"]["contenders"]["fusestep"]
    assert ours["peak_bytes"] == pytest.approx(8 * 32000 * 2, rel=0.01)
    assert ours["gigabytes_per_second"] * ours["seconds"] == pytest.approx(
        3 * 8 * 32000 * 2e-9, rel=0.01
    )
    linear = records["linear 1024x576x49152 half ignored"]
    ours, flops = linear["contenders"]["fusestep"], 3 * 2 * 2 * 576 * 49152
    achieved = ours["share_of_peak"] * linear["peak_gigaflops"] * 1e9
    assert achieved == pytest.approx(flops / ours["seconds"])
    assert not plot or (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="needs Paddle")
def test_bench_runs_a_peer_in_another_interpreter(capsys):
    assert main([*TINY, "4096x1000", "--paddle", sys.executable]) == 0
    assert "Paddle" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="transparent huge pages are Linux's")
def test_bench_gives_torch_huge_pages_and_also_times_it_without():
    """torch aligns every tensor to a page if it saw the setting in time."""
    script = f"""
        import os
        os.environ.pop("THP_MEM_ALLOC_ENABLE", None)
        from fusestep.cli import main
        import torch
        main({[*TINY, "4096x1000", "--json"]})
        assert all(t.data_ptr() % 4096 == 0 for t in [torch.empty(1 << 20) for _ in range(4)])
    """
    (record,) = json.loads(run_python(script).stdout)["cases"]
    times = {name: result["seconds"] for name, result in record["contenders"].items()}
    assert record["ratio"] == times["torch eager"] / times["fusestep"]
    assert record["ratio_on_small_pages"] == times["torch eager, small pages"] / times["fusestep"]


def test_bench_refuses_to_time_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(
        workloads, "cross_entropy", lambda x, y, **_: torch.nn.functional.cross_entropy(x * 1.01, y)
    )
    assert main([*TINY, "4096x1000"]) == 1
    assert "fusestep and torch eager differ" in capsys.readouterr().err
    assert main([*TINY, "no such case"]) == 2


def test_a_missing_extra_is_named():
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["transformers", "onnx", "paddle", "matplotlib"]))
        import fusestep
        from fusestep.cli import main
        for use in (lambda: fusestep.hf, lambda: fusestep.ort.Session("model.onnx")):
            try:
                use()
            except ImportError as error:
                print(error, file=sys.stderr)
        line = 'paddle.nn.functional.cross_entropy(Tensor([2], "float32"), Tensor([], "int64"))'
        assert main(["parity", "--config", line]) == main(["bench", "--plot", "x.png"]) == 2
    """
    errors = run_python(code).stderr
    assert all(f"'{extra}' extra" in errors for extra in ("hf", "onnx", "parity", "bench"))


def test_bench_saves_as_it_goes_and_carries_on_past_a_failure(monkeypatch, tmp_path, capsys):
    saved, seen = tmp_path / "results.json", []

    def broken(setup):
        seen.append(json.loads(saved.read_text()))
        raise RuntimeError("out of memory")

    monkeypatch.setitem(cases.CPU_CASES, "loss 65536x50", broken)
    assert main([*TINY, "4096x1000", "65536x50", "32x10", "--save", str(saved)]) == 1
    assert "loss 65536x50: Traceback" in capsys.readouterr().err
    report = json.loads(saved.read_text())
    assert [case["case"] for case in report["cases"]] == ["loss 4096x1000", "loss 32x10"]
    assert seen[0]["cases"] == report["cases"][:1]
    assert "out of memory" in report["failures"]["loss 65536x50"]


def test_bench_names_what_it_had_no_time_for(capsys):
    assert main([*TINY, "32x10", "--time-limit", "0"]) == 0
    assert "lack of time: loss 32x10" in capsys.readouterr().out


def test_a_peer_that_cannot_run_loses_only_its_own_row(monkeypatch, capsys, tmp_path):
    def no_compiler(*arguments):
        raise RuntimeError("no compiler [g++]")

    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: no_compiler)
    with_compile = [argument for argument in TINY if argument != "--no-compile"]
    assert main([*with_compile, "32x10", "--save", str(tmp_path / "saved.json")]) == 0
    assert "torch.compile could not run. RuntimeError: no compiler [g++]" in capsys.readouterr().out
    (record,) = json.loads((tmp_path / "saved.json").read_text())["cases"]
    assert record["ratio"] > 0 and "torch.compile" not in record["contenders"]


def test_the_time_limit_spares_the_sweep_on_gpu(monkeypatch, capsys):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    monkeypatch.setattr("fusestep.bench.sweep.sweep", lambda name, *_: [{"kernel": name}])
    assert main(["bench", "--device", "cuda", "--sweep", "--time-limit", "0", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert len(report["sweep"]) == 4 and report["out_of_time"] == list(cases.GPU_CASES)


def test_try_carries_on_past_a_crash_or_a_hang_and_saves_it_all(monkeypatch, tmp_path, capsys):
    scripts = {
        "crash": "import os; print('before'); os.abort()",
        "hang": "import time; time.sleep(99)",
        "last": "print('after')",
    }
    saved = tmp_path / "report.txt"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(tryout, "stages", lambda _: [(k, ["-c", v]) for k, v in scripts.items()])
    monkeypatch.setattr(tryout, "LONGEST_STAGE", 2)
    assert main(["try", "--save", str(saved)]) == 1
    text = saved.read_text()
    assert text in capsys.readouterr().out
    assert all(part in text for part in ("before", "crash: FAILED", "hang: FAILED", "after"))


def test_the_sweep_ranks_each_kernels_tunings_on_gpu(monkeypatch, capsys):
    pytest.importorskip("triton")
    from fusestep.bench import sweep

    assert main([*TINY, "--sweep"]) == 2
    device = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(sweep, "TUNINGS", sweep.TUNINGS[:2])
    setup, report = workloads.Setup(device, scale=1e-5), Report("a machine", 1e-5)
    # The interpreter is slow, and any row will do.
    short_rows = partial(sweep.SWEEPS["loss 8192x50257"], shape=(8192, 1031))
    monkeypatch.setitem(sweep.SWEEPS, "loss 8192x50257", short_rows)
    for name in ("loss 8192x50257", "adamw 256M"):
        report.sweep += sweep.sweep(name, setup, rounds=1)
    kernels = [record["kernel"].split()[-1] for record in report.sweep]
    assert kernels == ["forward", "backward", "step"]
    for record in report.sweep:
        best, other = record["tunings"]
        assert best["share_of_copy"] >= other["share_of_copy"] > 0
        assert {best["vectors"], other["vectors"]} == {2, 4}
    print_tables(report)
    assert "adamw 256M step" in capsys.readouterr().out
