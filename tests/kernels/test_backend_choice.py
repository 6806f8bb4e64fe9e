import sys
import warnings

import torch

from fusestep import _kernels
from fusestep._kernels import cpu, reference


def test_each_device_gets_its_back_end():
    assert _kernels.backend_for(torch.device("cpu")) is cpu
    assert _kernels.backend_for(torch.device("mps")) is reference


def test_without_triton_cuda_warns_once_and_uses_the_reference(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    caches = (_kernels._resolve, _kernels._triton_is_installed)
    try:
        for cache in caches:
            cache.cache_clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert {_kernels.backend_for(torch.device("cuda", i)) for i in (0, 1, 0)} == {reference}
        assert ["Triton is not installed" in str(warning.message) for warning in caught] == [True]
    finally:
        for cache in caches:
            cache.cache_clear()
