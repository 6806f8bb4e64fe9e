"""What the GPU kernels promise the compiler about addresses is true.

The interpreter ignores such promises, but on a device a false one is a crash or a wrong value.
"""

import numpy as np
import pytest
import torch

import fusestep
from fusestep._kernels import use_backend
from tests.helpers import assert_loss_matches_torch, loss_and_grad
from tests.loss.test_values import at_offset, labels, soft

interpreter = pytest.importorskip("triton.runtime.interpreter")
from fusestep._kernels.gpu import tensor_lists, tile_access, vectors  # noqa: E402
from fusestep._kernels.gpu.tiles import Tuning, use_tuning  # noqa: E402

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="watches the interpreter")


@pytest.fixture(autouse=True)
def vector_bytes(monkeypatch):
    """Checks each promise, and gives the sizes of the vectors that were promised."""
    sizes = set()

    def checked(start, offset, rows, columns):
        at, rows, columns = start + offset, int(rows), int(columns)
        size, addresses = at.dtype.element_ty.primitive_bitwidth // 8, at.handle.data
        blocks = (addresses.T if rows > 1 else addresses).reshape(-1, rows * columns)
        assert (np.diff(blocks) == size).all()
        assert (blocks[:, 0] % (rows * columns * size) == 0).all()
        sizes.add(rows * columns * size)
        return at

    for module in (tensor_lists, tile_access, vectors):
        monkeypatch.setattr(module, "as_vectors", checked)
    with use_backend("gpu"):
        yield sizes


@pytest.fixture
def float16_addresses(monkeypatch):
    touched = set()

    def watch(name, mask_position):
        access = getattr(interpreter.InterpreterBuilder, name)

        def watched(builder, pointers, *others):
            if pointers.get_element_ty().is_fp16():
                touched.update(pointers.data[others[mask_position].data].tolist())
            return access(builder, pointers, *others)

        monkeypatch.setattr(interpreter.InterpreterBuilder, name, watched)

    watch("create_masked_load", 0)
    watch("create_masked_store", 1)
    return touched


def addresses_of(*tensors):
    found = set()
    for tensor in tensors:
        reach = torch.arange(tensor.untyped_storage().nbytes())
        offsets = reach.as_strided(tensor.shape, tensor.stride()) * tensor.itemsize
        found.update((offsets + tensor.data_ptr()).flatten().tolist())
    return found


LAYOUTS = {
    "aligned": lambda new: new(5, 304),
    "odd rows": lambda new: new(9, 301),
    "short odd rows": lambda new: new(9, 35),
    "offset": lambda new: at_offset(new(3, 304), 5),
    "gaps": lambda new: new(9, 305)[:, 3:-1],
    "short, with gaps": lambda new: new(9, 13)[:, 3:-1],
    "axis 1": lambda new: new(2, 5, 24),
    "axis 1, with a tail": lambda new: new(2, 5, 1032),
}


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_loss_touches_its_own_elements_only(layout, dense, vector_bytes, float16_addresses):
    x = LAYOUTS[layout](lambda *shape: torch.randn(shape).half())
    target = at_offset(soft(*x.shape).half(), 3) if dense else labels(5, len(x), *x.shape[2:])
    options = {"weight": torch.rand(x.shape[1]), "label_smoothing": 0.1}
    grad = loss_and_grad(fusestep.cross_entropy, x, target, **options)[1]
    assert addresses_of(grad) <= float16_addresses <= addresses_of(x, grad, target)
    assert 16 in vector_bytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_adam_on_views_of_one_buffer(dtype, vector_bytes, float16_addresses):
    sizes = [1, 15, 34, 77, 20_001, 300]
    params = list(torch.randn(sum(sizes)).to(dtype).split(sizes))
    twins = [param.double() for param in params]
    for param, twin in zip(params, twins, strict=True):
        param.grad = at_offset(torch.randn_like(param), 3)
        twin.grad = param.grad.double()
    optimizer = fusestep.AdamW(params, 0.1, max_grad_norm=1.0)
    optimizer.step()
    norm = torch.nn.utils.clip_grad_norm_(twins, 1.0)
    torch.optim.AdamW(twins, 0.1).step()
    torch.testing.assert_close(params, [twin.to(dtype) for twin in twins])
    assert optimizer.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
    assert float16_addresses <= addresses_of(*params, *(param.grad for param in params))
    assert 16 in vector_bytes


@pytest.mark.parametrize("tuning", [Tuning(2, 1, 1), Tuning(16, 8, 16)], ids=str)
def test_other_tunings_give_the_right_values(tuning):
    with use_tuning(tuning):
        for shape in ((3, 9001), (70, 17), (2, 5, 520)):
            x, y = torch.randn(shape) * 4, labels(5, shape[0], *shape[2:])
            assert_loss_matches_torch(fusestep.cross_entropy, x, y)
        param = torch.zeros(9001)
        param.grad = torch.ones(9001)
        fusestep.Adam([param], 0.5).step()
    torch.testing.assert_close(param, torch.full((9001,), -0.5))
