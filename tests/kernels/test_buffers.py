"""The memory that is kept between calls."""

import copy
import gc
import mmap
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fusestep
from fusestep._kernels.tensors import pages
from tests.helpers import loss_and_grad, run_python

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _empty_pool():
    limit = fusestep.set_buffer_limit(pages.DEFAULT_LIMIT)
    gc.collect()
    fusestep.release_buffers()
    yield
    fusestep.set_buffer_limit(limit)


def gradient(rows=256, seed=0):
    """4 MiB for 256 rows."""
    x = torch.randn(rows, 4096, generator=torch.Generator().manual_seed(seed))
    return loss_and_grad(fusestep.cross_entropy, x, torch.arange(rows))[1]


def test_a_dropped_gradient_is_used_again_as_lengths_change():
    addresses = {gradient(rows).data_ptr() for rows in (900, 1000, 513, 1024, 200, 777)}
    assert len(addresses) == 1
    assert fusestep.release_buffers() == 16 * MIB


@pytest.mark.parametrize(
    ("keep", "read"),
    [
        (lambda t: t[3:].T, lambda view: view.T[0]),
        (lambda t: t.untyped_storage(), lambda s: torch.empty(0).set_(s).view(256, -1)[3]),
        (lambda t: t.numpy(), lambda array: torch.from_numpy(array)[3]),
        (torch.utils.dlpack.to_dlpack, lambda capsule: torch.from_dlpack(capsule)[3]),
    ],
    ids=["view", "storage", "numpy", "dlpack"],
)
def test_memory_is_not_lent_while_anything_refers_to_it(keep, read):
    expected = gradient()[3].clone()
    kept = keep(gradient())
    assert fusestep.release_buffers() == 0
    gradient(seed=1)
    assert torch.equal(read(kept), expected)


def test_what_was_left_in_a_buffer_never_shows():
    x, w = torch.randn(300, 128, requires_grad=True), torch.randn(8000, 128, requires_grad=True)
    y = torch.randint(8000, (300,)).index_fill(0, torch.arange(0, 300, 3), -100)
    expected = torch.autograd.grad(F.cross_entropy(x.double() @ w.double().T, y), (x, w))
    for size in (2, 4, 8, 16):
        stale = [pages.new_buffer(x, (size * MIB,), torch.uint8).fill_(255) for _ in range(3)]
        del stale
        for loss in (fusestep.linear_cross_entropy(x, w, y), fusestep.cross_entropy(x @ w.T, y)):
            torch.testing.assert_close(torch.autograd.grad(loss, (x, w)), expected)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_small_tensors_that_are_kept_hold_about_their_own_size():
    def filled(size, value):
        return pages.new_buffer(torch.empty(0), (size,), torch.uint8).fill_(value)

    start, kept = resident_bytes(), []
    for value in range(20):
        filled(32 * MIB, 255)
        kept.append(filled(2 * MIB + 50_000, value))
    own = sum(tensor.nbytes for tensor in kept)
    assert resident_bytes() - start < own + 40 * MIB
    fusestep.release_buffers()
    assert resident_bytes() - start < 1.2 * own
    assert all(tensor.min() == tensor.max() == value for value, tensor in enumerate(kept))


def test_the_limit_bounds_what_is_kept():
    fusestep.set_buffer_limit(9 * MIB)
    held = [gradient() for _ in range(4)]
    del held
    assert fusestep.release_buffers() == 8 * MIB
    gradient(1024)
    assert fusestep.release_buffers() == 0
    held = gradient()
    assert fusestep.set_buffer_limit(0) == 9 * MIB
    del held
    assert gradient().untyped_storage().resizable()
    assert fusestep.release_buffers() == 0


@pytest.mark.parametrize("limit", [-1, 1.5, None])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match=f"max_bytes is {limit}"):
        fusestep.set_buffer_limit(limit)


def test_a_kept_gradient_is_an_ordinary_tensor():
    x = torch.randn(4096, 256).T.requires_grad_()
    for _ in range(2):
        fusestep.cross_entropy(x, torch.arange(256)).backward()
    assert x.grad.stride() == x.stride()
    for twin in (copy.deepcopy(x.grad), pickle.loads(pickle.dumps(x.grad))):
        assert torch.equal(twin, x.grad)
    assert torch.equal(x.grad.share_memory_(), twin)


def test_autograd_adds_to_a_kept_gradient_in_place():
    """Or a tied head would take one more copy of itself, just where a model's memory peaks."""
    head, labels = torch.randn(4096, 256, requires_grad=True), torch.arange(64)
    fusestep.linear_cross_entropy(head[labels], head, labels).backward()
    assert fusestep.release_buffers() == 0
    head.grad = None
    assert fusestep.release_buffers() == 4 * MIB


def test_threads_never_share_a_buffer():
    def work(number):
        for _ in range(50):
            buffer = pages.new_buffer(torch.empty(0), (MIB // 2,), torch.int32).fill_(number)
            if number == 0:
                fusestep.release_buffers()
            assert buffer.min() == buffer.max() == number

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_forked_child_shares_none():
    code = """
        import os, torch, fusestep
        from tests.kernels.test_buffers import gradient
        torch.set_num_threads(1)
        held = gradient()
        expected = gradient().clone()
        if os.fork() == 0:
            inherited = fusestep.release_buffers()
            del held
            gradient(seed=1).zero_()
            os._exit(inherited > 0)
        print(os.wait()[1], torch.equal(held, expected))
    """
    assert run_python(code).stdout.split() == ["0", "True"]
