"""Reading a model, and writing any file whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from .._extras import require_extra

PathLike: TypeAlias = str | os.PathLike[str]


class ArtifactError(ValueError, RuntimeError):
    """A file or value that does not fit. ONNX Runtime's users catch RuntimeError."""


def refuse_ort_format(name: str, start: bytes) -> None:
    if start[4:8] == b"ORTM":
        raise ArtifactError(
            f"{name} is a model in ONNX Runtime's .ort format, which fusestep cannot read: use the "
            ".onnx file that it was converted from. generate_artifacts writes both"
        )


def load_model(model: Any, name: str) -> Any:
    """From an `onnx.ModelProto`, its bytes, or a path."""
    require_extra("onnx", "running an ONNX graph", "onnx", "onnxruntime")
    import onnx
    from google.protobuf.message import DecodeError

    try:
        if isinstance(model, str | os.PathLike):
            name = f"{name} ({model})"
            with open(model, "rb") as file:
                refuse_ort_format(name, file.read(8))
            model = onnx.load(model)
        elif isinstance(model, bytes):
            refuse_ort_format(name, model)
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
    """Gives a draft to write, which replaces `path` at the end.

    As a plain write would, that goes through a symbolic link and keeps the file's mode. A companion
    file, named by `companions`, is put in place first.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is a folder or a device")
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder) / target.name
        yield draft
        companion = companions(draft)[0]
        beside_link, beside_target = companions(path)
        if companion.exists():
            # Readers of either name must not find an old companion beside the new file.
            if beside_link.exists() and beside_link.resolve() != beside_target.resolve():
                _copy(companion, beside_link)
            if beside_target.is_symlink():  # A rename cannot reach another file system.
                _copy(companion, beside_target)
            else:
                _move(companion, beside_target, target)
        _move(draft, target, target)


def companions(path: PathLike) -> tuple[Path, Path]:
    """Where the tensors that do not fit a file may be: beside that name, or beside its target."""
    return Path(f"{os.fspath(path)}.data"), Path(f"{Path(path).resolve()}.data")


def _copy(source: Path, place: Path) -> None:
    with replacing(place) as draft:
        shutil.copyfile(source, draft)


def _move(draft: Path, place: Path, mode_from: Path) -> None:
    if mode_from.exists():
        shutil.copymode(mode_from, draft)
    draft.replace(place)
