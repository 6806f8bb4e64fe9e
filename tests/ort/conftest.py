import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def artifacts(tmp_path_factory):
    """A folder for each model, as tests/ort/recording made them with ONNX Runtime 1.19.2."""
    for package in ("onnx", "flatbuffers"):
        pytest.importorskip(package)
    folder = tmp_path_factory.mktemp("artifacts")
    shutil.unpack_archive(Path(__file__).parent / "data" / "artifacts.zip", folder)
    return folder
