"""`Session`: runs an ONNX graph that contains training operators."""

import copy
import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._extras import require_extra


def _copied(value: Any) -> Any:
    return [_copied(item) for item in value] if isinstance(value, list) else np.array(value)


class Session:
    """Runs a model on onnx's ReferenceEvaluator, with the training operators on fusestep's kernels.

    An initializer that an operator updates is state: it carries from one run to the next. Feeds
    stay intact, but for those given to AdamWOptimizer or InPlaceAccumulatorV2 to overwrite.

    Args:
        model: An `onnx.ModelProto` (which is not changed), its bytes, or a file's path.
    """

    def __init__(self, model: Any) -> None:
        require_extra("onnx", "fusestep.ort.Session", "onnx")
        import onnx
        from google.protobuf.message import DecodeError

        from .evaluator import Evaluator

        try:
            if isinstance(model, str | os.PathLike):
                model = onnx.load(model)
            elif isinstance(model, bytes):
                model = onnx.load_from_string(model)
        except DecodeError as error:
            raise ValueError(f"model is not an ONNX file: {error}") from None
        if not isinstance(model, onnx.ModelProto):
            raise TypeError(f"model is a {type(model).__name__}: expected a ModelProto or a path")
        if not model.HasField("graph"):
            raise ValueError("model has no graph: expected an ONNX model")
        self._model = copy.deepcopy(model)
        self._evaluator = Evaluator(copy.deepcopy(model))
        self._state = self._evaluator.rt_inits_
        self._state.update({name: np.array(value) for name, value in self._state.items()})
        self._lock = threading.Lock()

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of every initializer's present value."""
        with self._lock:
            return {name: value.copy() for name, value in self._state.items()}

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        """Run every node, and return the named values (the graph's outputs for None).

        A run that fails leaves the state and the feeds as they were.
        """
        from .evaluator import all_or_nothing

        self._check_outputs(output_names or ())
        feeds = self._checked_feeds(feeds)
        state = list(self._state.values())
        # Overflow is an ordinary event under a loss scale, and ONNX Runtime does not warn of it.
        with self._lock, all_or_nothing(state), np.errstate(over="ignore", invalid="ignore"):
            values = self._evaluator.run(list(output_names) if output_names else None, feeds)
            return [_copied(value) for value in values]  # or they might change in the next run

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model with its present state. A new Session on the file carries on from it."""
        import onnx

        model, state, path = copy.deepcopy(self._model), self.state, Path(path)
        for initializer in model.graph.initializer:
            initializer.CopyFrom(
                onnx.numpy_helper.from_array(state[initializer.name], initializer.name)
            )
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            onnx.save(model, Path(folder) / path.name)
            (Path(folder) / path.name).replace(path)

    def _check_outputs(self, names: Sequence[str]) -> None:
        graph = self._model.graph
        known = {name for node in graph.node for name in node.output if name}
        if unknown := set(names) - known - self._state.keys() - {i.name for i in graph.input}:
            outputs = [output.name for output in graph.output]
            raise ValueError(f"the graph has no value {sorted(unknown)}: its outputs are {outputs}")

    def _checked_feeds(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        import onnx

        inputs = {value.name: value.type for value in self._model.graph.input}
        if unknown := feeds.keys() - inputs.keys():
            raise ValueError(f"the graph has no input {sorted(unknown)}: it takes {list(inputs)}")
        if missing := inputs.keys() - feeds.keys() - self._state.keys():
            raise ValueError(f"the feeds lack {sorted(missing)}")
        checked = dict(feeds)
        for name, feed in feeds.items():
            if declared := inputs[name].tensor_type.elem_type:
                dtype = onnx.helper.tensor_dtype_to_np_dtype(declared)
                plain = not hasattr(feed, "dtype")  # a Python number or list
                checked[name] = array = np.asarray(feed, dtype if plain else None)
                if array.dtype != dtype:
                    raise TypeError(f"the feed {name!r} has dtype {array.dtype}: expected {dtype}")
        return checked
