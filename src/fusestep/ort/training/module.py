"""`Module`: runs a training or an evaluation step."""

import math
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from ..arrays import as_numpy
from ..files import ArtifactError, PathLike
from .state import CheckpointState, require_values

if TYPE_CHECKING:
    from .graphs import Graph


def _as_value(array: np.ndarray) -> Any:
    import onnxruntime

    # One that only borrowed the array would leave its `numpy()` dangling.
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype)
    value.update_inplace(np.ascontiguousarray(array))
    return value


def _is_value(value: Any) -> bool:
    return type(value).__name__ == "OrtValue"


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return as_numpy(value.detach())
    return value.numpy() if _is_value(value) else value


class Module:
    """Runs `training_model.onnx` and `eval_model.onnx` on the parameters of a `CheckpointState`.

    A call gives the loss, or a tuple if the graph has more outputs. In training mode it also adds
    to each parameter's `grad`. A call that fails changes nothing.

    Args:
        device: Only "cpu".
        session_options: Not used. The threads are torch's: see `torch.set_num_threads`.

    Examples:
        >>> state = CheckpointState.load_checkpoint("examples/digits/checkpoint")
        >>> module = Module("examples/digits/training_model.onnx", state)
        >>> loss, logits = module(np.ones((3, 1, 8, 8), "f"), np.array([0, 1, 2]))
        >>> loss.shape, logits.shape
        ((), (3, 10))
    """

    def __init__(
        self,
        train_model_uri: PathLike,
        state: CheckpointState,
        eval_model_uri: PathLike | None = None,
        device: str = "cpu",
        session_options: Any = None,
    ) -> None:
        from .graphs import Graph

        if not isinstance(state, CheckpointState):
            raise TypeError(f"state is a {type(state).__name__}: expected a CheckpointState")
        if device.partition(":")[0] != "cpu":
            raise ArtifactError(f"device is {device!r}: graphs run only on 'cpu'")
        self._contents = state._contents
        self.training = True
        self._train = Graph(train_model_uri, "train_model_uri", self._contents)
        if not self._train.learned:
            raise ArtifactError(f"{train_model_uri} has no gradients: expected training_model.onnx")
        self._eval = eval_model_uri and Graph(eval_model_uri, "eval_model_uri", self._contents)
        self._resets = False
        self._lock = threading.Lock()
        self._make_grads()

    def _make_grads(self) -> None:
        """Those of another module on the same state are kept: they may be waiting for a step."""
        weights = self._contents.weights
        grads = self._contents.grads
        for name in self._train.learned:
            if name not in grads or grads[name].shape != weights[name].shape:
                grads[name] = np.zeros_like(weights[name])

    def _graph(self, training: bool) -> "Graph":
        if graph := self._train if training else self._eval:
            return graph
        raise ArtifactError("this Module has no evaluation graph: pass eval_model_uri")

    def __call__(self, *user_inputs: Any) -> Any:
        require_values(self._contents)
        with self._lock:
            inputs = list(map(_plain, user_inputs))
            outputs: list[Any] = self._graph(self.training).run(inputs, self._resets)
            self._resets &= not self.training
        if all(map(_is_value, user_inputs)):
            outputs = list(map(_as_value, outputs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def train(self, mode: bool = True) -> "Module":
        """Calls run the training graph from now on; or, for False, the evaluation graph."""
        self.training = mode
        return self

    def eval(self) -> "Module":
        """Calls run the evaluation graph from now on."""
        return self.train(False)

    def lazy_reset_grad(self) -> None:
        """The next training call overwrites the gradients, and does not add to them."""
        self._resets = True

    def input_names(self) -> list[str]:
        """Of a call's arguments in the present mode, in order."""
        return list(self._graph(self.training).inputs)

    def output_names(self) -> list[str]:
        """Of a call's results in the present mode, in order."""
        return list(self._graph(self.training).outputs)

    def _shapes(self, trainable_only: bool) -> dict[str, Any]:
        """Of the parameters in a buffer, in the order of the graph's inputs."""
        graph = self._train
        held = self._contents
        return {
            name: graph.shape_of(name) if held.is_nominal else held.weights[name].shape
            for name in graph.weights
            if name in held.trainable or not trainable_only
        }

    def get_parameters_size(self, trainable_only: bool = True) -> int:
        """The number of elements in the contiguous buffer."""
        return sum(map(math.prod, self._shapes(trainable_only).values()))

    def _float32_weights(self, trainable_only: bool) -> dict[str, np.ndarray]:
        weights = {name: self._contents.weights[name] for name in self._shapes(trainable_only)}
        if others := [name for name, array in weights.items() if array.dtype != np.float32]:
            raise ArtifactError(f"the buffer is float32, but the parameters {others} are not")
        return weights

    def get_contiguous_parameters(self, trainable_only: bool = False) -> Any:
        """A copy of the parameters, end to end, as an `OrtValue` of float32."""
        require_values(self._contents)
        return _as_value(np.concatenate(list(self._float32_weights(trainable_only).values()), None))

    def copy_buffer_to_parameters(self, buffer: Any, trainable_only: bool = True) -> None:
        """The reverse, from an `OrtValue` or an array. Mind the other default."""
        values = np.asarray(_plain(buffer))
        size = self.get_parameters_size(trainable_only)
        if (values.size, values.dtype) != (size, np.float32):
            raise ArtifactError(
                f"buffer has {values.size} elements of {values.dtype}: expected {size} of float32, "
                f"for trainable_only={trainable_only}"
            )
        if self._contents.is_nominal:
            if size < self.get_parameters_size(trainable_only=False):
                require_values(self._contents)
            for name, shape in self._shapes(trainable_only=False).items():
                self._contents.weights[name] = np.empty(shape, np.float32)
            self._contents.is_nominal = False
            self._make_grads()
        values = values.reshape(-1)
        for weight in self._float32_weights(trainable_only).values():
            weight[...] = values[: weight.size].reshape(weight.shape)
            values = values[weight.size :]

    def export_model_for_inferencing(
        self, inference_model_uri: PathLike, graph_output_names: list[str]
    ) -> None:
        """Write the part of the evaluation graph that gives these outputs, with the weights."""
        require_values(self._contents)
        self._graph(training=False).export(inference_model_uri, graph_output_names)
