"""Threads, forks and the kernel cache."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusestep
from fusestep._kernels import use_backend
from fusestep._kernels.cpu import threads
from tests.helpers import loss_and_grad, run_python

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")


def everything():
    """Bits from every kernel, on inputs that span many blocks."""
    generator, results = torch.Generator().manual_seed(0), []
    for shape in [(301, 4099), (70_001, 9), (1, 300_001)]:
        x = torch.randn(shape, generator=generator, dtype=torch.float64)
        y = torch.randint(shape[1], shape[:1], generator=generator)
        results += loss_and_grad(fusestep.cross_entropy, x, y)
    param = x.requires_grad_()
    param.grad = results[-1].clone()
    optimizer = fusestep.AdamW([param], max_grad_norm=0.1)
    optimizer.step()
    return [*results, param, optimizer.grad_norm]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_bits_do_not_depend_on_the_thread_count(set_threads, name):
    results = []
    for count in (1, 2, 5):
        set_threads(count)
        with use_backend(name):
            results.append(everything())
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


def test_without_openmp(set_threads, monkeypatch):
    expected = everything()
    set_threads(3)
    monkeypatch.setattr(threads, "_openmp_parallel", lambda: None)
    assert all(map(torch.equal, everything(), expected))


def test_several_python_threads():
    expected = everything()
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: everything(), range(4)):
            assert all(map(torch.equal, found, expected))


def loss_of_batch(samples):
    x = torch.linspace(-3, 3, 100_000).view(100, 1000)
    return fusestep.cross_entropy(x, torch.full((100,), samples[0]))


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_data_loader_workers():
    expected = [loss_of_batch([index]) for index in range(4)]
    loader = torch.utils.data.DataLoader(
        range(4), num_workers=2, collate_fn=loss_of_batch, timeout=60
    )
    assert list(loader) == expected


SETUP = """
        import os, signal, sys, threading, time, torch
        torch.set_num_threads(2)
        x, y = torch.randn(200, 1000), torch.randint(1000, (200,))
        expected = torch.nn.functional.cross_entropy(x, y).item()

        def check():
            import fusestep
            assert abs(fusestep.cross_entropy(x, y).item() - expected) < 1e-5

        def check_in_child():
            if (child := os.fork()) == 0:
                signal.alarm(60)
                check()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
"""


@needs_fork
def test_forks_before_import_while_compiling_and_after_running(tmp_path):
    code = f"""{SETUP}
        check_in_child()
        os.environ["FUSESTEP_CACHE_DIR"] = sys.argv[1]
        import fusestep
        compiling = threading.Thread(target=check)
        compiling.start()
        while "numba" not in sys.modules:
            time.sleep(0.001)
        check_in_child()
        compiling.join()
        check_in_child()
    """
    assert run_python(code, tmp_path).returncode == 0


REPORT = f"""{SETUP}
        import fusestep
        assert not set("numba triton transformers onnx paddle rich".split()) & set(sys.modules)
        x = x.to(getattr(torch, sys.argv[1]))
        expected = torch.nn.functional.cross_entropy(x.double(), y).item()
        check()
        print("compiled" if "fusestep._kernels.cpu.kernels" in sys.modules else "loaded")
"""


def first_call(cache, dtype="float32"):
    return run_python(REPORT, dtype, FUSESTEP_CACHE_DIR=cache).stdout.strip()


def test_the_cache_survives_races_and_damage(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        outcomes = pool.map(lambda d: first_call(tmp_path, d), ["float32", "bfloat16", "float32"])
        assert "compiled" in list(outcomes)
        assert first_call(tmp_path) == "loaded"

        truncated, flipped = sorted(tmp_path.iterdir())
        truncated.write_bytes(truncated.read_bytes()[:100])
        contents = bytearray(flipped.read_bytes())
        contents[1000] ^= 1
        flipped.write_bytes(contents)
        outcomes = pool.map(lambda d: first_call(tmp_path, d), ["float32", "bfloat16"])
        assert list(outcomes) == ["compiled"] * 2
    assert first_call(tmp_path, "bfloat16") == "loaded"


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert first_call(tmp_path / "file" / "cache") == "compiled"
