"""Reading a model, and writing any file whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from .._extras import require_extra

PathLike: TypeAlias = str | os.PathLike[str]


class ArtifactError(ValueError, RuntimeError):
    """A file or value that does not fit. ONNX Runtime's users catch RuntimeError."""


def load_model(model: Any, name: str) -> Any:
    """From an `onnx.ModelProto`, its bytes, or a path."""
    require_extra("onnx", "running an ONNX graph", "onnx")
    import onnx
    from google.protobuf.message import DecodeError

    try:
        if isinstance(model, str | os.PathLike):
            name = f"{name} ({model})"
            model = onnx.load(model)
        elif isinstance(model, bytes):
            model = onnx.load_from_string(model)
    except DecodeError as error:
        raise ArtifactError(f"{name} is not an ONNX file: {error}") from None
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"{name} is a {type(model).__name__}: expected a ModelProto or a path")
    if not model.HasField("graph"):
        raise ArtifactError(f"{name} has no graph: expected an ONNX model")
    return model


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Gives a draft to write. It replaces `path` at the end, after any files written beside it."""
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        yield draft
        for file in sorted(Path(folder).iterdir(), key=draft.__eq__):
            file.replace(path.with_name(file.name))
