import pytest

from fusestep._kernels import use_backend


@pytest.fixture(autouse=True)
def _on_gpu():
    with use_backend("gpu"):
        yield
