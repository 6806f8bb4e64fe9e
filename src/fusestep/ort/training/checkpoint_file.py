"""ONNX Runtime's checkpoint: a FlatBuffer, with a companion file if the tensors are too large."""

import math
import struct
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import helper

from ..files import ArtifactError, PathLike, companions, refuse_ort_format, replacing
from .contents import Contents, Group
from .flat_tables import Scalar, read_root, write_root

IDENTIFIER = b"ODTC"
VERSION = 2
MOST_INLINE_BYTES = 1800 * 2**20  # a FlatBuffer holds 2 GiB
MOST_AXES = 64  # NumPy's

_TENSOR = {
    "name": str,
    "doc_string": None,
    "dims": np.dtype("<i8"),
    "data_type": Scalar("Int32"),
    "bytes": np.dtype("u1"),
    "strings": None,
    "offset": Scalar("Int64", -1),
}
_PROPERTIES = {int: Scalar("Int64"), float: Scalar("Float32"), str: str}
_ROOT = {
    "version": Scalar("Int32"),
    "module": {
        "trainable": [_TENSOR],
        "frozen": [_TENSOR],
        "is_nominal": Scalar("Bool"),
        "has_companion": Scalar("Bool"),
    },
    "groups": [
        {
            "name": str,
            "step": Scalar("Int64"),
            "initial_rate": Scalar("Float32"),
            "states": [{"name": str, "moments": [_TENSOR]}],
        }
    ],
    "properties": {
        python.__name__: [{"name": str, "value": kind}] for python, kind in _PROPERTIES.items()
    },
}


def read(path: PathLike) -> Contents:
    path = Path(path)
    if path.is_dir():
        raise ArtifactError(
            f"{path} is a folder: expected the checkpoint file. ONNX Runtime 1.15 saved a "
            "checkpoint as a folder, which no later release reads. Export the model with 1.15's "
            "export_model_for_inferencing, and make new artifacts from that with 1.19.2"
        )
    data = path.read_bytes()
    refuse_ort_format(str(path), data)
    if data[4:8] != IDENTIFIER:
        cause = "is empty or truncated" if len(data) < 8 else "has no ODTC identifier"
        raise ArtifactError(f"{path} is not an ONNX Runtime training checkpoint: it {cause}")
    try:
        version = read_root(data, {"version": _ROOT["version"]})["version"]
        if not 1 <= version <= VERSION:
            raise ArtifactError(
                f"{path} has checkpoint version {version}: expected up to {VERSION}, which is what "
                "ONNX Runtime 1.19.2 writes. A newer one cannot be read"
            )
        return _contents(read_root(data, _ROOT), path)
    except ArtifactError:
        raise
    except (struct.error, LookupError, TypeError, ValueError) as error:
        raise ArtifactError(f"{path} is truncated or damaged: {error}") from None


def _contents(root: dict[str, Any], path: Path) -> Contents:
    module = root["module"]
    companion = _Companion(path)

    def arrays(tensors: list[dict[str, Any]]) -> dict[str, np.ndarray]:
        if module["is_nominal"]:
            return {tensor["name"]: np.empty(0, np.float32) for tensor in tensors}
        return {tensor["name"]: _array(tensor, companion) for tensor in tensors}

    groups = {
        group["name"]: Group(
            group["step"],
            group["initial_rate"],
            moments={state["name"]: arrays(state["moments"]) for state in group["states"]},
        )
        for group in root["groups"]
    }
    bags = (root["properties"] or {}).values()
    properties = {entry["name"]: entry["value"] for bag in bags for entry in bag}
    trainable = arrays(module["trainable"])
    weights = trainable | arrays(module["frozen"])
    return Contents(weights, set(trainable), bool(module["is_nominal"]), groups, properties)


class _Companion:
    """The file of tensors. It gives no more bytes than it has, however they overlap."""

    def __init__(self, checkpoint: Path) -> None:
        beside_name, beside_target = companions(checkpoint)
        self._file = beside_name if beside_name.exists() else beside_target
        self._checkpoint = checkpoint
        self._size = self._unread = self._file.stat().st_size if self._file.exists() else 0

    def read(self, dtype: np.dtype, count: int, offset: int) -> np.ndarray:
        size = count * dtype.itemsize
        if offset + size > self._size or size > self._unread:
            raise ArtifactError(
                f"{self._file}, which holds the tensors of {self._checkpoint}, is missing or "
                "truncated"
            )
        self._unread -= size
        return np.fromfile(self._file, dtype, count, offset=offset)


def _array(tensor: dict[str, Any], companion: _Companion) -> np.ndarray:
    dtype = helper.tensor_dtype_to_np_dtype(tensor["data_type"])
    shape = [] if tensor["dims"] is None else tensor["dims"].tolist()
    if len(shape) > MOST_AXES or min(shape, default=0) < 0:
        raise ValueError(f"the shape of {tensor['name']!r} is not that of a tensor")
    if tensor["offset"] < 0:
        return np.frombuffer(tensor["bytes"], dtype).reshape(shape).copy()
    return companion.read(dtype, math.prod(shape), tensor["offset"]).reshape(shape)


def write(contents: Contents, path: PathLike, with_optimizer: bool) -> None:
    groups = contents.groups if with_optimizer else {}
    moments = [m for g in groups.values() for state in g.moments.values() for m in state.values()]
    size = sum(array.nbytes for array in (*contents.weights.values(), *moments))
    with replacing(path) as draft, ExitStack() as files:
        companion = None
        if size > MOST_INLINE_BYTES:
            companion = files.enter_context(companions(draft)[0].open("wb"))
            size = 0
        root = _root(contents, groups, lambda name, array: _tensor(name, array, companion))
        root["module"]["has_companion"] = companion is not None
        draft.write_bytes(write_root(root, _ROOT, IDENTIFIER, size + 2**20))


def _tensor(name: str, array: np.ndarray, companion: BinaryIO | None) -> dict[str, Any]:
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    fields = {"name": name, "dims": array.shape, "data_type": code}
    raw = array.reshape(-1).view(np.uint8)
    if companion is None:
        return fields | {"bytes": raw}
    companion.write(bytes(-companion.tell() % 8))
    fields["offset"] = companion.tell()
    companion.write(raw.data)
    return fields


def _root(contents: Contents, groups: dict[str, Group], tensor: Callable[..., Any]) -> Any:
    def tensors(arrays: dict[str, np.ndarray], names: Any) -> list[Any]:
        return [tensor(name, arrays[name]) for name in sorted(names)]

    weights = contents.weights
    properties = sorted(contents.properties.items())
    return {
        "version": VERSION,
        "module": {
            "trainable": tensors(weights, contents.trainable),
            "frozen": tensors(weights, weights.keys() - contents.trainable),
            "is_nominal": contents.is_nominal,
        },
        "groups": [
            {
                "name": name,
                "step": group.step,
                "initial_rate": group.initial_rate,
                "states": [
                    {"name": parameter, "moments": tensors(moments, moments)}
                    for parameter, moments in sorted(group.moments.items())
                ],
            }
            for name, group in groups.items()
        ],
        "properties": {
            kind.__name__: [{"name": n, "value": v} for n, v in properties if type(v) is kind]
            for kind in _PROPERTIES
        },
    }
