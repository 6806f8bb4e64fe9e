"""`Session`: runs an ONNX graph that contains training operators."""

import copy
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .files import PathLike, load_model, replacing


class Session:
    """Runs a model: its training operators on fusestep's kernels, and the rest on onnxruntime.

    An initializer that an operator updates is state: it carries from one run to the next. Feeds
    stay intact, but for those given to AdamWOptimizer, SGDOptimizerV2 or InPlaceAccumulatorV2.

    Args:
        model: An `onnx.ModelProto` (which is not changed), its bytes, or a file's path.

    Examples:
        >>> import onnx.parser
        >>> model = onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["com.microsoft": 1]>
        ...     sum (float[2] x) => (float[2] y) <float[2] total = {0, 0}> {
        ...         y = com.microsoft.InPlaceAccumulator(total, x)
        ...     }''')
        >>> session = Session(model)
        >>> [session.run(None, {"x": np.ones(2, "f")})[0].tolist() for _ in range(2)]
        [[1.0, 1.0], [2.0, 2.0]]
    """

    def __init__(self, model: Any) -> None:
        model = load_model(model, "model")
        from .program import load

        self._model = copy.deepcopy(model)
        self._program = load(model)
        self._state = self._program.initializers
        self._lock = threading.Lock()

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of every initializer's present value."""
        with self._lock:
            return {name: value.copy() for name, value in self._state.items()}

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        """Make every update, and return the named values (the graph's outputs for None).

        A run that fails leaves the state and the feeds as they were.
        """
        self._check_outputs(output_names or ())
        names = output_names or self._program.output_names
        feeds = self._checked_feeds(feeds)
        with self._lock:
            return self._program.run_once(names, feeds, list(self._state.values()))

    def save(self, path: PathLike) -> None:
        """Write the model with its present state. A new Session on the file carries on from it."""
        import onnx

        model = copy.deepcopy(self._model)
        state = self.state
        for initializer in model.graph.initializer:
            initializer.CopyFrom(
                onnx.numpy_helper.from_array(state[initializer.name], initializer.name)
            )
        with replacing(path) as draft:
            onnx.save(model, draft)

    def _check_outputs(self, names: Sequence[str]) -> None:
        graph = self._model.graph
        known = {name for node in graph.node for name in node.output if name}
        if unknown := set(names) - known - self._state.keys() - {i.name for i in graph.input}:
            outputs = [output.name for output in graph.output]
            raise ValueError(f"the graph has no value {sorted(unknown)}: its outputs are {outputs}")

    def _checked_feeds(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        from .program import checked_feed

        inputs = {value.name: value.type for value in self._model.graph.input}
        if unknown := feeds.keys() - inputs.keys():
            raise ValueError(f"the graph has no input {sorted(unknown)}: it takes {list(inputs)}")
        if missing := inputs.keys() - feeds.keys() - self._state.keys():
            raise ValueError(f"the feeds lack {sorted(missing)}")
        return {
            name: checked_feed(f"the feed {name!r}", feed, inputs[name])
            for name, feed in feeds.items()
        }
