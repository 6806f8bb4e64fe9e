"""`CheckpointState`, and its views of the parameters and properties."""

import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._extras import require_extra
from ..files import ArtifactError, PathLike
from .contents import Contents


def require_values(contents: Contents) -> None:
    if contents.is_nominal:
        raise ArtifactError(
            "the checkpoint is nominal, so its parameters have no values: give them with "
            "Module.copy_buffer_to_parameters(buffer, trainable_only=False)"
        )


class Parameter:
    """`data` and `grad` are the very arrays that training updates."""

    def __init__(self, name: str, contents: Contents) -> None:
        self.name = name
        self._contents = contents

    @property
    def data(self) -> np.ndarray:
        return self._contents.weights[self.name]

    @data.setter
    def data(self, value: np.ndarray) -> None:
        value = np.asarray(value)
        held = self.data
        if (value.shape, value.dtype) != (held.shape, held.dtype):
            raise ArtifactError(
                f"the value for {self.name!r} is {value.dtype} of shape {list(value.shape)}: "
                f"expected {held.dtype} of shape {list(held.shape)}"
            )
        held[...] = value

    @property
    def grad(self) -> np.ndarray | None:
        return self._contents.grads.get(self.name)

    @property
    def requires_grad(self) -> bool:
        return self.name in self._contents.trainable

    def __repr__(self) -> str:
        return f"Parameter(name={self.name}, requires_grad={self.requires_grad})"


class _ByName:
    """Unlike a dict, it iterates over (name, value) pairs."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self._entries = entries

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(f"{name!r} is not among the checkpoint's {type(self).__name__.lower()}")
        return self._entries[name]

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, self[name]) for name in sorted(self._entries))

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(sorted(self._entries))


class Parameters(_ByName):
    def __init__(self, contents: Contents) -> None:
        super().__init__({name: Parameter(name, contents) for name in contents.weights})
        self._contents = contents

    def __getitem__(self, name: str) -> Parameter:
        require_values(self._contents)
        return super().__getitem__(name)

    def __setitem__(self, name: str, value: np.ndarray) -> None:
        self[name].data = value


class Properties(_ByName):
    def __setitem__(self, name: str, value: Any) -> None:
        value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        if not isinstance(name, str) or not isinstance(value, str | numbers.Real):
            raise TypeError(
                f"the property {name!r} is a {type(value).__name__}: expected a string for its "
                "name, and an int, a float or a string"
            )
        if isinstance(value, numbers.Integral):
            self._entries[name] = int(np.int64(int(value)))
        else:
            self._entries[name] = str(value) if isinstance(value, str) else float(np.float32(value))


class CheckpointState:
    """A model's parameters, its optimizer's state and your own properties. Load one to get it.

    Attributes:
        parameters: By name, each with `data`, `grad` and `requires_grad`. Assign arrays to them.
        properties: By name: int64, float32 or string values, which are saved with the rest.

    Examples:
        >>> state = CheckpointState.load_checkpoint("examples/digits/checkpoint")
        >>> state.properties["epoch"] = 3
        >>> dict(state.properties)
        {'epoch': 3}
    """

    def __init__(self, state: Contents) -> None:
        if not isinstance(state, Contents):
            raise TypeError(f"got a {type(state).__name__}: use CheckpointState.load_checkpoint")
        self._contents = state
        self.parameters = Parameters(state)
        self.properties = Properties(state.properties)

    @classmethod
    def load_checkpoint(cls, checkpoint_uri: PathLike) -> "CheckpointState":
        """Read a file that `generate_artifacts` or either `save_checkpoint` wrote."""
        for package in ("onnx", "flatbuffers"):
            require_extra("onnx", "fusestep.ort.training", package)
        from .checkpoint_file import read

        return cls(read(checkpoint_uri))

    @classmethod
    def save_checkpoint(
        cls,
        state: "CheckpointState",
        checkpoint_uri: PathLike,
        include_optimizer_state: bool = False,
    ) -> None:
        """Write a file that ONNX Runtime 1.19.2 reads too. If it fails, an old one is kept."""
        from .checkpoint_file import write

        write(state._contents, checkpoint_uri, include_optimizer_state)
